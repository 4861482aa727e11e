"""Whole runs with int8 state on each accelerator's back end, beside the portable CPU kernels."""

import pytest
import torch

from optim_factory import build_optimizer
from tests.kernels.accelerators.targets import everywhere
from tests.optimizer.support import config, gradient, weights, wide_net


def trained(device, rule, **keys):
    model = wide_net().to(device)
    optimizer = build_optimizer(model, config(rule, state_dtype="int8", **keys))
    for step, scale in enumerate([1, torch.inf, 1]):
        for name, param in model.named_parameters():
            param.grad = (gradient(name, param.shape, step) * scale).to(device)
        optimizer.step()
    return torch.cat([w.cpu().flatten() for w in weights(model).values()]), optimizer


@everywhere
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_a_run_with_a_skip_in_it(device, rule):
    own, portable = {"ns_dtype": "float32"}, {"ns_dtype": "float32", "ns_kernel": "portable"}
    if rule == "adamw":
        own, portable = {}, {"fused": False}
    actual, optimizer = trained(device, rule, **own)
    expected, _ = trained("cpu", rule, **portable)
    start = torch.cat([w.flatten() for w in weights(wide_net()).values()])
    assert (actual - expected).norm() < 1e-3 * (expected - start).norm()
    assert optimizer.skipped_steps == 1
    if device.type != "npu":
        operation = "adam" if rule == "adamw" else "muon_direction"
        assert optimizer.kernels[operation].keys() == {"triton"}
