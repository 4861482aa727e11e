"""Newton-Schulz under `allow_fp16_accumulation`, with its float16 sums simulated."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz import products
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.self_check import comparison as self_check
from tests.kernels.devices.interpreter import accelerators_dtype
from tests.kernels.newton_schulz.test_float16_range import run
from tests.oracles import relative_error
from tests.versions import needs

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
FLAGS = torch.backends.cuda.matmul
needs_the_setting = needs("torch", "2.7", "allow_fp16_accumulation")


class Float16Sums(TorchFunctionMode):
    """Rounds the sum of a float16 product after every 16 terms, as a tensor core would."""

    def __torch_function__(self, function, types, arguments=(), keys=None):
        keys = keys or {}
        if function not in (torch.bmm, torch.baddbmm) or arguments[-1].dtype != torch.float16:
            return function(*arguments, **keys)
        *addend, a, b = (each.float() for each in arguments)
        total = 0
        for left, right in zip(a.split(16, 2), b.split(16, 1), strict=True):
            total = (left @ right + total).half()
        total = keys.get("alpha", 1) * total.float()
        return (total + keys["beta"] * addend[0] if keys.get("beta") else total).half()


class Gpu(Backend):
    name, ns_dtype = "gpu", accelerators_dtype


@contextlib.contextmanager
def fp16_accumulation():
    """Switches the setting on, and has the CPU obey it as a GPU does."""
    FLAGS.allow_fp16_accumulation = True
    on_a_gpu = products.sums_in_float16(CUDA)
    try:
        with mock.patch.object(products, "sums_in_float16", return_value=on_a_gpu), Float16Sums():
            yield
        assert FLAGS.allow_fp16_accumulation
    finally:
        FLAGS.allow_fp16_accumulation = False


def test_nothing_is_widened_by_default():
    assert not products.sums_in_float16(CUDA)


@needs_the_setting
@pytest.mark.parametrize("method", ["gram", "direct", "fast"])
def test_the_setting_costs_no_accuracy(method):
    x = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    ns = NewtonSchulz.of(5, "default", method, torch.float32)
    exact = Backend(CPU).orthogonalize(x[None].clone(), ns)[0]
    with fp16_accumulation():
        guarded = run(Backend(CPU), x, method)
    with Float16Sums():
        unguarded = run(Backend(CPU), x, method)
    usual = relative_error(run(Backend(CPU), x, method), exact)
    assert relative_error(guarded, exact) < 1.1 * usual
    assert relative_error(unguarded, exact) > 1.4 * usual


@needs_the_setting
def test_the_self_check_passes_under_the_setting():
    with fp16_accumulation():
        assert self_check._failures.__wrapped__(Gpu, CPU) == {}


def test_the_self_check_finds_a_device_that_sums_in_float16_unasked():
    with Float16Sums():
        backend = self_check.checked(Gpu, CPU)
    assert backend.name == "gpu without float16"
    assert "long sums" in backend.failed["float16"]
    assert backend.ns_dtype(NewtonSchulz(()), 1024, 4096) == torch.float32
