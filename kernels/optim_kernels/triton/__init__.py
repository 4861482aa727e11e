"""The CUDA back end: Triton kernels, which compile when they are first checked on a device."""

from __future__ import annotations

import torch

from optim_kernels.backend import Backend
from optim_kernels.self_check import checked
from optim_kernels.triton.backend import TritonBackend


def load(device: torch.device) -> Backend:
    return checked(TritonBackend, device)
