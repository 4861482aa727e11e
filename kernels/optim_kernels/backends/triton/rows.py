"""Builds, on the host, the tables that `table` reads on the GPU."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.backends.addresses import Addresses, interleaved, locate
from optim_kernels.backends.triton import formats
from optim_kernels.backends.triton.table import MAX_OPERANDS, SPAN
from optim_kernels.ops import columns
from optim_kernels.ops.columns import Column, repeated
from optim_kernels.ops.lists import pick, without
from optim_kernels.ops.operands import ParamShard, memory_order
from optim_kernels.ops.quantization import BLOCK
from optim_kernels.ops.shards import Shards


class Table(NamedTuple):
    cells: Tensor
    rows: int
    programs: int
    aligned: bool


class Located(NamedTuple):
    """Shards with their addresses. A dense shard that is not contiguous is permuted to be so."""

    shards: Shards
    at: Addresses
    orders: dict[int, list[int]]
    """The index of each permuted shard → the order of its dimensions."""

    @classmethod
    def of(cls, shards: Shards, device: torch.device) -> Located:
        at = locate(shards, device)
        orders = {i: memory_order(shards.weights[i]) for i in at.left if _may_permute(shards[i])}
        if not orders:
            return cls(shards, at, orders)
        views = list(shards)
        for index, order in orders.items():
            views[index] = views[index].view(lambda tensor: tensor.permute(order))  # noqa: B023
        return cls(viewed := Shards.of(views), locate(viewed, device), orders)

    def alike(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Given one tensor for each shard, permutes each as its shard was."""
        views = list(tensors)
        for index, order in self.orders.items():
            if (tensor := views[index]) is not None:
                views[index] = tensor.permute(order)
        return views

    def by_quantization(self, moments: int | None) -> tuple[dict[bool, Sequence[int]], list[int]]:
        """Groups the shards' indices by whether they are quantized, and lists those left over.

        The kernel takes a quantized shard only if it has exactly `moments` quantized moments.
        """
        at = self.at
        taken = without(range(len(self.shards)), at.left)
        if not at.scales:
            return ({False: taken} if taken else {}), at.left
        counts = {i: sum(each.sizes[i] > 0 for each in at.scales) for i in taken}
        kinds = {n != 0: [i for i in taken if counts[i] == n] for n in (0, moments)}
        rest = [i for i in taken if counts[i] not in (0, moments)]
        return {kind: some for kind, some in kinds.items() if some}, sorted(at.left + rest)


def _may_permute(shard: ParamShard) -> bool:
    return shard.weight.ndim > 1 and shard.is_plain and not shard.is_order_sensitive


def tables(
    operands: Sequence[Column | None],
    indices: Sequence[int],
    device: torch.device,
    at: Addresses | None = None,
    is_int8: bool = False,
) -> Iterator[Table]:
    """Up to two tables for the rows at `indices`: one for aligned rows, and one for the others.

    Any operand but the first may be None. `at` supplies the step counts, noise and scales.
    """
    assert operands[0] is not None
    sizes = lengths = operands[0].sizes
    counting: list[array[int] | None] = [None] * 3
    scaling: list[array[int] | None] = [None] * 3
    rounds = None
    if at:
        rounds, *noise = at.noises or (None, None, None)
        counting = [at.steps.addresses, *noise]
    if at and is_int8:  # The size then counts a partial block as a full one.
        sizes, lengths = array("q", (BLOCK * size for size in at.scales[0].sizes)), at.widths
        scaling[: 1 + len(at.scales)] = lengths, *(each.addresses for each in at.scales)
    fields = [array("q", range(len(sizes))), sizes, *counting, *scaling]
    for column in (*operands, *[None] * (MAX_OPERANDS - len(operands))):
        fields += (column.addresses, _formats(column, rounds)) if column else (None, None)

    span = SPAN.value
    for aligned, own in _by_alignment(operands, lengths, indices).items():
        left = without(range(len(sizes)), own) if len(own) < len(sizes) else ()
        cells = interleaved([repeated(0, len(sizes)), *fields], left)
        firsts = array("q", accumulate([-(-size // span) for size in pick(sizes, own)], initial=0))
        programs = firsts.pop()
        cells[:: 1 + len(fields)] = firsts
        yield Table(upload(cells, device), len(own), programs, aligned)


def _formats(column: Column, rounds: array[int] | None) -> array[int]:
    """The column's formats as `formats` numbers them, which tells bfloat16's roundings apart."""
    numbers = [
        {columns.FORMATS[dtype]: number for dtype, number in each.items()}
        for each in (formats.NEAREST, formats.STOCHASTIC)
    ]
    if rounds is None and len(column.found) == 1:
        return repeated(numbers[0].get(column.formats[0], 0), len(column.formats))
    pairs = zip(column.formats, rounds or repeated(0, len(column.formats)), strict=True)
    return array("q", [numbers[is_stochastic].get(number, 0) for number, is_stochastic in pairs])


def _by_alignment(
    operands: Sequence[Column | None], lengths: array[int], indices: Sequence[int]
) -> dict[bool, Sequence[int]]:
    """A row is aligned if its addresses are multiples of 16 and its length is a multiple of 4."""
    faults = _low_bits(lengths, 3)
    for column in filter(None, operands):
        faults |= _low_bits(column.addresses, 15)
    if not faults:
        return {True: indices} if indices else {}
    is_off = faults.to_bytes(len(lengths), "little")
    kinds = {
        aligned: [i for i in indices if aligned != bool(is_off[i])] for aligned in (True, False)
    }
    return {aligned: own for aligned, own in kinds.items() if own}


def _low_bits(values: array[int], mask: int) -> int:
    """`value & mask` as one byte for each value, in one integer: a single `|` combines two."""
    low_bytes = values.tobytes()[:: values.itemsize]
    return int.from_bytes(low_bytes, "little") & int.from_bytes(
        bytes([mask]) * len(values), "little"
    )


def upload(cells: array[int], device: torch.device) -> Tensor:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "The triton back end cannot be captured in a CUDA graph, whose replays would read "
            "stale addresses. Call it outside the graph."
        )
    # From pageable memory the copy would wait for the stream. torch keeps pinned memory out of
    # use until the copy is done.
    return torch.frombuffer(cells, dtype=torch.int64).pin_memory().to(device, non_blocking=True)
