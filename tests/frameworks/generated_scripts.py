"""Seeded scripts that mix the documented constructs with exotic ones, and bash's reading of them.

The scripts are harmless: they run in a temporary folder, and `train` only prints. For a large run:

    python -m tests.frameworks.generated_scripts 10000
"""

import collections
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from optim_factory import ConfigError
from optim_factory.config.tree import Deferred
from optim_factory.frameworks.scripts.reading import read_script


def choices(text):
    return [each.strip().replace("↵", "\n") for each in re.split(r"\n| ¦ ", text) if each.strip()]


# `«x»` is filled from RULES["x"], anew each time. `«V»` and `«W»` are two variables, which stay
# the same within one choice. `«x»` is also taken from RULES["odd x"], at the script's own rate.
RULES = {
    "n": "0 ¦ 1 ¦ 2 ¦ 3 ¦ 5 ¦ 12",
    "odd n": "010 ¦ -1 ¦ 0x1F ¦ 2#11 ¦ 09 ¦ 0b1 ¦ 1.5 ¦ 64#a ¦ 99999999999999999999 ¦ '1'",
    "sum": """«n» ¦ «V» ¦ $«V» ¦ «V»+«n» ¦ («sum»)*«n» ¦ «V»/2 ¦ «V»++ ¦ «V»=«n» ¦ «V»+=«W»
        «V»>2?«sum»:«n» ¦ «V»&&«sum» ¦ G[1] ¦ ${#G[@]} ¦ $#""",
    "odd sum": """0&&2**-1 ¦ 1||2**(«V»-1) ¦ 1?2:3**-«n» ¦ 1/0 ¦ 0&&1/0 ¦ «V»<<=1 ¦ «V»|=4 ¦ --«V»
        1+«V»=2 ¦ 0?1:«V»=3 ¦ G[«V»++] ¦ G[«V»++]+=1 ¦ G[G[0]]=7 ¦ «V»=«W»=«n» ¦ «V»=4,1/0 ¦ -2**2
        «V»++ + ++«W» ¦ «V»+++«W» ¦ 1<<65 ¦ RANDOM*0 ¦ U+(«V»=7) ¦ LINENO ¦ G[-1] ¦ "«n»" ¦ E
        $U*2 ¦ 8/U""",
    "word": """«n» ¦ «n» ¦ $«V» ¦ "$«V»" ¦ ${«V»}«n» ¦ $((«sum»)) ¦ ${«V»:-«word»} ¦ ${U:-«word»}
        ${«V»:+«n»} ¦ ${#«V»} ¦ ${G[«n»]} ¦ ${#G[@]} ¦ "${G[*]}" ¦ $1 ¦ $2 ¦ $# ¦ ${2:-«n»} ¦ ""
        "1 2" ¦ ${«V»%«pattern»} ¦ ${«V»##«pattern»} ¦ $(expr «n» + «n») ¦ ${«V»/1/«n»}
        ${«V»:1}""",
    "odd word": r"""$(echo «n» «n») ¦ `echo` ¦ $U ¦ "$U" ¦ ${«V»-«n»} ¦ ${«V»+«n»} ¦ ${«V»:=«n»} ¦ ~
        ${!P} ¦ ${!P:=«n»} ¦ ${!«V»@} ¦ ${«V»@Q} ¦ ${«V»^} ¦ ${«V»: -5} ¦ ${«V»:1:-2} ¦ ${G[-1]}
        ~+
        ${G[-9]} ¦ ${G[1]:=«n»} ¦ ${#} ¦ ${#*} ¦ ${##} ¦ ${@: -1} ¦ "$*" ¦ ${«V»//«pattern»/&&} ¦ $?
        ${«V»/#/1} ¦ ${«V»/$S} ¦ $_ ¦ $- ¦ ${LINENO:-0} ¦ ${OPTIND:-7} ¦ ${REPLY:-7} ¦ ${UID:+1}
        ${FUNCNAME:-7} ¦ ${BASH_SUBSHELL:-7} ¦ ${#BASH_SOURCE[@]} ¦ ${PIPESTATUS:-7} ¦ $(<one.bin)
        $'\x31' ¦ $[«sum»] ¦ ${«V» x} ¦ ${M[k]} ¦ ${#M[@]} ¦ "${M[*]}" ¦ "${!G[*]}" ¦ "${G[*]:1:2}"
        $(«do»; expr 1 + «n») ¦ $(expr 1 + 2 >/dev/null) ¦ $(expr 2 * 3) ¦ $(expr - 1) ¦ 1,2 ¦ 1,,2
        $(set -e; false; expr 4) ¦ $(trap 'echo 1' EXIT; expr 4) ¦ $(set -u; : $U; expr 4) ¦ '*.bin'
        $(exec >/dev/null; expr 4) ¦ $({ expr 4; } >&2) ¦ $(dirname /) ¦ '«V»=9' ¦ '«W»++' ¦ «V»
        ${«V»:-$((«W»++))} ¦ ${«V»:«sum»:1} ¦ ${E@P} ¦ $(expr 9999999999 \* 9999999999) ¦ a:~""",
    "items": '«word» ¦ «word» «word» ¦ «n» «items» ¦ "$@" ¦ "${G[@]}" ¦ {1..3} ¦ $«V» «n»',
    "odd items": """*.bin ¦ *.bin «n» ¦ {1,2} «n» ¦ {3..1} ¦ {1..9..2} ¦ ???.bin ¦ [ot]*.bin
        $U «n»
        $(seq 5) ¦ $(true) «n» ¦ "${M[@]}" ¦ "${!G[@]}" ¦ ${G[*]} ¦ $* ¦ "${@:2}" ¦ "${@:0}" ¦ $S
        "${G[@]:1}" ¦ "${U[@]}" «n» ¦ "${G[@]:-}" ¦ "${G[@]+1}" ¦ "${G[@]/1/2}" ¦ *.none «n»""",
    "pattern": "1 ¦ 2 ¦ 1* ¦ ? ¦ [0-3] ¦ * ¦ $«V»",
    "odd pattern": r"""[[:digit:]] ¦ [[:punct:]] ¦ [!1] ¦ [^2] ¦ \1 ¦ "*" ¦ []1] ¦ [1"-"3] ¦ $Q
        [[=1=]] ¦ [:digit:] ¦ [3-1] ¦ $X""",
    "test": """[ «word» = «word» ] ¦ [ "$«V»" -gt «n» ] ¦ [[ $«V» == «pattern» ]] ¦ ((«sum»))
        [ -z "$«V»" ] ¦ [[ -n $«V» && «word» -lt 3 ]] ¦ true ¦ false ¦ ! «test» ¦ [ -f one.bin ]""",
    "odd test": """[ -n «word» ] ¦ [ «items» ] ¦ [ «word» = "" ] ¦ [[ -v «V» ]] ¦ [[ -v G[1] ]]
        [[ -v RANDOM ]] ¦ [[ -o errexit ]] ¦ [ 1 = 1 -o «items» ] ¦ [ 1 = 1 ¦ [[ a == A ]] ¦ shift
        [[ $«V» =~ ^(1|2) ]] ¦ [[ «word» < «word» ]] ¦ { «do»; } ¦ ( «do» ) ¦ false | true ¦ f
        cd none ¦ source none.sh ¦ source lib.sh ¦ expr 0 >&2 ¦ grep -q 1 one.bin
        grep -q 2 one.bin
        (exit 256) ¦ (: ${U:?}) ¦ mkdir one.bin ¦ let «V»-1 ¦ ! ! true ¦ [ -f made ]
        [ 1 =~ 1 ]""",
    "do": """«V»=«word» ¦ «V»=«word» ¦ «V»+=«word» ¦ G=(«items») ¦ G+=(«items») ¦ G[«n»]=«word»
        export «V»=«word» ¦ ((«sum»)) ¦ let "«V»=«sum»" ¦ set -- «items» ¦ shift ¦ unset «V»
        if «test»; then «do»; else «do»; fi ¦ { «test» && «do»; } ¦ { «test» || «do»; } ¦ ( «do» )
        for «V» in «items»; do «do»; done ¦ for ((i=0; i<2; i++)); do «do»; done ¦ { «do»; «do»; }
        case «word» in «pattern») «do»;; *) «do»;; esac ¦ { f() { «in f»; «in f»; }; f «items»; }
        eval '«V»=$«W»' ¦ eval «V»=«word» ¦ source lib.sh «items» ¦ «V»=«word» g ¦ g «items»
        { cat >made.sh <<END↵«V»=«word»↵END↵. ./made.sh; }
        { read -r -d '' «V» <<END↵ $«W» ↵END↵}""",
    "in f": """«do» ¦ local «V»=«word» ¦ local «V» ¦ «V»=$1 ¦ «V»=$# ¦ «V»=$2
        { «test» && return; }""",
    "odd in f": """local -n R=«V» ¦ local -«attribute» «V»=«word» ¦ declare -g «V»=«word» ¦ local -
        local «V»+=1 ¦ local G=«n» ¦ local G=("${G[@]}" 1) ¦ { h() { unset «V»; }; h; } ¦ break
        local IFS=1 ¦ export «V» ¦ readonly «V» ¦ { local «V»=1; unset «V»; } ¦ return «word»""",
    "attribute": "i ¦ l ¦ u ¦ r ¦ x ¦ a ¦ A ¦ g ¦ t ¦ p ¦ I ¦ ri ¦ ax",
    "option": """-a ¦ +a ¦ -f ¦ -k ¦ -C ¦ +B ¦ -x ¦ -o posix ¦ -o pipefail ¦ -xo allexport ¦ -T ¦ -t
        - 1 2 ¦ -ox pipefail ¦ -e ¦ -eu""",
    "shopt": "nullglob ¦ extglob ¦ nocasematch ¦ lastpipe ¦ localvar_inherit ¦ failglob ¦ dotglob",
    "odd do": r"""declare -«attribute» «V» ¦ declare -«attribute» «V»=«word» ¦ declare +x «V»
        typeset -i «V»=«W»++ ¦ declare -n R=«V» ¦ R=«word» ¦ readonly «V» ¦ readonly «V»=«word»
        declare "«V»+=1" ¦ declare «V»={1,2} ¦ declare -a G='(7 8)' ¦ declare «V»=1 «W»=$«V»
        declare G=(7 8) «V»=${G[1]} ¦ export -n «V» ¦ export $(echo «V»=7) ¦ export "$P=«n»"
        local «V»=«n» ¦ «V»=«n» export «W»=7 ¦ «V»=«n» eval «W»=7 ¦ «V»=«n» : ¦ «V»=(«items»)
        declare -A M=([k]=1 [j]=2 [a]=3) ¦ declare -A M=(k 4) ¦ M[k]=«word» ¦ G=([3]=1 2) ¦ G[-1]=7
        G=([0]+=1) ¦ G=«word» ¦ unset 'G[1]' ¦ unset G[0] ¦ unset -n R ¦ unset g ¦ unset $(echo «V»)
        unset -v «V» «W» ¦ unset {A,B} ¦ IFS=, ¦ IFS=1 ¦ IFS= ¦ unset IFS ¦ IFS=$(echo 2) ¦ IFS=', '
        read «V» «W» <<<"7 8" ¦ read <<<7 ¦ read -ra G <<<"7 8" ¦ read -aG <<<7 ¦ read "$P" <one.bin
        read 'G[«V»++]' <<<7 ¦ IFS=, read -r -n 1 «V» <<<7 ¦ mapfile -t G <one.bin
        echo 7 | read «V»
        mapfile -C '«V»=7 #' -c 1 <one.bin ¦ readarray -t -s 0 «V» <one.bin ¦ printf -v «V» %d 7
        printf -v«V» 7 ¦ printf -v 'G[1]' 7 ¦ printf 'ab%n' «V» >&2 ¦ getopts a: «V» -a 7
        getopts a «V» ¦ eval "$(echo «V»=7)" ¦ eval "$U «V»=7" ¦ eval {A,B}=7 ¦ eval -- «V»=7
        eval "$(echo «V»)=7" ¦ eval 'fi' ¦ $(echo unset) «V» ¦ $U unset «V» ¦ $U g 7 ¦ \unset «V»
        command unset «V» ¦ builtin let «V»=7 ¦ command -p eval «V»=7 ¦ let {A,B}=7
        let $(echo «V»=7)
        (($(echo «V»)=7)) ¦ trap '«V»=7' DEBUG ¦ { trap '«V»=7' ERR; false; } ¦ trap '«V»=7' RETURN
        trap '«V»=7' EXIT ¦ { trap '«V»=7' USR1; kill -USR1 $$; } ¦ set «option» ¦ set «items»
        shopt -s «shopt» ¦ { shopt -s expand_aliases; alias g='«V»=7 #'; } ¦ enable -n shift
        shift «word» ¦ shift 2 ¦ «do» | cat ¦ true | «do» ¦ { «do» & wait; } ¦ time -p «V»=7
        { true & wait -n -p «V»; «V»=${«V»:+7}; } ¦ coproc «V» { :; } ¦ exec {«V»}</dev/null
        select «V» in 7; do break; done <<<1 ¦ : <<<$((«V»++)) ¦ cat /dev/null >$((«V»++)).out
        { : <<END↵$((«V»++))↵END↵} ¦ { «do»; } <none ¦ g 7 <none ¦ source <(echo «V»=7)
        . /dev/stdin <<<«V»=7 ¦ { echo «V»=7 >echoed.sh; . ./echoed.sh; } ¦ source args.sh 1
        { cat >gone.sh <<<«V»=7; rm gone.sh; . ./gone.sh; } ¦ touch made ¦ break ¦ continue 2
        return
        for i in 1 2; do «do»; break 3; done ¦ for i in 1 2; do (break); «do»; done ¦ «V»=$((«V»/4))
        for i in $(seq 5); do «V»=$«W»; «W»=$((«W»+1)); done ¦ while read i; do «do»; done <one.bin
        while shift; do «V»+=1; done ¦ case 1 in 1) «do»;& 2) «do»;; esac ¦ POSIXLY_CORRECT=1
        RANDOM=«V»++ ¦ UID=1 ¦ SECONDS=«n» ¦ { PS4='$((«V»=7))'; set -x; :; } ¦ FUNCNEST=1 ¦ P=G[1]
        export() { «V»=7; } ¦ cat() { «V»=7; } ¦ true() { «V»=7; } ¦ export -f g ¦ : ${«V»:=«n»}""",
    "value": """$A ¦ $A,$B,$C ¦ $A,$B,$C ¦ ${A:-0},${B:-0} ¦ ${#G[@]},$A ¦ ${G[1]:-0},$B
        $#,${2:-0}
        $((A+B)) ¦ ${G[*]} ¦ ${#A},${#C}""",
    "end": """train --lr "=«value»" ¦ train --lr "=«value»" ¦ train --lr "=«value»"
        t() { train --lr "=$#,${1:-0},${2:-0}"; }; t «items» ¦ T=«word»; train --lr "=$T"
        «shell» 'train --lr "=${A:-0},${B:-0},${G:-0}"'""",
    "shell": "bash -c ¦ A=«word» bash -c ¦ env B=7 bash -c",
    "odd shell": 'env -i PATH="$PATH" bash -c ¦ env -u A bash -c ¦ bash -o posix -c',
}
RULES = {name: choices(text) for name, text in RULES.items()}
START = r"""A=1; B=2; C=12; G=(4 5 6); P=B; E='$((C=7))'; S='1/2'; Q='\1'; X='@(1|2)'
g() { C=${1:-3}$A; }
"""
FILES = {"one.bin": "1\n", "two.bin": "", "six.bin": "", "args.sh": "set -- 7 8 9\n"}
FILES |= {"lib.sh": 'B=${1:-8}\n[ "$A" = 1 ]\n'}


def generate(seed):
    rng = random.Random(seed)
    oddness = rng.choice([0, 0.1, 0.2, 0.4])

    def fill(name, depth=0):
        is_odd = f"odd {name}" in RULES and rng.random() < oddness
        options = RULES[f"odd {name}" if is_odd else name]
        text = rng.choice(options[:2] if depth > 4 and not is_odd else options)
        variables = dict(zip("VW", rng.sample("ABC", 2), strict=True))
        return re.sub("«(.+?)»", lambda m: variables.get(m[1]) or fill(m[1], depth + 1), text)

    lines = [fill("do") + rng.choice(["\n", "\n", "; "]) for _ in range(rng.randint(1, 5))]
    return f"{START}{''.join(lines)}\n{fill('end')}\n"


def by_bash(folder):
    """The last value that `train` gets, or None where bash does not start it."""
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
    done = subprocess.run(
        ["bash", folder / "run.sh"],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=60,
        start_new_session=True,
    )
    values = re.findall("\1(.*?)\2", done.stdout.decode(errors="replace"), re.DOTALL)
    return values[-1] if values else None


def by_reader(folder):
    """None for a refusal. A warning is no refusal."""
    with contextlib.suppress(ConfigError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = read_script(folder / "run.sh").data["lr"]
        return None if isinstance(value, Deferred) else value
    return None


def compare(text):
    """The outcome, and the values of the reader and of bash."""
    with tempfile.TemporaryDirectory() as name:
        folder, home = Path(name), os.getcwd()
        train = "#!/bin/sh\nshift; printf '\\1%s\\2' \"$*\"\n"
        for file, content in (FILES | {"run.sh": text, "train": train}).items():
            (folder / file).write_text(content, encoding="utf-8")
        (folder / "train").chmod(0o755)
        os.chdir(folder)
        try:
            ours = by_reader(folder)
        finally:
            os.chdir(home)
        if ours is None:
            return "refused", None, None
        theirs = by_bash(folder)
        if theirs is None and re.search(r"(?<!\()set -e", text):
            return "stopped", ours, theirs  # The script is read as if it got through.
        return "agreed" if ours == theirs else "differed", ours, theirs


def run(seeds):
    """The counts of the outcomes, and a report for each script that differs."""
    counts, reports = collections.Counter(), []
    for seed in seeds:
        outcome, ours, theirs = compare(text := generate(seed))
        counts[outcome] += 1
        if outcome == "differed":
            reports.append(f"# seed {seed}: {ours!r}, bash {theirs!r}\n{text.removeprefix(START)}")
    return counts, reports


if __name__ == "__main__":
    counts, reports = run(range(*map(int, sys.argv[1:])))
    print(*sorted(reports, key=len)[:30], dict(counts), sep="\n")
