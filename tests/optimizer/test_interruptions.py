"""A refused call changes nothing, and one that is stopped midway leaves nothing to be saved."""

import contextlib
import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch

import optim_factory
from optim_factory import AdamW, ConfigError, build_optimizer
from tests.optimizer.support import (
    RULES,
    assert_same_bits,
    build,
    config,
    net,
    set_gradients,
    snapshot,
    through_disk,
    train,
    weights,
    wide_net,
)

ROOT = str(Path(optim_factory.__file__).parents[1])
PACKAGES = (f"{ROOT}/optim_factory/", f"{ROOT}/kernels/")


@contextlib.contextmanager
def ctrl_c_at(call):
    """Raises KeyboardInterrupt in place of the package's n-th function call. Tells if it did."""
    calls, fired = itertools.count(), []

    def trace(frame, event, _):
        is_generator = frame.f_code.co_flags & 0x20  # One that is being closed would swallow it.
        if frame.f_code.co_filename.startswith(PACKAGES) and not is_generator:  # noqa: SIM102
            if next(calls) == call:
                fired.append(call)
                raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.settrace(None)


def is_same(a, b):
    with contextlib.suppress(AssertionError):
        assert_same_bits(a, b)
        return True
    return False


@pytest.mark.parametrize("keys", [{}, {"state_dtype": "int8"}, {"precision": "master"}], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_a_step_that_is_refused_for_freed_state_changes_nothing(rule, keys, kernel):
    model, twin = (wide_net(torch.bfloat16 if "precision" in keys else None) for _ in "ab")
    grouped = config(rule, no_decay_1d=True, weight_average={}, skip_spikes={}, **keys)
    optimizer, control = build_optimizer(model, grouped), build_optimizer(twin, grouped)
    train(model, optimizer, range(2))
    set_gradients(model, 2)
    for param in (model.down.weight, model.norm.bias):
        for tensor in optimizer.state[param].values():
            values, size = tensor.clone(), tensor.untyped_storage().nbytes()
            tensor.untyped_storage().resize_(0)
            with pytest.raises(RuntimeError, match=r"state of .* was freed"):
                optimizer.step()
            tensor.untyped_storage().resize_(size)
            tensor.copy_(values)
    optimizer.step()
    train(twin, control, range(3))
    assert_same_bits(snapshot(model, optimizer), snapshot(twin, control))
    assert optimizer.state_dict()["param_groups"] == control.state_dict()["param_groups"]


@pytest.mark.parametrize("key", ["lr", "weight_decay", "betas", "eps"])
@pytest.mark.parametrize("rule", ["adamw", "muon", "lamb"])
def test_a_step_that_is_refused_for_a_setting_that_is_no_number_changes_nothing(rule, key):
    (model, optimizer), (twin, control) = build(rule), build(rule)
    group = optimizer.param_groups[-1]
    group[key], value = None, group[key]
    with pytest.raises((TypeError, ValueError)):
        train(model, optimizer, range(1))
    group[key] = value
    train(model, optimizer, range(1))
    train(twin, control, range(1))
    assert_same_bits(snapshot(model, optimizer), snapshot(twin, control))


@pytest.mark.parametrize("call", ["step", "load_state_dict"])
@pytest.mark.parametrize("rule", ["adamw", "muon", "adafactor", "torch.optim.AdamW"])
def test_after_ctrl_c_the_run_is_old_or_new_or_refuses_to_go_on(rule, call):
    model, optimizer = build(rule, no_decay_1d=True, weight_average={})
    train(model, optimizer, range(1))
    other = through_disk(optimizer.state_dict())
    train(model, optimizer, range(1, 2))
    saved = through_disk((model.state_dict(), optimizer.state_dict()))

    def attempt(at):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
        set_gradients(model, 2)
        with ctrl_c_at(at) as fired:
            optimizer.step() if call == "step" else optimizer.load_state_dict(copy.deepcopy(other))
        return fired

    old = snapshot(model, optimizer)
    attempt(-1)
    new, refusals = snapshot(model, optimizer), 0
    for at in itertools.takewhile(attempt, itertools.count(0, 7)):
        try:
            now = snapshot(model, optimizer)
        except RuntimeError:
            refusals += 1
            for refused in (optimizer.state_dict, optimizer.step, lambda: copy.copy(optimizer)):
                with pytest.raises(RuntimeError, match=rf"{call}\(\) did not finish"):
                    refused()
        else:
            assert is_same(now, old) or is_same(now, new), at
    assert refusals


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.AdamW"])
def test_ctrl_c_in_ema_weights_leaves_the_live_weights_in_the_model(rule):
    model, optimizer = build(rule, weight_average={"decay": 0.9})
    train(model, optimizer, range(3))
    live, fired, at = weights(model), True, 0
    while fired:
        with ctrl_c_at(at) as fired, optimizer.ema_weights():
            pass
        assert_same_bits(weights(model), live)
        at += 1
    assert at > 2 * len(live)
    train(model, optimizer, range(3, 4))


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.AdamW"])
def test_an_error_in_the_closure_or_a_refused_load_leaves_the_optimizer_usable(rule):
    (model, optimizer), (twin, control) = build(rule), build(rule)
    train(model, optimizer, range(1))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    damaged = through_disk(optimizer.state_dict())
    damaged["param_groups"][0]["params"].pop()
    with pytest.raises(ValueError, match=r"checkpoint|state dict"):
        optimizer.load_state_dict(damaged)
    train(model, optimizer, range(1, 2))
    train(twin, control, range(2))
    assert_same_bits(snapshot(model, optimizer), snapshot(twin, control))


@pytest.mark.parametrize(
    "keys",
    [
        {"start_step": 5},
        {"stop_step": 0},
        {"scheduler": {"scheduler_type": "constant"}},
        {"max_grad_norm": 0.5},
        {"precision": "master"},
        {"weight_average": {"decay": 0.5}},
        {"learning_rate": 0.5},
    ],
    ids=lambda keys: next(iter(keys)),
)
@pytest.mark.parametrize("rule", ["adamw", "muon", "torch.optim.AdamW", AdamW])
def test_a_group_is_refused_for_a_config_key_that_it_would_ignore(rule, keys):
    optimizer = rule(net().parameters()) if rule is AdamW else build(rule)[1]
    count, param = len(optimizer.param_groups), torch.ones(2, requires_grad=True)
    with pytest.raises(ConfigError) as caught:
        optimizer.add_param_group({"params": [param], **keys})
    assert ([caught.value.key], len(optimizer.param_groups)) == (list(keys), count)
    own = {"start_step": 0, "skip_nonfinite": True, "lr_scale": 0.5}  # timm's scheduler reads that.
    optimizer.add_param_group({"params": [param], **own})
