"""`averaged_weights` loads into the wrappers that the optimizer was built from."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel as DDP

from optim_factory import Muon, averaged_weights, build_optimizer
from tests.optimizer.support import assert_same_bits, config, net, through_disk, train, weights

AVERAGE = {"weight_average": {"decay": 0.5}}


def by_block(model):
    model.up, model.down = torch.compile(model.up), checkpoint_wrapper(model.down)
    return model


WRAPPERS = {
    "ddp": DDP,
    "compile": torch.compile,
    "both": lambda model: torch.compile(DDP(model)),
    "by block": lambda model: DDP(by_block(model)),
    "around an attribute called module": lambda model: DDP(nn.ModuleDict({"module": model})),
}


@pytest.fixture(autouse=True)
def _one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=list(WRAPPERS))
@pytest.mark.parametrize("rule", ["muon", "torch.optim.AdamW", Muon])
def test_the_wrapper_takes_the_average_and_still_its_own_state_dict(wrap, rule):
    model = wrap(net())
    is_class = rule is Muon
    optimizer = (
        Muon(model, **AVERAGE) if is_class else build_optimizer(model, config(rule, **AVERAGE))
    )
    train(model, optimizer, range(2))
    live, saved = weights(model), copy.deepcopy(model.state_dict())
    with optimizer.ema_weights():
        expected = weights(model)
    for source in (optimizer, through_disk(optimizer.state_dict())):
        assert not model.load_state_dict(averaged_weights(source), strict=False).unexpected_keys
        assert_same_bits(weights(model), expected)
        model.load_state_dict(saved)
        assert_same_bits(weights(model), live)


def test_without_an_average_the_wrapper_is_left_as_it_was():
    build_optimizer(model := DDP(net()), {})
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(net().state_dict())
