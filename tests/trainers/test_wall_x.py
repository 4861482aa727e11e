"""wall-x's real trainer on two CPU ranks, with its own AdamW as the control."""

import ast
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml

from optim_factory import build_optimizer, build_scheduler
from tests.trainers import support
from tests.trainers.support import assert_same, on_two_ranks, write

pytestmark = support.needs("wall_x")
both_wrappers = pytest.mark.parametrize("use_fsdp", [True, False], ids=["fsdp2", "ddp"])

ADAMW = {"learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5}
ACTION = {"action_expert_learning_rate": 0.03}
DMUON = {"optimizer_type": "dmuon", "learning_rate": 0.01, "max_grad_norm": 0.5}
COSINE = {"num_warmup_steps": 3, "num_training_steps": 10, "min_lr": 0.001}
HALFWAY = "0_4"


def toy():
    return importlib.import_module("tests.trainers.wall_x_toy")


def config(name, optimizer, use_fsdp=True, resume=None, **sections):
    """Ten updates of two micro-batches each, with a checkpoint and a validation after five."""
    statistics = write("statistics.json", {"arm": {"grip": {"min": [0.0], "delta": [1.0]}}})
    normalizer = {"customized_action_statistic_dof": statistics}
    hyperparams = {"num_epoch": 9, "gradient_accumulation_steps": 2}
    data = {
        "model_type": "toy",
        "task": {"dof_config": {"grip": 1}, "agent_pos_config": {"grip": 1}},
        "data": {"dataset_type": "toy", "normalizer_config": normalizer},
        "hyperparams": hyperparams | {"optimizer": optimizer, "scheduler": COSINE},
        "distributed": {"use_fsdp": use_fsdp},
        "logging": {"use_wandb": False, "save_interval": 4, "val_interval": 4},
        "checkpoint": {"save_path": name, "resume_from": resume and f"{resume}/{HALFWAY}"},
    }
    return write(f"{name}.yml", data | sections)


def logged(run, key=None):
    rows = map(ast.literal_eval, re.findall(r"\[FSDP Train\] Step \d+: (.*)", run.log))
    return [row[key] if key else row for row in rows]


@both_wrappers
@pytest.mark.parametrize("keys", [{}, ACTION], ids=["plain", "action_expert"])
@on_two_ranks
def test_adamw_trains_logs_and_resumes_as_wall_xs_own(use_fsdp, keys):
    control = toy().theirs(config("control", ADAMW | keys, use_fsdp))
    ours = toy().ours(config("ours", ADAMW | keys, use_fsdp))
    assert_same(ours, control)
    assert type(control.optimizer) is torch.optim.AdamW
    assert "adam" in ours.optimizer.kernels

    assert len(norms := logged(control, "grad_norm")) == 10
    assert min(norms) > ADAMW["max_grad_norm"]  # So every step clips.
    assert logged(ours, "grad_norm") == pytest.approx(norms, rel=1e-4)
    for key in ("lr", *["lr_group/action_lr_group"] * bool(keys)):
        assert logged(ours, key) == pytest.approx(logged(control, key))
    assert logged(ours, "lr_group/base") == logged(ours, "lr")

    for source, tolerance in (("ours", 0), ("control", 1e-5)):
        resumed = toy().ours(config("resumed", ADAMW | keys, use_fsdp, resume=source))
        assert_same(resumed, ours, tolerance)
        assert logged(resumed, "lr") == pytest.approx(logged(control, "lr")[5:])


@both_wrappers
@on_two_ranks
def test_its_adamws_checkpoint_resumes_into_other_groups(use_fsdp):
    control = toy().theirs(config("control", ADAMW | ACTION, use_fsdp))
    file = config("resumed", ADAMW | ACTION, use_fsdp, resume="control")
    resumed = toy().ours(file, "optimizer.no_decay_1d=true")
    assert_same(resumed, control)  # The checkpoint's weight decay holds.
    assert len(resumed.optimizer.param_groups) == 4


@both_wrappers
@on_two_ranks
def test_dmuon_needs_no_package_and_equals_one_process(use_fsdp):
    keys = DMUON | {"ns_dtype": "float64"}  # wall-x's loader drops this key.
    file = config("ours", keys, use_fsdp)
    ours = toy().ours(file)
    assert "dmuon" not in sys.modules
    assert ours.optimizer.algorithm == "muon"
    assert "orthogonalize" in ours.optimizer.kernels
    rates = logged(ours)[2]
    assert (rates["lr_group/base/muon"], rates["lr_group/base/adamw"]) == (0.02, 1e-3)

    model = toy().Policy()
    optimizer = build_optimizer(model, file, process_group=dist.new_subgroups(1)[0])
    scheduler = build_scheduler(optimizer, file)
    for step in range(10):
        batches = [toy().tokens_of(step, rank, part) for rank in (0, 1) for part in (0, 1)]
        model(torch.cat(batches)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.weights, support.weights_of(model), atol=1e-5, rtol=0)

    assert_same(toy().ours(config("resumed", keys, use_fsdp, resume="ours")), ours, 0)
    saved = yaml.load(Path("ours", HALFWAY, "config.yml").read_text(), yaml.FullLoader)
    assert saved["hyperparams"]["optimizer"]["optimizer_type"] == "dmuon"


@both_wrappers
@on_two_ranks
def test_a_checkpoint_that_we_refuse_stops_the_run(use_fsdp):
    toy().theirs(config("control", ADAMW, use_fsdp))
    refused = toy().ours(config("resumed", DMUON, use_fsdp, resume="control"))
    assert "its algorithm is adamw, not muon" in refused.error
    assert f"checkpoint.resume_from to control/{HALFWAY}/model.safetensors" in refused.error
    assert refused.optimizer is None

    if dist.get_rank() == 0:
        torch.save({"format": 99}, f"control/{HALFWAY}/scheduler.pt")
    refused = toy().ours(config("resumed", ADAMW, use_fsdp, resume="control"))
    assert "scheduler.pt: The scheduler's state has format 99" in refused.error


@both_wrappers
@on_two_ranks
def test_the_adapters_action_expert_is_all_that_trains(use_fsdp):
    keys, model = ADAMW | ACTION | {"train_action_expert_only": True}, {"expert": ["s.1", "absent"]}
    ours = toy().ours(config("ours", keys, use_fsdp, model=model))
    assert_same(ours, toy().theirs(config("control", keys, use_fsdp, model=model)))
    before = support.weights_of(toy().Policy())
    moved = {name for name in before if not torch.equal(before[name], ours.weights[name])}
    assert moved == {name for name in before if name.startswith("layers.1")}


@on_two_ranks
def test_under_its_loss_scaler_the_gradients_are_unscaled_and_clipped_once():
    distributed = {"use_amp": True, "bf16": False}
    control = toy().theirs(config("control", ADAMW, distributed=distributed))
    ours = toy().ours(config("ours", ADAMW, distributed=distributed))
    assert torch.load(f"ours/{HALFWAY}/grad_scaler.pt")["scale"] == 2**16
    assert_same(ours, control)
    assert logged(ours, "grad_norm") == pytest.approx(logged(control, "grad_norm"), rel=1e-4)


@on_two_ranks
def test_a_step_in_backward_has_the_bits_of_the_ordinary_one():
    file = config("ours", {}, hyperparams={"optimizer": ADAMW, "scheduler": COSINE})
    early = toy().ours(file, "optimizer.step_in_backward=true")
    assert_same(early, toy().ours(file, "optimizer.clip_scope=parameter"), 0)


ON_TOP = {
    "muon": {"optimizer_type": "muon", "weight_average": {"decay": 0.9}, "precision": "master"},
    "int8": {"optimizer_type": "lion", "state_dtype": "int8"},
    "torch": {"optimizer_type": "torch.optim.RAdam"},
    "schedule_free": {"optimizer_type": "schedulefree.AdamWScheduleFree"},
}


@both_wrappers
@pytest.mark.parametrize("name", ON_TOP)
@on_two_ranks
def test_our_file_lies_on_top_and_resumes(use_fsdp, name):
    words = "--optim-config", write("top.yaml", {"optimizer": ON_TOP[name]})
    model = {"dtype": "float32" if name == "schedule_free" else "bfloat16"}
    ours = toy().ours(config("ours", DMUON, use_fsdp, model=model), *words)
    assert ours.error is None, ours.error
    assert type(ours.optimizer).__name__.lower() in ON_TOP[name]["optimizer_type"].lower()
    assert len(logged(ours)) == 10
    resumed = toy().ours(config("resumed", DMUON, use_fsdp, resume="ours", model=model), *words)
    assert_same(resumed, ours, 1e-5 if name == "schedule_free" else 0)


@on_two_ranks
def test_overrides_and_errors():
    file = config("ours", ADAMW)
    shorter = toy().ours(file, "scheduler.num_training_steps=6", "scheduler.warmup_ratio=0.5")
    assert logged(shorter, "lr")[2:] == pytest.approx([0.01, 0.00775, 0.00325, 0.001])
    assert (
        "gradient_accumulation_steps is 2"
        in toy().ours(file, "optimizer.step_in_backward=true").error
    )
    misspelled = toy().ours(config("typo", ADAMW | {"weight_decy": 0}))
    assert "wall-x's config: optimizer.weight_decy" in misspelled.error
    assert not misspelled.weights  # No model was built.


def test_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "--config", config("ours", DMUON), "--fsdp_sharding_strategy", "shard_grad_op"
    log = support.torchrun("tests.trainers.wall_x_toy", "wall-x", *words, "optimizer.muon_lr=0.04")
    assert "'lr_group/base/muon': 0.04" in log
    assert Path("ours", HALFWAY, "optimizer.pt").exists()
