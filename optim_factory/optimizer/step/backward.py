"""`step_in_backward`: updates each parameter as soon as its gradient is complete, and frees that.

An update begins with the first gradient of a backward pass. Gradients wait in a bucket until it is
full, and then its parameters take the ordinary step as a table of their own. `step()` ends the
update with the parameters that are left.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from optim_factory._compat import disable_dynamo
from optim_factory.optimizer.grads.clipper import GradientClipper
from optim_factory.optimizer.grads.loss_scaling import LossScale
from optim_factory.optimizer.grads.per_parameter import Verdicts
from optim_factory.optimizer.params.param import can_train
from optim_factory.optimizer.params.parameters import Parameters
from optim_factory.optimizer.params.table import Group, ParamTable, is_accelerator
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.store import StateStore
from optim_factory.optimizer.step import backward_checks as checks
from optim_factory.optimizer.step.stats import Stats
from optim_factory.optimizer.step.updater import Updater
from optim_factory.rules.base import Rule
from optim_kernels.ops.lists import partition, pick

BUCKET_BYTES = 16 << 20
"""Gradients wait until they add up to this, since each step has a fixed cost on the host."""

_CALL = "The update in backward()"
_WATCHERS: weakref.WeakSet[BackwardStep] = weakref.WeakSet()


@dataclass
class _Bucket:
    grads: dict[int, Tensor | None] = field(default_factory=dict)
    """By position in the table. They are taken out of `p.grad` while they wait."""
    nbytes: int = 0


class _Slot(NamedTuple):
    """What a parameter's hook needs to know."""

    position: int
    nbytes: int
    """Of its gradient, on the rank that holds the most of it."""
    lane: int
    """Only the parameters of one lane share a bucket."""
    accelerator: torch.device | None


def _slots_of(table: ParamTable) -> dict[int, _Slot]:
    """By the parameter's id.

    All ranks must fill their buckets of shared parameters alike, or the collectives would differ.
    So the parameters that only this rank has get a lane of their own on each device.
    """
    lanes = partition([(info.device, info.layout is None) for info in table.params])
    slots = {}
    for lane, ((device, _), positions) in enumerate(lanes.items()):
        accelerator = device if is_accelerator(device) else None
        for position, info in zip(positions, pick(table.params, positions), strict=True):
            nbytes = info.largest_shard * info.param.itemsize
            slots[id(info.param)] = _Slot(position, nbytes, lane, accelerator)
    return slots


class _OpenUpdate:
    """An update that has begun. It keeps the groups' settings as they were at that time."""

    def __init__(
        self,
        table: ParamTable,
        slots: dict[int, _Slot],
        groups: Sequence[Group],
        rules: Sequence[Rule],
    ) -> None:
        self.table, self.slots, self.groups, self.rules = table, slots, [*map(dict, groups)], rules
        self.arrived: set[int] = set()
        self.stepped: set[int] = set()
        self.buckets: defaultdict[object, _Bucket] = defaultdict(_Bucket)
        self.verdicts: list[Verdicts] = []
        self.stats: list[Stats] = []
        self.tripwire: checks.Tripwire | None = None


class BackwardStep:
    """The parameters' hooks hold it weakly, so `del optimizer` ends the updates."""

    def __init__(
        self,
        run: RuleRun,
        params: Parameters,
        clipper: GradientClipper,
        state: StateStore,
        updater: Updater,
    ) -> None:
        self._run, self._params, self._clipper = run, params, clipper
        self._state, self._updater = state, updater
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._update: _OpenUpdate | None = None
        self._slots = weakref.WeakKeyDictionary[ParamTable, dict[int, _Slot]]()
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._hooks: dict[int, RemovableHandle] = {}
        """By the parameter's id, so that a weight which a trainer replaces is freed."""
        weakref.finalize(self, _remove_all, self._hooks)

    def watch(self, optimizer: Optimizer, groups: Sequence[Group]) -> None:
        """Hooks these groups' parameters, and takes them from any optimizer that had them before.

        A parameter that has no hook yet, as after a trainer has swapped it, is updated by `step()`.
        """
        params = {id(p): p for group in groups for p in group["params"]}
        for other in _WATCHERS - {self}:
            other.release(params.keys())
        if not self._run.options.step_in_backward:
            return
        _WATCHERS.add(self)
        self._optimizer, alive = weakref.ref(optimizer), weakref.ref(self)

        @disable_dynamo
        def hook(param: Tensor) -> None:
            if backward_step := alive():
                backward_step.take_gradient(param)

        for key, param in params.items():
            if not _runs_last(self._hooks.get(key)) and can_train(param) and param.is_leaf:
                self.release([key])
                trains = param.requires_grad  # torch refuses to hook a frozen parameter.
                self._hooks[key] = param.requires_grad_().register_post_accumulate_grad_hook(hook)
                param.requires_grad_(trains)

    def release(self, ids: Iterable[int]) -> None:
        for key in filter(self._hooks.__contains__, ids):
            self._hooks.pop(key).remove()
            self._remove_tripwire()

    def taken(self) -> set[int]:
        """The ids of the parameters whose gradients the update under way has taken."""
        update = self._update
        return {id(update.table.params[i].param) for i in update.arrived} if update else set()

    def require_idle(self, call: str) -> None:
        if self._update and not self._run.progress.unfinished:
            raise RuntimeError(
                f"{call} came between backward() and step(). Under step_in_backward, backward() "
                "begins an update that cannot be taken back. Call step() to end it first. "
                + checks.STRAY_PASS
            )

    def abandon(self) -> None:
        """Forgets the update that is under way, whose state a load has replaced."""
        self._remove_tripwire()
        self._update = None

    def finish(self, optimizer: Optimizer, loss: LossScale) -> None:
        """`step()`."""
        progress, update = self._run.progress, self._update
        if loss.scale is not None or loss.overflows is not None:
            progress.unfinished = _CALL if update else None
            raise checks.scaler_error()
        update = update or self._begin(optimizer)
        table = update.table
        for other in _WATCHERS - {self}:
            checks.refuse_taken_gradients(table, other.taken())
        with progress.changing("step()"):
            self._remove_tripwire()
            checks.refuse_late_gradients(pick(table.params, sorted(update.arrived)))
            waiting = {
                i: grad for each in update.buckets.values() for i, grad in each.grads.items()
            }
            left = (i for i in range(len(table.params)) if i not in update.stepped)
            if grads := {i: waiting.get(i, table.params[i].param.grad) for i in left}:
                self._step(update, grads)
            self._updater.finish(table, update.stats)
            self._update = None
            progress.update += 1
        had = [p.param if i in update.stepped else None for i, p in enumerate(table.params)]
        self._params.watch.check(table.params, had)
        self._clipper.conclude(table, update.groups, had, loss, update.verdicts)
        self.watch(optimizer, optimizer.param_groups)
        checks.refuse_late_settings(update.groups, optimizer.param_groups, self._run.rules.keys)

    def take_gradient(self, param: Tensor) -> None:
        """The hook. It runs for every parameter, with cold caches, so it must do little."""
        if (grad := param.grad) is None:
            return
        with self._lock:
            self._run.progress.require_whole()
            if (update := self._update) is None:
                if (optimizer := self._optimizer() if self._optimizer else None) is None:
                    return
                update = self._begin(optimizer)
            if (slot := update.slots.get(id(param))) is None:
                return
            index, nbytes, lane, accelerator = slot
            if index in update.arrived:
                raise checks.second_gradient(update.table.params[index].name)
            update.arrived.add(index)
            # A bucket's kernels must follow its gradients in one stream, and FSDP2 has its own.
            key = lane, accelerator and torch.accelerator.current_stream(accelerator)
            bucket = update.buckets[key]
            bucket.grads[index], param.grad = grad, None
            bucket.nbytes += nbytes
            if bucket.nbytes >= BUCKET_BYTES:
                with self._run.progress.changing(_CALL):
                    self._step(update, update.buckets.pop(key).grads)
            if update.tripwire is None:
                update.tripwire = checks.Tripwire(update.table.params[index], grad.dtype)
            update.tripwire.set()

    def _remove_tripwire(self) -> None:
        if self._update and self._update.tripwire:
            self._update.tripwire.remove()

    @torch.no_grad()
    def _begin(self, optimizer: Optimizer) -> _OpenUpdate:
        run, groups = self._run, optimizer.param_groups
        run.begin_update_early(optimizer)
        table = self._state.before_step(groups)
        if table not in self._slots:
            checks.check_wrapping(run, table)
            self._slots[table] = _slots_of(table)
        slots = self._slots[table]
        # Weights that share memory wait for `step()`, since the backward pass may need the other.
        if aliased := table.memory.aliased():
            slots = {k: s for k, s in slots.items() if table.params[s.position].name not in aliased}
        self._update = _OpenUpdate(table, slots, groups, run.rules.of_each(groups))
        return self._update

    @torch.no_grad()
    def _step(self, update: _OpenUpdate, given: dict[int, Tensor | None]) -> None:
        """The ordinary step for some of the parameters. It frees their gradients."""
        groups, rules, table = update.groups, update.rules, update.table.subset(sorted(given))
        for index, grad in given.items():
            update.table.params[index].param.grad = grad
        if table.ranks:
            self._updater.agree_with_other_ranks(update.table)
        grads = self._params.gradients(table, groups)
        work = self._updater.prepare(table, groups, rules, grads)
        update.verdicts.append(verdicts := self._clipper.judge(table, grads, None, rules))
        update.stats += self._updater.apply(work, verdicts.decisions(), None)
        update.stepped.update(index for index, grad in given.items() if grad is not None)
        for info in table.params:
            info.param.grad = None


def _runs_last(hook: RemovableHandle | None) -> bool:
    """Ours takes the gradient away, so a hook that was registered later would find none."""
    hooks = hook and hook.hooks_dict_ref()
    return bool(hook and hooks and next(reversed(hooks)) == hook.id)


def _remove_all(hooks: dict[int, RemovableHandle]) -> None:
    for handle in hooks.values():
        handle.remove()
