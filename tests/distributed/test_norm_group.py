"""Ranks that hold different parameters: pipeline stages, optimizer shards and experts."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

from optim_factory import AdamW, ConfigError, Muon, build_optimizer, build_scheduler
from optim_factory.optimizer.grads import replicas
from tests.distributed import world, zoo
from tests.optimizer.support import RULES, config, through_disk
from tests.versions import needs

OVERFLOW, STEPS, LIMIT = 1, 4, 0.1


def norms_3_and_4():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = build_optimizer(
        layer, config("sgd", max_grad_norm=1.0), norm_group=dist.group.WORLD
    )
    layer.weight.grad = torch.full((1, 1), 3.0 + dist.get_rank())
    optimizer.step()
    return optimizer.grad_norm


def test_stages_share_one_norm():
    assert world.run(2, norms_3_and_4) == [5, 5]


class Layers(nn.Module):
    def __init__(self, keep=range(4)):
        super().__init__()
        torch.manual_seed(0)
        layers = {str(index): nn.Linear(6, 6) for index in range(4)}
        self.layers = nn.ModuleDict({str(index): layers[str(index)] for index in keep})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x).tanh()
        return x


def section(rule, **keys):
    routing = {"muon_include": ["layers"]} if "muon" in rule else {}
    return config(rule, max_grad_norm=LIMIT, **routing, **keys)


def data(step):
    return torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(step))


def one_process(rule):
    model = Layers()
    optimizer = build_optimizer(model, section(rule))
    for step in range(STEPS):
        inputs, targets = data(step)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        if step != OVERFLOW:
            optimizer.step()
            assert optimizer.grad_norm > LIMIT
    return zoo.weights(model)


def in_a_pipeline(rule):
    """On four ranks, FSDP2 shards each of the two stages."""
    mesh = zoo.square() if dist.get_world_size() == 4 else None
    stages = mesh.get_group("outer") if mesh else dist.group.WORLD
    index = stages.rank()
    model = Layers(range(2 * index, 2 * index + 2))
    if mesh:
        fully_shard(model, mesh=mesh["inner"])
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=stages)
    # The mean of two microbatches' losses. Older schedules do not divide.
    schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    halve = not getattr(schedule, "scale_grads", False)
    optimizer = build_optimizer(model, section(rule), norm_group=stages)
    for step in range(STEPS):
        inputs, targets = data(step)
        optimizer.zero_grad()
        schedule.step(target=targets) if index else schedule.step(inputs)
        for param in model.parameters():
            param.grad /= 2 if halve else 1
        if step == OVERFLOW and dist.get_rank() == 0:
            param.grad *= math.inf
        optimizer.step()
        weights, state = get_state_dict(model, optimizer)
        optimizer = build_optimizer(model, section(rule), norm_group=stages)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert optimizer.skipped_steps == 1
    return zoo.weights(model)


def each_rule_in_a_pipeline(rules):
    for rule in rules:
        found, expected = in_a_pipeline(rule), one_process(rule)
        torch.testing.assert_close(found, {n: expected[n] for n in found}, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "ranks", [2, pytest.param(4, marks=needs("torch", "2.8", "FSDP2 over gloo"))]
)
def test_a_pipeline_equals_one_process(ranks):
    world.run(ranks, each_rule_in_a_pipeline, RULES)


def layer_decay_on_a_stage():
    model = Layers(range(2 * dist.get_rank(), 2 * dist.get_rank() + 2))
    with pytest.raises(ConfigError, match=r"layer_decay.*only some of the model's blocks"):
        build_optimizer(model, config("adamw", layer_decay=0.9), norm_group=dist.group.WORLD)


def test_layer_decay_is_refused_on_a_stage():
    world.run(2, layer_decay_on_a_stage)


def rules_for_both_stages():
    model = Layers(range(2 * dist.get_rank(), 2 * dist.get_rank() + 2))
    section = config("adamw", lr_groups=[{"name": "ends", "include": [".0.", ".3."], "lr": 0.5}])
    with pytest.warns(UserWarning, match="another pipeline stage.*matches no parameter"):
        optimizer = build_optimizer(model, section, norm_group=dist.group.WORLD)
    with pytest.raises(ConfigError, match="matches no parameter"):
        build_optimizer(DistributedDataParallel(Layers(range(2))), section)
    return optimizer.param_groups[-1]["param_names"]


def test_an_entry_that_a_stage_lacks_may_be_another_stages():
    expected = [[f"layers.{index}.weight", f"layers.{index}.bias"] for index in (0, 3)]
    assert world.run(2, rules_for_both_stages) == expected


def an_idle_ramp_under_ddp():
    groups = [{"name": "all", "include": ["layers"], "eps": 0.1}]
    ramped = {"scheduler_type": "constant", "ramps": {"eps": [[0, 1]]}}
    cfg = {"optimizer": {"lr_groups": groups}, "scheduler": ramped}
    optimizer = build_optimizer(DistributedDataParallel(Layers()), cfg)
    with pytest.raises(ConfigError, match="moves nothing"):
        build_scheduler(optimizer, cfg)


def test_replicas_know_that_no_other_rank_follows_a_ramp():
    world.run(2, an_idle_ramp_under_ddp)


def muon_with_sharded_state(is_sharded):
    """Each rank has only two of the four wide matrices."""
    model = nn.ParameterList(torch.zeros(shape) for shape in [(10_001, 2)] * 4 + [(2,)] * 2)
    groups = [{"params": list(model)[:4]}, {"params": list(model)[4:]}]
    if is_sharded:
        with pytest.raises(ValueError, match=r'cannot hold both.*"algorithm": "muon"'):
            ZeroRedundancyOptimizer(model.parameters(), Muon)
    optimizer = ZeroRedundancyOptimizer(groups, Muon) if is_sharded else Muon(groups)
    for group, lr in zip(optimizer.param_groups, (0.1, 0.2), strict=True):
        group["lr"] = lr
    zoo.train(model, optimizer, [0])
    return zoo.weights(model)


def test_the_shards_of_zero_redundancy_optimizer_are_routed_as_one():
    for weights in world.run(2, muon_with_sharded_state, True):
        torch.testing.assert_close(weights, muon_with_sharded_state(False))


def with_sharded_state(is_sharded):
    model, keys = Layers(), {"lr": 0.01, "eps": 0.1, "max_grad_norm": LIMIT}

    def build():
        if is_sharded:
            return ZeroRedundancyOptimizer(model.parameters(), AdamW, **keys)
        return AdamW(model.parameters(), **keys)

    optimizer = build()
    for step in range(STEPS):
        inputs, targets = data(step)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        if step == OVERFLOW:
            model.layers["0"].bias.grad[0] = math.inf
        optimizer.step()
        if is_sharded and step == 2:
            optimizer.consolidate_state_dict()
            saved = [None if dist.get_rank() else through_disk(optimizer.state_dict())]
            dist.broadcast_object_list(saved)
            (optimizer := build()).load_state_dict(*saved)
    return zoo.weights(model)


def test_the_shards_of_zero_redundancy_optimizer_clip_and_skip_as_one():
    for weights in world.run(2, with_sharded_state, True):
        torch.testing.assert_close(weights, with_sharded_state(False))


def with_an_expert_on_each_rank(rule, is_alone):
    """Layers 0 and 1 are shared. One process holds both experts, layers 2 and 3."""
    model = Layers() if is_alone else Layers([0, 1, 2 + dist.get_rank()])
    if not is_alone:  # The same name on every rank.
        model.layers["expert"] = model.layers.pop(own := str(2 + dist.get_rank()))
    keys = {} if is_alone else {"local_params": [r"layers\.expert"]}
    group = None if is_alone else dist.group.WORLD
    optimizer = build_optimizer(model, section(rule, **keys), process_group=group)
    named = {n if is_alone else n.replace("expert", own): p for n, p in model.named_parameters()}
    for step in range(STEPS):
        for name, param in named.items():
            overflows = step == OVERFLOW and name == "layers.3.bias"
            param.grad = zoo.gradient(name, param.shape, step) * (math.inf if overflows else 1)
        optimizer.step()
    return {name: param.detach() for name, param in named.items()}, optimizer.grad_norm


@pytest.mark.parametrize("rule", ["sgd", "muon"])
def test_local_params_count_once_and_are_never_exchanged(rule):
    expected, norm = with_an_expert_on_each_rank(rule, True)
    for found, found_norm in world.run(2, with_an_expert_on_each_rank, rule, False):
        torch.testing.assert_close(found, {n: expected[n] for n in found}, rtol=0, atol=1e-4)
        assert found_norm == pytest.approx(norm)


def step_on_own_data(model, optimizer):
    optimizer.zero_grad()
    model(data(dist.get_rank())[0]).sum().backward()
    optimizer.step()


def thaw_after_ddp():
    layers = Layers()
    late = layers.layers["0"].requires_grad_(False)
    model = DistributedDataParallel(layers)
    optimizer = build_optimizer(model, config("adamw"))
    step_on_own_data(model, optimizer)
    optimizer.add_param_group({"params": list(late.requires_grad_().parameters())})
    with pytest.raises(RuntimeError, match=r"gradients of layers.0.weight.*Wrap the model in DDP"):
        step_on_own_data(model, optimizer)


def test_a_layer_that_ddp_never_reduces_is_found():
    world.run(2, thaw_after_ddp)


def drift(is_ddp):
    layers = Layers()
    model = DistributedDataParallel(layers) if is_ddp else layers
    optimizer = build_optimizer(model, config("adamw"), process_group=dist.group.WORLD)
    expectation = (
        pytest.warns(UserWarning, match=r"layers.2.weight.*drifted")
        if is_ddp
        else (pytest.raises(RuntimeError, match=r"the weights of layers.2.weight"))
    )
    with mock.patch.object(replicas, "EVERY", 3):
        zoo.train(layers, optimizer, range(5))
        layers.layers["2"].weight.data += dist.get_rank()
        with expectation:
            zoo.train(layers, optimizer, [5])


@pytest.mark.parametrize("is_ddp", [False, True])
def test_replicas_are_checked_again_now_and_then(is_ddp):
    world.run(2, drift, is_ddp)
