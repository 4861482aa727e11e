"""The native CPU back end: vectorised C, built with the package and loaded through ctypes."""

from __future__ import annotations

import os

import torch

from optim_kernels.backends.cpu.backend import CpuBackend
from optim_kernels.backends.cpu.library import INSTRUCTION_SETS, instruction_sets, open_library

__all__ = ["CpuBackend", "instruction_sets", "load"]


def load(device: torch.device) -> CpuBackend:
    """The back end for the widest instruction set here, up to $OPTIM_KERNEL_ISA."""
    cap = os.environ.get("OPTIM_KERNEL_ISA") or INSTRUCTION_SETS[0]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"OPTIM_KERNEL_ISA is {cap!r}. Use one of {', '.join(INSTRUCTION_SETS)}.")
    open_library("plain")  # Raises with the cause where nothing was built.
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(cap) :]
    return CpuBackend(device, next(name for name in instruction_sets() if name in allowed))
