"""A user's optimizer gets groups, clipping, skipping and schedules with no further code."""

import copy
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from optim_factory import (
    ConfigError,
    MuonConfig,
    OptimizerConfig,
    build_optimizer,
    build_scheduler,
    register_optimizer,
    register_optimizer_config,
)
from optim_factory.optimizer.foreign.step import is_dcps_dummy_step
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.optimizer.support import (
    assert_same_bits,
    net,
    set_gradients,
    through_disk,
    train,
    weights,
)


class Nested(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


CLASSES = {
    "sgd": torch.optim.SGD,
    "nested": Nested,
    "fused": lambda groups: torch.optim.SGD(groups, fused=True),
}


@register_optimizer_config("users_sgd")
@dataclass
class UsersConfig(OptimizerConfig):
    kind: str = "sgd"


@register_optimizer("users_sgd")
def build_users(groups, config):
    return CLASSES[config.kind](groups)


def users(model, **keys):
    return build_optimizer(model, {"optimizer_type": "users_sgd", "learning_rate": 1.0, **keys})


def distance(model, start):
    return math.hypot(*((w - start[name]).norm() for name, w in weights(model).items()))


@pytest.mark.parametrize("kind", ["sgd", "nested"])
@pytest.mark.parametrize("call", ["plain", "positional", "keyword"])
def test_it_is_clipped_once_also_under_a_closure(kind, call):
    torch.optim.SGD(net().parameters())  # From now on torch runs hooks in the base class too.
    model = net()
    start, optimizer = weights(model), users(model, kind=kind, max_grad_norm=0.5)

    def closure():
        set_gradients(model, 0)

    {
        "plain": lambda: (closure(), optimizer.step()),
        "positional": lambda: optimizer.step(closure),
        "keyword": lambda: optimizer.step(closure=closure),
    }[call]()
    assert distance(model, start) == pytest.approx(0.5, rel=1e-4)
    assert optimizer.grad_norm > 10


@pytest.mark.parametrize("kind", ["sgd", "nested"])
def test_an_overflow_is_skipped_and_the_gradients_come_back(kind):
    model = net()
    start, optimizer = weights(model), users(model, kind=kind)
    optimizer.step(lambda: set_gradients(model, 0, math.inf))
    assert_same_bits(weights(model), start)
    assert optimizer.skipped_steps == 1
    assert model.up.weight.grad.isinf().all()


def test_groups_and_the_schedule_apply():
    model = net()
    optimizer = users(model, lr_groups=[{"name": "up", "lr": 0.5, "include": ["up"]}])
    section = {"scheduler_type": "cosine", "num_training_steps": 2, "min_lr": 0.5}
    train(model, optimizer, range(2), build_scheduler(optimizer, section))
    assert {g["name"]: g["lr"] for g in optimizer.param_groups} == {"base": 0.5, "up": 0.25}


@pytest.mark.parametrize("kind", ["sgd", "fused"])
def test_clipping_sees_the_unscaled_norm(kind):
    model, scaler = net(), torch.amp.GradScaler("cpu")
    start, optimizer = weights(model), users(model, kind=kind, max_grad_norm=0.1)
    scaler.scale(model.loss()).backward()
    scaler.step(optimizer)
    assert distance(model, start) == pytest.approx(0.1, rel=1e-4)
    assert optimizer.grad_norm < 10


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_still_clips(clone):
    model = net()
    model, optimizer = clone(clone((model, users(model))))
    start = weights(model)
    train(model, optimizer, [0])
    assert distance(model, start) == pytest.approx(1.0, rel=1e-4)


def test_sparse_gradients_are_clipped():
    model = nn.Embedding(5, 4, sparse=True)
    start, optimizer = weights(model), users(model)
    model(torch.tensor([1, 1, 2])).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(20**0.5)
    assert distance(model, start) == pytest.approx(1.0, rel=1e-4)


@pytest.mark.parametrize("keys", [{"precision": "master"}, {"cautious_weight_decay": True}])
def test_an_option_that_it_lacks_is_refused(keys):
    with pytest.raises(ConfigError, match="only rules have it"):
        users(net(), **keys)


@pytest.mark.parametrize("kind", ["sgd", "nested"])
def test_an_overflow_after_a_step_that_raised_is_skipped(kind):
    model = net()
    start, optimizer = weights(model), users(model, kind=kind)
    set_gradients(model, 0)
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    model.up.bias.grad.data[0] = math.inf  # The same tensor, at the same version.
    optimizer.step()
    assert_same_bits(weights(model), start)
    assert optimizer.skipped_steps == 1


def test_the_count_of_skips_is_resumed_and_rolled_back():
    model = net()
    optimizer, resumed = users(model), users(net())
    fresh = through_disk(optimizer.state_dict())
    train(model, optimizer, range(2), scale=math.inf)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    optimizer.load_state_dict(fresh)
    assert (resumed.skipped_steps, optimizer.skipped_steps) == (2, 0)


def test_the_checkpoint_of_a_subclass_of_muons_config_is_plain_data(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    register_optimizer_config("own_muon")(type("OwnMuon", (MuonConfig,), {}))
    register_optimizer("own_muon")(lambda groups, _: torch.optim.SGD(groups))
    section = {"optimizer_type": "own_muon", "splits": [{"match": "down", "parts": 2}]}
    optimizer = build_optimizer(net(), section)
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert [view.splits for view in optimizer.param_groups[0]["matrices"]] == [(), (3, 3)]


def test_dcps_dummy_step_is_told_from_a_real_one_at_a_learning_rate_of_zero():
    model, seen = net(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)
    optimizer.register_step_pre_hook(lambda *_: seen.append(is_dcps_dummy_step(optimizer)))
    get_optimizer_state_dict(model, optimizer)
    optimizer.state.clear()
    train(model, optimizer, range(1))
    assert seen == [True, False]


def test_it_is_a_subclass_and_nothing_on_the_instance_or_its_class_is_replaced():
    optimizer = build_optimizer(net(), {"optimizer_type": "torch.optim.RMSprop"})
    assert type(optimizer).__bases__ == (torch.optim.RMSprop,)
    assert not any(map(callable, vars(optimizer).values()))
    assert type(type(optimizer)(net().parameters())) is torch.optim.RMSprop
