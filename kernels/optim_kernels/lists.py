"""Work on long lists with no Python for each item."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def pick(items: Sequence[T], indices: Iterable[int]) -> list[T]:
    """Not to be changed: it is the list itself where all of it is picked."""
    if isinstance(items, list) and isinstance(indices, range):
        return items if len(indices) == len(items) else items[indices.start : indices.stop]
    return list(map(items.__getitem__, indices))


def as_range(indices: Sequence[int]) -> Sequence[int]:
    """A range where they are consecutive, which `pick` takes faster."""
    span = range(indices[0], indices[-1] + 1) if indices else range(0)
    return span if list(span) == list(indices) else indices


def where_none(items: Iterable[object]) -> list[int]:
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
