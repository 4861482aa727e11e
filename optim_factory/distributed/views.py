"""Views into buckets and batches, planned once on the meta device and recreated at each step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from optim_factory._compat import foreach_copy_

Pair = tuple[Tensor, Tensor]


class Views(NamedTuple):
    """Where some views lie in a contiguous tensor."""

    shapes: list[Sequence[int]]
    strides: list[Sequence[int]]
    offsets: list[int]

    @classmethod
    def of(cls, views: Iterable[Tensor]) -> Views:
        views = list(views)
        offsets = [int(view.storage_offset()) for view in views]
        return cls([view.shape for view in views], [view.stride() for view in views], offsets)

    def on(self, tensor: Tensor) -> list[Tensor]:
        offsets = map(int(tensor.storage_offset()).__add__, self.offsets)
        return list(map(tensor.as_strided, self.shapes, self.strides, offsets))


class Copies(NamedTuple):
    """The parts of some matrices: where they lie in a bucket, and where in a batch."""

    bucket: Views
    batch: Views

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> Copies:
        """Takes each part's two views, in the bucket's order. Evenly spaced parts are one copy."""
        by_matrix = sorted(pairs, key=lambda pair: int(pair[1].storage_offset()))
        fewest = min((list(map(_stacked, _runs(order))) for order in (pairs, by_matrix)), key=len)
        return cls(Views.of(view for view, _ in fewest), Views.of(view for _, view in fewest))

    def unpack(self, bucket: Tensor, batch: Tensor) -> None:
        if self.bucket.shapes:
            foreach_copy_(self.batch.on(batch), self.bucket.on(bucket))

    def pack(self, bucket: Tensor, batch: Tensor) -> None:
        if self.bucket.shapes:
            foreach_copy_(self.bucket.on(bucket), self.batch.on(batch))


def _runs(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    run: list[Pair] = []
    for pair in pairs:
        if run and not _continues(run, pair):
            yield run
            run = []
        run.append(pair)
    yield from filter(None, [run])


def _continues(run: Sequence[Pair], pair: Pair) -> bool:
    sides = zip(run[0], pair, strict=True)
    is_alike = all((a.shape, a.stride()) == (b.shape, b.stride()) for a, b in sides)
    gaps = _gaps(run[-1], pair)
    return is_alike and min(gaps) > 0 and (len(run) == 1 or gaps == _gaps(run[0], run[1]))


def _gaps(first: Pair, second: Pair) -> list[int]:
    return [
        int(b.storage_offset() - a.storage_offset()) for a, b in zip(first, second, strict=True)
    ]


def _stacked(run: Sequence[Pair]) -> Pair:
    if len(run) == 1:
        return run[0]
    bucket, batch = (
        view.as_strided((len(run), *view.shape), (gap, *view.stride()))
        for view, gap in zip(run[0], _gaps(run[0], run[1]), strict=True)
    )
    return bucket, batch
