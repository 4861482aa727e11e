"""One decision for each step, the same on every rank: skip it, or scale its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from optim_factory._compat import scaler_iteration
from optim_factory.call_stack import calling_scaler
from optim_factory.optimizer.grads import clipping, norms
from optim_factory.optimizer.grads.loss_scaling import LossScale, must_unscale
from optim_factory.optimizer.grads.ranks import Fingerprint, RankChecks, fingerprint_of
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.progress import Outcome
from optim_factory.optimizer.run import AnyRun
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.ops.operands import StepDecision

_FLOAT32_MAX = torch.finfo(torch.float32).max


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
        """The decision for each group, or None for a skip that the host already knows of.

        `grads` are this rank's parts, dense and real. Another package's optimizer has no `rules`.
        """
        options, progress = self._run.options, self._run.progress
        self._steps_left_out, self._watch.limit = 0, options.max_grad_norm
        self._raise_mismatch(table)
        measures = options.clips or options.skip_nonfinite or bool(options.skip_spikes)
        is_shared = table.ranks is not None or table.norm_group is not None
        if not (measures or is_shared or loss.overflows is not None or loss.scale is not None):
            progress.grad_norm = None
            return [StepDecision()] * len(groups)

        holds_matrices = [isinstance(rule, MatrixRule) for rule in rules]
        scopes = clipping.scopes(options, holds_matrices or ["matrices" in g for g in groups])
        by_scope = norms.local_norms(table, grads if measures else (), scopes)
        skip = ranks_differ = torch.zeros_like(by_scope[0], dtype=torch.bool)
        if loss.overflows is not None:
            skip = torch.as_tensor(loss.overflows).to(by_scope).reshape(()) > 0
        fingerprint: Fingerprint = {}
        if table.ranks:
            fingerprint = fingerprint_of(self._run, table, groups, grads)
            by_scope, skip, ranks_differ = self._ranks.gather(
                table.ranks, by_scope, skip, fingerprint, groups
            )
        restarts = torch.full_like(skip, self._trains_other_parameters(table, groups))
        if table.norm_group:
            by_scope, skip, restarts = self._ranks.gather_norm_group(
                table, options, by_scope, skip, restarts
            )
        if is_shared and loss.overflows is not None:
            loss.report(skip)

        scales = None
        if loss.scale is not None:
            scales = loss.scale.to(by_scope).reshape(()).reciprocal().expand_as(by_scope)
            by_scope = by_scope * scales
        norm = norms.combined(by_scope) if len(by_scope) > 1 else by_scope[0]
        nonfinite = skip | ~norm.isfinite()
        if (options.max_grad_norm or math.inf) > (largest := self._largest_norm(table, rules)):
            nonfinite = nonfinite | (norm > largest)
        if options.skip_spikes:
            skip = skip | progress.spikes.is_spike(norm, skip, restarts, options.skip_spikes)
        if options.skip_nonfinite:
            skip = skip | nonfinite
        if (clips := clipping.factors(options, by_scope)) is not None:
            scales = clips if scales is None else clips * scales

        flags = torch.stack([norm, skip.to(norm), ranks_differ.to(norm), nonfinite.to(norm)])
        fetch = table.backend(table.home).fetch(flags)
        progress.expect(
            functools.partial(_outcome, fetch, measures, fingerprint, self._ranks, self._watch)
        )
        # Waiting only near the limit spares the device, and has all ranks raise at the same step.
        if progress.longest_streak >= (options.max_consecutive_skips or math.inf):
            check_streak(progress.settled().streak, options)
        if table.ranks:
            self._ranks.check_replicas(table, grads, progress)

        factors = [None] * len(by_scope) if scales is None else scales.float().unbind()
        if table.home.type == "cpu":
            self._raise_mismatch(table)
            if skip:
                return None
            decisions = [StepDecision(None if f is None or f == 1 else f) for f in factors]
        else:
            # The portable kernels copy their tensors if a skip is possible, so pass None if not.
            may_skip = options.skip_nonfinite or options.skip_spikes or is_shared
            flag = skip if may_skip or loss.overflows is not None else None
            decisions = [StepDecision(factor, flag) for factor in factors]
        return [decisions[scope] for scope in scopes.of_group]

    def _raise_mismatch(self, table: ParamTable) -> None:
        # Ranks must learn of a mismatch at the same step, so they wait for the last step's outcome.
        self._run.progress.settled(wait=table.ranks is not None)
        self._ranks.raise_mismatch(table)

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
    is_measured: bool,
    fingerprint: Fingerprint,
    ranks: RankChecks,
    watch: clipping.ClipWatch,
    wait: bool,
) -> Outcome | None:
    if (flags := fetch(wait)) is None:
        return None
    norm, skipped, ranks_differ, nonfinite = flags
    ranks.note(not skipped, fingerprint if ranks_differ else None)
    if not skipped:
        watch.observe(norm)
    return Outcome(norm if is_measured else None, skipped > ranks_differ, bool(nonfinite))


def check_streak(streak: int, options: Options) -> None:
    """The default limit outlasts a GradScaler's first overflows: it starts at 2**16 and halves."""
    if streak >= (options.max_consecutive_skips or math.inf):
        raise RuntimeError(
            f"The last {streak} steps all had NaN or inf gradients, so the model is not training. "
            "Check the loss and the data, or lower the learning rate. To go on regardless, raise "
            "max_consecutive_skips or set it to null."
        )
