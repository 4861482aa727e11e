"""Which back end serves a device."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Mapping

import torch

from optim_kernels.backends.portable.backend import Backend

KERNELS = ("auto", "portable", "cpu", "triton", "npu")
_DEVICE_TYPES = {"cpu": "cpu", "triton": "cuda", "npu": "npu"}
_reported: set[str] = set()


class BackendUnavailable(RuntimeError):
    """A back end is not installed, does not build, or failed its self-check."""


class OptimFactoryWarning(UserWarning):
    """The category of every warning of this library: the run may be wrong, or slow."""


def select(device: torch.device, kernel: str = "auto") -> Backend:
    """A new back end. `auto` defers to $OPTIM_KERNEL, and does without what fails, warning once."""
    if kernel == "auto":
        kernel = os.environ.get("OPTIM_KERNEL") or "auto"
    if kernel not in KERNELS:
        raise ValueError(f"There is no kernel {kernel!r}. Use one of {', '.join(KERNELS)}.")
    if kernel != "auto":
        backend = _load(kernel, device)
        if backend.failed:
            raise BackendUnavailable(_describe(backend.failed))
        return backend
    fastest = {served: name for name, served in _DEVICE_TYPES.items()}.get(device.type, "portable")
    try:
        backend = _load(fastest, device)
        fault = backend.failed and f"{_describe(backend.failed)} Slower ones take their place."
    except BackendUnavailable as error:
        backend, fault = Backend(device), f"{error} The slower portable kernels run instead."
    if fault and fastest not in _reported:
        _reported.add(fastest)
        warnings.warn(fault, OptimFactoryWarning, stacklevel=2)
    return backend


def _describe(failed: Mapping[str, str]) -> str:
    """The first fault is often the cause of the others, as a missing compiler is."""
    return f"{next(iter(failed.values()))} The kernels that failed: {', '.join(failed)}."


def _load(name: str, device: torch.device) -> Backend:
    if name == "portable":
        return Backend(device)
    if device.type != _DEVICE_TYPES[name]:
        raise BackendUnavailable(
            f"The {name} back end serves {_DEVICE_TYPES[name]} tensors, and these are on {device}. "
            "Ask for the kernel 'auto'."
        )
    try:
        module = importlib.import_module(f"optim_kernels.backends.{name}")
    except ImportError as error:
        raise BackendUnavailable(f"The {name} back end cannot be imported: {error}.") from error
    backend: Backend = module.load(device)
    return backend
