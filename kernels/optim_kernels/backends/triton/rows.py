"""The host's side of `table`: which shards a kernel can take, and the rows that describe them."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from optim_kernels.backends.triton import formats
from optim_kernels.backends.triton.table import MAX_OPERANDS, SPAN
from optim_kernels.ops import columns
from optim_kernels.ops.addresses import Addresses, interleaved, locate
from optim_kernels.ops.columns import Column, is_plain, repeated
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
    """Shards as row-major arrays. One that is dense in another order is viewed in that order."""

    shards: Shards
    at: Addresses
    orders: dict[int, list[int]]
    """The dimensions of those that are viewed."""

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
        """One tensor for each shard, viewed as that shard is."""
        views = list(tensors)
        for index, order in self.orders.items():
            if (tensor := views[index]) is not None:
                views[index] = tensor.permute(order)
        return views

    def by_coding(self, coded_moments: int | None) -> tuple[dict[bool, Sequence[int]], list[int]]:
        """The shards in floats and those with so many moments in codes; then the rest."""
        at = self.at
        taken = without(range(len(self.shards)), at.left)
        if not at.scales:
            return ({False: taken} if taken else {}), at.left
        counts = {i: sum(each.sizes[i] > 0 for each in at.scales) for i in taken}
        kinds = {n != 0: [i for i in taken if counts[i] == n] for n in (0, coded_moments)}
        rest = [i for i in taken if counts[i] not in (0, coded_moments)]
        return {kind: some for kind, some in kinds.items() if some}, sorted(at.left + rest)


def _may_permute(shard: ParamShard) -> bool:
    """Random bits and blocks follow the row-major order, so there memory must too."""
    is_indexed = shard.noise or shard.scales
    return (
        not is_indexed
        and shard.weight.ndim > 1
        and all(map(is_plain, (shard.grad, *shard.outputs)))
    )


def tables(
    operands: Sequence[Column | None],
    indices: Sequence[int],
    device: torch.device,
    at: Addresses | None = None,
    is_coded: bool = False,
) -> Iterator[Table]:
    """Of these rows, those that are aligned, then the others.

    Any operand but the first may be None. `at` has their steps, noise and scales.
    """
    assert operands[0] is not None
    sizes = lengths = operands[0].sizes
    counting: list[array[int] | None] = [None] * 3
    coding: list[array[int] | None] = [None] * 3
    rounds = None
    if at:
        rounds, *noise = at.noises or (None, None, None)
        counting = [at.steps.addresses, *noise]
    if at and is_coded:  # The row then counts each block as a full one.
        sizes, lengths = array("q", (BLOCK * size for size in at.scales[0].sizes)), at.widths
        coding[: 1 + len(at.scales)] = lengths, *(each.addresses for each in at.scales)
    fields = [array("q", range(len(sizes))), sizes, *counting, *coding]
    for column in (*operands, *[None] * (MAX_OPERANDS - len(operands))):
        fields += (column.addresses, _formats(column, rounds)) if column else (None, None)

    span = SPAN.value
    for aligned, own in _by_alignment(operands, lengths, indices).items():
        left = without(range(len(sizes)), own) if len(own) < len(sizes) else ()
        cells = interleaved([repeated(0, len(sizes)), *fields], left)
        firsts = array("q", accumulate([-(-size // span) for size in pick(sizes, own)], initial=0))
        programs = firsts.pop()
        cells[:: 1 + len(fields)] = firsts
        yield Table(_upload(cells, device), len(own), programs, aligned)


def _formats(column: Column, rounds: array[int] | None) -> array[int]:
    """The codes of `formats`, which tell the roundings of bfloat16 apart."""
    codes = [
        {columns.FORMATS[dtype]: code for dtype, code in each.items()}
        for each in (formats.NEAREST, formats.STOCHASTIC)
    ]
    if rounds is None and len(column.found) == 1:
        return repeated(codes[0].get(column.formats[0], 0), len(column.formats))
    pairs = zip(column.formats, rounds or repeated(0, len(column.formats)), strict=True)
    return array("q", [codes[is_stochastic].get(code, 0) for code, is_stochastic in pairs])


def _by_alignment(
    operands: Sequence[Column | None], lengths: array[int], indices: Sequence[int]
) -> dict[bool, Sequence[int]]:
    """Aligned means addresses that 16 divides, and a length that 4 does."""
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
    """One integer with a byte for each value, so that thousands are combined in one operation."""
    low_bytes = values.tobytes()[:: values.itemsize]
    return int.from_bytes(low_bytes, "little") & int.from_bytes(
        bytes([mask]) * len(values), "little"
    )


def _upload(cells: array[int], device: torch.device) -> Tensor:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "The triton back end cannot be captured in a CUDA graph, whose replays would read "
            "stale addresses. Call it outside the graph."
        )
    # From pageable memory the copy would wait for the stream. torch keeps pinned memory out of
    # use until the copy is done.
    return torch.frombuffer(cells, dtype=torch.int64).pin_memory().to(device, non_blocking=True)
