"""List operations that run in C, since a step may handle thousands of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import TypeVar

from optim_kernels.ops.columns import ABSENT, Described

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def pick(items: Sequence[T], indices: Iterable[int]) -> list[T]:
    """The items at `indices`. Do not change the result: it may be `items` itself."""
    if not (isinstance(items, list) and isinstance(indices, range)):
        return list(map(items.__getitem__, indices))
    if len(indices) == len(items):
        return items
    span = slice(indices.start, indices.stop)
    return items.part(span) if isinstance(items, Described) else items[span]


def as_range(indices: Sequence[int]) -> Sequence[int]:
    """Consecutive indices as a range, which `pick` handles faster. Others are returned as is."""
    span = range(indices[0], indices[-1] + 1) if indices else range(0)
    return span if list(span) == list(indices) else indices


def where_none(items: Iterable[object]) -> list[int]:
    if isinstance(items, Described) and ABSENT not in items.column.found:
        return []
    return list(compress(count(), map(is_, items, repeat(None))))


def without(indices: Sequence[int], unwanted: Iterable[int]) -> Sequence[int]:
    gone = set(unwanted)
    return [index for index in indices if index not in gone] if gone else indices


def partition(keys: Sequence[K]) -> dict[K, Sequence[int]]:
    """Maps each distinct key to the indices at which it occurs."""
    if len(set(keys)) == 1:
        return {keys[0]: range(len(keys))}
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return dict(indices)


def batched(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Lists of consecutive items whose sizes add up to at most `limit`. A larger one is alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
