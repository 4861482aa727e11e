"""A batch that grows, against a loop that counts samples as Megatron's does."""

import pytest

from optim_factory import load_config
from tests.config.helpers import close, rates_of, refusal
from tests.frameworks.test_mindspeed import FIRST, LOW, PEAK, megatron

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RATES = f"--lr {PEAK} --min-lr {LOW} --lr-warmup-init {FIRST}"
RAMP = "--rampup-batch-size 4 4 100 --global-batch-size 16"
STEPS = "--step-batch-size-schedule 0:4,1K:8,0.003M:16 --seq-length 10"


def ramped(total):
    """The samples seen before each update."""
    seen = [0]
    while seen[-1] <= min(100, total):
        seen.append(seen[-1] + 4 + 4 * int(seen[-1] / (100 / 3)))
    return seen[:-1] + list(range(seen[-1], total - 15, 16))


def stepped(total):
    seen = [0]
    while seen[-1] < total:
        seen.append(seen[-1] + (4 if seen[-1] < 100 else 8 if seen[-1] < 300 else 16))
    return seen[:-1]


@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(("flags", "loop"), [(RAMP, ramped), (STEPS, stepped)])
@pytest.mark.parametrize(("total", "warmup", "end"), [(645, 70, 0), (640, 0, 500), (60, 450, 900)])
def test_the_rate_at_every_update(style, flags, loop, total, warmup, end):
    lengths = f"--train-samples {total} --lr-warmup-samples {warmup}"
    lengths += f" --lr-decay-samples {end}" if end else ""
    config = load_config(f"{RATES} --lr-decay-style {style} {flags} {lengths}".split())
    expected = [megatron(style, seen, warmup, end or total) for seen in loop(total)]
    assert config.scheduler.num_training_steps == len(expected)
    assert rates_of(config, len(expected)) == close(expected)


def test_a_yaml_config_has_a_list_and_its_precision_in_a_section():
    flags = {"lr": 0.5, "global_batch_size": 16, "train_samples": 640}
    config = load_config(
        flags | {"rampup_batch_size": [8, 8, 20], "model_parallel": {"bf16": True}}
    )
    assert config.scheduler.batch_sizes == [[0, 8], [3, 16]]
    assert config.optimizer.precision == "master"


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--rampup-batch-size 4 4 100", "rampup_batch_size"),
        ("--rampup-batch-size 4 100 --global-batch-size 16", "rampup_batch_size"),
        ("--rampup-batch-size 4 0 100 --global-batch-size 16", "rampup_batch_size"),
        ("--rampup-batch-size 4 5 100 --global-batch-size 16", "rampup_batch_size"),
        ("--step-batch-size-schedule 0:4", "step_batch_size_schedule"),
        ("--step-batch-size-schedule 1K:4 --seq-length 10", "step_batch_size_schedule"),
        ("--step-batch-size-schedule 0:4 big --seq-length 10", "step_batch_size_schedule"),
        (f"{RAMP} --lr-decay-style inverse-square-root", "lr_decay_style"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(flags, key):
    error = refusal(f"--lr 0.5 --train-samples 640 {flags}".split())
    assert f"--{key.replace('_', '-')} = " in str(error)


@pytest.mark.parametrize("sizes", [[[1, 8]], [[0, 0]], [[0]], [[0, 8], [0, 16]]])
def test_bad_sizes_are_refused(sizes):
    section = {"scheduler_type": "growing_batch", "batch_sizes": sizes}
    assert refusal({"scheduler": section}).key == "scheduler.batch_sizes"


def test_a_ramp_under_ms_swift_ends_at_its_default_batch_size():
    flags = {"train_samples": 640, "rampup_batch_size": [8, 8, 20]}
    assert load_config(flags, dialect="swift_megatron").scheduler.batch_sizes == [[0, 8], [3, 16]]
