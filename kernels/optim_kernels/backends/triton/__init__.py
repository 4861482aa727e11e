"""The CUDA back end: Triton kernels, which compile when they are first checked on a device."""

from __future__ import annotations

import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.backends.triton.backend import TritonBackend
from optim_kernels.self_check.comparison import checked


def load(device: torch.device) -> Backend:
    return checked(TritonBackend, device)
