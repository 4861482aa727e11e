"""Whatever is changed between two steps is seen, and nothing is kept alive to see it."""

import copy
import gc
import itertools
import sys
import weakref

import pytest
import torch
from torch import nn

from optim_factory import build_optimizer
from optim_kernels.backends import metadata
from tests.optimizer.support import assert_same_bits, build, set_gradients, train, weights

RULES = ["adamw", "muon", "lion", "lamb"]


@pytest.fixture(params=["native", "python"])
def reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(metadata, "native_reader", lambda: None)


def moved(tensor):
    tensor.data = tensor.data.clone()


def swapped(tensor):
    other = tensor.detach().clone()
    torch.utils.swap_tensors(tensor, nn.Parameter(other) if tensor.requires_grad else other)


def transposed_in_memory(tensor):
    tensor.data = tensor.data.T.contiguous().T


def negated_lazily(tensor):
    tensor.data = torch._neg_view(tensor.data.neg_())


def moment(optimizer, param):
    return next(value for value in optimizer.state[param].values() if value.ndim)


EDITS = itertools.product(
    ["weight", "gradient", "state"], [moved, transposed_in_memory, negated_lazily]
)


@pytest.mark.parametrize(("target", "edit"), [*EDITS, ("weight", swapped), ("state", swapped)])
@pytest.mark.parametrize("rule", RULES)
def test_the_same_values_in_another_form_give_the_same_step(reader, rule, target, edit):
    (model, optimizer), (twin, untouched) = (
        build(rule, max_grad_norm=0),
        build(rule, max_grad_norm=0),
    )
    train(twin, untouched, range(3))
    train(model, optimizer, range(2))
    param = model.up.weight
    if target != "gradient":
        edit(param if target == "weight" else moment(optimizer, param))
    set_gradients(model, 2)
    if target == "gradient":
        edit(param.grad)
    optimizer.step()
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_state_that_is_reordered_or_replaced_stays_with_its_parameter(reader, rule):
    (model, optimizer), (twin, untouched) = build(rule), build(rule)
    train(twin, untouched, range(3))
    train(model, optimizer, range(2))
    for param in reversed(list(optimizer.state)):
        optimizer.state[param] = copy.deepcopy(optimizer.state.pop(param))
    train(model, optimizer, [2])
    assert_same_bits(weights(model), weights(twin))


@pytest.mark.parametrize("rule", RULES)
def test_no_gradient_and_no_replaced_state_is_kept_alive(rule):
    model, optimizer = build(rule)
    train(model, optimizer, range(2))
    held = [param.grad for param in model.parameters()]
    for state in optimizer.state.values():
        held += state.values()
        state.update({name: value.clone() for name, value in state.items()})
    alive = list(map(weakref.ref, held))
    optimizer.zero_grad()
    del held
    assert [each for each in alive if each() is not None] == []


@pytest.mark.parametrize("name", [1, -1])
@pytest.mark.parametrize("rule", [*RULES, "normuon"])
def test_state_that_is_none_is_refused_and_no_other_takes_its_place(kernel, rule, name):
    model, optimizer = build(rule, weight_average={"decay": 0.5})
    train(model, optimizer, [0])
    state, before = optimizer.state[model.up.weight], weights(model)
    state[list(state)[name]] = None
    with pytest.raises(ValueError, match="state is None"):
        train(model, optimizer, [1])
    assert torch.equal(model.up.weight, before["up.weight"])


def test_a_freed_step_count_is_refused():
    model, optimizer = build("adamw")
    if metadata.native_reader() is None:
        pytest.skip("the native kernels are not built")
    optimizer.state[model.up.weight]["step"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="was freed"):
        train(model, optimizer, [0])


def python_calls(step):
    calls = []
    gc.disable()  # A finalizer would count.
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls.count("call")


@pytest.mark.skipif(not metadata.native_reader(), reason="the native kernels are not built")
@pytest.mark.parametrize("precision", ["native", "master", "stochastic"])
@pytest.mark.parametrize("rule", RULES)
def test_a_step_makes_no_python_call_for_each_tensor(rule, precision):
    def calls(depth):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))).bfloat16()
        optimizer = build_optimizer(model, {"optimizer_type": rule, "precision": precision})
        train(model, optimizer, range(2))
        return python_calls(optimizer.step)

    assert calls(60) - calls(10) < 10
