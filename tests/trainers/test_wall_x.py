"""wall-x's real trainer on two CPU ranks, with its own AdamW as the control."""

import importlib
import math
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from safetensors.torch import load_file

from optim_factory import averaged_weights, build_optimizer, build_scheduler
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
    lines = re.findall(r"\[FSDP Train\] Step \d+: (.*)", run.log)
    rows = [{k: float(v) for k, v in re.findall(r"'(.+?)': ([^,}]+)", line)} for line in lines]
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
def test_what_is_changed_at_a_resume_takes_effect_whoever_wrote_the_checkpoint(use_fsdp):
    control = toy().theirs(config("control", ADAMW | ACTION, use_fsdp))
    toy().ours(config("ours", ADAMW | ACTION, use_fsdp))
    changed = ADAMW | ACTION | {"learning_rate": 0.02}
    words = "optimizer.no_decay_1d=true", "scheduler.num_training_steps=14"
    first, second = (
        toy().ours(config("resumed", changed, use_fsdp, resume=source), *words)
        for source in ("control", "ours")
    )
    assert_same(first, second)
    decays = [group["weight_decay"] for group in first.optimizer.param_groups]
    assert sorted(decays) == [0, 0, 0.1, 0.1]
    cosine = [0.001 + 0.019 * (1 + math.cos(math.pi * (t - 3) / 11)) / 2 for t in range(6, 15)]
    assert logged(first, "lr") == pytest.approx(cosine)

    keeping = ADAMW | ACTION | {"no_decay_1d": True, "resume_settings": "checkpoint"}
    assert_same(toy().ours(config("resumed", keeping, use_fsdp, resume="control")), control)


@both_wrappers
@on_two_ranks
def test_an_overflow_on_one_rank_skips_the_step_as_its_loss_scaler_does(use_fsdp):
    model, scaled = {"overflow_step": 2}, {"use_fsdp": use_fsdp, "use_amp": True, "bf16": False}
    control = toy().theirs(config("control", ADAMW, model=model, distributed=scaled))
    ours = toy().ours(config("ours", ADAMW, model=model, distributed=scaled))
    assert torch.load(f"ours/{HALFWAY}/grad_scaler.pt")["scale"] == 2**15
    assert_same(ours, control)

    ours = toy().ours(config("ours", ADAMW, use_fsdp, model=model))
    assert_same(ours, control)
    assert [math.isfinite(norm) for norm in logged(ours, "grad_norm")].index(False) == 2
    resumed = toy().ours(config("resumed", ADAMW, use_fsdp, resume="ours", model=model))
    assert_same(resumed, ours, 0)
    assert resumed.optimizer.skipped_steps == 1


@on_two_ranks
def test_statistics_are_logged_and_the_average_is_saved_beside_offloaded_state():
    words = "optimizer.track_stats=2", "optimizer.offload_state=true"
    ours = toy().ours(config("ours", ADAMW), *words, "optimizer.weight_average.decay=1e-9")
    assert_same(ours, toy().theirs(config("control", ADAMW)))
    measured = [row for row in logged(ours) if "stats_update" in row]
    assert [row["stats_update"] for row in measured] == [2, 4, 6, 8, 10]
    assert all(row["grad_norm/base"] == pytest.approx(row["grad_norm"]) for row in measured)
    average = averaged_weights(torch.load(f"ours/{HALFWAY}/optimizer.pt"))
    torch.testing.assert_close(average, load_file(f"ours/{HALFWAY}/model.safetensors"))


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
    file = config("resumed", ADAMW, use_fsdp, resume="control")
    refused = toy().ours(file, "optimizer.optimizer_type=torch.optim.SGD")
    assert "The checkpoint is not from SGD" in refused.error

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
    for source in ("ours", "control"):
        assert_same(toy().ours(config("resumed", keys, use_fsdp, source, model=model)), ours)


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
    free = {"optimizer": ON_TOP["schedule_free"], "scheduler": {"warmup_ratio": 0.5}}
    warming = toy().ours(file, "--optim-config", write("top.yaml", free))
    assert logged(warming, "lr").index(0.01) == 4
    plateau = toy().ours(file, "scheduler.scheduler_type=reduce_on_plateau")
    assert "no validation metric" in plateau.error
    misspelled = toy().ours(config("typo", ADAMW | {"weight_decy": 0}))
    assert "wall-x's config: optimizer.weight_decy" in misspelled.error
    assert not misspelled.weights  # No model was built.


def test_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "--config", config("ours", DMUON), "--fsdp_sharding_strategy", "shard_grad_op"
    log = support.torchrun("tests.trainers.wall_x_toy", "wall-x", *words, "optimizer.muon_lr=0.04")
    assert "'lr_group/base/muon': 0.04" in log
    assert Path("ours", HALFWAY, "optimizer.pt").exists()
