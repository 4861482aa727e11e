"""The script reader against bash itself, on harmless scripts in which `train` only prints."""

import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from optim_factory import ConfigError, load_config
from optim_factory.frameworks.scripts import shell
from tests.config.helpers import refusal, write
from tests.frameworks import generated_scripts

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is the oracle")
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def by_bash(path):
    program = write(path.parent, "#!/bin/sh\nprintf '%s\\0' train \"$@\"; printf '\\1'\n", "train")
    program.chmod(0o755)
    environment = os.environ | {"PATH": f"{path.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", path], cwd=path.parent, env=environment, capture_output=True, text=True, timeout=60
    )
    return [call.split("\0")[:-1] for call in done.stdout.split("\1")[:-1]]


def by_us(path):
    first, _ = next(shell.traces(path, lambda _: True))
    assert first.error is None
    calls = (call.words for call in first.calls if call.words[0] == "train")
    return [[first.unknowns.presumed(word) for word in words] for words in calls]


SCRIPTS = [
    'B=2; A="--a 1 \\\n  --b $B"; C="$A  \'x y\'\n --c"; train $C "$B" \'$B\' \\$B a\\ b "" "a\\b"',
    "A=1 B=2\ntrain $A/$B-$A.log 1\\\n2 x#y # --lr 3",
    "A=1 \\\nB=2 \\\n\ntrain $A; C=3 train ${C:-none}; train ${C:-none}",
    "train --a 1 2>&1 --b 2 >/dev/stdout --c \\\n  3 | cat",
    'A=(--a "1 2" # note\n --b \\\n 3); A+=("x y"); train ${A[@]} "${A[@]}" "${A[*]}" ${#A[@]}',
    'A=(a b c); E=(); A[1]=x; I=1; train $A ${A[I+1]} ${A[-1]} "${E[@]}" ${A[@]:1} ${!A[@]}',
    "declare -A R=([s]=1e-3 [l]=1e-4); K=l; train ${R[$K]} ${R[s]}",
    'E=; S=s; train ${U:-a b} "${U:-a b}" ${E-x} ${E:-"y z"} ${S:+p} ${E:+q} ${N:=4} $N ${1:-d}',
    "P=/a/b.c.d; N=P; train ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P//./_} ${P:1:3} ${P^^} ${!N}",
    "A=7; B=A; train $(($A*2/3)) $((-A/2)) $((-A%4)) $[B+1] $((2**3**2)) $((010+0x10+10#09))",
    "A=1; ((A+=2)); let A++ B=A*2; train $A $B $((A>3?1:1/0)) $(expr 16 / $A) $(expr 2 \\* 3)",
    'M=b; if [ $M = a ]; then X=1; elif [[ $M == b* && -n "$M" ]]; then X=2; else :; fi; train $X',
    "N=8; [ $N -gt 4 -a ! $N -eq 9 ] && X=1 || X=2; if ! (( N % 2 )); then Y=3; fi; train $X $Y",
    '[[ ab == "a*" ]] || X=1; [[ ( 1 -lt 2 || a = b ) && ! -z a ]] && Y=2; train $X $Y',
    'case 7B in\n 1B|3B) X=1;;\n (7*)\n X=2\n ;;\n *) X=3\nesac; train "$X"',
    'f() { local X=$1; shift; train $X "$@" $#; return; X=9; }; X=0; f 1 "2 3"; train $X',
    "function f {\n X=1\n}\nf; (X=2); X=3 | cat; { Y=4; }; train $X $Y",
    "for i in 1 {2..4}; do [ $i = 2 ] && continue; A+=$i; done; train $A",
    "for ((i=0; i<3; i++)); do for j in a b; do A+=$i$j; continue 2; done; done; train $A",
    "i=0; while true; do i=$((i+1)); [ $i -ge 5 ] && break; done; train $i",
    "X=1; export Y=2; C='train ${X:-no} $Y'; eval $C; bash -c \"$C\"; Z=3 sh -c 'train $Z'",
    "cat >/dev/null <<'END'\ntrain no\nif (\nEND\n: <<END\n'\nEND\ntrain yes",
    'X=1; source "$(dirname "${BASH_SOURCE[0]}")/common.sh" 5; train $X $Y',
    'D=$(cd `dirname $0` && pwd); . $D/common.sh 6; train $Y; bash $D/inner.sh a "b c"',
    'X=1\nwhile [[ $# -gt 0 ]]; do case $1 in -x) X=$2; shift;; esac; shift; done; train $X "$@"',
    "IFS=,; A=a,b; train $A; unset IFS A; set -- 1 2; train ${A:-gone} $2; exit; train no",
    'OLD=$IFS; IFS=,; A=1,2; train $A; IFS=$OLD; B="a b"; train $B',
    "X=1; set -a; Y=2; set +a; Z=3; bash -c 'train ${X:-no} ${Y:-no} ${Z:-no}'",
    "set -eo allexport; Y=2; export X=1; unset X; X=2; set +a; sh -c 'train $X $Y'",
    "HOME=/changed; bash -c 'train $HOME'; export X=1 Y=${X:-none}; train $Y; set -x a b; train $2",
    "X=$(false) || X=2; f() { X=3; }; unset -f f; f; train $X; (exec true; train no)",
    'E=; [ "$E" -eq 0 ] || A=1; [ $E != 1 ] || B=1; [ 1.5 -gt 0 ] || C=1; train $A $B $C',
    'if [ x"$U" = x ]; then U=2; fi; case 5 in [[:digit:]]) train $U;; esac',
    'M=a-7B; [[ $M =~ "7B" ]] && A=1; [[ $M =~ "a." || $M =~ ^[0-9]+$ ]] || B=1; train $A $B',
    'R=3; A=$(cat <<END\n--a $R \\\n--b "q" \\$R \\n\nEND\n); train $A',
    "R=3; read -r -d '' A <<-'END'\n\t--a $R\n\tEND\ntrain $A",
    ": << END\n  END\ntrain no $(\nEND\nX=1; bash <<END\nY=2; train $X \\$Y\nEND",
    "X=1; cat > job.sh <<END\ntrain $X \\$1\nEND\nbash -e -o pipefail job.sh 2",
    "readonly A=1; declare -r B=2\nA=3\nB=4\nf() { local -r C=$1; train $A $B $C; }; f 5; f 6",
    "export A=1 B=2; export -n A; bash -c 'train ${A:-no} $B'; train $A",
    "G=({0..7}); N=$((80000/${#G[@]})); train $N ${G[3]}; for i in '{1..2}'; do train $i; done",
    'A=(--data [0,1] "*"); B=("*" "{a,b}"); train "${A[@]}" ${#B[@]} "${B[1]}"',
    "A=(1 2); i=0; ((A[i+1]+=5, ++i)); train ${A[@]} $((i++)) $((i--*2)) $((1--2)) $((--i))",
    "f() { train $A; }; A=1; A=$((A+=2))0 f; train $A",
    "i=0; case $((i++)) in 1) X=a;; 2|0) X=b;; esac; train $X $i",
    '[ 010 -eq 10 ] && A=1; [[ 010 -eq 8 ]] && B=1; O=-a; [ "$O" = -a ] && C=1; train $A $B $C',
    "[[ a = a || a = b && a = c ]] && A=1; [[ ! (a =~ b) && a = c ]] || B=1; train $A $B",
    "A=; until [[ $A == xx ]]; do A+=x; done; train $A $'a\\tb' $\"c\" ${A/x/y} ${#A} ${A,,}",
]


@needs_bash
@pytest.mark.parametrize("text", SCRIPTS)
def test_a_command_gets_the_words_that_bash_gives_it(tmp_path, text):
    write(tmp_path, "X=2\nY=$1\nreturn\nX=3\n", "common.sh")
    write(tmp_path, 'train "$@" ${D:-hidden}\n', "inner.sh")
    path = write(tmp_path, text, "run.sh")
    assert by_us(path) == by_bash(path) != []


NAMES = st.sampled_from("ABC")
SUMS = st.recursive(
    st.integers(0, 99).map(str) | st.sampled_from(["N", "$N", "${N}"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from([*"+-*<&|^", "==", "&&", "||"]), inner).map(" ".join),
        st.tuples(inner, st.sampled_from(["/ 7", "% -3", "** 2", ">> 1"])).map(" ".join),
        inner.map("( - {})".format),
    ),
    max_leaves=6,
)
EXPANSIONS = st.one_of(
    st.builds(
        str.format,
        st.sampled_from(["${{{}}}", "${{{}:-d e}}", "${{{}:+p}}", "${{{}%1*}}", "${{{}[@]}}"]),
        NAMES,
    ),
    SUMS.map("$(( {} ))".format),
)
PLAIN = st.sampled_from(["--lr", "1e-4", "a=b", "/", "\\ ", "\\\n", "\\$", ","])
QUOTED = st.lists(EXPANSIONS | PLAIN | st.sampled_from(" \n'#"), max_size=3).map(
    lambda parts: f'"{"".join(parts)}"'
)
WORDS = st.lists(EXPANSIONS | PLAIN | QUOTED | st.just("'$A \"'"), min_size=1, max_size=3).map(
    "".join
)
STATEMENTS = st.recursive(
    st.one_of(
        st.builds("{}{}{}".format, NAMES, st.sampled_from(["=", "+="]), WORDS),
        st.builds("{}{}({} {})".format, NAMES, st.sampled_from(["=", "+="]), WORDS, WORDS),
        st.builds("train {} {}".format, WORDS, WORDS),
    ),
    lambda inner: st.one_of(
        st.builds("if (( {} )); then {}\nelse {}\nfi".format, SUMS, inner, inner),
        st.builds('[ -n "${}" ] && {{ {}\n}}'.format, NAMES, inner),
        st.builds("for N in 2 3; do {}\ndone".format, inner),
        inner.map("( {} )".format),
    ),
    max_leaves=3,
)


@needs_bash
@seeded
@given(st.lists(STATEMENTS, min_size=1, max_size=5))
def test_generated_scripts_agree_with_bash(tmp_path, statements):
    text = "\n".join(["A=1; B='x  y'; C=; N=5", *statements, 'train "${A[@]}" $B "$C"'])
    path = write(tmp_path, text, "run.sh")
    assert by_us(path) == by_bash(path)


@needs_bash
def test_exotic_scripts_agree_with_bash_or_are_refused():
    counts, differences = generated_scripts.run(range(600))
    assert differences == []
    assert counts["agreed"] > 250


PIECES = [*"\"'`\\\n;|&(){}[]<>#$=! ", "$(", "${", "$((", "))", "[[ ", " ]]", "<<", "A", "1", "@"]
PIECES += ["if ", "; then ", "; fi", "for A in ", "; do ", "; done", "case ", " in ", "esac", ":-"]
PIECES += ["f() ", "f ", "eval ", "local ", "A=", "$A", "shift ", "break ", "source ", "cd ", "-"]
PIECES += ["cat <<A\n", "\nA\n", "bash ", "set ", "popd", " =~ ", "sed -i ", "export ", "*"]


@pytest.mark.filterwarnings("ignore")
@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_text_loads_or_is_refused(tmp_path, pieces):
    path = write(tmp_path, f"{''.join(pieces)}\n\npython a.py --lr 0.5 --train-iters 9", "run.sh")
    try:
        rate = load_config(path).optimizer.learning_rate
    except ConfigError as error:
        rate = 0.5 if "run.sh" in error.source else error
    assert rate == 0.5


GROWING = {
    "doubling text": "A=ab\n" + "A=$A$A\n" * 60,
    "doubling array": "A=(a)\n" + 'A+=("${A[@]}")\n' * 60,
    "replacement": "A=aaaaaaaa\n" + "A=${A//a/$A}\n" * 9,
    "endless loop": "while true; do :; done",
    "long loop": "for ((i=0; i<10**12; i++)); do A=1; done",
    "recursion": "f() { f; f; }; f",
    "eval": "A='eval $A'; eval $A",
    "sources itself": "source $0",
    "writing and sourcing": "for i in {1..200}; do : >$i/a.sh; source old/$i/a.sh; done",
    "starts itself": "bash $0",
    "substitutions": "A=" + "$(" * 5000,
    "defaults": "A=" + '"${A:-' * 5000,
    "arrays": "A=(" + "[1]=(" * 5000,
    "blocks": "{ " * 5000,
    "words": "a " * 400_000,
    "trimming": "A=" + "a" * 100_000 + "; B=${A##*b}",
}


@pytest.mark.parametrize("name", GROWING)
def test_growth_is_refused(tmp_path, name):
    path = write(tmp_path, GROWING[name] + "\npython a.py --lr 1", "run.sh")
    assert "limit" in refusal(path).problem


def test_arithmetic_that_refers_to_itself_is_refused(tmp_path):
    text = f"A='{'(' * 28}B[A]{')' * 28}'; python a.py --lr $((A)) --train-iters 9"
    assert "no whole number" in refusal(write(tmp_path, text, "run.sh")).problem


def test_endless_branching_is_refused(tmp_path):
    text = "".join(f"[ -f {index} ] && A=1\n" for index in range(2000)) + "python a.py --lr 1"
    assert "too many branches" in refusal(write(tmp_path, text, "run.sh")).problem
