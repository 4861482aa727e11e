"""The address, size, format and shape of each tensor in a list, as parallel arrays.

Kernels that take raw pointers are given tables built from these arrays. `backends.metadata.read`
fills them. With thousands of tensors, a Python object for each would take most of the step.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

# The formats, as in backends/cpu/csrc/formats.h. A None in the place of a tensor is ABSENT.
ABSENT, UNUSABLE, FLOAT32, BFLOAT16, FLOAT16, INT16, INT64, INT8 = ALL_FORMATS = range(-2, 6)
FORMATS = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int16: INT16,
    torch.int64: INT64,
    torch.int8: INT8,
}
FLOATS = frozenset({FLOAT32, BFLOAT16, FLOAT16})
USABLE = frozenset(FORMATS.values())


class Column(NamedTuple):
    """The metadata of a list of tensors, with one entry for each tensor.

    A kernel can take the address of a tensor that is plain, contiguous, non-empty and within its
    storage. Any other tensor has the format UNUSABLE, and an address, size and shape of zero.
    """

    addresses: array[int]
    sizes: array[int]
    formats: array[int]
    shapes: array[int]
    """A hash of each shape."""
    found: frozenset[int]
    """The formats that occur. A slice of a column keeps the set of the whole column."""

    def outside(self, formats: Collection[int]) -> list[int]:
        """The indices of the tensors whose format is not among `formats`."""
        if self.found.issubset(formats):
            return []
        return [i for i, found in enumerate(self.formats) if found not in formats]

    def misfits(self, like: Column, formats: Collection[int]) -> list[int]:
        """The indices of the tensors that are outside `formats`, or shaped unlike `like`'s."""
        if self.shapes == like.shapes:
            return self.outside(formats)
        facts = enumerate(zip(self.formats, self.shapes, like.shapes, strict=True))
        return [i for i, (f, a, b) in facts if f not in formats or (a != b and f != ABSENT)]


class Described(list[Any]):
    """A list of tensors that caches its `Column`. Use it for one step, and do not change it."""

    def __init__(self, tensors: Iterable[Any], device: torch.device, column: Column) -> None:
        super().__init__(tensors)
        self.device, self.column = device, column

    def part(self, span: slice) -> Described:
        addresses, sizes, formats, shapes, found = self.column
        column = Column(addresses[span], sizes[span], formats[span], shapes[span], found)
        return Described(self[span], self.device, column)


def repeated(value: int, count: int) -> array[int]:
    return array("q", [value]) * count
