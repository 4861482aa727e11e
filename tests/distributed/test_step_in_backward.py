"""`clip_scope: parameter`, `step_in_backward` and `offload_state` over several ranks."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from optim_factory import AdamW, ConfigError, build_optimizer
from optim_factory.optimizer.step import backward
from tests.distributed import world, zoo
from tests.kernels.devices import streams
from tests.optimizer.support import assert_same_bits, config, net, weights
from tests.optimizer.test_step_in_backward import Reusing, holds_gradient, learn, real_loss
from tests.versions import needs

EARLY, ORDINARY = {"step_in_backward": True}, {"clip_scope": "parameter"}
RULES = ["adamw", "muon", "normuon", "lamb", "adafactor"]
fsdp2_backward = needs("torch", "2.8", "FSDP2's backward pass on a CPU")


def loss_of(model, step):
    tokens = (torch.arange(11) * (dist.get_rank() + 1) + step) % 11
    return torch.nn.functional.cross_entropy(model(tokens), tokens.roll(1))


def trained_under_fsdp2(rule, mesh, **keys):
    model = net()
    for module in (model.up, model.down, model.head, model):
        fully_shard(module, mesh=mesh)
    optimizer = build_optimizer(model, config(rule, max_grad_norm=0.3, track_stats=True, **keys))
    for step in range(2):
        before = model.head.weight.to_local().clone()
        loss_of(model, step).backward()
        if "step_in_backward" in keys:
            assert not any(map(holds_gradient, model.parameters()))
            assert not torch.equal(model.head.weight.to_local(), before)
        optimizer.step()
        optimizer.zero_grad()
    return zoo.weights(model), [optimizer.grad_norm, optimizer.stats()["params"]]


def _fsdp2(shape, rules):
    mesh = zoo.line() if shape == "line" else zoo.square()
    for rule in rules:
        ordinary, norms = trained_under_fsdp2(rule, mesh, **ORDINARY)
        with mock.patch.object(backward, "BUCKET_BYTES", 120):
            early = trained_under_fsdp2(rule, mesh, **EARLY)
            with streams.simulated(600, on_the_cpu=True):
                offloaded = trained_under_fsdp2(rule, mesh, **EARLY, offload_state=True)
        for actual in (early, offloaded):
            assert_same_bits(actual[0], ordinary)
            torch.testing.assert_close(actual[1], norms)


@fsdp2_backward
@pytest.mark.parametrize(("size", "shape", "rules"), [(2, "line", RULES), (4, "square", ["muon"])])
def test_fsdp2_has_the_bits_of_the_ordinary_step(size, shape, rules):
    world.run(size, _fsdp2, shape, rules)


def trained_with_reuse(uses, reentrant, shards_block, keys):
    model = Reusing(uses, reentrant)
    for module in (model.block, model) if shards_block else (model,):
        fully_shard(module, mesh=zoo.line())
    learn(model, build_optimizer(model, config("adamw", **keys)), range(2), loss=real_loss)
    return zoo.weights(model)


def _reuse():
    backward.BUCKET_BYTES = 1
    for case in [(2, None, False), (2, None, True), (2, False, True), (1, True, True)]:
        assert_same_bits(*(trained_with_reuse(*case, keys) for keys in (EARLY, ORDINARY)))
    for keys in (EARLY, ORDINARY):  # FSDP2 leaves a unit in two reentrant checkpoints unreduced.
        with pytest.raises(RuntimeError, match=r"gradients for block\.0\.weight"):
            trained_with_reuse(2, True, True, keys)


@fsdp2_backward
def test_fsdp2_with_tied_weights_a_layer_used_twice_and_checkpointing():
    world.run(2, _reuse)


def _misuse():
    optimizer = build_optimizer(model := fully_shard(net(), mesh=zoo.line()), EARLY)
    loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match="cannot be clipped"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    loss_of(model, 1).backward()
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        loss_of(model, 2).backward()


@fsdp2_backward
def test_under_fsdp2_clipping_and_accumulating_are_errors():
    world.run(2, _misuse)


def clipped_by_parameter(layout, rule, **keys):
    model, optimizer = zoo.start(layout, rule, max_grad_norm=5, **ORDINARY, **keys)
    for step in range(3):
        zoo.set_gradients(model, step, without=["wide.weight"] * (step == 2))
        if step == 1 and (layout is None or dist.get_rank() == 0):
            grad = dict(zoo.named_parameters(model))["up.weight"].grad
            getattr(grad, "_local_tensor", grad)[0] = math.nan
        optimizer.step()
    return zoo.weights(model), optimizer.grad_norm


def _layouts():
    for rule in RULES[1:]:
        alone = clipped_by_parameter(None, rule)
        for layout in ("ddp", "fsdp2"):
            torch.testing.assert_close(actual := clipped_by_parameter(layout, rule), alone)
        with streams.simulated(900, on_the_cpu=True):
            assert_same_bits(clipped_by_parameter("fsdp2", rule, offload_state=True), actual)


def test_each_tensor_is_clipped_and_skipped_as_on_one_process():
    world.run(2, _layouts)


def _other_order():
    backward.BUCKET_BYTES, mesh = 1, zoo.line()
    experts = [distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]) for _ in range(2)]
    optimizer = AdamW(experts := [*map(torch.nn.Parameter, experts)], **EARLY)
    sum(each.to_local().sum() for each in experts).backward()
    optimizer.step()
    sum(each.to_local().sum() for each in experts[:: 1 if dist.get_rank() else -1]).backward()
    with pytest.raises(RuntimeError, match=r"(?s)ranks disagree.*order in which backward"):
        optimizer.step()


def test_ranks_that_reach_their_shards_in_another_order_are_told():
    world.run(2, _other_order)


def _replicas():
    with pytest.raises(ConfigError, match=r"step_in_backward.*DDP"):
        build_optimizer(DistributedDataParallel(net()), EARLY)
    with pytest.raises(ConfigError, match=r"step_in_backward.*DDP.*embed\.weight"):
        build_optimizer(net(), EARLY, process_group=dist.group.WORLD)
    with pytest.raises(ConfigError, match=r"step_in_backward.*pipeline"):
        AdamW(net().parameters(), norm_group=dist.group.WORLD, **EARLY)
    backward.BUCKET_BYTES = 1 + max(param.nbytes for param in net().parameters())
    _optimizer = build_optimizer(model := net(), EARLY)
    wrapped, before = DistributedDataParallel(model), weights(model)
    with pytest.raises(RuntimeError, match=r"step_in_backward.*DDP"):
        loss_of(wrapped, 0).backward()
    assert_same_bits(weights(model), before)


def test_replicas_are_refused_even_where_the_build_cannot_see_them():
    world.run(2, _replicas)
