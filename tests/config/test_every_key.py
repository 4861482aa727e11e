"""Each accepted key changes the result. The keys come from the dataclasses, so a new one that has
no case here fails."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import typing

import pytest
import torch
from torch import nn

from optim_factory import CheckpointError, ConfigError, build_optimizer, build_scheduler
from optim_factory.config.values import field_types
from optim_factory.registry import OPTIMIZERS, SCHEDULERS
from tests.config.helpers import evaluate, run, sgd
from tests.optimizer.support import DECOUPLED, RULES, train, wide_net

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPPOSITE = object()
"""For a flag: the one that is not its default."""


def case(value, **context):
    """A value for a key, and the settings under which it has an effect."""
    return value, context


def item_case(key, item, edit):
    """The case of a key inside the items of the list `key`."""
    return case([{**item, **edit}], **{key: [item]})


GROUP = {"name": "top", "include": ["head"], "lr": 0.5}
BOTH = {"name": "both", "include": ["blocks"], "lr": 0.5}
SCALE = {"match": "head", "scale": 3}
SPLIT = {"match": r"blocks\.0\.weight", "parts": 2}
ACTION = {"action_expert_learning_rate": 0.5}

OPTIMIZER_CASES = {
    "learning_rate": case(0.5),
    "max_grad_norm": case(100.0),
    "enable_grad_clip": case(False),
    "skip_nonfinite": case(False),
    "lr_groups": case([GROUP]),
    "lr_groups.name": item_case("lr_groups", GROUP, {"name": "other"}),
    "lr_groups.lr": item_case("lr_groups", GROUP, {"lr": 0.25}),
    "lr_groups.include": item_case("lr_groups", GROUP, {"include": ["embed"]}),
    "lr_groups.include_1d": item_case("lr_groups", GROUP, {"include_1d": True}),
    "lr_groups.weight_decay": item_case("lr_groups", GROUP, {"weight_decay": 0.5}),
    "lr_groups.fail_on_empty": item_case(
        "lr_groups", {**GROUP, "include": ["absent"]}, {"fail_on_empty": False}
    ),
    "lr_groups.match": item_case("lr_groups", BOTH, {"match": ["blocks.0"]}),
    "lr_groups.roles": item_case("lr_groups", BOTH, {"roles": ["vector"]}),
    "lr_groups.lr_scale": item_case("lr_groups", {**GROUP, "lr": None}, {"lr_scale": 3}),
    "lr_groups.adamw_lr": item_case("lr_groups", GROUP, {"adamw_lr": 0.25}),
    "lr_groups.start_step": item_case("lr_groups", GROUP, {"start_step": 1}),
    "lr_groups.stop_step": item_case("lr_groups", GROUP, {"stop_step": 1}),
    "lr_groups.scheduler": item_case("lr_groups", GROUP, {"scheduler": {"peak_scale": 2}}),
    "lr_groups.settings": item_case("lr_groups", GROUP, {"settings": {"eps": 0.1}}),
    "lion lr_groups.settings": item_case("lr_groups", GROUP, {"settings": {"betas": [0, 0]}}),
    "sgd lr_groups.settings": item_case("lr_groups", GROUP, {"settings": {"momentum": 0.5}}),
    "adafactor lr_groups.settings": item_case("lr_groups", GROUP, {"settings": {"d": 100}}),
    "lr_scaling_plan": case([SCALE]),
    "lr_scaling_plan.match": item_case("lr_scaling_plan", SCALE, {"match": "embed"}),
    "lr_scaling_plan.scale": item_case("lr_scaling_plan", SCALE, {"scale": 2}),
    "lr_scaling_plan.fail_on_empty": item_case(
        "lr_scaling_plan", {"match": "absent"}, {"fail_on_empty": False}
    ),
    "layer_decay": case(0.5),
    "no_decay_params": case(["head"]),
    "no_decay_modules": case(["LayerNorm"]),
    "no_decay_1d": case(True),
    "no_decay_norms_and_biases": case(True),
    "no_decay_fail_on_empty": case(False, no_decay_params=["absent"]),
    "action_expert_learning_rate": case(0.5),
    "action_lr_keywords": case(["head"], **ACTION),
    "train_action_expert_only": case(True, **ACTION),
    "precision": case("master"),
    "resume_settings": case("checkpoint"),
    "max_consecutive_skips": case(1),
    "cautious_weight_decay": case(True),
    "local_params": case(["absent"]),  # tests/stacks shows what it does among ranks.
    "state_dtype": case("int8"),
    "lr_groups.state_dtype": item_case("lr_groups", GROUP, {"state_dtype": "int8"}),
    "clip_scope": case("algorithm"),
    "skip_spikes": case({"window": 4}),
    "skip_spikes.window": case({"window": 4}, skip_spikes={}),
    "skip_spikes.sigma": case({"window": 4, "sigma": 1e9}, skip_spikes={"window": 4}),
    "weight_average": case({"decay": 0.1}),
    "weight_average.decay": case({"decay": 0.1}, weight_average={}),
    "weight_average.warmup": case({"warmup": False}, weight_average={}),
    "lr_groups.weight_average": case(
        [{**GROUP, "weight_average": False}], lr_groups=[GROUP], weight_average={}
    ),
    "track_stats": case(True),
    "unique_group_names": case(True, no_decay_1d=True),
    "resume_partial": case(True),
    "step_in_backward": case(True),
    "offload_state": case(True),
    "compile": case(True),
    "stack_order": case(["absent"], layer_decay=0.5),  # tests/plan has models with several.
    "width": case({"base": 1, "model": 4}),
    "width.base": case({"base": 2, "model": 4}, width={"base": 1, "model": 4}),
    "width.model": case({"base": 1, "model": 9}, width={"base": 1, "model": 4}),
    "beta2_decay": case(-0.1),
    "d": case(100.0),
    "adafactor eps": case([0.1, 1.0]),
    "scale_parameter": case(False),
    "relative_step": case(False, learning_rate=0.9),
    "normuon_beta2": case(0.1),
    "weight_decay": case(0.5),
    "betas": case([0.5, 0.6]),
    "eps": case(0.1),
    "momentum": case(0.5),
    "nesterov": case(OPPOSITE, momentum=0.5),
    "ema_decay": case(0.1),
    "bias_correction": case(OPPOSITE),
    "max_weight_norm": case(0.01),
    "fused": case(False),
    "foreach": case(True, fused=False),
    "ns_kernel": case("cpu", ns_kernel="portable"),
    "ns_steps": case(3),
    "ns_backend": case("direct", ns_kernel="portable"),
    "ns_coefficients": case("jordan"),
    "ns_dtype": case("bfloat16"),
    "update_scale": case("original"),
    "matched_adamw_rms": case(0.4),
    "muon_include": case(["head"]),
    "muon_exclude": case([r"blocks\.0"]),
    "splits": case([SPLIT]),
    "splits.match": item_case("splits", SPLIT, {"match": r"blocks\.1\.weight"}),
    "splits.parts": item_case("splits", SPLIT, {"parts": 3}),
    "splits.sizes": item_case("splits", SPLIT, {"parts": None, "sizes": [2, 4]}),
    "splits.per_head": item_case("splits", SPLIT, {"per_head": True}),
    "muon_lr": case(0.5),
    "muon_weight_decay": case(0.5),
    "adamw_lr": case(0.5),
    "adamw_weight_decay": case(0.5),
    "adamw_betas": case([0.5, 0.6]),
    "adamw_eps": case(0.1),
}

WARM = {"num_warmup_steps": 4}
PATIENT = {"patience": 1}
SCHEDULER_CASES = {
    "num_warmup_steps": case(4),
    "num_training_steps": case(30),
    "warmup_ratio": case(0.2),
    "warmup_rounding": case("down", warmup_ratio=0.11),
    "warmup_shape": case("cosine", **WARM),
    "deepspeed_warmup warmup_shape": case("linear", **WARM),
    "lr_start": case(0.0, **WARM),
    "batch_sizes": case([[0, 1], [5, 2]]),
    "deepspeed_warmup lr_start": case(0.5, **WARM),
    "peak_scale": case(0.5),
    "min_lr": case(0.5),
    "min_lr_ratio": case(0.5),
    "decay_end_step": case(20),
    "step_size": case(5),
    "gamma": case(0.5, step_size=5),
    "num_cycles": case(3),
    "clip_at_min_lr": case(True, min_lr=0.5),
    "power": case(2),
    "timescale": case(7),
    "first_cycle_steps": case(7),
    "cycle_steps": case(7),
    "num_decay_steps": case(7),
    "num_stable_steps": case(7),
    "decay_ratio": case(0.5),
    "ramps": case({"momentum": [[0, 0.1], [10, 0.9]]}),
    "hold_on_skip": case(True),
    "stable_ratio": case(0.5),
    "decay_shape": case("linear"),
    "mode": case("max"),
    "factor": case(0.5),
    "patience": case(1),
    "threshold": case(0.5, **PATIENT),
    "threshold_mode": case("abs", threshold=0.5, **PATIENT),
    "cooldown": case(3, **PATIENT),
    "eps": case(0.5, **PATIENT),
}


def keys_of(cls):
    """Each key, and each key of the items of a list of sections."""
    for key, hint in field_types(cls).items():
        yield key
        if key == "scheduler":  # A group's has the keys of the run's, which have their own cases.
            continue
        for inner in typing.get_args(hint):
            for item in filter(dataclasses.is_dataclass, nested(inner)):
                yield from (f"{key}.{name}" for name in keys_of(item))


def nested(hint):
    yield hint
    for inner in typing.get_args(hint):
        yield from nested(inner)


def built_in_types(registry):
    """One name for each config class."""
    names = {cls: name for name, cls in reversed(registry.classes.items())}
    return sorted(name for cls, name in names.items() if cls.__module__.startswith("optim_factory"))


def pairs(registry, name, cases):
    """Each key of a type with two sections that differ in it alone."""
    cls, type_key = registry.classes[name], f"{registry.kind}_type"
    for key in keys_of(cls):
        if key != type_key:
            value, context = cases.get(f"{name} {key}") or cases[key]
            top = key.partition(".")[0]
            value = not getattr(cls, key) if value is OPPOSITE else value
            yield key, {type_key: name, **context}, {type_key: name, **context, top: value}


def model_of(dtype):
    torch.manual_seed(0)
    layers = {
        "embed": nn.Embedding(11, 6),
        "blocks": nn.ModuleList(nn.Linear(30, 6) for _ in range(2)),
        "action_preprocessor": nn.Linear(6, 6),
        "norm": nn.LayerNorm(6),
        "head": nn.Linear(6, 11),
    }
    model = nn.ModuleDict(layers).to(dtype)
    model.blocks.num_heads, model.blocks.head_dim = 6, 1
    return model


def has_stats(optimizer):
    with contextlib.suppress(RuntimeError):  # Without `track_stats`.
        return bool(optimizer.stats())
    return False


@functools.cache
def trained(section, dtype=torch.float32, resumes=False):
    """What a short run with an overflow in it shows, by aspect."""
    keys, model = json.loads(section), model_of(dtype)
    own = field_types(OPTIMIZERS.classes[keys["optimizer_type"]])
    visible = {"learning_rate": 0.05, "max_grad_norm": 1} | dict.fromkeys(
        own.keys() & {"weight_decay"}, 0.1
    )
    optimizer = build_optimizer(model, visible | keys)
    if resumes:
        other = build_optimizer(model, visible | keys | {"max_grad_norm": 0.01})
        optimizer.load_state_dict(other.state_dict())
    horizon = {"num_training_steps": 9, "scheduler_type": "constant"}
    scheduler = build_scheduler(optimizer, {"optimizer": visible | keys, "scheduler": horizon})
    for step, scale in enumerate((1, 1.1, 30, 0.01)):
        train(model, optimizer, [step], scheduler, scale=scale)
    averages = [state["ema"] for state in optimizer.state.values() if "ema" in state]
    weights = torch.cat([t.detach().double().flatten() for t in (*model.parameters(), *averages)])
    train(model, optimizer, [3], scale=math.inf)
    return {
        "weights": weights,
        "skips": int(optimizer.skipped_steps),
        "kernels": {(op, kernel) for op, ran in optimizer.kernels.items() for kernel in ran},
        "products": optimizer.kernels.get("symmetric"),
        "stats": has_stats(optimizer),
        "names": [group["name"] for group in optimizer.param_groups],
    }


ASPECTS = {
    "fused": "kernels",
    "foreach": "kernels",
    "ns_kernel": "kernels",
    "ns_backend": "products",  # Both are the same polynomial.
    "skip_nonfinite": "skips",
    "lr_groups.name": "names",
    "unique_group_names": "names",
    "track_stats": "stats",
}


MATRIX_RULES = ["dmuon", "muon", "normuon"]
ONLY_FOR = {
    "cautious_weight_decay": DECOUPLED,
    "clip_scope": MATRIX_RULES,
    "lr_groups.adamw_lr": MATRIX_RULES,
    "lr_groups.lr_scale": [name for name in RULES if name != "dmuon"],
}
"""The other rules refuse these keys."""


def state_bytes(section):
    section = {**section, "momentum": 0.9} if section["optimizer_type"] == "sgd" else section
    states = build_optimizer(wide_net(), section).state.values()
    return sum(tensor.nbytes for state in states for tensor in state.values())


def loads_a_part(section):
    model = model_of(torch.float32)
    optimizer = build_optimizer(model, section)
    model.head.requires_grad_(False)
    with contextlib.suppress(CheckpointError):
        optimizer.load_state_dict(build_optimizer(model, section).state_dict())
        return True
    return False


def differ(a, b):
    """Weights must differ by far more than float32's rounding, which reaches 1e-5 under Muon."""
    if isinstance(a, torch.Tensor):
        return a.shape != b.shape or (a - b).abs().max() > 1e-4
    return a != b


def outcome(key, section):
    dtype = torch.bfloat16 if key == "precision" else torch.float32
    return trained(json.dumps(section), dtype, key == "resume_settings")[
        ASPECTS.get(key, "weights")
    ]


@pytest.mark.parametrize("name", built_in_types(OPTIMIZERS))
def test_every_optimizer_key(name, monkeypatch):
    monkeypatch.delenv("OPTIM_KERNEL", raising=False)
    for key, without, given in pairs(OPTIMIZERS, name, OPTIMIZER_CASES):
        if key in ("step_in_backward", "offload_state", "compile"):
            continue  # They change memory and time, and tests/optimizer has a file for each.
        if key.endswith("fail_on_empty"):
            with pytest.raises(ConfigError, match="absent"):
                outcome(key, without)
            assert len(outcome(key, given))
        elif key in ("local_params", "stack_order"):
            with pytest.raises(ConfigError, match="absent"):
                outcome(key, given)
        elif key.endswith("state_dtype"):  # Adafactor has no large moment.
            assert (state_bytes(given) < state_bytes(without)) == (name != "adafactor")
        elif key == "max_consecutive_skips":
            with pytest.raises(RuntimeError, match=key):
                outcome(key, given)
        elif key == "resume_partial":
            assert [loads_a_part(each) for each in (without, given)] == [False, True]
        elif name not in ONLY_FOR.get(key, [name]):
            with pytest.raises(ConfigError, match=key.split(".")[-1]):
                outcome(key, given)
        else:
            assert differ(outcome(key, without), outcome(key, given)), key


def scheduled(section):
    """The rates of a run, and when it stops. Metrics fall ever more slowly, then stand still."""
    scheduler = build_scheduler(sgd(1.0), {"num_training_steps": 40} | section)
    if section["scheduler_type"] == "reduce_on_plateau":
        rates = evaluate(scheduler, [max(1, 100 / k) for k in (*range(1, 20), *[100] * 16)])
    else:
        rates = run(scheduler, 39)
    stops = scheduler.should_stop
    momentum = scheduler.optimizer.param_groups[0]["momentum"]
    return rates, stops, momentum, update_after_a_skip(section)


def update_after_a_skip(section):
    model = model_of(torch.float32)
    optimizer = build_optimizer(model, {"optimizer_type": "sgd", "learning_rate": 1})
    scheduler = build_scheduler(optimizer, {"num_training_steps": 40} | section)
    train(model, optimizer, [0], scheduler, scale=math.inf)
    return scheduler.last_epoch


@pytest.mark.parametrize("name", built_in_types(SCHEDULERS))
def test_every_scheduler_key(name):
    for key, without, given in pairs(SCHEDULERS, name, SCHEDULER_CASES):
        assert scheduled(without) != scheduled(given), key


def test_the_type_itself_changes_the_result():
    rules = [outcome("", {"optimizer_type": name}) for name in built_in_types(OPTIMIZERS)]
    assert all(differ(a, b) for a, b in itertools.combinations(rules, 2))


@pytest.mark.parametrize(
    ("registry", "cases"), [(OPTIMIZERS, OPTIMIZER_CASES), (SCHEDULERS, SCHEDULER_CASES)]
)
def test_no_case_outlives_its_key(registry, cases):
    assert {key.split()[-1] for key in cases} <= {
        key for cls in registry.classes.values() for key in keys_of(cls)
    }
