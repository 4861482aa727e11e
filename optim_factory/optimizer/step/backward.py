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
from itertools import product

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from optim_factory._compat import disable_dynamo, is_fsdp1_parameter
from optim_factory.call_stack import lightning_clips_gradients
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.errors import ConfigError, listed
from optim_factory.optimizer.grads.clipper import GradientClipper
from optim_factory.optimizer.grads.loss_scaling import LossScale
from optim_factory.optimizer.grads.per_parameter import Verdicts
from optim_factory.optimizer.params.param import can_train
from optim_factory.optimizer.params.parameters import Parameters
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.run import AnyRun, RuleRun
from optim_factory.optimizer.state.store import StateStore
from optim_factory.optimizer.step.stats import Stats
from optim_factory.optimizer.step.updater import Updater
from optim_factory.rules.base import Rule

BUCKET_BYTES = 16 << 20
"""Gradients wait until they add up to this, since each step has a fixed cost on the host."""

_CALL = "The update in backward()"
_STRAY_PASS = (
    "If that backward() was for another network, as when a generator's loss passes through a "
    "discriminator, leave these parameters out with backward(inputs=...) or requires_grad_(False)."
)
_WATCHERS: weakref.WeakSet[BackwardStep] = weakref.WeakSet()


@dataclass
class _Bucket:
    grads: dict[int, Tensor | None] = field(default_factory=dict)
    """By position in the table. They are taken out of `p.grad` while they wait."""
    nbytes: int = 0


class _OpenUpdate:
    """An update that has begun. It keeps the groups' settings as they were at that time."""

    def __init__(self, table: ParamTable, groups: Sequence[Group], rules: Sequence[Rule]) -> None:
        self.table, self.groups, self.rules = table, list(map(dict, groups)), rules
        # Weights that share memory wait for `step()`, since the backward pass may need the other.
        aliased = table.memory.aliased()
        self.positions = {
            id(p.param): i for i, p in enumerate(table.params) if p.name not in aliased
        }
        self.arrived: set[int] = set()
        self.stepped: set[int] = set()
        self.buckets: defaultdict[object, _Bucket] = defaultdict(_Bucket)
        self.verdicts: list[Verdicts] = []
        self.stats: list[Stats] = []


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
        self._optimizer, method = weakref.ref(optimizer), weakref.WeakMethod(self._on_gradient)

        def hook(param: Tensor) -> None:
            if on_gradient := method():
                on_gradient(param)

        for key, param in params.items():
            if not _runs_last(self._hooks.get(key)) and can_train(param) and param.is_leaf:
                self.release([key])
                trains = param.requires_grad  # torch refuses to hook a frozen parameter.
                self._hooks[key] = param.requires_grad_().register_post_accumulate_grad_hook(hook)
                param.requires_grad_(trains)

    def release(self, ids: Iterable[int]) -> None:
        for key in filter(self._hooks.__contains__, ids):
            self._hooks.pop(key).remove()

    def taken(self) -> set[int]:
        """The ids of the parameters whose gradients the update under way has taken."""
        update = self._update
        return {id(update.table.params[i].param) for i in update.arrived} if update else set()

    def require_idle(self, call: str) -> None:
        if self._update and not self._run.progress.unfinished:
            raise RuntimeError(
                f"{call} came between backward() and step(). Under step_in_backward, backward() "
                "begins an update that cannot be taken back. Call step() to end it first. "
                + _STRAY_PASS
            )

    def abandon(self) -> None:
        """Forgets the update that is under way, whose state a load has replaced."""
        self._update = None

    def finish(self, optimizer: Optimizer, loss: LossScale) -> None:
        """`step()`."""
        progress, update = self._run.progress, self._update
        if loss.scale is not None or loss.overflows is not None:
            progress.unfinished = _CALL if update else None
            raise RuntimeError(
                "step_in_backward cannot work with a GradScaler: backward() updates the weights "
                "before the scaler can unscale the gradients or find an overflow. Train in "
                "bfloat16 or float32 without a scaler, or turn step_in_backward off."
            )
        update = update or self._begin(optimizer)
        table = update.table
        for other in _WATCHERS - {self}:
            _refuse_taken_gradients(table, other.taken())
        with progress.changing("step()"):
            _refuse_late_gradients(update)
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
        _refuse_late_settings(update.groups, optimizer.param_groups, self._run.rules.keys)

    @disable_dynamo
    @torch.no_grad()
    def _on_gradient(self, param: Tensor) -> None:
        optimizer = self._optimizer() if self._optimizer else None
        if optimizer is None or param.grad is None:
            return
        with self._lock:
            self._run.progress.require_whole()
            update = self._update or self._begin(optimizer)
            if (index := update.positions.get(id(param))) is not None:
                with self._run.progress.changing(_CALL):
                    self._add(update, index)

    def _begin(self, optimizer: Optimizer) -> _OpenUpdate:
        run, groups = self._run, optimizer.param_groups
        run.begin_update_early(optimizer)
        _check_wrapping(run, table := self._state.before_step(groups))
        self._update = _OpenUpdate(table, groups, run.rules.of_each(groups))
        return self._update

    def _add(self, update: _OpenUpdate, index: int) -> None:
        info = update.table.params[index]
        if index in update.arrived:
            raise _second_gradient(info.name)
        update.arrived.add(index)
        # A bucket's kernels must follow its gradients in one stream, and FSDP2 has its own. All
        # ranks must fill their buckets of shared parameters alike, or the collectives would differ.
        is_cpu = info.device.type == "cpu"
        stream = None if is_cpu else torch.accelerator.current_stream(info.device)
        bucket = update.buckets[key := (info.device, stream, info.layout is None)]
        bucket.grads[index], info.param.grad = info.param.grad, None
        bucket.nbytes += info.largest_shard * info.param.itemsize
        if bucket.nbytes >= BUCKET_BYTES:
            self._step(update, update.buckets.pop(key).grads)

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


def check_at_build(run: AnyRun, table: ParamTable | None = None) -> None:
    """Refuses `step_in_backward` where other code would still change the gradients."""
    if run.options.step_in_backward and lightning_clips_gradients():
        raise ConfigError(
            "it frees the gradients before Lightning's gradient_clip_val can clip them",
            fix="Remove gradient_clip_val, and set the optimizer's max_grad_norm.",
            key="optimizer.step_in_backward",
            value=True,
        )
    _check_wrapping(run, table)


def _check_wrapping(run: AnyRun, table: ParamTable | None) -> None:
    """Refuses `step_in_backward` where a gradient is not final when its hook runs."""
    if not run.options.step_in_backward:
        return
    wrapping, params = run.wrapping, table.params if table else ()
    copies = [p.name for p in params if p.layout and (p.layout.assumed or not is_dtensor(p.param))]
    if wrapping.fsdp1 or any(is_fsdp1_parameter(info.param) for info in params):
        problem = "FSDP1 gives the parameters their gradients only as the backward pass ends"
    elif wrapping.ddps or copies:
        what = f"the gradients of {listed(copies, 3)} are" if copies else "the gradients are"
        problem = f"under DDP {what} averaged over the ranks after the update would have run"
    elif wrapping.norm_group:
        problem = "pipeline stages and ZeroRedundancyOptimizer complete a gradient too late for it"
    else:
        return
    fix = "Shard all parameters with FSDP2 (fully_shard) alone, or turn step_in_backward off."
    raise ConfigError(problem, fix=fix, key="optimizer.step_in_backward", value=True)


def _second_gradient(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} got a second gradient before step(), and step_in_backward may have updated it "
        "with the first. Call step() after every backward(): gradients cannot be accumulated. If "
        "the weight is used in a reentrant activation checkpoint and also elsewhere, pass "
        f"use_reentrant=False. {_STRAY_PASS}"
    )


def _refuse_taken_gradients(table: ParamTable, theirs: set[int]) -> None:
    if taken := [info.name for info in table.params if id(info.param) in theirs]:
        raise RuntimeError(
            f"Another optimizer with step_in_backward also holds {listed(taken, 3)}, and has used "
            "the gradients for its own update. Give each parameter to one optimizer, or call an "
            "optimizer's zero_grad() right before each backward() that is meant for it."
        )


def _refuse_late_gradients(update: _OpenUpdate) -> None:
    arrived = (update.table.params[index] for index in sorted(update.arrived))
    if late := [info.name for info in arrived if info.param.grad is not None]:
        raise RuntimeError(
            f"The gradients of {listed(late, 3)} were written after step_in_backward had taken "
            "them. DDP does that when it averages gradients. Use FSDP2 (fully_shard) in place of "
            "DDP, leave `p.grad` alone, or turn step_in_backward off."
        )


def _refuse_late_settings(used: Sequence[Group], groups: Sequence[Group], keys: list[str]) -> None:
    for (before, now), key in product(zip(used, groups, strict=False), ["lr", *keys]):
        if before[key] is not now[key] and before[key] != now[key]:
            raise RuntimeError(
                f"A parameter group's {key} changed from {before[key]} to {now[key]} between "
                "backward() and step(), but step_in_backward had already made this update with the "
                "old value. Set it before backward(), and call scheduler.step() after "
                "optimizer.step()."
            )


def _runs_last(hook: RemovableHandle | None) -> bool:
    """Ours takes the gradient away, so a hook that was registered later would find none."""
    hooks = hook and hook.hooks_dict_ref()
    return bool(hook and hooks and next(reversed(hooks)) == hook.id)


def _remove_all(hooks: dict[int, RemovableHandle]) -> None:
    for handle in hooks.values():
        handle.remove()
