"""Megatron's flags, against its formulas. It counts samples, and the batch size cancels."""

import argparse
import math

import pytest
import torch
from torch import nn

from optim_factory import (
    AdamWConfig,
    EmaAdamWConfig,
    build_optimizer,
    build_scheduler,
    explain,
    load_config,
)
from tests.config.helpers import close, rates_of, refusal, wave, write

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
    ("--lr-warmup-fraction 0.51 --lr-decay-iters 99", 50.49, 99),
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


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("flags", "warmup", "end"),
    [
        ("--lr-warmup-samples 70 --lr-decay-samples 500", 70 / 16, 500 / 16),
        ("--lr-warmup-fraction 0.1", 64.5 / 16, 645 / 16),
    ],
)
def test_samples_need_not_fill_whole_updates(style, flags, warmup, end):
    common = COMMON.replace(f"iters {T}", "samples 645 --global-batch-size 16")
    in_samples = style.replace(f"iters {TAIL}", f"samples {TAIL * 16}")
    config = load_config(f"{common} --lr-decay-style {in_samples} {flags}".split())
    assert config.scheduler.num_training_steps == T
    assert rates_of(config, T) == close(megatron(style, t, warmup, end) for t in range(T))


def gpt():
    layer = {"linear_fc1": nn.Linear(4, 8), "q_layernorm": nn.LayerNorm(4), "norm": nn.LayerNorm(4)}
    tables = {"word_embeddings": nn.Embedding(9, 4), "position_embeddings": nn.Embedding(5, 4)}
    return nn.ModuleDict(tables | {"layer": nn.ModuleDict(layer), "output_layer": nn.Linear(4, 9)})


def followed(flags, key):
    """By parameter, the value of its group's key at each update."""
    config = load_config(f"{COMMON} {flags}".split())
    optimizer = build_optimizer(gpt(), config)
    scheduler, values = build_scheduler(optimizer, config), {}
    for _ in range(T):
        for group in optimizer.param_groups:
            for name in group["param_names"]:
                values.setdefault(name, []).append(group[key])
            for param in group["params"]:
                param.grad = torch.zeros_like(param)
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize(("flag", "low"), [("--decoupled-min-lr 0.02", 0.02), ("", LOW)])
def test_the_embedding_and_the_output_layer_have_a_curve_of_their_own(flag, low):
    rates = followed(f"--lr-warmup-iters 5 --decoupled-lr 0.5 {flag}", "lr")
    rise = [FIRST + (0.5 - FIRST) * t / 5 for t in range(5)]
    own = rise + [low + (0.5 - low) * (T - t) / (T - 5) for t in range(5, T)]
    assert rates["word_embeddings.weight"] == rates["output_layer.weight"] == close(own)
    for name in ("position_embeddings.weight", "layer.linear_fc1.weight"):
        assert rates[name] == close(megatron("linear", t, 5, T) for t in range(T))


@pytest.mark.parametrize(
    ("style", "rise"), [("linear", lambda x: x), ("cosine", lambda x: 1 - wave(x))]
)
def test_the_decay_ramp_leaves_vectors_undecayed(style, rise):
    ends = "--weight-decay 0 --start-weight-decay 0 --end-weight-decay 0.4"
    decays = followed(f"--weight-decay-incr-style {style} {ends}", "weight_decay")
    assert decays["layer.linear_fc1.weight"] == close(0.4 * rise(t / T) for t in range(T))
    assert decays["layer.linear_fc1.bias"] == [0] * T


def test_decay_on_the_query_and_key_norms():
    params = explain(gpt(), ["--lr", "1", "--apply-wd-to-qk-layernorm"]).params
    decays = [params[f"layer.{name}.weight"].weight_decay for name in ("q_layernorm", "norm")]
    assert decays == [0.01, 0]


def test_muon_steps_as_megatrons_does():
    model = gpt().double()
    flags = "--optimizer muon --muon-extra-scale-factor 0.3 --muon-num-ns-steps 6 --clip-grad 0"
    config = load_config(f"--lr 0.1 {flags}".split(), overrides=["optimizer.ns_dtype=float64"])
    optimizer, weight = build_optimizer(model, config), model.layer.linear_fc1.weight
    expected, mean = weight.detach().clone(), 0
    quintic = [(4.0848, -6.8946, 2.927), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037)]
    quintic += [(2.8769, -3.1427, 1.2046), (2.8366, -3.0525, 1.2012), quintic[0]]
    for _ in range(2):
        weight.grad = torch.randn_like(weight)
        mean = 0.9 * mean + 0.1 * weight.grad
        u, values, v = torch.linalg.svd(mean / mean.norm(), full_matrices=False)
        for a, b, c in quintic:
            values = a * values + b * values**3 + c * values**5
        expected = expected * (1 - 0.1 * 0.01) - 0.1 * 0.3 * 8**0.5 * (u * values) @ v
        optimizer.step()
    torch.testing.assert_close(weight.detach(), expected, atol=1e-5, rtol=0)


def test_a_test_cases_mapping_is_read_as_its_flags(tmp_path):
    text = "MODEL_ARGS:\n  --lr: 0.5\n  --bf16: true\n  --load: ${PATH}\n  --min-lr: "
    flags = ["--lr", "0.5", "--bf16", "--min-lr", "0.1"]
    assert load_config(write(tmp_path, f"{text}0.1")) == load_config(flags)
    assert "line 5: MODEL_ARGS.--min-lr = 1" in str(refusal(write(tmp_path, f"{text}1")))


MM = ["--mm-model", "model.json", "--lr", "0.5", "--weight-decay", "0.1"]


def test_mindspeed_mm_decays_all_that_it_is_not_told_to_spare():
    assert {param.weight_decay for param in explain(gpt(), MM).params.values()} == {0.1}
    flags = "--weight-decay-exclude-modules NORM bias --lr-scale-modules Output --lr-mult 4"
    section = {"lr": 0.5, "weight_decay": 0.1, "lr_mult": 4, "lr_scale_modules": ["Output"]}
    section["weight_decay_exclude_modules"] = ["NORM", "bias"]
    config = load_config([*MM, *flags.split()])
    assert config == load_config({"gpt_args": section}, dialect="mindspeed")
    for name, param in explain(gpt(), config).params.items():
        assert param.weight_decay == (0 if "norm" in name or "bias" in name else 0.1)
        assert param.lr == (2 if "output" in name else 0.5)


def test_mindspeed_mm_has_its_own_muon():
    muon = load_config([*MM, "--optimizer", "muon", "--ns-steps", "3"]).optimizer
    assert (muon.momentum, muon.nesterov, muon.matched_adamw_rms) == (0.95, True, 0.2)
    assert (muon.ns_coefficients, muon.ns_steps) == ("jordan", 3)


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
        ("--optimizer soap", "optimizer"),
        ("--optimizer muon --muon-scale-mode unit_rms_norm", "muon_scale_mode"),
        ("--optimizer-selection fused_lion", "optimizer_selection"),
        ("--train-samples 1000", "train_samples"),
        ("--decoupled-lr 1e-3 --min-lr 0.01", "min_lr"),
        ("--rampup-batch-size 8 8 100", "rampup_batch_size"),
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
    assert f"--{key.replace('_', '-')}" in str(error)
