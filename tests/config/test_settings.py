import copy
import dataclasses
import enum
import math
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pytest
import torch

from optim_factory import (
    AdamWConfig,
    ConfigError,
    CosineSchedulerConfig,
    DMuonConfig,
    LRGroupConfig,
    MuonConfig,
    OptimizerConfig,
    StepSchedulerConfig,
    load_config,
)
from optim_factory.config import TrainHyperParams, setting
from optim_factory.registry import OPTIMIZERS, SCHEDULERS
from tests.config.helpers import refusal, write

DEFAULTS = {
    TrainHyperParams: {"num_epoch": 1, "batch_size_per_gpu": 1, "seed": 42},
    OptimizerConfig: {"learning_rate": 1e-4, "max_grad_norm": 1.0, "precision": "auto"},
    AdamWConfig: {"betas": (0.9, 0.98), "weight_decay": 1e-8, "eps": 1e-8, "fused": True},
    MuonConfig: {"betas": (0.9, 0.95), "weight_decay": 0, "momentum": 0.95, "ns_steps": 5},
    DMuonConfig: {"muon_lr": 0.02, "adamw_lr": 1e-3, "adamw_weight_decay": 0.01},
    StepSchedulerConfig: {"gamma": 0.1, "step_size": 10_000},
}


@pytest.mark.parametrize("cls", DEFAULTS)
def test_defaults(cls):
    assert {key: getattr(cls(), key) for key in DEFAULTS[cls]} == DEFAULTS[cls]


def test_every_built_in_key_is_documented():
    classes = {TrainHyperParams, *OPTIMIZERS.classes.values(), *SCHEDULERS.classes.values()}
    built_in = [cls for cls in classes if cls.__module__.startswith("optim_factory")]
    assert all(field.metadata["doc"] for cls in built_in for field in dataclasses.fields(cls))


GROUP = "{name: a, include: [x]}"
BAD_KEYS = [
    # The line in the file, the key path that is blamed, and a part of the message.
    ("lerning_rate: 0.1", "lerning_rate", "Did you mean 'learning_rate'?"),
    ("lr: 0.1", "lr", "Did you mean 'learning_rate'?"),
    ("type: adamw", "type", "Did you mean 'optimizer_type'?"),
    ("optimizer_type: adamv", "optimizer_type", "Did you mean 'adam"),
    ("optimizer_type: 3", "optimizer_type", "expected text"),
    ("learning_rate: true", "learning_rate", "= True: expected a number"),
    ("learning_rate: fast", "learning_rate", "= 'fast': expected a number"),
    ("learning_rate:", "learning_rate", "= None: expected a number"),
    ("learning_rate: -1e-3", "learning_rate", "at least 0"),
    ("learning_rate: .nan", "learning_rate", "expected a number"),
    ("learning_rate: nan", "learning_rate", "expected a number"),
    ("learning_rate: .inf", "learning_rate", "finite"),
    ("learning_rate: ???", "learning_rate", "is still ???"),
    ("layer_decay: 1.5", "layer_decay", "above 0 and at most 1"),
    ("enable_grad_clip: 2", "enable_grad_clip", "true or false"),
    ("betas: [0.9]", "betas", "expected 2 values, found 1"),
    ("betas: [0.9, 0.9, 0.9]", "betas", "expected 2 values, found 3"),
    ("betas: 0.9", "betas", "expected a list"),
    ("betas: [0.9, 1.0]", "betas[1]", "below 1"),
    ("no_decay_params: bias", "no_decay_params", "[bias]"),
    ("no_decay_params: ['']", "no_decay_params", "every name"),
    ("precision: mastr", "precision", "Did you mean 'master'?"),
    ("ns_steps: 1.9", "ns_steps", "whole number"),
    ("ns_coefficients: jordon", "ns_coefficients", "jordan"),
    ("ns_coefficients: [[1, 2]]", "ns_coefficients[0]", "expected 3 values"),
    ("ns_coefficients: [[1, 2, 3], [1, 2, 3]]", "ns_coefficients", "5"),
    ("muon_exclude: ['*head']", "muon_exclude[0]", "not a valid regex"),
    ("splits: [{match: a}]", "splits[0]", "`sizes` or `parts`"),
    ("splits: [{match: a, sizes: [1], parts: 2}]", "splits[0].parts", "combined"),
    ("splits: [{match: a, sizes: [4, 0]}]", "splits[0].sizes[1]", "above 0"),
    ("lr_scaling_plan: [{match: '(a'}]", "lr_scaling_plan[0].match", "not a valid regex"),
    ("lr_scaling_plan: [{scale: 2}]", "lr_scaling_plan[0].match", "is required"),
    ("lr_groups: [{name: a, include: x}]", "lr_groups[0].include", "expected a list"),
    ("lr_groups: [{name: a, includes: [x]}]", "lr_groups[0].includes", "'include'"),
    ("lr_groups: [{name: a}]", "lr_groups[0].include", "selects nothing"),
    ("lr_groups: [{name: base, include: [x]}]", "lr_groups[0].name", "`base`"),
    (f"lr_groups: [{GROUP}, {GROUP}]", "lr_groups[1].name", "two groups"),
    (f"lr_groups: {GROUP}", "lr_groups", "expected a list"),
]


@pytest.mark.parametrize(("line", "key", "words"), BAD_KEYS)
def test_bad_input_names_the_file_the_line_the_key_and_the_fix(tmp_path, line, key, words):
    second = "momentum: 0.9" if key == "optimizer_type" else "optimizer_type: muon"
    path = write(tmp_path, f"optimizer:\n  {line}\n  {second}\n")
    error = refusal(path)
    assert (error.source, error.key) == (f"{path}, line 2", f"optimizer.{key}")
    assert words in str(error)
    assert error.fix or key == "ns_coefficients"


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("scheduler", {"num_warmup_steps": 5, "warmup_ratio": 0.1}),
        ("scheduler", {"min_lr": 0, "min_lr_ratio": 0.1}),
        (
            "optimizer",
            {"lr_groups": [{"name": "a", "include": ["x"]}], "action_expert_learning_rate": 1},
        ),
    ],
)
def test_two_keys_for_one_thing_are_refused(kind, keys):
    error = refusal({kind: keys})
    assert all(key in str(error) for key in keys)


def test_objects_are_checked_on_construction_and_again_when_passed_in():
    with pytest.raises(ConfigError, match=r"betas\[0\] = 1.5"):
        AdamWConfig(betas=(1.5, 0.9))
    with pytest.raises(ConfigError, match="optimizer_type = 'muon'"):
        AdamWConfig(optimizer_type="muon")
    config = TrainHyperParams(optimizer=AdamWConfig(lr_groups=[LRGroupConfig("a", 0.1, ["x"])]))
    config.optimizer.lr_groups[0].lr = math.nan
    error = refusal(config)
    assert (error.source, error.key) == ("AdamWConfig", "optimizer.lr_groups[0].lr")


@pytest.mark.parametrize(
    ("holder", "name", "meant"),
    [
        (lambda config: config, "learning_rate", "optimizer.learning_rate"),
        (lambda config: config.optimizer, "lr", "learning_rate"),
        (lambda config: config.optimizer.lr_groups[0], "weightdecay", "weight_decay"),
        (lambda config: config.scheduler, "warmup_steps", "num_warmup_steps"),
    ],
)
def test_a_misspelled_attribute_is_an_unknown_key(holder, name, meant):
    config = load_config({"optimizer": {"lr_groups": [{"name": "a", "include": ["x"]}]}})
    setattr(holder(config), name, 1)
    error = refusal(config)
    assert f"Did you mean {meant!r}?" in error.fix
    assert (error.source == "dict") == ("lr_groups" in error.key)  # A group keeps its own place.


def test_an_edited_type_name_says_how_to_change_the_type():
    config = TrainHyperParams()
    config.scheduler.scheduler_type = "linear"
    error = refusal(config)
    assert error.key == "scheduler.scheduler_type"
    assert "override scheduler.scheduler_type=linear" in error.fix


def test_swapped_sections_are_refused():
    error = refusal({"optimizer": StepSchedulerConfig(), "scheduler": MuonConfig()})
    assert "StepSchedulerConfig has no optimizer settings" in error.problem


def test_a_subclass_may_derive_attributes():
    class Derived(AdamWConfig):
        def __post_init__(self):
            super().__post_init__()
            self.horizon = 1 / (1 - self.betas[0])

    assert load_config(Derived(betas=(0.5, 0.5))).optimizer.horizon == 2


def test_construction_takes_mappings_for_sections():
    config = TrainHyperParams(optimizer={"optimizer_type": "muon", "betas": [0.8, "0.9"]})
    assert config.optimizer == MuonConfig(betas=(0.8, 0.9))


def test_instances_share_no_list():
    AdamWConfig().no_decay_params.append("bias")
    assert AdamWConfig().no_decay_params == []


def test_a_loaded_config_is_a_plain_dataclass(tmp_path):
    config = load_config(write(tmp_path, "scheduler:\n  min_lr: 1e-5\n"))
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    assert CosineSchedulerConfig(**vars(config.scheduler)) == config.scheduler
    assert load_config(dataclasses.asdict(config)) == config


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


@dataclasses.dataclass
class Tuned(AdamWConfig):
    mode: Mode = Mode.FAST
    side: Literal["left", "right"] = "left"
    names: Sequence[str] = ()
    table: dict[str, float] = dataclasses.field(default_factory=dict)
    log: Path | None = None
    dtype: torch.dtype = torch.float32
    extra: Any = None
    limit: float = math.inf
    rank: int = setting(4, "A documented key.", gt=0)


def test_a_users_own_field_types_are_read_and_checked():
    given = Tuned(dtype=torch.bfloat16, extra={"a": [1]})
    overrides = ["mode=SLOW", "side=Right", "names=[a]", "table.x=1e-3", "log=out/log"]
    config = load_config(given, overrides=[f"optimizer.{item}" for item in overrides]).optimizer
    assert config == dataclasses.replace(
        given, mode=Mode.SLOW, side="right", names=["a"], table={"x": 1e-3}, log=Path("out/log")
    )
    for bad in ["mode=slo", "side=up", "names=abc", "table.x=no", "dtype=1", "rank=0"]:
        error = refusal(given, overrides=[f"optimizer.{bad}"])
        assert error.key == f"optimizer.{bad.split('=')[0]}"
