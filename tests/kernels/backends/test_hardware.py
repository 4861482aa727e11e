"""What nothing but a real device can show: streams, a busy queue, and a second card."""

import math

import pytest
import torch

from optim_kernels.selection import select
from tests.kernels.backends.test_steps import Run, assert_trains
from tests.kernels.devices.targets import on


@on("hardware")
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_a_step_runs_on_the_current_stream(device, rule):
    module = torch.get_device_module(device)
    with module.stream(module.Stream(device)):
        assert_trains(Run(device, rule), rule)


@on("hardware")
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_a_device_that_is_not_the_current_one(device, rule):
    count = torch.accelerator.device_count()
    if count < 2:
        pytest.skip("needs two devices")
    other = torch.device(device.type, (device.index + 1) % count)
    assert_trains(Run(other, rule), rule)
    assert torch.accelerator.current_device_index() == device.index


@on("cuda")
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_steps_queue_up_behind_a_busy_device(device, rule):
    """Each step's address tables and gradients must outlive the host's references to them."""
    run, gradients = Run(device, rule), []
    run.step()
    for factor in (1.0, math.inf, 1.0):
        run.set_gradients(factor)
        gradients.append([param.grad for param in run.model.parameters()])
    torch.cuda._sleep(10**9)
    while gradients:
        for param, grad in zip(run.model.parameters(), gradients.pop(0), strict=True):
            param.grad = grad
        run.optimizer.step()
        run.optimizer.zero_grad()
    run.assert_follows_the_oracle()
    assert run.optimizer.skipped_steps == 1


@on("cuda")
@pytest.mark.parametrize("shape", [(2, 4096, 14336), (1, 14336, 4096), (64, 512, 2048)], ids=str)
def test_products_of_real_sizes_are_exact_on_small_integers(device, shape):
    backend, x = select(device, "triton"), torch.randint(-1, 2, shape, device=device).half()
    x = x if shape[1] < shape[2] else x.mT
    assert torch.equal(backend.symmetric(x, x.mT), (x.float() @ x.float().mT).half())
    assert backend.ran.keys() == {("symmetric", "triton")}
