"""Work on long lists with no Python for each item."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import TypeVar

from optim_kernels.ops.columns import ABSENT, Described

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def pick(items: Sequence[T], indices: Iterable[int]) -> list[T]:
    """Not to be changed: it is the list itself where all of it is picked."""
    if not (isinstance(items, list) and isinstance(indices, range)):
        return list(map(items.__getitem__, indices))
    if len(indices) == len(items):
        return items
    span = slice(indices.start, indices.stop)
    return items.part(span) if isinstance(items, Described) else items[span]


def as_range(indices: Sequence[int]) -> Sequence[int]:
    """A range where they are consecutive, which `pick` takes faster."""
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
    """Each key, with the indices where it stands."""
    if len(set(keys)) == 1:
        return {keys[0]: range(len(keys))}
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return dict(indices)
