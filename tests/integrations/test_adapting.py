"""The parts of the wall-x and MindSpeed-MM trainers that need no checkout. See tests/trainers."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from typer.testing import CliRunner

from optim_factory import CheckpointError, ConfigError, build_optimizer, load_config
from optim_factory.cli.app import app
from optim_factory.frameworks.dialects.wall_x import as_written
from optim_factory.integrations.adapting import (
    check_step_in_backward,
    over_framework,
    replaced,
    split_overrides,
)
from optim_factory.integrations.dcp import load_optimizer
from tests.distributed import world

ADAMW = {"optimizer": {"learning_rate": 0.01, "betas": [0.9, 0.999], "weight_decay": 0.01}}


def test_only_assignments_under_our_sections_are_ours():
    ours = ["optimizer.betas.0=0.5", "+scheduler.min_lr=0"]
    theirs = ["--config", "optimizer.yml", "--wandb_offline=1", "training.optimizer=muon"]
    assert split_overrides([theirs[0], theirs[1], *ours, *theirs[2:]]) == (ours, theirs)


def test_an_attribute_comes_back_after_an_error():
    owner = SimpleNamespace(value=1)
    with pytest.raises(KeyError, match="2"), replaced(owner, "value", 2):
        raise KeyError(owner.value)
    assert owner.value == 1


@pytest.mark.filterwarnings("error")
def test_our_type_takes_only_what_fits_it():
    dmuon = {"optimizer_type": "dmuon", "learning_rate": 1e-5, "max_grad_norm": 2}
    theirs = load_config({"hyperparams": {"optimizer": dmuon}}, dialect="wall_x")
    assert over_framework(theirs, None) == theirs
    lion = over_framework(theirs, {"optimizer_type": "lion"}).optimizer
    assert (lion.learning_rate, lion.max_grad_norm, lion.clip_scope) == (1e-5, 2, "auto")


def test_what_the_framework_would_not_follow_is_refused_in_its_words():
    theirs = load_config({"training": {"lr": 0.1, "gradient_accumulation_steps": 4}})
    with pytest.raises(ConfigError, match="micro_batch_size = 1"):
        over_framework(theirs, {"batch_size_per_gpu": 8})
    early = {"optimizer": {"step_in_backward": True}}
    with pytest.raises(ConfigError, match="gradient_accumulation_steps is 4"):
        check_step_in_backward(over_framework(theirs, early))
    with pytest.raises(ConfigError, match="loss scaler"):
        check_step_in_backward(load_config(early), has_loss_scaler=True)


def test_wall_xs_config_keeps_the_files_other_keys_and_the_programs_edits():
    def instance(**fields):
        specs = [(key, object, dataclasses.field(default=fields[key][0])) for key in fields]
        return dataclasses.make_dataclass("Config", specs)(*(now for _, now in fields.values()))

    group = instance(name=("", "head"), lr=(0, 0.5), fail_on_empty=(True, True))
    optimizer = instance(
        optimizer_type=("dmuon", "dmuon"),
        learning_rate=(1e-4, 1e-4),
        momentum=(0.95, 0.9),
        nesterov=(True, True),
        lr_groups=(None, [group]),
    )
    groups = [{"name": "gone", "lr": 1}, {"name": "head", "lr": 0.1, "weight_decay": 0}]
    file = {"optimizer": {"learning_rate": 1, "no_decay_1d": True, "lr_groups": groups}}
    assert as_written(instance(seed=(42, 42), optimizer=(None, optimizer)), file) == {
        "optimizer": {
            "optimizer_type": "dmuon",
            "learning_rate": 1e-4,
            "momentum": 0.9,
            "no_decay_1d": True,
            "lr_groups": [{"name": "head", "lr": 0.5, "weight_decay": 0}],
        }
    }


@pytest.mark.parametrize("command", ["wall-x", "mindspeed-mm"])
def test_a_command_says_what_it_lacks(command, monkeypatch):
    def refusal(*words):
        result = CliRunner().invoke(app, [command, "--config", "a.yml", *words])
        assert result.exit_code == 1
        return result.stderr

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setitem(sys.modules, command.replace("-", "_"), None)
    assert "absent.yaml" in refusal("--optim-config", "absent.yaml")
    assert f"torchrun --nproc-per-node 8 -m optim_factory.cli {command}" in refusal()
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert "on PYTHONPATH" in refusal()


def sharded(width=7):
    """Its last layer never gets a gradient."""
    torch.manual_seed(0)
    layers = nn.Linear(4, width), nn.Linear(width, 7), nn.Linear(7, 7), nn.Linear(7, 2)
    return fully_shard(nn.Sequential(*layers), mesh=dist.init_device_mesh("cpu", (2,)))


def step(model, optimizer):
    for param in model[:3].parameters():
        param.grad = param.detach().cos() / 100
    optimizer.step()
    optimizer.zero_grad()


def resumes(folder):
    for form in ("ours", "nested", "flat"):
        model, twin, path = sharded(), sharded(), f"{folder}/{form}"
        first = torch.optim.AdamW(model.parameters(), 0.01)
        first = build_optimizer(model, ADAMW) if form == "ours" else first
        step(model, first)
        step(model, first)
        options = StateDictOptions(flatten_optimizer_state_dict=form == "flat")
        saved = get_optimizer_state_dict(model, first, options=options)
        dcp.save({"optimizer": saved}, checkpoint_id=path)
        twin.load_state_dict(model.state_dict())
        load_optimizer(twin, second := build_optimizer(twin, ADAMW), path)
        step(model, first)
        step(twin, second)
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(param.to_local(), other.to_local(), atol=1e-6, rtol=0)

        with pytest.raises(CheckpointError):
            load_optimizer(twin, build_optimizer(twin, {"optimizer_type": "muon"}), path)
        with pytest.raises(CheckpointError):
            load_optimizer(wider := sharded(9), build_optimizer(wider, ADAMW), path)
    dcp.save({"model": model.state_dict()}, checkpoint_id=f"{folder}/weights")
    with pytest.raises(CheckpointError, match="no optimizer state"):
        load_optimizer(twin, second, f"{folder}/weights")


def test_a_sharded_checkpoint_of_ours_or_torchs_resumes_or_is_refused(tmp_path):
    world.run(2, resumes, tmp_path)
