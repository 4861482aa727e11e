"""torch's Optimizer contract, less the step: groups, state, checkpoints and copies."""

from __future__ import annotations

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from optim_factory.config import OptimizerConfig
from optim_factory.distributed.wrapping import WHAT_WORKS, Wrapping
from optim_factory.optimizers import checkpoint, state
from optim_factory.optimizers.groups import Planner, complete_groups, write_settings
from optim_factory.optimizers.guard import Guard
from optim_factory.optimizers.model_watch import ModelWatch
from optim_factory.optimizers.options import OptionKeys, Options
from optim_factory.optimizers.roster import Group, Member, Roster
from optim_factory.optimizers.state import State
from optim_kernels.backend import Backend
from optim_kernels.operands import Noise
from optim_kernels.selection import select

if TYPE_CHECKING:
    from typing_extensions import Unpack

logger = logging.getLogger("optim_factory")


class StatefulOptimizer(Optimizer):
    """Keeps complete state for the parameters as they are now, however they have changed."""

    algorithm: ClassVar[str]
    """The rule's name in checkpoints."""
    config_class: ClassVar[type[OptimizerConfig]]
    """Validates each group's settings."""
    needs_whole_tensors: ClassVar[bool] = False

    def moments(self, group: Group) -> tuple[str, ...]:
        """The names of the state tensors, in the order that the rule takes them."""
        raise NotImplementedError

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[OptionKeys]
    ) -> None:
        self._options = Options(**options)
        self._wrapping = Wrapping()
        self._watch = ModelWatch()
        self._guard = Guard()
        self._planner: Planner | None = None
        self._forget_bindings()
        super().__init__(params, defaults)

    def _forget_bindings(self) -> None:
        self._roster: Roster | None = None
        self._noise: dict[str, Noise] = {}
        self._met_peers = False

    def _attach(
        self, options: Options, wrapping: Wrapping, watch: ModelWatch, planner: Planner
    ) -> None:
        """Take what only the factory knows, and refuse now what the first step would."""
        self._forget_bindings()
        self._options, self._wrapping, self._watch = options, wrapping, watch
        self._planner = planner
        roster = Roster(self.param_groups, wrapping, self._select, None)
        self._check(roster)
        if options.precision == "native" and any(m.param.itemsize == 2 for m in roster.members):
            logger.warning(
                "Under `precision: native`, 16-bit weights lose small updates and most weight "
                "decay. `master` and `stochastic` keep them."
            )

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Complete whenever anyone looks, and not allocated before.

        DCP takes a real step on an optimizer whose state is empty; yet at construction the
        parameters may still be swapped or on the meta device.
        """
        if self._roster is None or len(vars(self)["state"]) < len(self._roster.members):
            self._bind(recheck=True)
        return vars(self)["state"]  # type: ignore[no-any-return]

    @state.setter
    def state(self, value: defaultdict[Tensor, Any]) -> None:
        vars(self)["state"] = value

    def _select(self, device: torch.device) -> Backend:
        return select(device)

    def _bind(self, recheck: bool = False) -> Roster:
        """The current roster, with state for all of it. `recheck` looks for edits to the state."""
        roster = previous = self._roster
        if roster is None or not roster.matches(self.param_groups):
            roster = Roster(self.param_groups, self._wrapping, self._select, previous)
            self._check(roster)
        elif not recheck:
            return roster
        held = vars(self)["state"]
        # A parameter that was swapped in inherits the state of the one that it replaced.
        staying = {id(member.param) for member in roster.members}
        gone = [m for m in previous.members if id(m.param) not in staying] if previous else []
        by_name = {member.name: held.get(member.param) for member in gone}
        bound = {
            m.param: self._carry_over(m, held.get(m.param) or by_name.get(m.name) or {})
            for m in roster.members
        }
        held.clear()
        held.update(bound)
        self._roster = roster
        stochastic = self._options.precision == "stochastic"
        self._noise = {
            member.name: state.noise(member, self._options.seed)
            for member in roster.members
            if stochastic and member.param.dtype == torch.bfloat16
        }
        return roster

    def _carry_over(self, member: Member, old: State) -> State:
        dtypes = self._state_dtypes(member, self.param_groups[member.group])
        if state.fits(old, member, dtypes):
            return old
        if "step" in old and (old["step"].is_meta or not old["step"]):
            old = {}
        # `model.parameters()` may hold a frozen backbone; a plan holds only what is meant to train.
        if state.is_frozen(member.param) and "step" not in old and self._planner is None:
            return old
        state.check_dtype(member.name, member.param, self._options.precision)
        if any(old[name].shape != member.shape for name in dtypes if name in old):
            raise RuntimeError(
                f"Parameter {member.name!r} changed its shape during training. "
                "Build the optimizer after the model is final."
            )
        return state.make_state(member, dtypes, old)

    def _state_dtypes(self, member: Member, group: Group) -> dict[str, torch.dtype]:
        return state.state_dtypes(member.param.dtype, self.moments(group), self._options.precision)

    def _check(self, roster: Roster) -> None:
        if self.needs_whole_tensors and self._wrapping.fsdp1:
            raise ValueError(f"{self.algorithm} cannot use FSDP1's flattened weights. {WHAT_WORKS}")
        for member in roster.members:
            state.check_dtype(member.name, member.param, self._options.precision)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters. Those of the model are planned like the rest; keys given here win."""
        held = {id(param) for group in self.param_groups for param in group["params"]}
        groups = list(self._route(complete_groups(param_group, self.param_groups, self._planner)))
        for group in groups:
            self._validate(group, held)
        for group in groups:
            if names := group.get("param_names"):
                del group["param_names"]
                group["params"] = list(zip(names, group["params"], strict=True))
            super().add_param_group({**group, checkpoint.RECORD: checkpoint.LIVE_RECORD})
        if self._roster is not None:
            self._bind()

    def _route(self, groups: Iterable[Group]) -> Iterable[Group]:
        return groups

    def _validate(self, group: Group, held: set[int]) -> None:
        for place, param in enumerate(group["params"]):
            name = group["param_names"][place] if "param_names" in group else f"#{len(held)}"
            state.check_dtype(name, param, self._options.precision)
            if id(param) in held:
                raise ValueError(f"Parameter {name!r} is in the optimizer twice. Pass it once.")
            held.add(id(param))
        for key in checkpoint.TORCH_VARIANTS:
            if group.get(key):
                raise ValueError(f"No built-in rule has {key}=True. Use torch's optimizer for it.")
        settings = {**self.defaults, **group}
        keys = {field.name for field in dataclasses.fields(self.config_class)} & settings.keys()
        lr = float(settings["lr"])
        self.config_class(learning_rate=lr, **{key: settings[key] for key in keys})

    def state_dict(self) -> dict[str, Any]:
        """Plain data, in the format of docs/checkpoints.md. It involves no other rank."""
        roster = self._bind(recheck=True)
        # As a hook, so that the users' own hooks see the finished checkpoint.
        with self.register_state_dict_post_hook(
            lambda _, packed: checkpoint.finish(packed, self._snapshot(roster)), prepend=True
        ):
            return super().state_dict()

    def _snapshot(self, roster: Roster) -> checkpoint.Live:
        return checkpoint.Live(
            self.algorithm,
            self._options,
            self._guard.settled().skipped,
            self.param_groups,
            self.defaults,
            roster.members,
            self._state_dtypes,
            self._watch.model,
            self._describe_views(),
        )

    def _describe_views(self) -> dict[str, str]:
        """By parameter, how it is read as matrices. A checkpoint cannot change that."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. A checkpoint that does not fit raises `CheckpointError` and changes nothing."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
        roster = self._bind()
        resumed = checkpoint.resume(state_dict, self._snapshot(roster))
        for member in roster.members:  # One at a time, so that memory never doubles.
            if (source := resumed.state.get(member.name)) is not None:
                dtypes = self._state_dtypes(member, resumed.groups[member.group])
                loaded = state.make_state(member, dtypes, source) if source else {}
                vars(self)["state"][member.param] = loaded
        write_settings(self.param_groups, resumed.groups)
        self._options, self._guard.skipped = resumed.options, resumed.skipped_steps
        self._guard.resumed_at = resumed.step
        self._bind(recheck=True)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_options", "_wrapping", "_watch", "_guard", "_planner", *self._copied)
        return {**super().__getstate__(), **{name: vars(self)[name] for name in kept}}

    _copied: ClassVar[tuple[str, ...]] = ()
    """The subclass's attributes that a copy keeps."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._forget_bindings()
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and it would become a group key.
