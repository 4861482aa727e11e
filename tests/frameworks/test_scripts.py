"""Launch scripts as configs."""

import pytest

from optim_factory import ConfigError, load_config
from tests.config.helpers import ignored, refusal, write

pytestmark = pytest.mark.filterwarnings("error")

TRAIN = "torchrun --nproc_per_node 8 pretrain_gpt.py --train-iters 50"
PRETRAIN = """#!/bin/bash
source /opt/toolkit/set_env.sh  # 环境
PEAK=${PEAK:-3e-4}
DATA=<Specify path>_text
STEPS=$((4000 / 2))
MODEL_ARGS="
    --lr $PEAK \\
    --train-iters ${STEPS} \\
    --bf16
"
SCHEDULE=(
    --lr-decay-style cosine  # --lr 1
    --min-lr 3e-5
)
torchrun --nnodes $(wc -l < hosts) pretrain_gpt.py $MODEL_ARGS $MOE_ARGS "${SCHEDULE[@]}" \\
    --data-path $1 $DATA "$@" \\
    2>&1 | tee logs/$(date +%F).log
[ -d "$OUT" ] && find $OUT -type f -exec chmod 640 {} \\;
"""
FLAGS = "--lr 3e-4 --train-iters 2000 --bf16 --lr-decay-style cosine --min-lr 3e-5"


@pytest.fixture
def script(tmp_path):
    return lambda text, name="run.sh": write(tmp_path, text, name)


def rate(*sources, **options):
    return load_config(*sources, **options).optimizer.learning_rate


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(("newline", "name"), [("\n", "run.sh"), ("\r\n", "run")])
def test_a_script_is_read_as_its_flags(script, encoding, newline, name):
    path = script(PRETRAIN.replace("\n", newline).encode(encoding), name)
    assert load_config(path) == load_config(FLAGS.split())


def test_the_environment_counts_as_it_does_for_a_shell(script, monkeypatch):
    monkeypatch.setenv("PEAK", "0.25")
    assert rate(script(PRETRAIN)) == 0.25


def test_an_error_names_the_line_of_the_flag(script):
    assert refusal(script(PRETRAIN.replace("3e-5", "soon"))).source.endswith("run.sh, line 13")


def test_nothing_is_run(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = f"touch a; echo >b; X=$(touch c)`touch d`; eval 'touch e'; mkdir f\n{TRAIN} --lr 0.5"
    assert rate(script(text)) == 0.5
    assert [path.name for path in tmp_path.iterdir()] == ["run.sh"]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("LR=$(cat rate.txt)", "the command `cat`"),
        ("LR=`echo 1 | bc`e-4", "the command `bc`"),
        ("LR=$1", "the argument $1"),
        ("LR=$RATE", "$RATE, which is not set"),
        ("LR=${RATE:?}", "$RATE"),
        ("LR=$((NODES * 2))e-5", "$NODES"),
        ("LR=$((1.5 * 2))", "no whole number"),
        ("LR=<your rate>", "<your rate>"),
        ("A=({1..9..2}); LR=${A[*]}", "braces"),
        ("set -- *.bin; LR=$#", "a file name pattern"),
        ("f() { LR=${2:-1}; }; f *.bin", "a file name pattern"),
        ("f() { LR=$2; }; f $(cat names) 1", "the command `cat`"),
        ("LR=$((0 && 2 ** -1))", "no whole number"),
        ("LR=1; export $(cat rates)", "the command `cat`"),
        ("N=0; for f in *.bin; do N=$((N + 1)); done; LR=$((1 + N / 9))", "a loop"),
        ("LR=1; read -r LR", "the command `read`"),
        ("declare -i LR; LR=1+1", "declare -i"),
        ("LR=1; f() { local -n R=$1; R=2; }; f LR", "local -n"),
        ("LR=1; declare -n R=A; for R in LR; do R=2; done", "declare -n"),
        ("F=(data/*.bin); LR=$((8 / ${#F[@]}))", "a file name pattern"),
        ('F=(a{1,2} 3); G=("${F[@]}"); LR=${G[1]}', "braces"),
        ("F=({01..04}); LR=0; for i in ${!F[@]}; do LR=$i; done", "a loop"),
        ("LR=1; [ \\( a = b -o b = b -o a = c \\) -a a = d ] && LR=2", "a test that is not read"),
        ("LR=1; if [ -f big ]; then LR=2; fi", "a branch"),
        ("LR=1; grep -q a b || LR=2", "a branch"),
        ("LR=1; FOUND=$(grep a b) || LR=2", "the command `grep`"),
        ("[[ a1 =~ a(.) ]]; LR=${BASH_REMATCH[1]:-2}", "=~"),
        ('case "$1" in a) LR=1;; b) LR=1;; c) LR=2;; *) exit 1;; esac', "a branch"),
        ("LR=1; [ -f a ] && X=1; if [ -f b ]; then :; elif [ -z $X ]; then LR=2; fi", "a branch"),
        ("f() { LR=1; [ -f a ] && return; LR=2; }; f", "a branch"),
        ("LR=1; for f in *.bin; do LR=$((LR + 1)); done", "a loop"),
        ("LR=1; while read line; do LR=$((LR + 1)); done < f; [ -f a ] && LR=0", "a branch"),
    ],
)
def test_a_rate_that_needs_a_run_is_asked_for(script, setup, cause):
    path = script(f"#!/bin/bash\n{setup}\n{TRAIN} --lr $LR --min-lr 0.01")
    error = refusal(path)
    assert error.source.endswith("run.sh, line 2")
    assert cause in error.problem
    assert "optimizer.learning_rate=VALUE" in error.fix
    expected = load_config(["--train-iters 50 --lr 0.5 --min-lr 0.01"])
    assert load_config(path, overrides=["optimizer.learning_rate=0.5"]) == expected
    assert load_config(path, {"optimizer": {"learning_rate": 0.5}}) == expected
    assert load_config(path, ["--lr", "0.5"]) == expected


def test_a_toolkits_own_script_is_passed_over(script, tmp_path):
    (tmp_path / "Ascend").mkdir()
    script("exit 1", "Ascend/set_env.sh")
    assert rate(script(f"source {tmp_path}/Ascend/set_env.sh\n{TRAIN} --lr 0.5")) == 0.5


def test_a_flag_that_only_one_branch_passes_is_asked_for(script):
    path = script(f'if [ "$1" = a ]; then A="--adam-beta2 0.9"; fi\n{TRAIN} --lr 0.5 $A')
    assert refusal(path).key == "adam_beta2"
    assert load_config(path, overrides=["optimizer.betas=[0.9,0.5]"]).optimizer.betas == (0.9, 0.5)


@pytest.mark.parametrize(
    "text",
    [
        'if [ -z "$A" ]; then exit 1; fi\n[ $# -lt 2 ] && exit 1\n: ${B:?}\nTRAIN --lr 0.5',
        'if [ -z "$LR" ]; then LR=0.5; fi; TRAIN --lr $LR',
        "if [ -d ckpt ]; then A='--load ckpt'; else A=--finetune; fi; TRAIN $A --lr 0.5",
        'if [ "$RANK_ID" = 0 ]; then TRAIN --lr 0.5 | tee log; else TRAIN --lr 0.5; fi',
        "while true; do TRAIN --lr 0.5 && break; N=$((N + 1)); done",
        'main() { nohup TRAIN --lr=0.5 > log 2>&1 & }; main "$@"',
        'CMD="TRAIN --lr 0.5"; echo $CMD --lr 1; srun -l --output=$DIR/%j.log sh -c "$CMD"',
        "python prepare.py --seed 1; TRAIN --lr 0.5; python evaluate.py config.yaml",
        "python -m torch.distributed.launch --nnodes 1 pretrain.py --train-iters 9 --lr 0.5",
        "swift export; A=1 \\\nswift sft --learning_rate 0.5 --system 'a --learning_rate 1'",
        "accelerate launch --config_file a.yaml a.py --learning_rate 0.5 --model_name_or_path m",
        'sbatch -p big --wrap "TRAIN --lr 0.5"',
        'C="TRAIN --lr 0.5"; sbatch <<END\n#SBATCH -N 2\nsrun \\\n bash -x -c "$C" > \\$J\nEND',
        "if [ -f a ]; then exec TRAIN --lr 0.5; else exec TRAIN --lr 0.5; fi; TRAIN --lr 1",
        "set -euxo pipefail; trap 'rm -f a' EXIT; shopt -s nullglob; TRAIN --lr 0.5; alias a=b",
        "(shopt -s nocasematch); trap 'echo failed; exit 1' ERR; TRAIN --lr 0.5",
        'eval "$(conda shell.bash hook)"; TRAIN --lr ${LR:-0.5}',
        "export $(cat .env); source cluster_env.sh; LR=0.5; TRAIN --lr $LR --data-path $DATA",
    ],
)
def test_the_training_command_is_found(script, text):
    assert rate(script(text.replace("TRAIN", TRAIN))) == 0.5


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("TRAIN --lr 1\nTRAIN --lr 2", "which training command"),
        ("for LR in 1 2; do TRAIN --lr $LR; done", "which time"),
        ("declare -n R; R=LR; TRAIN --lr 1", "a reference to a variable"),
        ("swift infer --model m --seed 1", "no command with optimizer settings"),
        ("A='1\nTRAIN --lr 1", "no closing '"),
        ("python train.py none.yaml", "none.yaml, which is not found"),
        ("python train.py --config $1.yaml", "the argument $1"),
        ("llamafactory-cli train $1", "the argument $1"),
        ("sed -i s/1/2/ a.yaml; python train.py a.yaml", "writes a.yaml"),
        ("sed -Ei.bak s/1/2/ $(dirname $0)/a.yaml b; python train.py ./a.yaml", "writes ./a.yaml"),
        ("{ echo a; echo b; } > a.yaml; python train.py a.yaml", "writes a.yaml"),
        ("cp other/a.yaml .; python train.py a.yaml", "writes a.yaml"),
        ("cat >> a.yaml <<END\nseed: 1\nEND\npython train.py a.yaml", "writes a.yaml"),
        ("python -m rl.main actor.optim.lr=1e-6", "a config that the program composes"),
    ],
)
def test_a_script_without_one_reading_is_refused(script, text, problem):
    script("optimizer: {learning_rate: 1}", "a.yaml")
    assert problem in refusal(script(text.replace("TRAIN", TRAIN))).problem


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("TRAIN --lr 0.5 $OPTIM_ARGS", "OPTIM_ARGS", r"line 1: .*\$OPTIM_ARGS"),
        ('LR=0.5; eval "$(python rates.py)"\nTRAIN --lr $LR', "eval", "the command `python`"),
        ("let {A,B}=7\nTRAIN --lr 0.5", "let", "this use of `let` is not read"),
        ("shopt -s nocasematch\nTRAIN --lr 0.5", "shopt", "line 1: `shopt -s nocasematch` is not"),
        ("A=$((1 / 0)); LR=1\nTRAIN --lr 0.5", "skipped_commands", "may make bash skip"),
        ("TRAIN --lr 0.5 $(cat flags)", "cat", "more flags from the command `cat`"),
        ("TRAIN --lr 0.5 --swiglu $(cat flags)", "cat", "more flags from the command `cat`"),
        ("TRAIN --lr 0.5 --swiglu $OPTIM", "OPTIM", r"more flags from \$OPTIM"),
        ("TRAIN --lr 0.5 --$NAME 1", "NAME", "a flag's name depends on"),
        ("source rates.sh\nTRAIN --lr ${LR:-0.5}", "rates.sh", "rates.sh is not found"),
        ("TRAIN --lr 0.5 \\\n # --seed 1 \\\n --lr 1", "lr", "line 3: --lr starts a new command"),
        ("TRAIN --lr 0.5 \\ \n --lr 1", "lr", "line 2: --lr starts a new command"),
        ('A="--lr 0.5\n # --lr 1\n --bf16"; TRAIN $A', "lr", "taken for a comment"),
        ("bash inner.sh --lr 0.5 --lr-warmup-iters 9", "inner.sh", "is not found, so only"),
    ],
)
def test_flags_that_are_not_read_are_refused(script, text, name, words):
    config = ignored(name, words, script(text.replace("TRAIN", TRAIN)))
    assert config.optimizer.learning_rate == 0.5


def test_a_commands_output_after_a_flag_is_an_error_only_where_it_may_matter(script):
    assert "depends on the command" in refusal(script(f"{TRAIN} --bf16 $(cat flags)")).problem
    assert rate(script(f"{TRAIN} --lr 0.5 --data-path $(cat paths)")) == 0.5


def test_a_flag_beside_a_file_in_our_format_is_refused(script):
    script("hyperparams: {optimizer: {learning_rate: 0.5}}", "a.yaml")
    config = ignored("lr", "--lr is not read beside", script("python train.py a.yaml --lr 1"))
    assert config.optimizer.learning_rate == 0.5


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("source paths.sh\nTRAIN --lr 0.5 --save $OUT", "paths.sh is not found"),
        ("source $1.sh\nTRAIN --lr 0.5", r"the sourced file depends on the argument \$1"),
        ("source run.env\nTRAIN --lr ${LR:-0.5}", r"line 1: \$LR may be set by run.env"),
        ("python train.py --lr 0.5 --weight-decay 0 --epochs 9", "nothing shows that its program"),
        ("TRAIN --lr 0.5\nfi", "line 2: not valid shell"),
    ],
)
def test_what_may_be_missing_is_named(script, text, warning):
    with pytest.warns(UserWarning, match=warning):
        assert rate(script(text.replace("TRAIN", TRAIN))) == 0.5


@pytest.mark.parametrize(
    ("config", "command"),
    [
        ("training: {lr: 1.0, train_iters: 7}", "torchrun trainer.py $C --training.lr 0.5"),
        ("{model_name_or_path: m, max_steps: 7}", "llamafactory-cli train $C learning_rate=0.5"),
        ("{learning_rate: 1.0, max_steps: 7}", "swift sft --config $C --learning_rate 0.5"),
    ],
)
def test_flags_go_over_the_file_that_a_script_passes(script, tmp_path, config, command):
    (tmp_path / "examples").mkdir()
    script(config, "examples/run.yaml")
    loaded = load_config(script(f"C=examples/run.yaml\n{command}", "examples/run.sh"))
    assert (loaded.optimizer.learning_rate, loaded.scheduler.num_training_steps) == (0.5, 7)


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [("a.toml", "[optimizer]\nlr = 1\n", "TOML"), ("a.py", "lr = dict(a=1)\n", "Python")],
)
def test_other_types_of_file_are_named(script, name, text, kind):
    assert refusal(script(text, name)).problem == f"{kind} files are not read"


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN} --lr 1\n--token=$TOKEN --weight-decay 1",
        f"source $TOKEN\n{TRAIN} --lr 1",
        f"{TRAIN} --lr 1 $($TOKEN)",
        f"{TRAIN} --lr 1 $((TOKEN + 1))",
        f"{TRAIN} --lr 1 $((1 + + / $TOKEN))",
        f'FLAGS="--lr 1 # --token $TOKEN"\n{TRAIN} $FLAGS',
    ],
)
def test_a_message_shows_no_value_from_the_environment(tmp_path, monkeypatch, line):
    monkeypatch.setenv("TOKEN", "hush_hush")
    with pytest.raises((ConfigError, UserWarning), match="line") as caught:
        load_config(write(tmp_path, line, "run.sh"))
    assert "hush" not in str(caught.value)


def test_a_placeholder_for_a_path_hides_no_flags(tmp_path):
    load_config(write(tmp_path, f"{TRAIN} --lr 1 --data-path 0.5 <PATH TO DATA>", "run.sh"))
    error = refusal(write(tmp_path, f"{TRAIN} --lr 1 <other args>", "run.sh"))
    assert "more flags from <other args>" in error.problem


def test_megatrons_yaml_file_takes_the_place_of_all_flags(tmp_path):
    write(tmp_path, "lr: 0.5\nmin_lr: 0\ntrain_iters: 9")
    config = load_config(write(tmp_path, f"{TRAIN} --lr 1 --yaml-cfg run.yaml", "run.sh"))
    assert (config.optimizer.learning_rate, config.scheduler.num_training_steps) == (0.5, 9)


@pytest.mark.parametrize(
    "text",
    [
        "set -a; LR=0.5; set +a; bash job.slurm",
        "export LR=0.5; sbatch -N 2 -p big -A team -t 30 job.slurm",
        "LR=2; sbatch --export=ALL,LR=0.5 job.slurm",
        "export LR=0.5; sbatch --export LR job.slurm",
        "docker run --env=LR=0.5 image bash job.slurm",
        "export LR=0.5; srun --task-prolog hook.sh ./job.slurm",
        "export LR=0.5; cd /on/the/cluster; bash job.slurm",
        "export LR=0.5; pushd old; popd; cd old; cd -; bash job.slurm",
    ],
)
def test_an_inner_script_gets_its_variables(script, tmp_path, text):
    (tmp_path / "old").mkdir()
    script(f"{TRAIN} --lr 3", "old/job.slurm")
    script(f"{TRAIN} --lr ${{LR:-1}}", "job.slurm")
    assert rate(script(text)) == 0.5


def test_slurm_passes_only_the_variables_that_it_is_told_to(script):
    script(f"{TRAIN} --lr ${{LR:-0.5}}", "job.sh")
    assert rate(script("export LR=1 A=1; sbatch --export=A job.sh")) == 0.5


def test_an_inner_script_that_is_edited_first_is_refused(script):
    script(f"{TRAIN} --lr 0.5", "job.sh")
    outer = script("sed -i s/0.5/1/ job.sh\nbash job.sh")
    assert ignored("job.sh", "line 1: this changes job.sh", outer).optimizer.learning_rate == 0.5


def test_a_config_that_a_here_document_writes_is_read(script):
    script("training: {lr: 1.0}", "a.yaml")
    text = "R=0.5\ncat > a.yaml <<END\ntraining:\n  lr: $R\nEND\npython train.py a.yaml\n: > a.yaml"
    assert rate(script(text)) == 0.5


@pytest.mark.parametrize("command", ["swift sft --model m", "swift sft a.yaml"])
def test_a_deepspeed_file_is_read_as_the_script_leaves_it(script, command):
    script("learning_rate: 0.5", "a.yaml")
    script('{"gradient_clipping": 9}', "ds.json")
    text = 'cat <<END > ds.json\n{\n  "gradient_clipping": 0.25\n}\nEND\n'
    command += " --deepspeed ds.json"
    assert load_config(script(text + command)).optimizer.max_grad_norm == 0.25
    edited = script(f"sed s/A/1/ template > ds.json\n{command}")
    assert ignored("deepspeed", "what the script writes", edited).optimizer.max_grad_norm == 1


def test_a_named_dialect_vouches_for_an_unknown_program(script):
    assert rate(script("python train.py --lr 0.5"), dialect="mindspeed") == 0.5
