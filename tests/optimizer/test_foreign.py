"""A user's optimizer gets groups, clipping, skipping and schedules with no further code."""

import copy
import math
import pickle
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from optim_factory import (
    ConfigError,
    MuonConfig,
    OptimizerConfig,
    build_optimizer,
    build_scheduler,
    register_optimizer,
    register_optimizer_class,
    register_optimizer_config,
)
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
    with pytest.raises(ConfigError, match="needs a rule such as adamw"):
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


def test_it_is_a_subclass_and_nothing_on_the_instance_or_its_class_is_replaced():
    optimizer = build_optimizer(net(), {"optimizer_type": "torch.optim.RMSprop"})
    assert type(optimizer).__bases__ == (torch.optim.RMSprop,)
    assert not any(map(callable, vars(optimizer).values()))
    assert type(type(optimizer)(net().parameters())) is torch.optim.RMSprop


def registered(monkeypatch, builder):
    isolate(monkeypatch, OPTIMIZERS)
    register_optimizer_config("mine")(type("Mine", (OptimizerConfig,), {}))
    register_optimizer("mine")(lambda groups, _: builder(groups))
    return (model := net()), build_optimizer(model, {"optimizer_type": "mine"})


def test_a_builder_that_attaches_one_of_torchs_schedulers_still_skips(monkeypatch):
    def builder(groups):
        torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD(groups), 10)
        return optimizer

    model, optimizer = registered(monkeypatch, builder)
    before = weights(model)
    train(
        model, optimizer, range(1), torch.optim.lr_scheduler.StepLR(optimizer, 5), scale=torch.nan
    )
    assert optimizer.skipped_steps == 1
    assert_same_bits(weights(model), before)


def test_a_real_step_with_zero_gradients_at_a_learning_rate_of_zero_is_measured():
    optimizer = build_optimizer(model := net(), {"optimizer_type": "torch.optim.AdamW"})
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, range(1), scale=0.0)
    assert optimizer.grad_norm == 0


def test_the_classs_own_refusal_leaves_it_usable():
    model = nn.Embedding(3, 2, sparse=True)
    optimizer = build_optimizer(model, {"optimizer_type": "torch.optim.AdamW"})
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    model.weight.grad = model.weight.grad.to_dense()
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 1


def test_load_hooks_run_once_and_before_our_checks():
    optimizer, calls = build_optimizer(net(), {"optimizer_type": "torch.optim.AdamW"}), []
    saved = optimizer.state_dict()
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("before") or saved)
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("after"))
    optimizer.load_state_dict({"state": {}, "param_groups": []})
    assert calls == ["before", "after"]


def test_a_class_with_a_format_of_its_own_keeps_the_count_of_skips(monkeypatch):
    class Nesting(torch.optim.SGD):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict["inner"])
            return "loaded"

    isolate(monkeypatch, OPTIMIZERS)
    register_optimizer_class("nesting", Nesting)
    model = net()
    first, second = (build_optimizer(model, {"optimizer_type": "nesting"}) for _ in "ab")
    train(model, second, range(1), scale=torch.nan)
    assert (first.load_state_dict(second.state_dict()), first.skipped_steps) == ("loaded", 1)


def test_step_hooks_run_after_a_pickle_is_read_in_a_new_process(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.save(build_optimizer(model, {"optimizer_type": "torch.optim.Adadelta"}), tmp_path / "o")
    program = """if True:
        import sys, torch
        optimizer = torch.load(sys.argv[1], weights_only=False)
        optimizer.register_step_pre_hook(lambda *_: print("hook"))
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        optimizer.step()
    """
    command = [sys.executable, "-c", program, tmp_path / "o"]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["hook"]
