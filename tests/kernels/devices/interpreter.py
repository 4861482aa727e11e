"""The triton back end on CPU tensors, its kernels run by Triton's interpreter."""

import contextlib
import os
from unittest import mock

import numpy
import torch

from optim_kernels import selection
from optim_kernels.backends.portable.backend import Backend


def set_up():
    os.environ["TRITON_INTERPRET"] = "1"
    numpy.seterr(all="ignore")  # A GPU does not warn of overflows and NaNs either.
    return serve_the_cpu()


def accelerators_dtype(backend, *arguments):
    with mock.patch.object(backend, "device", torch.device("cuda")):
        return Backend.ns_dtype(backend, *arguments)


def serve_the_cpu():
    """Replace the few calls that need a CUDA driver, and make the choices that a GPU gets."""
    from optim_kernels.backends.triton.backend import TritonBackend

    TritonBackend.ns_dtype = accelerators_dtype
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.Tensor.pin_memory = torch.Tensor.clone
    selection._DEVICE_TYPES = {"triton": "cpu"}
    os.environ.pop("OPTIM_KERNEL", None)
    return torch.device("cpu")
