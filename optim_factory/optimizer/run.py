"""What an optimizer, its scheduler and its checkpoints share. Each fact is held here alone."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch.optim import Optimizer

from optim_factory.distributed.wrapping import Wrapping
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.edits import GroupEdits
from optim_factory.optimizer.params.groups import GroupRules, refuse_run_keys
from optim_factory.optimizer.params.planner import Planner
from optim_factory.optimizer.params.table import Backends, Group
from optim_factory.optimizer.progress import Progress
from optim_factory.optimizer.run_start import RunStart
from optim_factory.optimizer.torch_schedulers import rebase_schedulers
from optim_factory.plan import MatrixView
from optim_factory.plan.records import BASE_GROUP
from optim_kernels.selection import select

Rules = TypeVar("Rules", bound=GroupRules | None, covariant=True)
_OUTPUTS_FIRST = MatrixView()


@dataclass(eq=False)
class Run(Generic[Rules]):
    """It never refers to the optimizer, so that `del optimizer` frees the state at once.

    Attributes:
        rules: None for another package's optimizer.
        start: None for an optimizer that was built without a config.
        views: By parameter name, how a matrix rule reads it as matrices.
        must_rebase: Whether a load has changed the groups or their learning rates since the last
            update. torch's schedulers keep lists of those.
        average_decays: By the name of an lr group, the value that a ramp gives
            `weight_average.decay` now. It is in no parameter group, so it adds no checkpoint key.
        before_early_update: The schedulers' calls that bring the groups up to date. Under
            `step_in_backward` the update begins before torch runs the hooks of `step()`.
    """

    rules: Rules
    options: Options = field(default_factory=Options)
    wrapping: Wrapping = field(default_factory=Wrapping)
    planner: Planner = field(default_factory=Planner)
    progress: Progress = field(default_factory=Progress)
    start: RunStart | None = None
    views: dict[str, MatrixView] = field(default_factory=dict)
    edits: GroupEdits = field(default_factory=GroupEdits)
    must_rebase: bool = False
    average_decays: dict[str, float] = field(default_factory=dict)
    before_early_update: list[weakref.WeakMethod[Any]] = field(default_factory=list)
    backends: Backends = field(init=False)

    def __post_init__(self) -> None:
        self.backends = Backends(
            self.rules.main.select_backend if isinstance(self.rules, GroupRules) else select
        )

    def view(self, name: str) -> MatrixView:
        return self.views.get(name, _OUTPUTS_FIRST)

    def is_training(self, group: Group) -> bool:
        """Whether a parameter group takes part in this update."""
        return self.progress.is_training(self.planner.lr_group_of(group))

    def ramped_decay(self, group: Group) -> float | None:
        """The decay of a parameter group's weight average, if a ramp moves it."""
        return self.average_decays.get(self.planner.lr_group_of(group))

    def follow_edits(self, groups: list[Group]) -> None:
        """Completes what callbacks and torch's schedulers have written into the groups."""
        if isinstance(self.rules, GroupRules):
            self.edits.follow(groups, self.rules.main.name)

    def begin_update(self, optimizer: Optimizer) -> None:
        """Called in each `step()`, after the closure and before any group's settings are read."""
        for group in optimizer.param_groups:
            refuse_run_keys(group, self.options, optimizer.defaults)
        if self.must_rebase:  # Not at the load, since the scheduler's own load may follow it.
            rebase_schedulers(optimizer)
            self.must_rebase = False
        self.follow_edits(optimizer.param_groups)

    def begin_update_early(self, optimizer: Optimizer) -> None:
        """`begin_update`, for an update that begins in the backward pass."""
        for call in filter(None, (alive() for alive in self.before_early_update)):
            call()
        self.begin_update(optimizer)


RuleRun = Run[GroupRules]
AnyRun = Run[GroupRules | None]


def run_of(optimizer: Any) -> AnyRun | None:
    """The run of one of our optimizers, or of one from `build_optimizer`, through any wrappers."""
    while not isinstance(run := getattr(optimizer, "optim_factory_run", None), Run):
        if not isinstance(optimizer := getattr(optimizer, "optimizer", None), Optimizer):
            return None
    return run


def lr_group_names(optimizer: Optimizer) -> list[str]:
    """For each parameter group of any optimizer, the lr group that it is a part of."""
    run = run_of(optimizer)
    return [run.planner.lr_group_of(g) if run else BASE_GROUP for g in optimizer.param_groups]
