"""An accelerator runs a user's rule on a skipped step too. The rule must see nothing unusual."""

import math
from unittest import mock

import pytest
import torch

from optim_factory import (
    MatrixRule,
    MuonConfig,
    OptimizerConfig,
    Rule,
    StateSpec,
    build_optimizer,
)
from optim_factory.optimizer.grads.clipper import GradientClipper
from optim_factory.registry import OPTIMIZERS
from optim_kernels.ops.operands import StepDecision
from tests.config.helpers import isolate
from tests.distributed import world, zoo
from tests.kernels.devices.targets import on
from tests.optimizer import support
from tests.optimizer.test_own_rules import register


def require_finite(p):
    for value in (p.grad, p.weight, *p.state.values(), *p.sums.values()):
        assert value.isfinite().all()
    assert p.step >= 1


class Normalized(Rule):
    def passes(self):
        return [self.measure, self.measure_again]

    def measure(self, p):
        require_finite(p)
        p.add_up("squares", p.grad.square())

    def measure_again(self, p):
        require_finite(p)
        p.add_up("unit", p.grad.abs() / p.sums["squares"].sqrt())

    def direction(self, p):
        require_finite(p)
        return p.grad / p.sums["unit"]


class Polar(MatrixRule):
    def state(self, shape):
        return {"mean": StateSpec()}

    def direction(self, p):
        require_finite(p)
        return p.state["mean"].lerp_(p.grad, 0.1) / (1 - 0.9**p.step)

    def transform(self, x, state, orthogonalize):
        on_host = x.cpu()
        wide = on_host if x.shape[1] <= x.shape[2] else on_host.mT
        torch.linalg.cholesky(wide.double() @ wide.double().mT)  # It raises on zeros too.
        u, _, vh = torch.linalg.svd(on_host, full_matrices=False)
        return (u @ vh).to(x.device)


OWN = {"Normalized": (Normalized, OptimizerConfig), "Polar": (Polar, MuonConfig)}


def assert_skips_leave_no_trace(name, new_model, set_gradients):
    results = []
    for steps in ([math.nan, 0, math.inf, 1], [0, 1]):
        with pytest.MonkeyPatch.context() as monkeypatch:
            isolate(monkeypatch, OPTIMIZERS)
            register(*OWN[name])
            optimizer = build_optimizer(model := new_model(), {"optimizer_type": "own"})
            for step in steps:
                set_gradients(model, step)
                if not math.isfinite(step):
                    next(p for p in model.up.parameters()).grad.mul_(step)
                optimizer.step()
            assert optimizer.skipped_steps == len(steps) - 2
        results.append({name: weight.cpu() for name, weight in zoo.weights(model).items()})
    support.assert_same_bits(*results)


@on("stand_in", "hardware")
@pytest.mark.parametrize("name", OWN)
def test_a_skipped_step_shows_a_rule_only_finite_values(device, name):
    def set_gradients(model, step):
        for key, param in model.named_parameters():
            param.grad = support.gradient(key, param.shape, step).to(device)

    assert_skips_leave_no_trace(name, lambda: support.net().to(device), set_gradients)


def skip_as_an_accelerator_does():
    decide = GradientClipper.decide

    def on_device(clipper, table, groups, *rest):
        skipped = StepDecision(torch.tensor(math.nan), torch.tensor(True))
        return decide(clipper, table, groups, *rest) or [skipped] * len(groups)

    with mock.patch.object(GradientClipper, "decide", on_device):
        for name in OWN:
            assert_skips_leave_no_trace(name, lambda: zoo.fsdp2(zoo.zoo()), zoo.set_gradients)


def test_matrices_that_travel_to_their_owners_are_finite_too():
    world.run(2, skip_as_an_accelerator_does)
