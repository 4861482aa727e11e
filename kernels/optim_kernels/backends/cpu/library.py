"""The shared libraries, one for each instruction set, and the signatures of their functions."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import c_bool, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from optim_kernels._compat import TORCH_EXTENSION
from optim_kernels.errors import BackendUnavailable

INSTRUCTION_SETS = ("avx512_bf16", "avx512", "avx2", "plain")

_TABLE = (c_int, c_int64, c_void_p)  # The threads, the number of rows, and the rows.
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "supports_avx2": (c_bool,),
    "supports_avx512": (c_bool,),
    "supports_avx512_bf16": (c_bool,),
    "has_fast_bfloat16": (c_bool,),
    "use_openmp": (None, c_void_p),
    "prefer_huge_pages": (None, c_void_p, c_int64),
    "advance": (None, c_int64, c_void_p),
    "total_squares": (c_double, *_TABLE, c_void_p),
    "adam": (None, *_TABLE, c_void_p, c_double),
    "lion": (None, *_TABLE, c_void_p, c_double),
    "lamb_measure": (None, *_TABLE, c_void_p, c_double, c_void_p),
    "lamb_descend": (None, *_TABLE, c_void_p, c_double, c_void_p),
    "adafactor_measure": (None, *_TABLE, c_void_p, c_double, c_void_p),
    "adafactor_descend": (None, *_TABLE, c_void_p, c_double, c_void_p),
    "factor_scratch": (c_int64, c_int64, c_void_p),
    "advance_factors": (None, *_TABLE, c_void_p, c_double, c_void_p, c_int64),
    "sgd": (None, *_TABLE, c_void_p, c_double),
    "adagrad": (None, *_TABLE, c_void_p, c_double),
    "muon_direction": (None, *_TABLE, c_void_p),
    "muon_descend": (None, *_TABLE, c_void_p),
    "scratch_floats": (c_int64, c_void_p),
    "orthogonalize": (None, c_int, c_void_p, c_int64, c_int64),
}


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that were built and that this CPU supports, widest first."""
    try:
        plain = open_library("plain")
    except BackendUnavailable:
        return ()
    runs = (s for s in INSTRUCTION_SETS if s == "plain" or getattr(plain, f"supports_{s}")())
    return tuple(name for name in runs if _path(name).exists())


def widest_instruction_set() -> str:
    """The first of `instruction_sets` that is no wider than $OPTIM_KERNEL_ISA."""
    cap = os.environ.get("OPTIM_KERNEL_ISA") or INSTRUCTION_SETS[0]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"OPTIM_KERNEL_ISA is {cap!r}. Use one of {', '.join(INSTRUCTION_SETS)}.")
    open_library("plain")  # Raises with the cause where nothing was built.
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(cap) :]
    return next(name for name in instruction_sets() if name in allowed)


@functools.cache
def open_library(instruction_set: str) -> ctypes.CDLL:
    """The library for one instruction set. Calls into it release the GIL."""
    path = _path(instruction_set)
    if not path.exists() and sys.platform == "win32":
        raise BackendUnavailable(
            "The native CPU kernels do not build on Windows, with any compiler. They do under "
            "WSL. Set OPTIM_KERNEL=portable to go without them and without this message."
        )
    if not path.exists():
        raise BackendUnavailable(
            "The native CPU kernels were not built. "
            "Install GCC or Clang, then reinstall optim-factory."
        )
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise BackendUnavailable(
            f"The native CPU kernels do not load ({error}). Reinstall optim-factory."
        ) from error
    library.use_openmp(_torch_openmp())
    return library


def _path(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"_{instruction_set}.abi3.so")


def _torch_openmp() -> c_void_p:
    """The entry point of the OpenMP runtime that torch uses, so that both share one thread pool."""
    try:
        return ctypes.cast(ctypes.CDLL(TORCH_EXTENSION).GOMP_parallel, c_void_p)
    except (OSError, AttributeError) as error:
        raise BackendUnavailable(
            "The native CPU kernels run on torch's OpenMP threads, and this torch has none. "
            "Install a build of torch with OpenMP."
        ) from error
