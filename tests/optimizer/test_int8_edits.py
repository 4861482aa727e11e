"""What programs do to 8-bit state between steps: zeroing it, masking it and casting it."""

import pytest
import torch
from torch import nn

from optim_factory import build_optimizer
from tests.optimizer.support import assert_same_bits, config, train, weights


def trained(rule="adamw", dtype=torch.float32, state_dtype="int8"):
    torch.manual_seed(0)
    model = nn.Linear(100, 48, bias=False).to(dtype)
    optimizer = build_optimizer(model, config(rule, state_dtype=state_dtype, weight_decay=0))
    train(model, optimizer, range(5))
    return model, optimizer, optimizer.state[model.weight]


def next_step(model, optimizer):
    nn.init.zeros_(model.weight)
    train(model, optimizer, [5])
    return model.weight.detach()


MASK = torch.arange(4800).view(48, 100) % 3 == 0
EDITS = {
    "zeroed": (torch.Tensor.zero_, ...),
    "masked": (lambda moment: moment.mul_(~MASK), MASK),
    "replaced by floats": (lambda moment: torch.zeros(moment.shape), ...),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("rule", ["adamw", "lion", "adagrad", "sgd"])
def test_cleared_elements_step_as_they_do_with_float32_state(kernel, rule, edit):
    (change, cleared), steps = EDITS[edit], []
    for model, optimizer, state in (trained(rule), trained(rule, state_dtype="auto")):
        state.update({n: change(t) for n, t in state.items() if t.shape == model.weight.shape})
        steps.append(next_step(model, optimizer))
    torch.testing.assert_close(steps[0][cleared], steps[1][cleared], rtol=1e-5, atol=0)
    assert (steps[0] - steps[1]).norm() < 0.15 * steps[1].norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["adamw", "muon", "lamb"])
def test_quantized_values_that_were_cast_are_refused_until_they_are_cast_back(kernel, rule, dtype):
    (model, optimizer, state), control = trained(rule, dtype), trained(rule, dtype)
    names, before = [n for n, t in state.items() if t.dtype == torch.int8], weights(model)
    state.update({name: state[name].to(dtype) for name in names})
    for call in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match=rf"of 'weight' has become {dtype}.*without casting"):
            call()
    assert_same_bits(weights(model), before)
    state.update({name: state[name].to(torch.int8) for name in names})
    assert_same_bits(next_step(model, optimizer), next_step(*control[:2]))


def test_scales_survive_a_cast_to_float32_but_not_to_float16(kernel):
    (model, optimizer, state), control = trained(), trained()
    scales = state["exp_avg_scales"]
    state["exp_avg_scales"] = scales.half()
    with pytest.raises(RuntimeError, match=r"exp_avg_scales of 'weight' has become torch\.float16"):
        optimizer.step()
    state["exp_avg_scales"] = scales.float()
    assert_same_bits(next_step(model, optimizer), next_step(*control[:2]))


def test_floats_without_scales_are_taken_as_the_moments_values(kernel):
    (model, optimizer, state), control = trained(), trained(state_dtype="auto")
    for name in ("exp_avg", "exp_avg_sq"):
        state[name] = control[2][name].clone()
        del state[name + "_scales"]
    actual, expected = next_step(model, optimizer), next_step(*control[:2])
    assert (actual - expected).norm() < 0.02 * expected.norm()
