"""Device queries whose API differs between torch 2.6 and later releases."""

from __future__ import annotations

import contextlib
from typing import Any, cast

import torch


def default_device() -> torch.device:
    """The accelerator where one is usable, and else the CPU."""
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found or torch.device("cpu")


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` the current one of its type inside a `with` block."""
    if device.type == "cpu" or device.index is None:
        return contextlib.nullcontext()
    if hasattr(torch.accelerator, "device_index"):
        return torch.accelerator.device_index(device.index)
    switch = torch.get_device_module(device).device(device.index)
    return cast(contextlib.AbstractContextManager[Any], switch)


def cuda_allows_tf32() -> bool:
    """Whether CUDA's float32 products round their inputs to TF32."""
    flags = torch.backends.cuda.matmul
    # Where both exist, reading the older flag raises once the newer one has been set.
    if hasattr(flags, "fp32_precision"):
        return bool(flags.fp32_precision == "tf32")
    return bool(flags.allow_tf32)
