"""A config key that is written into a parameter group, which would ignore it, is an error."""

import pytest

from optim_factory import ConfigError
from tests.optimizer.support import assert_same_bits, build, set_gradients, train, weights

KINDS = ["adamw", "muon", "torch.optim.AdamW"]
KEYS = {
    "start_step": 5,
    "stop_step": 1,
    "max_grad_norm": 0.5,
    "skip_nonfinite": False,
    "weight_average": {"decay": 0.5},
}


@pytest.mark.parametrize("rule", KINDS)
@pytest.mark.parametrize("key", KEYS)
def test_the_step_refuses_it_and_changes_nothing(rule, key):
    (model, optimizer), (twin, control) = build(rule), build(rule)
    train(model, optimizer, [0])
    optimizer.param_groups[-1][key] = KEYS[key]
    set_gradients(model, 1)
    with pytest.raises(ConfigError, match=f"{key}.* would ignore it. Remove it from the group"):
        optimizer.step()
    del optimizer.param_groups[-1][key]
    optimizer.param_groups[0].update(max_grad_norm=1.0, start_step=0)  # These hold already.
    optimizer.step()
    train(twin, control, range(2))
    assert_same_bits(weights(model), weights(twin))


@pytest.mark.parametrize("rule", KINDS)
def test_a_checkpoint_whose_run_ignored_such_a_key_goes_on_without_it(rule):
    (model, optimizer), (twin, resumed) = build(rule), build(rule)
    train(model, optimizer, [0])
    saved = optimizer.state_dict()
    saved["param_groups"][0].update(max_grad_norm=0.5, start_step=5)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    train(twin, resumed, [1])
    train(*(control := build(rule)), range(2))
    assert_same_bits(weights(twin), weights(control[0]))


def test_a_class_that_has_such_a_key_of_its_own_keeps_it():
    pytest.importorskip("pytorch_optimizer")
    model, optimizer = build("pytorch_optimizer.Lamb")
    assert "max_grad_norm" in optimizer.defaults
    optimizer.param_groups[0]["max_grad_norm"] = 0.5
    train(model, optimizer, [0])
