"""Runs the native Newton-Schulz on a batch: its steps, its scratch memory and its threads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_bool, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from optim_kernels.backends.cpu.tables import doubles
from optim_kernels.newton_schulz.coefficients import BASIS, CLIP, OCTICS, Row
from optim_kernels.newton_schulz.fast import spike_count
from optim_kernels.newton_schulz.iteration import NewtonSchulz, is_fast, multiply_adds, runs

# Threads that share a matrix wait for each other after each product. These are the multiply-adds
# for each thread from which sharing is a gain, and from which the waiting is negligible.
_SHARING_PAYS, _SHARING_IS_FREE = 1 << 23, 1 << 29
_WORK_OF_A_PASS = 64  # The multiply-adds that take as long as moving one element through memory.
# Measured on a Zen 5. The cost is that of a multiply-add, with the rounding, over float32's.
_BFLOAT16_MIN_SIDE, _BFLOAT16_COST, _FAST_BFLOAT16_ASPECT = 128, 0.58, 5


class Batch(ctypes.Structure):
    """Mirrors `Batch` in csrc/newton_schulz.c."""

    _fields_ = (
        ("count", c_int64),
        ("rows", c_int64),
        ("cols", c_int64),
        ("data", c_void_p),
        ("shards", c_void_p),
        ("rules", c_void_p),
        ("places", c_void_p),
        ("step_count", c_int64),
        ("steps", c_void_p),
        ("scratch", c_void_p),
        ("worker_floats", c_int64),
        ("fast", c_void_p),
        ("bfloat16", c_bool),
        ("variances", c_void_p),
        ("beta2", c_double),
        ("inputs_first", c_bool),
    )


class _Steps(ctypes.Structure):
    _fields_ = (("steps", POINTER(c_double)), ("count", c_int64))


class Fast(ctypes.Structure):
    """Mirrors `Fast` in csrc/iteration.h."""

    _fields_ = (
        ("spikes", c_int64),
        ("basis", _Steps * 2),
        ("clip", _Steps),
        ("octics", POINTER(c_double)),
    )


class BatchRunner:
    def __init__(self, native: ctypes.CDLL) -> None:
        self._native = native
        self._kept_scratch: Tensor | None = None

    def run(self, batch: Batch, ns: NewtonSchulz, dtype: torch.dtype, budget: int) -> None:
        """Uses up to `budget` bytes of scratch memory, or more if a single matrix needs it."""
        steps, work = _steps_and_work(ns, batch.rows, batch.cols, dtype)
        batch.step_count, batch.steps = len(ns.coefficients), ctypes.addressof(steps)
        batch.fast, batch.bfloat16 = None, dtype == torch.bfloat16
        if is_fast(ns, batch.rows, batch.cols):
            batch.fast = ctypes.addressof(_fast(spike_count(min(batch.rows, batch.cols))))
        self._launch(batch, work, budget)

    def run_without_iterating(self, batch: Batch, budget: int) -> None:
        """Only NorMuon's normalization, which thus gives the bits that it has after `run`."""
        self._launch(batch, _WORK_OF_A_PASS * batch.rows * batch.cols, budget)

    def _launch(self, batch: Batch, work: int, budget: int) -> None:
        threads = torch.get_num_threads()
        floats = self._native.scratch_floats(ctypes.addressof(batch))
        workers, alone = share_out(batch.count, work, threads, budget // (4 * floats))
        scratch = self._scratch(floats * workers, budget)
        batch.scratch, batch.worker_floats = scratch.data_ptr(), floats
        self._native.orthogonalize(threads, ctypes.addressof(batch), workers, alone)

    def _scratch(self, floats: int, budget: int) -> Tensor:
        """Reused between steps if within `budget`: page faults cost as much as a whole pass."""
        if self._kept_scratch is not None and len(self._kept_scratch) >= floats:
            return self._kept_scratch
        self._kept_scratch = None
        scratch = torch.empty(floats, dtype=torch.float32, device="cpu")
        self._native.prefer_huge_pages(scratch.data_ptr(), scratch.nbytes)
        if scratch.nbytes <= budget:
            self._kept_scratch = scratch
        return scratch


def _steps(cut: Iterable[Sequence[Row]]) -> ctypes.Array[c_double]:
    """One `Step` of csrc/iteration.h for each step of each run."""
    return doubles(x for run in cut for i, row in enumerate(run, 1) for x in (*row, i == len(run)))


@functools.lru_cache(maxsize=1024)
def _steps_and_work(
    ns: NewtonSchulz, rows: int, cols: int, dtype: torch.dtype
) -> tuple[ctypes.Array[c_double], int]:
    return _steps(runs(ns, rows, cols, dtype)), multiply_adds(ns, rows, cols, dtype)


@functools.cache
def _fast(spikes: int) -> Fast:
    basis = tuple(_Steps(_steps([row] for row in rows), len(rows)) for rows in BASIS)
    octics = doubles(x for row in OCTICS for x in row)
    return Fast(spikes, basis, _Steps(_steps([CLIP]), len(CLIP)), octics)


@functools.lru_cache(maxsize=1024)
def gains_from_bfloat16(ns: NewtonSchulz, rows: int, cols: int) -> bool:
    """Whether bfloat16 products at twice float32's rate make the whole iteration quicker.

    They need restarts, whose cost grows with the long side, and passes that round the operands.
    """
    n, m = sorted((rows, cols))
    if is_fast(ns, rows, cols):
        return m <= _FAST_BFLOAT16_ASPECT * n
    narrow, wide = (multiply_adds(ns, n, m, dtype) for dtype in (torch.bfloat16, torch.float32))
    return n >= _BFLOAT16_MIN_SIDE and _BFLOAT16_COST * narrow < wide


def share_out(count: int, work: int, threads: int, room: int) -> tuple[int, int]:
    """How many threads each work on a matrix of their own, and on how many matrices in all.

    All threads then work together on each remaining matrix. A matrix costs `work` multiply-adds,
    and the scratch memory holds `room` matrices at once.
    """
    speedup = min(threads, work // _SHARING_PAYS)
    workers = min(threads, count, room)
    if workers < max(2, speedup) or work >= threads * _SHARING_IS_FREE:
        return 1, 0
    rest = count % workers
    return workers, count if rest > speedup else count - rest
