"""Megatron's flags, against its formulas. It counts samples, and the batch size cancels."""

import argparse
import math

import pytest

from optim_factory import AdamWConfig, EmaAdamWConfig, load_config
from tests.config.helpers import close, rates_of, refusal, wave

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PEAK, LOW, FIRST, T, TAIL = 0.01, 0.003, 0.001, 40, 8
COMMON = f"--lr {PEAK} --min-lr {LOW} --lr-warmup-init {FIRST} --train-iters {T}"
WSD = f"WSD --lr-wsd-decay-iters {TAIL}"
STYLES = {
    "constant": None,
    "inverse-square-root": None,
    "linear": lambda p: 1 - p,
    "cosine": wave,
    WSD: lambda p: 2 ** (1 - p) - 1,
    f"{WSD} --lr-wsd-decay-style linear": lambda p: 1 - p,
    f"{WSD} --lr-wsd-decay-style cosine": wave,
    f"{WSD} --lr-wsd-decay-style minus_sqrt": lambda p: 1 - math.sqrt(p),
}
# The flags, and the warm-up and the end of the decay that they mean, in updates.
LENGTHS = [
    ("--global-batch-size 1", 0, T),
    ("--lr-warmup-iters 5 --global-batch-size 16", 5, T),
    ("--lr-warmup-fraction 0.11", 4.4, T),
    ("--lr-warmup-fraction 0.1 --lr-decay-iters 30", 3, 30),
    ("--lr-warmup-fraction 0.11 --lr-decay-iters 25", 2.75, 25),
    ("--lr-warmup-iters 5 --lr-decay-iters 90", 5, 90),
]


def megatron(style, seen, warmup, end):
    if warmup and seen <= warmup:
        return FIRST + (PEAK - FIRST) * seen / warmup
    if style == "constant":
        return PEAK
    if seen > end:
        return LOW
    if style == "inverse-square-root":
        return max(LOW, PEAK * math.sqrt(max(warmup, 1) / max(seen, 1)))
    start = end - TAIL if style.startswith("WSD") else warmup
    return LOW + (PEAK - LOW) * STYLES[style](max(0, seen - start) / (end - start))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("flags", "warmup", "end"), LENGTHS)
def test_the_rate_at_every_update(style, flags, warmup, end):
    argv = f"{COMMON} --lr-decay-style {style} {flags}".split()
    expected = (megatron(style, t, warmup, end) for t in range(T + 1))
    assert rates_of(load_config(argv), T + 1) == close(expected)


def test_a_launch_script_as_words_as_lines_and_as_a_namespace():
    script = """torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 4 --sequence-parallel \\
        --data-path 0.5 a 0.5 b --eval-iters 10 --no-load-optim --use-distributed-optimizer \\
        --lr 1 --lr=3e-4 --weight-decay 1e-1 --clip-grad 0.5 --adam-beta2 0.95 \\
        --optimizer-selection fused_ema_adamw --ema-decay 0.99 --bf16 --reuse-fp32-param"""
    keys = {"weight_decay": 0.1, "ema_decay": 0.99}
    expected = EmaAdamWConfig(
        **keys,
        learning_rate=3e-4,
        max_grad_norm=0.5,
        betas=(0.9, 0.95),
        no_decay_1d=True,
        precision="master",
    )
    flags = {"lr": 3e-4, "clip_grad": 0.5, "adam_beta2": 0.95, "optimizer": "adam", "bf16": True}
    others = {"optimizer_selection": "fused_ema_adamw", "train_samples": None, "dtype": object()}
    for source in (
        script.split(),
        script.splitlines(),
        argparse.Namespace(**keys, **flags, **others),
    ):
        assert load_config(source).optimizer == expected


def test_the_defaults():
    config = load_config(["--lr", "0.5"])
    assert config.optimizer == AdamWConfig(
        learning_rate=0.5, betas=(0.9, 0.999), weight_decay=0.01, no_decay_1d=True
    )
    assert (config.scheduler.scheduler_type, config.seed) == ("linear", 1234)


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--optimizer muon", "optimizer"),
        ("--optimizer-selection fused_lion", "optimizer_selection"),
        ("--train-samples 1000", "train_samples"),
        ("--decoupled-lr 1e-3", "decoupled_lr"),
        ("--weight-decay-incr-style cosine", "weight_decay_incr_style"),
        ("--fp16 --reuse-fp32-param", "reuse_fp32_param"),
        ("--lr-decay-style inverse-square-root --global-batch-size 16", "lr_decay_style"),
        ("--min-lr 1", "min_lr"),
        ("--lr-decay-style WSD", "lr_wsd_decay_iters"),
        ("--lr-warmup-iters 5 --lr-warmup-fraction 0.1", "lr_warmup_fraction"),
        ("--weight-decay --seed 1", "weight_decay"),
    ],
)
def test_what_we_cannot_follow_is_refused_by_name(flags, key):
    error = refusal(f"--lr 0.1 {flags}".split())
    assert (error.source, error.key) == ("command line", key)
