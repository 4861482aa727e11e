"""Config classes as users write them."""

import copy
from dataclasses import MISSING, dataclass, field, make_dataclass
from typing import ClassVar

import pytest
import torch

from optim_factory import (
    AdamWConfig,
    LRGroupConfig,
    OptimizerConfig,
    SchedulerConfig,
    WarmupStableDecaySchedulerConfig,
    build_optimizer,
    build_scheduler,
    load_config,
    register_optimizer,
    register_optimizer_config,
    register_scheduler,
    register_scheduler_config,
    setting,
)
from optim_factory.cli import catalog
from optim_factory.registry import OPTIMIZERS, SCHEDULERS
from tests.config.helpers import isolate, refusal, run, sgd


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    isolate(monkeypatch, SCHEDULERS)


@pytest.fixture(params=[dataclass, dataclass(slots=True), dataclass(kw_only=True), lambda cls: cls])
def lion(request):
    @register_optimizer_config("lion")
    @request.param
    class LionConfig(OptimizerConfig):
        paper: ClassVar[str] = "2302.06675"
        rho: float
        rank: int = setting(MISSING, "A documented key.", gt=0)
        learning_rate: float = 0.25
        names: list[str] = field(default_factory=list)

    return LionConfig


def section(**keys):
    return {"optimizer": {"optimizer_type": "lion", "rho": 0.5, "rank": 2, **keys}}


def test_required_keys_and_new_defaults_hold_with_or_without_the_dataclass_line(lion):
    loaded = load_config(section()).optimizer
    assert loaded == lion(rho=0.5, rank=2) == load_config(copy.deepcopy(loaded)).optimizer
    assert (loaded.learning_rate, loaded.names, loaded.paper) == (0.25, [], "2302.06675")
    missing = refusal({"optimizer": {"optimizer_type": "lion", "rank": 2}})
    assert (missing.key, missing.problem) == ("optimizer.rho", "is required")


def test_a_new_default_keeps_the_keys_limits(lion):
    assert refusal(section(learning_rate=-1)).problem == "out of range"


def test_its_keys_are_known_before_it_is_first_used(lion):
    assert "a key of another optimizer" in refusal({"optimizer": {"rho": 1}}).problem


def test_it_is_listed_before_it_is_first_used(lion):
    (entry,) = (entry for entry in catalog.entries("optimizer") if entry.cls is lion)
    assert [key.name for key in entry.own_keys if key.required] == ["rho", "rank"]


def test_an_unregistered_subclass_is_of_its_parents_type(lion):
    class Preset(lion):
        rho: float = 0.75

    loaded = load_config(Preset(rank=2)).optimizer
    assert (type(loaded), loaded.optimizer_type, loaded.rho) == (Preset, "lion", 0.75)


def test_a_class_that_was_never_registered_does_not_pass_for_adamw():
    @dataclass
    class Forgotten(OptimizerConfig):
        rho: float = 0.5

    assert "@register_optimizer_config" in refusal(Forgotten()).fix


def test_a_default_without_an_annotation_is_refused():
    with pytest.raises(TypeError, match="`learning_rate: float = "):

        class Preset(AdamWConfig):
            learning_rate = 0.5


def test_a_schedule_with_a_required_key():
    @register_scheduler_config("geometric")
    class Geometric(SchedulerConfig):
        ratio: float

    register_scheduler("geometric")(lambda config: lambda t: config.ratio**t)
    assert run(build_scheduler(sgd(1.0), Geometric(ratio=0.5)), 3) == [1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("key", "value"), [("clip_scope", "layer"), ("stack_order", 2), ("track_stats", -1)]
)
def test_an_own_key_does_not_get_the_limits_of_a_newer_one_of_its_name(key, value):
    mine = make_dataclass("Mine", [(key, type(value), value)], bases=(OptimizerConfig,))
    register_optimizer_config("mine")(mine)
    register_optimizer("mine")(lambda groups, c: torch.optim.SGD([{**groups[0], "own": vars(c)}]))
    optimizer = build_optimizer(torch.nn.Linear(2, 2), {"optimizer_type": "mine", key: value})
    assert optimizer.param_groups[0]["own"][key] == value


def test_a_new_default_for_a_newer_key_keeps_its_limits():
    preset = make_dataclass("Preset", [("clip_scope", str, "algorithm")], bases=(AdamWConfig,))
    assert "not a known choice" in str(refusal(preset(), overrides=["optimizer.clip_scope=layer"]))


@pytest.mark.parametrize(("key", "value"), [("ramps", 2), ("decay_ratio", 1.5)])
def test_a_built_in_schedule_leaves_a_subclass_its_own_key(key, value):
    base, keys = WarmupStableDecaySchedulerConfig, {"num_training_steps": 20}
    mine = make_dataclass("Mine", [(key, type(value), value)], bases=(base,))
    curves = [run(build_scheduler(sgd(1.0), cls(**keys)), 20) for cls in (mine, base)]
    assert curves[0] == curves[1]


@dataclass
class TeamGroup(LRGroupConfig):
    """A subclass from before groups had these keys."""

    match: str = "prefix"
    lr_scale: float = 0.5
    start_step: int = 5
    scheduler: str = "theirs"
    settings: str = "theirs"


def test_a_groups_own_keys_are_not_taken_for_ours():
    @dataclass
    class Team(AdamWConfig):
        lr_groups: list[TeamGroup] | None = None

    groups = [TeamGroup("a", 0.25, ["weight"], match="("), TeamGroup("b", include=["bias"])]
    config = load_config({"optimizer": Team(learning_rate=0.125, lr_groups=groups)})
    assert config.optimizer.lr_groups == groups
    plain = [LRGroupConfig("a", 0.25, ["weight"]), LRGroupConfig("b", include=["bias"])]
    assert list(map(vars, config.optimizer._groups())) == list(map(vars, plain))
    model = torch.nn.Linear(2, 2)
    assert [group["lr"] for group in build_optimizer(model, config).param_groups] == [0.25, 0.125]
    optimizer = build_optimizer(model, config)
    build_scheduler(optimizer, config, num_training_steps=9)
    before = model.bias.detach().clone()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert not torch.equal(model.bias, before)
