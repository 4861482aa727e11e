"""`ema_weights()` where torch keeps copies of the weights: FSDP, autocast and parametrizations."""

import copy
import functools
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.utils import parametrizations, parametrize

from optim_factory import AdamW, build_optimizer
from tests.distributed import world, zoo
from tests.optimizer.support import config
from tests.versions import needs

AVERAGE = {"weight_average": {"decay": 0.9, "warmup": False}}
INPUTS = torch.linspace(-1, 1, 10).view(2, 5)


def net():
    """Under FSDP the first layer is a unit of its own, and the root holds the last."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(5, 7), nn.Tanh()), nn.Linear(7, 3))


def adamw(model, rule="adamw"):
    return build_optimizer(model, config(rule, **AVERAGE))


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(INPUTS).square().sum().backward()
        optimizer.step()


def outputs(model, optimizer, mode=torch.no_grad):
    """Of the live weights, the average, the live weights again, and after more training."""

    def evaluate():
        with mode():
            result = model.eval()(INPUTS).detach().float()
        model.train()
        return result

    train(model, optimizer)
    found = [evaluate()]
    with optimizer.ema_weights():
        found.append(evaluate())
    found.append(evaluate())
    with optimizer.ema_weights():
        evaluate()
    train(model, optimizer)
    return [*found, evaluate()]


def assert_as_unwrapped(found, build=adamw, tolerance=1e-5):
    expected = outputs(model := net(), build(model))
    assert (expected[0] - expected[1]).abs().max() > 0.05
    assert torch.equal(found[0], found[2])
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def fsdp1(strategy="FULL_SHARD", **keys):
    usual = {"auto_wrap_policy": ModuleWrapPolicy([nn.Sequential]), "use_orig_params": True}
    sharding = {"sharding_strategy": ShardingStrategy[strategy], "device_id": torch.device("cpu")}
    return FSDP(net(), **usual | sharding | keys)


def under_fsdp1():
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"):
        for mode in (torch.no_grad, torch.enable_grad):
            assert_as_unwrapped(outputs(model := fsdp1(strategy), adamw(model), mode))
    assert_as_unwrapped(outputs(model := fsdp1(use_orig_params=False), adamw(model)))
    assert_as_unwrapped(outputs(model := fsdp1(forward_prefetch=True), adamw(model)))
    torchs = functools.partial(adamw, rule="torch.optim.AdamW")
    assert_as_unwrapped(outputs(model := fsdp1(), torchs(model)), torchs)
    for evaluates_in_float32 in "01":
        with mock.patch.dict(os.environ, FSDP_USE_FULL_PREC_IN_EVAL=evaluates_in_float32):
            model = fsdp1(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
            assert_as_unwrapped(outputs(model, adamw(model)), tolerance=0.02)


def test_fsdp1_gathers_the_weights_anew():
    world.run(2, under_fsdp1)


def state_dicts(model):
    train(model, optimizer := adamw(model))
    with torch.no_grad():
        model(INPUTS)
    with torch.inference_mode(), optimizer.ema_weights():
        pass
    with torch.no_grad(), optimizer.ema_weights():
        model(INPUTS)
        average = copy.deepcopy(model.state_dict())
    live = copy.deepcopy(model.state_dict())
    train(model, optimizer)
    return average, live, model.state_dict()


def saved_under_fsdp1():
    torch.testing.assert_close(state_dicts(model := fsdp1()), state_dicts(net()))
    train(model, optimizer := adamw(model))
    refusal = pytest.raises(RuntimeError, match=r"Enter ema_weights\(\) first")
    with FSDP.summon_full_params(model), refusal, optimizer.ema_weights():
        pass
    train(model, optimizer)


def test_fsdp1_saves_the_weights_that_the_model_holds():
    world.run(2, saved_under_fsdp1)


def without_the_model(model):
    return AdamW(model.parameters(), lr=0.01, **AVERAGE)


def under_fsdp2():
    for build in (adamw, without_the_model, lambda model: adamw(model[1])):
        fully_shard((model := net())[0], mesh=zoo.line())
        fully_shard(model, mesh=zoo.line())
        assert_as_unwrapped(outputs(model, build(model)), build)


@needs("torch", "2.8", "FSDP2's backward pass over gloo")
def test_fsdp2_gathers_anew_even_where_the_optimizer_does_not_know_the_root():
    world.run(2, under_fsdp2)


def offloaded():
    train(model := fsdp1(), optimizer := adamw(model))
    for is_pinned in (False, True):
        with (
            mock.patch.object(torch.Tensor, "is_pinned", return_value=is_pinned),
            mock.patch.object(torch.accelerator, "synchronize") as synchronize,
            optimizer.ema_weights(),
        ):
            synchronize.reset_mock()
        assert synchronize.called == is_pinned


def test_shards_in_pinned_memory_are_overwritten_only_once_the_device_is_idle():
    world.run(2, offloaded)


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.AdamW"])
@pytest.mark.parametrize("caching", [lambda: torch.autocast("cpu"), parametrize.cached])
def test_a_cache_follows_the_weights_in_and_out(rule, caching):
    parametrizations.weight_norm((model := net())[1])
    train(model, optimizer := adamw(model, rule))
    with caching():
        live = model(INPUTS)
    with optimizer.ema_weights(), caching():
        average = model(INPUTS)
    assert not torch.equal(live, average)
    with caching():
        assert torch.equal(model(INPUTS), live)
        with optimizer.ema_weights():
            assert torch.equal(model(INPUTS), average)
        assert torch.equal(model(INPUTS), live)
