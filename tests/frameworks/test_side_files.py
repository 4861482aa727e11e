"""Settings in the other files that a script's training command names."""

import pytest

from optim_factory import load_config
from tests.config.helpers import ignored, write

pytestmark = pytest.mark.filterwarnings("error")

MEGATRON = "torchrun pretrain_gpt.py --lr 0.5 --train-iters 9"
TRAINER = "tune.py --model_name_or_path m --learning_rate 0.5"
FILES = {
    "plain.json": '{"gradient_clipping": "auto", "patch": {"adaptive_clip_grad_norm": false}}',
    "own.json": '{"optimizer": {"type": "Lion", "params": {}}}',
    "clip.json": '{"gradient_clipping": 2, "patch": {"adaptive_clip_grad_norm": {"decay": 0.9}}}',
    "clip.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {gradient_clipping: 2.0}",
    "own.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: own.json}",
}


@pytest.fixture
def load(tmp_path):
    for name, text in FILES.items():
        write(tmp_path, text, name)
    return lambda text: load_config(write(tmp_path, text, "run.sh"))


@pytest.mark.parametrize("flag", ["--config rates.toml", "--config=$1"])
def test_a_file_that_may_change_the_updates_is_named(load, flag):
    with pytest.warns(UserWarning, match=r"line 1: --config \S+ is not read") as caught:
        assert load(f"python {TRAINER} {flag}").optimizer.learning_rate == 0.5
    assert len(caught) == 1


@pytest.mark.usefixtures("load")
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{MEGATRON} --deepspeed_config gone.json", "--deepspeed_config gone.json cannot be read"),
        (f"{MEGATRON} --deepspeed_config clip.json", "its own gradient_clipping"),
        (f"{MEGATRON} --mm-model clip.json", "patch.adaptive_clip_grad_norm"),
        (f"accelerate launch --config_file clip.yaml {TRAINER}", "its own gradient_clipping"),
        (f"accelerate launch --config_file own.yaml {TRAINER}", "own.json .* own optimizer"),
    ],
)
def test_a_file_that_changes_the_updates_is_refused(tmp_path, text, words):
    name = "adaptive_clip_grad_norm" if "--mm-model" in text else "deepspeed_config"
    config = ignored(name, f"line 1: .*{words}", write(tmp_path, text, "run.sh"))
    assert config.optimizer.learning_rate == 0.5


@pytest.mark.parametrize(
    "text",
    [
        f"{MEGATRON} --deepspeed_config plain.json --mm-model plain.json --cfg 0.5",
        f"{MEGATRON} --deepspeed_config clip.json --clip-grad 2.0 --mm-model gone.json",
        f'cat > a.json <<END\n{{"batch": $1}}\nEND\n{MEGATRON} --deepspeed_config a.json',
        f"accelerate launch --config_file clip.yaml {TRAINER} --max_grad_norm 2",
        f"accelerate launch --config_file gone.yaml {TRAINER}",
    ],
)
def test_a_file_that_changes_nothing_is_passed_over(load, text):
    assert load(text).optimizer.learning_rate == 0.5
