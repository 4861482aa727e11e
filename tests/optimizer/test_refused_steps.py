"""A step that is refused changes nothing, and the run goes on once the cause is repaired."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

from tests.optimizer.support import assert_same_bits, build, set_gradients, train, weights


def state_entry(index, change):
    def spoil(optimizer, param):
        state = optimizer.state[param]
        name = list(state)[index]
        return mock.patch.dict(state, {name: change(state[name])})

    return spoil


@contextlib.contextmanager
def shorter_gradient(optimizer, param):
    whole = param.grad.data
    param.grad.data = whole[1:]
    yield
    param.grad.data = whole


def graph_capture(optimizer, param):
    answers = dict.fromkeys(["is_initialized", "is_current_stream_capturing"], lambda: True)
    return mock.patch.multiple(torch.cuda, **answers)


def no_iterations(optimizer, param):
    group = next(g for g in optimizer.param_groups if any(p is param for p in g["params"]))
    return mock.patch.dict(group, ns_steps=0)


def check_refused(rule, spoil, message):
    (model, optimizer), (twin, untouched) = build(rule), build(rule)
    train(twin, untouched, range(2))
    train(model, optimizer, [0])
    set_gradients(model, 1)
    before = weights(model), copy.deepcopy(optimizer.state_dict()["state"])
    refusal = pytest.raises((ValueError, RuntimeError), match=message)
    with spoil(optimizer, model.up.weight), refusal:
        optimizer.step()
    assert_same_bits((weights(model), optimizer.state_dict()["state"]), before)
    optimizer.step()
    assert_same_bits(weights(model), weights(twin))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (state_entry(0, lambda step: None), "state is None"),
        (state_entry(0, int), "not a tensor"),
        (state_entry(-1, lambda moment: None), "state is None"),
        (state_entry(-1, lambda moment: moment.to("meta")), "state is on meta"),
        (state_entry(1, lambda moment: moment[1:]), "differ in shape"),
        (shorter_gradient, "differ in shape"),
        (graph_capture, "CUDA graph"),
    ],
)
@pytest.mark.parametrize("rule", ["adamw", "lamb", "muon", "normuon"])
def test_what_a_kernel_would_refuse_is_found_before_any_weight_moves(rule, spoil, message):
    check_refused(rule, spoil, message)


def test_so_are_edited_newton_schulz_settings():
    check_refused("muon", no_iterations, "whole number of steps")
