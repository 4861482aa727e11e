"""Wrapped models get the plan of the model inside, or an error that says what to do."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from optim_factory import LRGroupConfig, LRScaleConfig
from optim_factory.errors import ConfigError
from optim_factory.plan import canonical_name, freeze, named_parameters
from tests.plan.toys import Block, Tiny, adamw_plan, bag, muon_plan
from tests.versions import let_fsdp2_run_on_a_cpu

RULES = {
    "layer_decay": 0.5,
    "weight_decay": 0.1,
    "no_decay_modules": ["Block"],
    "lr_scaling_plan": [LRScaleConfig(r"blocks\.0\.qkv", 3)],
}
ONLY_QKV = {"lr_groups": [LRGroupConfig("a", 1, ["qkv"])], "train_action_expert_only": True}


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    timeout = datetime.timedelta(seconds=30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
        )
    yield
    dist.destroy_process_group()


def compiled(module):
    return torch.compile(module, backend="eager")


def fsdp2(module):
    return fully_shard(module, mesh=init_device_mesh("cpu", (1,)))


def fsdp1(module, **options):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        (compiled, compiled),
        (checkpoint_wrapper, DistributedDataParallel),
        (lambda block: compiled(checkpoint_wrapper(block)), nn.DataParallel),
        (fsdp2, lambda model: compiled(fsdp2(model))),
        (DistributedDataParallel, lambda model: model),
    ],
)
def test_wrappers_leave_the_plan_as_it_is(inner, outer):
    model = Tiny(tied=True)
    expected = muon_plan(model, **RULES)
    model.blocks = nn.ModuleList(map(inner, model.blocks))
    wrapped = outer(model)
    assert muon_plan(wrapped, **RULES) == expected
    assert list(named_parameters(wrapped)) == list(expected.params)
    assert list(map(id, named_parameters(wrapped).values())) == list(map(id, wrapped.parameters()))


def test_an_attribute_called_module_keeps_its_name():
    assert "module.qkv.weight" in named_parameters(DistributedDataParallel(bag(module=Block())))
    raw = "_orig_mod.module.0._checkpoint_wrapped_module._fsdp_wrapped_module.weight"
    assert canonical_name(raw) == "module.0.weight"


def test_shared_modules_and_references_to_a_parent_count_once():
    block = Block()
    model = bag(blocks=nn.ModuleList([block, block]))
    block.parent = model
    plan = muon_plan(model)
    assert list(plan.params) == [name for name, _ in model.named_parameters()]
    assert plan.params["blocks.0.qkv.weight"].aliases == ("blocks.1.qkv.weight",)


@pytest.mark.filterwarnings("ignore")
def test_fsdp1_needs_the_original_parameters_where_shapes_matter():
    assert muon_plan(fsdp1(Tiny(), use_orig_params=True)) == muon_plan(Tiny())
    model = fsdp1(Tiny(), use_orig_params=False)
    with pytest.raises(ConfigError, match=r"FSDP1 has flattened.*use_orig_params=True"):
        muon_plan(model)
    with pytest.raises(ConfigError, match="no_decay_1d = True: FSDP1"):
        adamw_plan(model, no_decay_1d=True)
    assert len(adamw_plan(model).params) == 1


def test_tensors_marked_as_zero3_keep_their_shapes():
    model = nn.Linear(4, 4)
    for index, param in enumerate(model.parameters()):
        param.ds_id, param.ds_shape, param.data = index, param.shape, torch.empty(0)
    assert [p.weight_decay for p in adamw_plan(model, no_decay_1d=True).params.values()] == [0.1, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap", [DistributedDataParallel, lambda m: fsdp1(m, use_orig_params=True)]
)
def test_freezing_has_to_come_before_ddp_and_fsdp1(wrap):
    with pytest.raises(ConfigError, match=r"too late.*freeze\(model, cfg\) before wrapping"):
        adamw_plan(wrap(Tiny()), **ONLY_QKV)
    model = Tiny()
    freeze(adamw_plan(model, **ONLY_QKV), model)
    assert len(adamw_plan(wrap(model), **ONLY_QKV).params) == 4


def test_freezing_after_fsdp2_stops_the_gradients():
    let_fsdp2_run_on_a_cpu()
    model = fsdp2(Tiny())
    freeze(adamw_plan(model, **ONLY_QKV), model)
    model(torch.arange(4)).sum().backward()
    assert all((p.grad is not None) == ("qkv" in name) for name, p in model.named_parameters())
