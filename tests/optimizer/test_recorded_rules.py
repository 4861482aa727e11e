"""Rules that a recording would get wrong. Each parameter must move as it does when it is alone."""

import functools
import random
import warnings

import pytest
import torch
from torch import nn

from optim_factory import Rule, StateSpec
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.optimizer.test_own_rules import own, register


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)


def stepped(grads, steps=2):
    """Where parameters with these gradients end, if they start at zero."""
    model = nn.ParameterList(torch.zeros_like(grad) for grad in grads)
    optimizer = own(model)
    torch.manual_seed(1)
    for step in range(1, steps + 1):
        for param, grad in zip(model, grads, strict=True):
            param.grad = grad * step
        optimizer.step()
    return torch.stack(list(model)).detach()


def rule_of(direction, **state):
    members = {
        "state": lambda *_: {"m": StateSpec(), **state},
        "passes": lambda _: [lambda p: p.add_up("squares", p.grad.square())],
        "direction": lambda _, p: direction(p, p.state["m"], p.sums["squares"]),
    }
    return type("Own", (Rule,), members)


def accumulate(m: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    return m.add_(grad)


def root(squares: torch.Tensor) -> torch.Tensor:
    return squares.sqrt()


def scripted(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        return torch.jit.script(function)


GRADS = torch.linspace(-2, 3, 24).view(4, 2, 3)
RULES = {
    "a sum as alpha": rule_of(lambda p, m, total: m.add_(p.grad, alpha=total.rsqrt())),
    "a sum as one bound": rule_of(lambda p, m, total: p.grad.clamp(0.0, total / 20)),
    "a sum as a fill value": rule_of(lambda p, m, total: torch.full_like(m, total)),
    "TorchScript in place": rule_of(lambda p, m, total: scripted(accumulate)(m, p.grad)),
    "TorchScript on a sum": rule_of(lambda p, m, total: p.grad / scripted(root)(total)),
    "float64 state": rule_of(
        lambda p, m, total: m.lerp_(p.grad / p.state["r"].add_(total).to(m.dtype), 0.5),
        r=StateSpec((), torch.float64),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_parameter_moves_as_it_does_alone(name):
    register(RULES[name])
    assert torch.equal(stepped(GRADS), torch.cat([stepped([grad]) for grad in GRADS]))


def test_each_parameter_gets_its_own_number_from_pythons_generator():
    register(rule_of(lambda p, m, total: p.grad * random.random()))
    assert len(stepped(torch.ones(4, 1), steps=1).unique()) == 4


def test_the_build_never_refuses_a_rule_for_tossing_a_coin():
    register(rule_of(lambda p, m, total: p.grad * (random.random() < 0.9)))
    for seed in range(8):
        random.seed(seed)
        own(nn.Linear(1, 1))


def test_each_parameter_gets_the_next_number_from_torchs_generator():
    register(rule_of(lambda p, m, total: torch.randn(()) * p.grad))
    actual = stepped(GRADS, steps=1)
    torch.manual_seed(1)
    assert torch.equal(actual, -torch.stack([torch.randn(()) * grad for grad in GRADS]))


@pytest.mark.parametrize("name", ["number", "items"])
def test_a_rule_that_changes_its_attributes_is_called_once_for_each_parameter(name):
    class Counting(Rule):
        def __init__(self, config):
            super().__init__(config)
            self.number, self.items = 0, []

        def direction(self, p):
            if name == "number":
                self.number += 1
            else:
                self.items.append(p.step)
            return p.grad * (self.number + len(self.items))

    register(Counting)
    assert stepped(torch.ones(4, 1), steps=1).flatten().tolist() == [-1, -2, -3, -4]


@pytest.mark.parametrize("count", [1, 4])
def test_assigned_state_may_be_the_old_value_of_other_state(count):
    def delayed(p, m, total):
        oldest = p.state["older"].detach()
        p.state["m"], p.state["older"] = p.grad, m
        return oldest

    register(rule_of(delayed, older=StateSpec()))
    assert torch.equal(stepped(GRADS[:count], steps=3), -GRADS[:count])


def test_a_rule_is_recorded_in_inference_mode():
    calls = []
    register(rule_of(lambda p, m, total: calls.append(1) or m.add_(p.grad)))
    optimizer = own(model := nn.ParameterList(map(torch.clone, GRADS)))
    for param in model:
        param.grad = torch.ones_like(param)
    calls.clear()
    with torch.inference_mode():
        optimizer.step()
    assert len(calls) == 1


def test_a_rules_sums_do_not_depend_on_the_thread_count(request):
    """A row is cut into runs, and `wide_sum` adds up a short run in float32."""
    register(rule_of(lambda p, m, total: p.grad * (total - total.floor())))
    grad = torch.zeros(1, (1 << 18) + 30_000)
    grad[0, -30_000:] = torch.linspace(0.1, 3, 30_000).tan().sin()
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    ends = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        ends.append(stepped([grad], steps=8))
    assert torch.equal(*ends)
