"""Lists of shards and of matrix jobs, stored as one list a field to save an object a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Any, TypeVar

from torch import Tensor

from optim_kernels.ops.lists import partition, pick
from optim_kernels.ops.operands import Noise, ParamShard
from optim_kernels.ops.updates import MatrixJob, Update

K = TypeVar("K")
Tensors = list[Tensor | None]

_LACKING: Any = object()
"""Pads the moments of a shard that has fewer than others. A None there is a user's mistake."""


@dataclass(frozen=True, eq=False)
class Shards(Sequence[ParamShard]):
    """A sequence of `ParamShard`, with one list for each field.

    An entry is None where that shard lacks the field. A whole list is None where all shards do.
    """

    weights: list[Tensor]
    grads: list[Tensor]
    steps: list[Tensor]
    moments: tuple[Tensors, ...] = ()
    masters: Tensors | None = None
    noises: list[Noise | None] | None = None
    scales: tuple[Tensors, ...] = ()
    reduced: tuple[list[Tensor], ...] = ()
    """All shards have the same number of these."""

    @classmethod
    def of(cls, shards: Sequence[ParamShard]) -> Shards:
        if isinstance(shards, Shards):
            return shards
        return cls(
            [shard.weight for shard in shards],
            [shard.grad for shard in shards],
            [shard.step for shard in shards],
            moments_by_place(shard.moments for shard in shards),
            _unless_empty([shard.master for shard in shards]),
            _unless_empty([shard.noise for shard in shards]),
            transposed(shard.scales for shard in shards),
            tuple(map(list, zip(*(shard.reduced for shard in shards), strict=True))),
        )

    @classmethod
    def joined(cls, parts: Sequence[Shards]) -> Shards:
        """The concatenation of `parts`."""
        if len(parts) == 1:
            return parts[0]

        def join(lists: Iterable[Any], filler: object = None) -> list[Any]:
            pairs = zip(lists, parts, strict=True)
            return list(chain.from_iterable(items or [filler] * len(part) for items, part in pairs))

        return cls(
            join(part.weights for part in parts),
            join(part.grads for part in parts),
            join(part.steps for part in parts),
            tuple(join(each, _LACKING) for each in zip_longest(*(part.moments for part in parts))),
            _unless_empty(join(part.masters for part in parts)),
            _unless_empty(join(part.noises for part in parts)),
            tuple(map(join, zip_longest(*(part.scales for part in parts)))),
            tuple(map(join, zip(*(part.reduced for part in parts), strict=True))),
        )

    def select(self, indices: Sequence[int]) -> Shards:
        if indices == range(len(self)):
            return self
        take: Callable[[list[Any]], list[Any]] = functools.partial(pick, indices=indices)
        return replace(
            self.with_state(take),
            weights=take(self.weights),
            grads=take(self.grads),
            noises=self.noises and take(self.noises),
        )

    def averages(self, update: Update) -> tuple[Tensors, ...]:
        """The weights' averages, if `update` keeps any: each shard's last moment."""
        if not update.averages:
            return ()
        if set(map(id, self.moments[-1])).isdisjoint([id(_LACKING), id(None)]):
            return self.moments[-1:]
        return ([shard.moments[-1] for shard in self],)

    def with_state(self, change: Callable[[list[Any]], list[Any]]) -> Shards:
        """A copy with `change` applied to each list of optimizer state."""
        return replace(
            self,
            steps=change(self.steps),
            moments=tuple(map(change, self.moments)),
            masters=self.masters and change(self.masters),
            scales=tuple(map(change, self.scales)),
            reduced=tuple(map(change, self.reduced)),
        )

    def gradients_alone(self) -> Shards:
        """For a pass that touches only `reduced`. The gradients stand in for the weights."""
        return Shards(self.grads, self.grads, self.steps, reduced=self.reduced)

    def views_of(self, batch: Tensor) -> Sequence[Tensor]:
        """Splits a batch, in row-major order, into one tensor shaped like each weight."""
        shapes = list(map(attrgetter("shape"), self.weights))
        if set(shapes) == {batch.shape[1:]}:
            return batch.contiguous().unbind()
        parts = batch.reshape(-1).split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, i: int) -> ParamShard:  # type: ignore[override]
        scales = [each[i] for each in self.scales]
        while scales and scales[-1] is None:
            scales.pop()
        moments = tuple(each[i] for each in self.moments if each[i] is not _LACKING)
        if any(moment is None for moment in moments):
            raise ValueError("An entry of the optimizer's state is None. To reset it, delete it.")
        return ParamShard(
            self.weights[i],
            self.grads[i],
            self.steps[i],
            moments,  # type: ignore[arg-type]
            self.masters[i] if self.masters else None,
            self.noises[i] if self.noises else None,
            tuple(scales),
            tuple(each[i] for each in self.reduced),
        )

    def __iter__(self) -> Iterator[ParamShard]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True, eq=False)
class MatrixJobs(Sequence[MatrixJob]):
    """A sequence of `MatrixJob`, with one list for each field."""

    shards: Shards
    updates: Sequence[Update]
    scales: Sequence[float]

    @classmethod
    def of(cls, jobs: Sequence[MatrixJob]) -> MatrixJobs:
        if isinstance(jobs, MatrixJobs):
            return jobs
        shards = Shards.of([job.shard for job in jobs])
        return cls(shards, [job.update for job in jobs], [job.scale for job in jobs])

    def select(self, indices: Sequence[int]) -> MatrixJobs:
        if indices == range(len(self)):
            return self
        shards = self.shards.select(indices)
        return MatrixJobs(shards, pick(self.updates, indices), pick(self.scales, indices))

    def by_update(self) -> list[tuple[Update, Sequence[int]]]:
        """Each update, with the indices of its jobs."""
        indices = partition(list(map(id, self.updates))).values()
        return [(self.updates[each[0]], each) for each in indices]

    def keys(self, key: Callable[[Update], K]) -> list[K]:
        """`key(job.update)` for each job, with one call for each distinct update."""
        known = {id(update): key(update) for update, _ in self.by_update()}
        return list(map(known.__getitem__, map(id, self.updates)))

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, i: int) -> MatrixJob:  # type: ignore[override]
        return MatrixJob(self.shards[i], self.updates[i], self.scales[i])

    def __iter__(self) -> Iterator[MatrixJob]:
        return map(MatrixJob, self.shards, self.updates, self.scales)


def transposed(rows: Iterable[Sequence[Tensor | None]]) -> tuple[Tensors, ...]:
    """Turns one row for each shard into one list for each position, padded with None."""
    return tuple(map(list, zip_longest(*rows)))


def moments_by_place(rows: Iterable[Sequence[Tensor]]) -> tuple[Tensors, ...]:
    return tuple(map(list, zip_longest(*rows, fillvalue=_LACKING)))


def _unless_empty(items: list[Any]) -> list[Any] | None:
    return items if set(map(type, items)) - {type(None)} else None
