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
    build_optimizer,
    build_scheduler,
    load_config,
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
def tiger(request):
    @register_optimizer_config("tiger")
    @request.param
    class TigerConfig(OptimizerConfig):
        paper: ClassVar[str] = "2302.06675"
        rho: float
        rank: int = setting(MISSING, "A documented key.", gt=0)
        learning_rate: float = 0.25
        names: list[str] = field(default_factory=list)

    return TigerConfig


def section(**keys):
    return {"optimizer": {"optimizer_type": "tiger", "rho": 0.5, "rank": 2, **keys}}


def test_required_keys_and_new_defaults_hold_with_or_without_the_dataclass_line(tiger):
    loaded = load_config(section()).optimizer
    assert loaded == tiger(rho=0.5, rank=2) == load_config(copy.deepcopy(loaded)).optimizer
    assert (loaded.learning_rate, loaded.names, loaded.paper) == (0.25, [], "2302.06675")
    missing = refusal({"optimizer": {"optimizer_type": "tiger", "rank": 2}})
    assert (missing.key, missing.problem) == ("optimizer.rho", "is required")


def test_a_new_default_keeps_the_keys_limits(tiger):
    assert refusal(section(learning_rate=-1)).problem == "out of range"


def test_its_keys_are_known_before_it_is_first_used(tiger):
    assert "a key of another optimizer" in refusal({"optimizer": {"rho": 1}}).problem


def test_it_is_listed_before_it_is_first_used(tiger):
    (entry,) = (entry for entry in catalog.entries("optimizer") if entry.cls is tiger)
    assert [key.name for key in entry.own_keys if key.required] == ["rho", "rank"]


def test_an_unregistered_subclass_is_of_its_parents_type(tiger):
    class Preset(tiger):
        rho: float = 0.75

    loaded = load_config(Preset(rank=2)).optimizer
    assert (type(loaded), loaded.optimizer_type, loaded.rho) == (Preset, "tiger", 0.75)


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
    ("base", "key", "value"),
    [(OptimizerConfig, "width", 2), (SchedulerConfig, "ramps", 2), (LRGroupConfig, "match", "up")],
)
def test_a_shared_key_cannot_be_redeclared_with_another_meaning(base, key, value):
    with pytest.raises(TypeError, match=f"{key} is a key of {base.__name__}.*another name"):
        make_dataclass("Mine", [(key, type(value), value)], bases=(base,))


def test_a_new_default_for_a_shared_key_keeps_its_limits():
    preset = make_dataclass("Preset", [("clip_scope", str, "algorithm")], bases=(AdamWConfig,))
    assert "not a known choice" in str(refusal(preset(), overrides=["optimizer.clip_scope=layer"]))


def test_a_subclass_of_a_group_sets_defaults_and_adds_keys():
    @dataclass
    class TeamGroup(LRGroupConfig):
        lr_scale: float | None = 0.5
        owner: str = "nobody"

    @dataclass
    class Team(AdamWConfig):
        lr_groups: list[TeamGroup] | None = None

    section = Team(learning_rate=0.25, lr_groups=[TeamGroup("a", include=["bias"], owner="us")])
    config = load_config({"optimizer": section})
    assert config.optimizer.lr_groups == section.lr_groups
    optimizer = build_optimizer(torch.nn.Linear(2, 2), config)
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.125]
