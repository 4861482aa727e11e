"""Updates the weights in two phases: `prepare` checks everything, and `apply` only writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import chain, groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from optim_factory._compat import profiled
from optim_factory.errors import logger
from optim_factory.optimizer.params.table import Group, ParamTable
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.store import StateStore
from optim_factory.optimizer.step import compiled, elementwise, matrix, two_pass
from optim_factory.optimizer.step.context import StepContext
from optim_factory.optimizer.step.group_step import GroupStep, group_steps
from optim_factory.optimizer.step.matrix_auto import agree_on_hardware, newton_schulz_of
from optim_factory.optimizer.step.matrix_plan import MatrixPlan, MatrixPlanner
from optim_factory.optimizer.step.offload import Piece, StateStreamer, count_runs, in_pieces
from optim_factory.optimizer.step.stats import NormMeter, Stats
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.lists import partition, pick
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import TwoPass


class PreparedUpdate(NamedTuple):
    """One update that has passed every check."""

    table: ParamTable
    groups: Sequence[Group]
    grads: Sequence[Tensor | None]
    pieces: list[tuple[Sequence[int], Piece]]
    """Each with the positions of its parameters in `table`."""


class Updater:
    def __init__(self, run: RuleRun, state: StateStore) -> None:
        self._run, self._state = run, state
        self.stats: Stats | None = None
        self._ranks_agree = False
        self._planners = WeakKeyDictionary[ParamTable, dict[object, MatrixPlanner]]()
        self._streamers: dict[torch.device, StateStreamer] = {}

    def agree_with_other_ranks(self, table: ParamTable) -> None:
        """Before the first step: compares the ranks, and settles on kernels that they all have."""
        if self._ranks_agree or not table.ranks:
            return
        run, rule = self._run, self._run.rules.main
        facts: dict[str, object] = {"the algorithm": rule.name, **run.options.effective()}
        facts |= {key: getattr(rule.config, key) for key in rule.added_keys}
        facts |= {f"the matrices of {name}": view for name, view in run.views.items()}
        facts |= {key: getattr(rule.config, key, None) for key in ("ns_backend", "ns_dtype")}
        facts |= table.describe() | table.describe_gradients()
        table.ranks.agree(facts, "Give every rank the same config, model and gradients.")
        names = table.ranks.share(table.backend(table.home).name)
        if len(set(names)) > 1:
            logger.warning("The ranks have different kernels (%s): all use portable.", set(names))
            for device in table.devices:
                failed, run.backends[device] = table.backend(device).failed, Backend(device)
                run.backends[device].failed = failed  # The device's own products may be at fault.
        if isinstance(rule, MatrixRule):
            agree_on_hardware(map(table.backend, table.devices), table.ranks)
            # `auto` goes by the hardware, and all ranks must pack their buckets in one dtype.
            dtype = table.backend(table.home).ns_dtype(newton_schulz_of(rule.config), 4096, 4096)
            if len(set(table.ranks.share(str(dtype)))) > 1:
                rule.config = dataclasses.replace(rule.config, ns_dtype="float32")
        self._ranks_agree = True

    def prepare(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        rules: Sequence[Rule],
        grads: Sequence[Tensor | None],
    ) -> PreparedUpdate:
        """Raises if the update cannot be applied. It changes no weight and no moment.

        Only a fault in a rule's own formula, or running out of memory, can still stop `apply`.
        """
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("step() cannot be captured in a CUDA graph. Call it outside.")
        if not table.has_offloaded:
            whole = range(len(table.params)), self._piece(table, groups, rules, grads)
            return PreparedUpdate(table, groups, grads, [whole])
        pieces = [
            (indices, self._piece(table.subset(indices), groups, rules, pick(grads, indices)))
            for indices in in_pieces(table, pick(self._state.offloaded_bytes, table.positions))
        ]
        return PreparedUpdate(table, groups, grads, pieces)

    def apply(
        self,
        prepared: PreparedUpdate,
        decisions: list[StepDecision] | None,
        loss_scale: Tensor | None,
    ) -> list[Stats]:
        """Takes what `GradientClipper.decide` returned, and returns the stats if any are due.

        After the last `apply` of an update, pass them all to `finish`.
        """
        table, state, update = prepared.table, self._state.held, self._run.progress.update
        is_measured = self._run.options.measures(update)
        meter = NormMeter(table, prepared.grads, loss_scale, state) if is_measured else None
        if decisions is not None:
            with profiled("optim_factory.update"):
                pieces = [self._decided(*each, decisions) for each in prepared.pieces]
                _count_update([step for piece in pieces for step in piece.steps])
                self._run_pieces(pieces, meter)
        return [meter.finish(update + 1, prepared.groups)] if meter else []

    def finish(self, table: ParamTable, stats: Sequence[Stats]) -> None:
        """Ends an update of the parameters in `table`."""
        for streamer in self._streamers.values():
            streamer.finish()
        if stats:
            self.stats = _joined(stats, table) if len(stats) > 1 else stats[0]

    def _piece(
        self,
        table: ParamTable,
        groups: Sequence[Group],
        rules: Sequence[Rule],
        grads: Sequence[Tensor | None],
    ) -> Piece:
        aliased = table.memory.aliased()
        try:
            steps = group_steps(table, groups, rules, grads, self._state, self._run)
        except KeyError:  # The user has cleared some state, or switched momentum on.
            self._state.lay_out(groups)
            steps = group_steps(table, groups, rules, grads, self._state, self._run)
        if self._run.options.compile:
            compiled.check(steps)
        piece = Piece(table, self._state.held, aliased, steps, self._plans(table, rules, steps))
        if not table.has_offloaded:
            return piece
        info, nbytes = table.params[0], self._state.offloaded_bytes[table.positions[0]]
        count = count_runs(info, rules[info.group], self._run.view(info.name), nbytes)
        runs = [self._plans(table, rules, steps, (count, index)) for index in range(count)]
        return piece._replace(stack_plans=runs)

    def _plans(
        self,
        table: ParamTable,
        rules: Sequence[Rule],
        steps: Sequence[GroupStep],
        experts: tuple[int, int] | None = None,
    ) -> dict[torch.device, MatrixPlan]:
        """Matrices get new owners only when the parameters or the groups' algorithms change."""
        known, plans = self._planners.setdefault(table, {}), {}
        for device in table.devices:
            if own := _matrix_steps(steps, device):
                if (key := (device, experts, *map(type, rules))) not in known:
                    known[key] = MatrixPlanner(self._run, table, rules, device, experts)
                plans[device] = known[key].plan(own)
        return plans

    def _decided(
        self, indices: Sequence[int], piece: Piece, decisions: list[StepDecision]
    ) -> Piece:
        if self._run.options.clip_scope == "parameter":
            own = pick(decisions, indices)
            return piece._replace(steps=[run for step in piece.steps for run in step.cut_by(own)])
        for step in piece.steps:
            step.decide(decisions[step.index])
        return piece

    def _run_pieces(self, pieces: Sequence[Piece], meter: NormMeter | None) -> None:
        def run(piece: Piece) -> None:
            compiles = self._run.options.compile
            _run_paths(piece, StepContext(piece.table, piece.state, piece.aliased, meter, compiles))

        for (device, is_offloaded), own in groupby(pieces, _place):
            if not is_offloaded:
                for piece in own:
                    run(piece)
                continue
            if device not in self._streamers:
                self._streamers[device] = StateStreamer(device)
            self._streamers[device].run(list(own), run)


def _place(piece: Piece) -> tuple[torch.device, bool]:
    return piece.table.home, piece.table.has_offloaded


def _matrix_steps(steps: Sequence[GroupStep], device: torch.device) -> list[GroupStep]:
    return [step for step in steps if step.device == device and isinstance(step.rule, MatrixRule)]


def _count_update(steps: Sequence[GroupStep]) -> None:
    """Advances every parameter's `step`, with one kernel for each device and skip flag."""
    for indices in partition([(step.device, id(step.decision.skip)) for step in steps]).values():
        alike = pick(steps, indices)
        lists = [step.shards.steps for step in alike]  # A single one keeps its metadata.
        if counts := lists[0] if len(lists) == 1 else list(chain.from_iterable(lists)):
            alike[0].backend.advance(counts, alike[0].decision)


def _joined(parts: Sequence[Stats], table: ParamTable) -> Stats:
    """The stats of an update that was made in parts, in the order of the table."""
    rows = {
        name: (group, row.to(table.home))
        for part in parts
        for name, group, row in zip(part.names, part.groups, part.squares, strict=True)
    }
    names = [info.name for info in table.params]
    groups, squares = zip(*(rows[name] for name in names), strict=True)
    return Stats(parts[0].update, names, list(groups), torch.stack(squares))


def _run_paths(piece: Piece, context: StepContext) -> None:
    """Every rank takes the paths in this order, so that their collectives match."""
    steps = [step for step in piece.steps if not isinstance(step.rule, MatrixRule)]
    fused = [step for step in steps if step.update.fused]
    elementwise.run_fused([s for s in fused if not isinstance(s.update.fused, TwoPass)], context)
    two_pass.run([s for s in fused if isinstance(s.update.fused, TwoPass)], context)
    elementwise.run_unfused([step for step in steps if not step.update.fused], context)
    for device, plan in piece.plans.items():
        matrix.run(plan, _matrix_steps(piece.steps, device), context)
