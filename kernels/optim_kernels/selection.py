"""Chooses the back end for a device, and imports it on first use."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Mapping

import torch

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.errors import BackendUnavailable, OptimFactoryWarning

KERNELS = ("auto", "portable", "cpu", "triton", "npu")
_DEVICE_TYPES = {"cpu": "cpu", "triton": "cuda", "npu": "npu"}
_reported: set[str] = set()


def select(device: torch.device, kernel: str = "auto") -> Backend:
    """A new back end for `device`.

    `auto` means $OPTIM_KERNEL if that is set, and otherwise the fastest back end. Kernels that fail
    are then replaced by portable ones, with one warning. A back end that is named raises instead.
    """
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
    """Describes only the first fault: it often causes the others, as a missing compiler does."""
    return f"{next(iter(failed.values()))} The kernels that failed: {', '.join(failed)}."


def _load(name: str, device: torch.device) -> Backend:
    if name == "portable":
        return Backend(device)
    if device.type != _DEVICE_TYPES[name]:
        raise BackendUnavailable(
            f"The {name} back end serves {_DEVICE_TYPES[name]} tensors, and these are on {device}. "
            "Ask for the kernel 'auto'."
        )
    if name == "cpu":
        from optim_kernels.backends.cpu.backend import CpuBackend

        return CpuBackend(device)
    from optim_kernels.self_check.comparison import checked

    return checked(_accelerator_class(name), device)


def _accelerator_class(name: str) -> type[Backend]:
    try:
        if name == "triton":
            from optim_kernels.backends.triton.backend import TritonBackend

            return TritonBackend
        from optim_kernels.backends.npu.backend import NpuBackend

        importlib.import_module("torch_npu")  # This registers the device's operators with torch.
        return NpuBackend
    except ImportError as error:
        package = "Triton" if name == "triton" else "torch-npu"
        raise BackendUnavailable(
            f"The {name} back end needs {package}, which cannot be imported: {error}."
        ) from error
