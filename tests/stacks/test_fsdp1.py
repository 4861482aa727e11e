"""FSDP1 with `use_orig_params`, where a rank holds a range of each parameter's elements."""

from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from optim_factory import ConfigError
from tests.distributed import world
from tests.optimizer.support import through_disk
from tests.stacks import task
from tests.stacks.task import HALFWAY, STEPS

pytestmark = pytest.mark.stacks


def wrap(net, **options):
    cpu, policy = torch.device("cpu"), ModuleWrapPolicy([nn.Sequential])
    return FSDP(net, auto_wrap_policy=policy, device_id=cpu, use_orig_params=True, **options)


def start(rule, dtype=torch.float32, options=None, **keys):
    net = wrap(task.model().to(dtype), **options or {})
    return net, *task.build(net, rule, **keys)


def weights(net):
    with FSDP.summon_full_params(net):
        return {name: param.detach().clone() for name, param in net.named_parameters()}


def through_full_state_dict(saved, fresh, _):
    (net, optimizer, scheduler), (new_net, new_optimizer, new_scheduler) = saved, fresh
    # On a CPU, offloading has FSDP1 return all of a parameter's moments in one buffer.
    full = FullStateDictConfig(), FullOptimStateDictConfig(offload_to_cpu=False)
    for each in (net, new_net):
        FSDP.set_state_dict_type(each, StateDictType.FULL_STATE_DICT, *full)
    new_net.load_state_dict(through_disk(net.state_dict()))
    state = through_disk(FSDP.optim_state_dict(net, optimizer))
    new_optimizer.load_state_dict(FSDP.optim_state_dict_to_load(new_net, new_optimizer, state))
    new_scheduler.load_state_dict(scheduler.state_dict())


def through_dcp(saved, fresh, folder):
    def state(net, optimizer, _):
        return dict(zip(["model", "optimizer"], get_state_dict(net, optimizer), strict=True))

    dcp.save(state(*saved), checkpoint_id=folder)
    dcp.load(loaded := state(*fresh), checkpoint_id=folder)
    set_state_dict(
        *fresh[:2], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    fresh[2].load_state_dict(saved[2].state_dict())


def whole_and_resumed(rule, resume, folder, dtype=torch.float32, keys=None):
    whole, resumed = (start(rule, dtype, **keys or {}) for _ in range(2))
    task.train(*whole, range(HALFWAY))
    with torch.no_grad():  # It leaves the root's parameters gathered.
        whole[0](**task.batch(0))
    resume(whole, resumed, folder)
    for run in (whole, resumed):
        task.train(*run, range(HALFWAY, STEPS))
    task.assert_same_bits(weights(resumed[0]), weights(whole[0]))
    assert whole[1].skipped_steps == resumed[1].skipped_steps == 1
    return weights(whole[0]), task.orthogonalized(whole[1])


@pytest.mark.parametrize("rule", task.FLAT_RULES)
@pytest.mark.parametrize(("ranks", "resume"), [(2, through_dcp), (3, through_full_state_dict)])
def test_it_equals_one_process_and_resumes(rule, ranks, resume, tmp_path):
    outcomes = world.run(ranks, whole_and_resumed, rule, resume, tmp_path)
    for final, _ in outcomes:
        task.assert_close(final, task.one_process(rule))
    assert sum(count for _, count in outcomes) == ("muon" in rule) * task.MATRIX_UPDATES


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("resume", [through_dcp, through_full_state_dict])
def test_master_weights_are_saved(rule, resume, tmp_path):
    keys = {"precision": "master"}
    final, _ = world.run(2, whole_and_resumed, rule, resume, tmp_path, torch.bfloat16, keys)[0]
    task.assert_close(final, task.one_process(rule), 0.04)


def under(strategy):
    options = {"sharding_strategy": ShardingStrategy[strategy]}
    if strategy == "HYBRID_SHARD":
        groups = [
            dist.new_subgroups_by_enumeration(r)[0] for r in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
        ]
        options["process_group"] = tuple(groups)
    run = start("muon", options=options)
    task.train(*run, range(STEPS))
    return weights(run[0])


@pytest.mark.parametrize("strategy", ["SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"])
def test_muon_under_the_other_strategies(strategy):
    for final in world.run(4, under, strategy):
        task.assert_close(final, task.one_process("muon"))


def in_mixed_precision():
    run = start("muon", options={"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16)})
    task.train(*run, range(STEPS))
    return weights(run[0])


def test_muon_in_mixed_precision():
    task.assert_close(world.run(2, in_mixed_precision)[0], task.one_process("muon"), 0.02)


def with_a_scaler(rule, unscales_first):
    net, optimizer, scheduler = start(rule)
    scaler = ShardedGradScaler("cpu", init_scale=1024.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(net(**task.own_batch(step))["loss"]).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    return weights(net), scaler.get_scale()


@pytest.mark.parametrize("rule", ["sgd", "muon"])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_an_overflow_in_one_shard_lowers_every_ranks_loss_scale(rule, unscales_first):
    for final, scale in world.run(2, with_a_scaler, rule, unscales_first):
        assert scale == 512
        task.assert_close(final, task.one_process(rule))


def refuse(rule):
    with pytest.raises(ConfigError, match=rf"(?s){rule}.*FSDP1.*FSDP2"):
        start(rule)


@pytest.mark.parametrize("rule", task.FACTORED)
def test_state_that_it_cannot_save_is_refused_at_the_build(rule):
    world.run(2, refuse, rule)


def refuse_int8():
    with pytest.raises(ConfigError, match=r"state_dtype.*FSDP1.*FSDP2"):
        start("adamw", state_dtype="int8")


def test_int8_state_is_refused_at_the_build():
    world.run(2, refuse_int8)


STAGED = [{"name": "late", "include": ["layers.2"], "start_step": 2, "stop_step": 5}]
WATCHED = {"lr_groups": STAGED, "track_stats": True, "skip_spikes": {}, "weight_average": {}}
OTHER_KEYS = [
    ("muon", WATCHED | {"clip_scope": "algorithm"}),
    ("adamw", WATCHED | {"clip_scope": "parameter", "skip_spikes": None}),
    ("torch.optim.RMSprop", WATCHED),
]


def watched(rule, keys, is_wrapped=True):
    net = wrap(task.model()) if is_wrapped else task.model()
    optimizer, scheduler = task.build(net, rule, **keys)
    batches = task.own_batch if is_wrapped else task.batch
    task.train(net, optimizer, scheduler, range(STEPS), batches)
    with optimizer.ema_weights():
        return weights(net) if is_wrapped else deepcopy(net.state_dict()), optimizer.stats()


@pytest.mark.parametrize(("rule", "keys"), OTHER_KEYS)
def test_stages_clip_scopes_statistics_and_the_average_equal_one_process(rule, keys):
    expected, expected_stats = watched(rule, keys, is_wrapped=False)
    for average, stats in world.run(2, watched, rule, keys):
        task.assert_close(average, expected)
        torch.testing.assert_close(stats, expected_stats, rtol=1e-3, atol=1e-5)
