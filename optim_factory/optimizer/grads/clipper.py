"""One decision for each step, the same on every rank: skip it, or scale its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factory._compat import scaler_iteration
from optim_factory.call_stack import calling_scaler
from optim_factory.errors import listed, logger
from optim_factory.optimizer.grads import clipping, norms
from optim_factory.optimizer.grads.loss_scaling import LossScale, must_unscale
from optim_factory.optimizer.grads.per_parameter import Verdicts, whole_norms
from optim_factory.optimizer.grads.ranks import Fingerprint, RankChecks, fingerprint_of
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.progress import Outcome
from optim_factory.optimizer.run import AnyRun
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.ops.operands import StepDecision

_FLOAT32_MAX = torch.finfo(torch.float32).max


class _Agreed(NamedTuple):
    """What all ranks know of a step once they have shared their norms."""

    norms: Tensor
    skip: Tensor
    restarts: Tensor
    """Whether `skip_spikes` must forget the recent norms."""
    ranks_differ: Tensor
    fingerprint: Fingerprint


class GradientClipper:
    """Decides on the device. The outcome reaches the host later, where `Progress` counts it."""

    def __init__(self, run: AnyRun) -> None:
        self._run = run
        self._ranks = RankChecks()
        self._watch = clipping.ClipWatch()
        self._steps_left_out = 0
        self._counted_iteration: object = None

    def answer_scaler(self, groups: Sequence[Group]) -> bool:
        """Whether `step()` unscales the gradients itself.

        It does so only when it clips, so that a trainer that clips sees unscaled gradients.
        """
        run = self._run
        if run.options.step_in_backward:  # So that `step()` learns of the scaler, and refuses it.
            return True
        config = run.rules and run.rules.main.config
        is_fused = getattr(config, "fused", True) and not getattr(config, "foreach", False)
        if (run.options.clips and is_fused) or must_unscale(groups, run.wrapping):
            return True
        # After an overflow the scaler still asks this, but calls no step(). So count the iterations
        # in which it asks. torch-npu's scaler asks twice in each.
        scaler = calling_scaler()
        if scaler and (iteration := scaler_iteration(scaler)) is not self._counted_iteration:
            check_streak(self._steps_left_out, run.options)
            self._steps_left_out, self._counted_iteration = self._steps_left_out + 1, iteration
        return False

    def decide(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        grads: Sequence[Tensor | None],
        loss: LossScale,
        rules: Sequence[Rule] = (),
    ) -> list[StepDecision] | None:
        """The decision for each group, or for each parameter under `clip_scope: parameter`.

        It is None for a skip of the whole step that the host already knows of. `grads` are this
        rank's parts, dense and real. Another package's optimizer has no `rules`.
        """
        options, progress = self._run.options, self._run.progress
        is_shared = table.ranks is not None or table.norm_group is not None
        if options.clip_scope == "parameter":
            verdicts = self.judge(table, grads, loss.scale, rules)
            skip = self.conclude(table, groups, grads, loss, [verdicts])
            if table.home.type == "cpu":
                return None if skip else verdicts.decisions()
            return verdicts.decisions(skip if is_shared or loss.overflows is not None else None)

        self._begin(table)
        if not (
            options.needs_norm or is_shared or loss.overflows is not None or loss.scale is not None
        ):
            progress.grad_norm = None
            return [StepDecision()] * len(groups)
        holds_matrices = [isinstance(rule, MatrixRule) for rule in rules]
        scopes = clipping.scopes(options, holds_matrices or ["matrices" in g for g in groups])
        local_norms = norms.local_norms(table, grads if options.needs_norm else (), scopes)
        agreed = self._agree(table, groups, grads, loss, local_norms)
        by_scope, scales = self._unscaled_and_clipped(agreed.norms, loss.scale)
        norm = norms.combined(by_scope) if len(by_scope) > 1 else by_scope[0]
        skip, nonfinite = agreed.skip, agreed.skip | self._is_nonfinite(norm, table, rules)
        if options.skip_spikes:
            skip = skip | progress.spikes.is_spike(norm, skip, agreed.restarts, options.skip_spikes)
        if options.skip_nonfinite:
            skip = skip | nonfinite
        self._report(table, grads, agreed._replace(skip=skip), norm, nonfinite.reshape(1))

        factors = [None] * len(by_scope) if scales is None else scales.float().unbind()
        if table.home.type == "cpu":
            if skip:
                return None
            decisions = [StepDecision(None if f is None or f.item() == 1 else f) for f in factors]
        else:
            # The portable kernels copy their tensors if a skip is possible, so pass None if not.
            may_skip = options.skip_nonfinite or options.skip_spikes or is_shared
            flag = skip if may_skip or loss.overflows is not None else None
            decisions = [StepDecision(factor, flag) for factor in factors]
        return [decisions[scope] for scope in scopes.of_group]

    def judge(
        self,
        table: ParamTable,
        grads: Sequence[Tensor | None],
        loss_scale: Tensor | None,
        rules: Sequence[Rule],
    ) -> Verdicts:
        """Under `clip_scope: parameter`, decides for some or all of a step's parameters."""
        options = self._run.options
        wholes, shares = whole_norms(table, grads if options.needs_norm else ())
        wholes, scales = self._unscaled_and_clipped(wholes, loss_scale)
        names = [None if g is None else p.name for p, g in zip(table.params, grads, strict=True)]
        nonfinite = self._is_nonfinite(wholes, table, rules)
        return Verdicts(names, shares, scales, nonfinite, options.skip_nonfinite)

    def conclude(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        grads: Sequence[Tensor | None],
        loss: LossScale,
        verdicts: Sequence[Verdicts],
    ) -> Tensor:
        """Counts a step whose parameters have all been judged. Returns whether to skip them all."""
        self._begin(table)
        shares = torch.cat([each.local_norms.to(table.home) for each in verdicts]).to(table.wide)
        names = [name for each in verdicts for name in each.names]
        agreed = self._agree(table, groups, grads, loss, norms.combined(shares).reshape(1), names)
        (norm,), _ = self._unscaled_and_clipped(agreed.norms, loss.scale)
        nonfinite = torch.cat([each.nonfinite.to(table.home) for each in verdicts]) | agreed.skip
        self._report(table, grads, agreed, norm, nonfinite, names)
        return agreed.skip

    def _begin(self, table: ParamTable) -> None:
        self._steps_left_out, self._watch.limit = 0, self._run.options.max_grad_norm
        self._raise_mismatch(table)

    def _agree(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        grads: Sequence[Tensor | None],
        loss: LossScale,
        by_scope: Tensor,
        order: Sequence[str | None] = (),
    ) -> _Agreed:
        """Adds up this rank's norms with the other ranks', and shares a scaler's overflow."""
        skip = ranks_differ = restarts = by_scope.new_zeros((), dtype=torch.bool)
        if loss.overflows is not None:
            skip = torch.as_tensor(loss.overflows).to(by_scope).reshape(()) > 0
        fingerprint: Fingerprint = {}
        if table.ranks:
            fingerprint = fingerprint_of(self._run, table, groups, grads, order)
            by_scope, skip, ranks_differ = self._ranks.gather(
                table.ranks, by_scope, skip, fingerprint, groups
            )
        if self._trains_other_parameters(table, groups):
            restarts = torch.ones_like(skip)
        if table.norm_group:
            by_scope, skip, restarts = self._ranks.gather_norm_group(
                table, self._run.options, by_scope, skip, restarts
            )
        if (table.ranks or table.norm_group) and loss.overflows is not None:
            loss.report(skip)
        return _Agreed(by_scope, skip, restarts, ranks_differ, fingerprint)

    def _unscaled_and_clipped(
        self, scaled_norms: Tensor, loss_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The norms without the loss scale, and the factor on the gradients of each."""
        if loss_scale is None:
            return scaled_norms, clipping.factors(self._run.options, scaled_norms)
        scales = loss_scale.to(scaled_norms).reshape(()).reciprocal().expand_as(scaled_norms)
        clips = clipping.factors(self._run.options, unscaled := scaled_norms * scales)
        return unscaled, scales if clips is None else clips * scales

    def _is_nonfinite(self, norm: Tensor, table: ParamTable, rules: Sequence[Rule]) -> Tensor:
        largest = self._largest_norm(table, rules)
        if (self._run.options.max_grad_norm or math.inf) > largest:
            return ~norm.isfinite() | (norm > largest)
        return ~norm.isfinite()

    def _report(
        self,
        table: ParamTable,
        grads: Sequence[Tensor | None],
        agreed: _Agreed,
        norm: Tensor,
        nonfinite: Tensor,
        names: Sequence[str | None] | None = None,
    ) -> None:
        """Sends the outcome to the host. `nonfinite` has one flag, or one for each of `names`."""
        options, progress = self._run.options, self._run.progress
        flags = torch.stack([norm, agreed.skip.to(norm), agreed.ranks_differ.to(norm)])
        fetch = table.backend(table.home).fetch(torch.cat([flags, nonfinite.to(norm)]))
        known = options, names, agreed.fingerprint, self._ranks, self._watch
        progress.expect(functools.partial(_outcome, fetch, *known))
        # Waiting only near the limit spares the device, and has all ranks raise at the same step.
        if progress.longest_streak >= (options.max_consecutive_skips or math.inf):
            check_streak(progress.settled().streak, options, progress.streaks)
        if table.ranks:
            self._ranks.check_replicas(table, grads, progress)
        if table.home.type == "cpu":
            self._raise_mismatch(table)

    def _raise_mismatch(self, table: ParamTable) -> None:
        # Ranks must learn of a mismatch at the same step, so they wait for the last step's outcome.
        self._run.progress.settled(wait=table.ranks is not None)
        self._ranks.raise_mismatch(table, self._run.options)

    def _trains_other_parameters(self, table: ParamTable, groups: Sequence[Group]) -> bool:
        """Whether the recent norms are those of other parameters, as after unfreezing some."""
        if not self._run.options.skip_spikes:
            return False
        trains = list(map(self._run.is_training, groups))
        names = [p.name for p in table.params if trains[p.group] and p.param.requires_grad]
        return self._run.progress.spikes.is_stale(names)

    def _largest_norm(self, table: ParamTable, rules: Sequence[Rule]) -> float:
        """A matrix rule's momentum is a sum that tends to g/(1 − μ), and must not overflow."""
        if not (self._run.rules and self._run.rules.fallback) or table.dtypes == {torch.float64}:
            return math.inf
        momentum: float = max((rule.config.momentum for rule in rules), default=0)
        return _FLOAT32_MAX * max(1 - momentum, 1e-6) / 2


def _outcome(
    fetch: Callable[[bool], list[float] | None],
    options: Options,
    names: Sequence[str | None] | None,
    fingerprint: Fingerprint,
    ranks: RankChecks,
    watch: clipping.ClipWatch,
    wait: bool,
) -> Outcome | None:
    if (flags := fetch(wait)) is None:
        return None
    norm, skipped, ranks_differ, *nonfinite = flags
    by_name, left_out = None, []
    if names is not None:
        by_name = {name: bool(flag) for name, flag in zip(names, nonfinite, strict=True) if name}
        left_out = [name for name, flag in by_name.items() if flag and options.skip_nonfinite]
        if left_out and len(left_out) == len(by_name):
            skipped = 1
        elif left_out:
            logger.warning("Skipped the update of %s, for NaN or inf gradients.", listed(left_out))
    ranks.note(not (skipped or left_out), fingerprint if ranks_differ else None)
    if not (skipped or left_out):
        watch.observe(norm)
    measured = norm if options.needs_norm else None
    return Outcome(measured, skipped > ranks_differ, any(nonfinite), by_name)


def check_streak(streak: int, options: Options, by_name: Mapping[str, int] | None = None) -> None:
    """The default limit outlasts a GradScaler's first overflows: it starts at 2**16 and halves."""
    if streak >= (options.max_consecutive_skips or math.inf):
        stuck = listed(name for name, own in (by_name or {}).items() if own == streak)
        where, what = (f" for {stuck}", "that part of the model") if stuck else ("", "the model")
        raise RuntimeError(
            f"The last {streak} steps all had NaN or inf gradients{where}, so {what} is not "
            "training. Check the loss and the data, or lower the learning rate. To go on "
            "regardless, raise max_consecutive_skips or set it to null."
        )
