"""The Ascend back end, on the operators of torch-npu. Written against its release 2.13.0."""

from __future__ import annotations

import importlib

import torch

from optim_kernels.backends.npu.backend import NpuBackend
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.backends.selection import BackendUnavailable
from optim_kernels.self_check.comparison import checked


def load(device: torch.device) -> Backend:
    try:
        importlib.import_module("torch_npu")  # This registers the device's operators with torch.
    except ImportError as error:
        raise BackendUnavailable(
            f"The npu back end needs torch-npu, which cannot be imported: {error}."
        ) from error
    return checked(NpuBackend, device)
