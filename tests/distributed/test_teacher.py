"""`averaged_weights` and groups without an average, under DDP, FSDP2 and FSDP1."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.func import functional_call

from optim_factory import ConfigError, averaged_weights, build_optimizer, build_scheduler
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, config, net, through_dcp
from tests.versions import needs

KINDS = ["adamw", "muon", "torch.optim.AdamW"]
TOKENS = torch.arange(11)


def start(wrap, rule):
    without = {"name": "without", "include": ["up."], "weight_average": False}
    ramps = {"weight_average.decay": [[0, 0.5], [4, 0.9]]}
    section = config(rule, weight_average={"warmup": False}, lr_groups=[without], eps=1e-3)
    cfg = {"optimizer": section, "scheduler": {"scheduler_type": "constant", "ramps": ramps}}
    optimizer = build_optimizer(model := wrap(net()), cfg)
    return model, optimizer, build_scheduler(optimizer, cfg)


def train(run, steps, teacher=None):
    model, optimizer, scheduler = run
    for _ in range(steps):
        student = model(TOKENS)
        loss = nn.functional.cross_entropy(student, TOKENS.roll(1))
        if teacher:
            teacher.load_state_dict(averaged_weights(optimizer), strict=False)
            with torch.no_grad():
                target = teacher(TOKENS)
            loss = loss + (student - target).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def whole(averages):
    return {name: zoo.whole(tensor) for name, tensor in averages.items()}


def assert_as_on_one_process(found, rule, teacher=None):
    train(alone := start(lambda model: model, rule), 4, teacher)
    torch.testing.assert_close(found, averaged_weights(alone[1]), rtol=0, atol=1e-4)
    assert "up.weight" not in found


def with_a_teacher(layout, folder):
    found, wrap = {}, zoo.LAYOUTS[layout]
    for rule in KINDS:
        teacher = wrap(net()) if layout == "fsdp2" else net()
        first, resumed = start(wrap, rule), start(wrap, rule)
        train(first, 2, teacher)
        resumed[0].load_state_dict(first[0].state_dict())
        through_dcp(folder / rule, first[:2], resumed[:2])
        resumed[2].load_state_dict(first[2].state_dict())
        for run in (first, resumed):
            train(run, 2, teacher)
        found[rule] = whole(averaged_weights(first[1]))
        assert_same_bits(whole(averaged_weights(resumed[1])), found[rule])
        dcp.save(get_optimizer_state_dict(*first[:2]), checkpoint_id=folder / f"{rule}-end")
    if layout == "fsdp2":
        with pytest.raises(RuntimeError, match="FSDP2 ignores the tensors"):
            functional_call(first[0], averaged_weights(first[1]), TOKENS)
        train(first, 1)
    return found


@needs("torch", "2.8", "FSDP2's backward pass over gloo")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_teacher_between_forward_and_backward_through_a_resume(layout, tmp_path):
    for rule, found in world.run(2, with_a_teacher, layout, tmp_path)[0].items():
        assert_as_on_one_process(found, rule, net())
        dcp_to_torch_save(tmp_path / f"{rule}-end", tmp_path / "whole.pt")
        assert_same_bits(averaged_weights(torch.load(tmp_path / "whole.pt")), found)


def fsdp1(model):
    model = FSDP(model, use_orig_params=True, device_id=torch.device("cpu"))
    on_device = FullStateDictConfig(), FullOptimStateDictConfig(offload_to_cpu=False)
    FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, *on_device)
    return model


def under_fsdp1():
    found = {}
    for rule in ("adamw", "muon"):
        model, optimizer, scheduler = first = start(fsdp1, rule)
        train(first, 2)
        with pytest.raises(ValueError, match="FSDP1 flattens"):
            averaged_weights(optimizer)
        (resumed := start(fsdp1, rule))[0].load_state_dict(model.state_dict())
        saved = FSDP.optim_state_dict(model, optimizer)
        resumed[1].load_state_dict(FSDP.optim_state_dict_to_load(*resumed[:2], saved))
        resumed[2].load_state_dict(scheduler.state_dict())
        train(resumed, 2)
        found[rule] = averaged_weights(FSDP.optim_state_dict(*resumed[:2]))
    with pytest.raises(ConfigError, match="FSDP1 can save another package's optimizer only"):
        start(fsdp1, "torch.optim.AdamW")
    return found


def test_under_fsdp1_the_gathered_checkpoint_has_the_average():
    for rule, found in world.run(2, under_fsdp1)[0].items():
        assert_as_on_one_process(found, rule)
