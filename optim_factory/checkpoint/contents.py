"""The two sides of a load: what a checkpoint holds, and the optimizer that reads it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from optim_factory.checkpoint.precedence import Precedence
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.progress import Stage
from optim_factory.optimizer.run import AnyRun, RuleRun
from optim_factory.optimizer.state.specs import State

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Record(NamedTuple):
    """What a checkpoint says of its run. The defaults are those of one that torch wrote.

    Attributes:
        progress: All fields, from which `Progress.resume` takes its own.
        config: The config at the run's last start. Formats 1 to 3 lack it.
        groups: The fields of each group's own record.
    """

    algorithm: str | None = None
    options: Mapping[str, Any] = _NOTHING
    progress: Mapping[str, Any] = _NOTHING
    ramped: Collection[str] = ()
    stages: Mapping[str, Stage] = _NOTHING
    config: Mapping[str, Any] | None = None
    groups: Sequence[Mapping[str, Any]] = ()

    def precedence(self, run: AnyRun) -> Precedence:
        return Precedence(run.options.resume_settings, run.start, self.config)


class SavedGroup(NamedTuple):
    """One parameter group of a checkpoint.

    Attributes:
        configured: Its settings at the run's last start, before the run changed any.
        call: A number that the groups of one `add_param_group` call share.
        is_numbered: Whether some of its parameters had only a number for a name.
    """

    settings: Group
    configured: Group | None = None
    place: int = 0
    name: str | None = None
    call: int | None = None
    is_numbered: bool = False


class SavedParam(NamedTuple):
    group: SavedGroup
    state: State | None
    """Empty for a parameter that had none; None where it is missing."""
    shape: tuple[int, ...] | None = None
    view: str | None = None
    quantized: Sequence[str] = ()
    """The moments that were saved in int8."""


class Saved(NamedTuple):
    """A rule's checkpoint, by the names of the live parameters.

    Attributes:
        is_loose: Whether its state may have other dtypes than the optimizer's, and spare tensors.
        extras: What a program has put into `state` under keys that are no parameters.
    """

    record: Record
    params: dict[str, SavedParam]
    is_torchs: bool = False
    is_loose: bool = False
    extras: Mapping[Any, Any] = _NOTHING


class Live(NamedTuple):
    """The optimizer that reads. `given_order` has its parameters' ids as they were added."""

    run: RuleRun
    groups: Sequence[Group]
    params: Sequence[ParamInfo]
    given_order: Collection[int]

    @property
    def algorithm(self) -> str:
        return self.run.rules.main.name

    def in_given_order(self) -> list[ParamInfo]:
        order = {key: place for place, key in enumerate(self.given_order)}
        return sorted(self.params, key=lambda info: order.get(id(info.param), 0))
