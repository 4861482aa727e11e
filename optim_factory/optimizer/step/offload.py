"""`offload_state`: streams the optimizer state from the host through the device, piece by piece.

Three pieces are on the device at a time. One is arriving, one is being updated, and one is on its
way back. Each direction has a stream of its own, and the host waits only in `finish`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_device_module

from optim_factory._compat import local
from optim_factory.distributed import regions
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.state.specs import State
from optim_factory.optimizer.step.group_step import GroupStep, Shape
from optim_factory.optimizer.step.matrix_plan import MatrixPlan
from optim_factory.plan import MatrixView
from optim_factory.rules.base import MatrixRule, Rule
from optim_kernels.ops.chunks import cut
from optim_kernels.ops.lists import batched, partition
from optim_kernels.ops.shards import Shards

DEVICE_BYTES = 256 << 20
"""The most state on a device at a time, unless the `smallest_part` of a parameter has more."""
_ALIGNMENT = 32  # Flat chunks end on whole vectors, so that cutting a tensor changes no rounding.


class Piece(NamedTuple):
    """Parameters that are updated together: all of a step's, unless their state is offloaded."""

    table: ParamTable
    state: Mapping[Tensor, State]
    aliased: frozenset[str]
    steps: list[GroupStep]
    plans: dict[torch.device, MatrixPlan]
    """The matrix rule's plan for each device that has matrices."""
    stack_plans: Sequence[dict[torch.device, MatrixPlan]] = ()
    """Where the piece is a stack of experts that has to be cut, the `plans` of each run of them."""


def smallest_part(rule: Rule, shape: Shape, view: MatrixView) -> int:
    """The fewest elements of a parameter whose state has to be on the device together."""
    if isinstance(rule, MatrixRule):
        return math.prod(shape[view.stacked :])
    return 1 if _is_elementwise(rule, shape) else math.prod(shape)


def _is_elementwise(rule: Rule, shape: Shape) -> bool:
    """A sum, such as LAMB's norm, spans the whole parameter, even if that is a stack of experts.

    Taking it in parts would change its rounding, and would bring the state to the device twice.
    """
    has_axes = any(spec.axes is not None for spec in rule.state(shape).values())
    return not (isinstance(rule, MatrixRule) or rule.passes() or has_axes)


def count_runs(info: ParamInfo, rule: Rule, view: MatrixView, state_bytes: int) -> int:
    """Into how many runs of experts every rank cuts its part of a stack. 0 leaves it whole."""
    most = DEVICE_BYTES // 3
    if state_bytes <= most or info.is_flat or not (isinstance(rule, MatrixRule) and view.stacked):
        return 0
    held = info.layout.regions if info.layout else [info.region]
    experts = max(regions.extents(region)[0] for region in held)
    return math.ceil(experts / max(1, experts * most // state_bytes))


def in_pieces(table: ParamTable, state_bytes: Sequence[int]) -> Iterator[Sequence[int]]:
    """The indices of each piece's parameters. `state_bytes` has an entry for each in the table.

    Parameters that only this rank has stay apart, so that all ranks cut the shared ones alike.
    """
    for indices in partition([(p.device, p.layout is None) for p in table.params]).values():
        yield from batched(indices, state_bytes.__getitem__, DEVICE_BYTES // 3)


class _OnDevice(NamedTuple):
    piece: Piece
    """With the device's copies in place of the host's tensors."""
    copies: list[tuple[Tensor, Tensor]]
    """Each tensor on the host, and its copy on the device."""
    stream: Any
    """The stream that allocated the copies, and that runs the kernels."""
    event: Any
    """The end of the transfer that was started last."""

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, copy in self.copies)


class StateStreamer:
    """Serves one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, get_device_module(device)
        self._uploads, self._downloads = self._module.Stream(device), self._module.Stream(device)
        self._returning: deque[_OnDevice] = deque()

    def run(self, pieces: Sequence[Piece], update: Callable[[Piece], None]) -> None:
        """Calls `update` on each piece while its state is on the device."""
        pieces = [chunk for piece in pieces for chunk in _chunks(piece)]
        ahead = None
        for piece, following in zip_longest(pieces, pieces[1:]):
            here, ahead = ahead or self._upload(piece, beside=0), None
            if following and here.nbytes + _nbytes(following) <= DEVICE_BYTES:
                ahead = self._upload(following, beside=here.nbytes)
            here.stream.wait_event(here.event)
            update(here.piece)
            back = [(copy, host) for host, copy in here.copies]
            self._returning.append(here._replace(event=self._copy(back, self._downloads)))
            del here, back

    def finish(self) -> None:
        """Waits until the host has all of the state, so that anyone may read it."""
        if self._returning:
            self._returning[-1].event.synchronize()
            self._returning.clear()

    def _upload(self, piece: Piece, beside: int) -> _OnDevice:
        self._make_room(DEVICE_BYTES - beside - _nbytes(piece))
        copies = {
            id(t): (t, torch.empty_like(t, device=self._device)) for t in _host_tensors(piece)
        }

        def on_device(tensors: Sequence[Any]) -> list[Any]:
            return [copies[id(each)][1] if id(each) in copies else each for each in tensors]

        steps = [replace(step, shards=step.shards.with_state(on_device)) for step in piece.steps]
        pairs, stream = list(copies.values()), self._module.current_stream(self._device)
        return _OnDevice(
            piece._replace(steps=steps), pairs, stream, self._copy(pairs, self._uploads)
        )

    def _make_room(self, room: int) -> None:
        """Frees the pieces that have been sent back. The newest may stay, if it fits in `room`."""
        while len(self._returning) > 1 or (self._returning and self._returning[0].nbytes > room):
            # The allocator gives this memory to the stream's next tensor at once.
            self._returning[0].stream.wait_event(self._returning[0].event)
            self._returning.popleft()

    def _copy(self, pairs: Sequence[tuple[Tensor, Tensor]], stream: Any) -> Any:
        """Copies each (source, target) after the kernels that are queued. Returns its event."""
        stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(stream):
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        return stream.record_event()


def _host_tensors(piece: Piece) -> list[Tensor]:
    shards = [step.shards for step in piece.steps]
    lists = (each for s in shards for each in (*s.moments, *s.scales, s.masters or ()))
    return [each for each in chain.from_iterable(lists) if isinstance(each, Tensor)]


def _nbytes(piece: Piece) -> int:
    return sum(tensor.nbytes for tensor in _host_tensors(piece))


def _chunks(piece: Piece) -> Iterator[Piece]:
    """Cuts up a parameter with too much state for one piece, as far as its rule allows."""
    step, nbytes, most = piece.steps[0], _nbytes(piece), DEVICE_BYTES // 3
    info, *others = piece.table.params
    if piece.stack_plans:
        yield from _runs_of_experts(piece)
    elif others or nbytes <= most or not _is_elementwise(step.rule, info.shape):
        yield piece
    else:
        (shard,) = step.shards
        is_contiguous = all(map(Tensor.is_contiguous, (shard.grad, *shard.outputs)))
        if step.update.fused and is_contiguous and not shard.scales:
            shard = shard.view(Tensor.flatten)
        shape, start = shard.weight.shape, shard.row_start
        limit = shape.numel() * most // nbytes // _ALIGNMENT * _ALIGNMENT
        for index in cut(shape, limit, len(shape) - 1 if start is None else start):
            yield piece._replace(steps=[replace(step, shards=Shards.of([shard.take(index)]))])


def _runs_of_experts(piece: Piece) -> Iterator[Piece]:
    """A rank takes part in every run, even one of which it holds no expert or no gradient."""
    (step,), (info,), count = piece.steps, piece.table.params, len(piece.stack_plans)
    state, reduced = piece.state[info.param], step.state_names(info.shape).reduced
    for index, plans in enumerate(piece.stack_plans):
        (span,) = regions.chunk(((0, len(local(info.param))),), count, index)
        experts = (slice(*span),)
        shards = [
            shard.take(experts)._replace(reduced=tuple(each[experts] for each in shard.reduced))
            for shard in step.shards
        ]
        own = {name: local(state[name])[experts] for name in reduced if name in state}
        steps = [replace(step, shards=Shards.of(shards))] if shards else [step]
        yield piece._replace(state={info.param: own}, steps=steps, plans=plans)
