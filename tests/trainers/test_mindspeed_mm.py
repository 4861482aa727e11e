"""MindSpeed-MM's real FSDP trainer on two CPU ranks, with its own optimizers as the control."""

import functools
import importlib
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.trainers import support
from tests.trainers.support import assert_same, on_four_ranks, on_two_ranks, write

pytestmark = support.needs("mindspeed_mm")

LAYOUTS = {
    "fsdp2": {},
    "experts": {"expert_parallel_size": 2, "ep_plan": {"apply_modules": ["layers.{*}.experts"]}},
    "ddp": {"fully_shard_parallel_size": 1},
}
TRAINING = {
    "lr": 0.01,
    "weight_decay": 0.1,
    "adam_eps": 1e-6,  # At 1e-8, AdamW magnifies the rounding of a gradient that nearly cancels.
    "clip_grad": 0.3,
    "lr_decay_style": "cosine",
    "lr_decay_ratio": 0.8,
    "lr_warmup_ratio": 0.3,
    "lr_start": 0.001,
    "lr_min": 0.002,
    "train_iters": 10,
    "micro_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "save_interval": 5,
}


def toy():
    return importlib.import_module("tests.trainers.mindspeed_mm_toy")


def config(layout, **training):
    loader = {"dataloader_mode": "sampler", "sampler_type": "BaseRandomBatchSampler"}
    loader |= {"shuffle": False, "drop_last": True, "pin_memory": False, "num_workers": 0}
    dataset = {"dataset_type": "toy", "preprocess_parameters": {"model_name_or_path": "."}}
    data = {
        "parallel": {"fsdp_plan": {"apply_modules": ["layers.{*}"]}} | LAYOUTS[layout],
        "model": {"model_id": "toy", "model_name_or_path": "."},
        "data": {"dataset_param": dataset, "dataloader_param": loader},
        "training": TRAINING | training,
    }
    return write("config.yaml", data)


def halfway(folder):
    """Makes a finished run resume from its fifth update."""
    if dist.get_rank() == 0:
        Path(folder, "latest_checkpointed_iteration.txt").write_text("5")
    return folder


def logged(run, key):
    return [float(value) for value in re.findall(rf"\| {key}: (\S+) \|", run.log)]


@pytest.mark.parametrize("layout", LAYOUTS)
@on_two_ranks
def test_adamw_trains_logs_and_resumes_as_mindspeeds_own(layout):
    control = toy().theirs(config(layout, save="control"))
    ours = toy().ours(config(layout, save="ours"))
    assert_same(ours, control)
    assert type(control.optimizer) is torch.optim.AdamW
    assert "adam" in ours.optimizer.kernels

    assert len(norms := logged(control, "grad norm")) == 10
    assert norms[0] > TRAINING["clip_grad"]
    assert logged(ours, "grad norm") == pytest.approx(norms, abs=1.1e-3)  # It prints three digits.
    assert logged(ours, "learning rate") == logged(control, "learning rate")

    for source, tolerance in (("ours", 0), ("control", 1e-5)):
        resumed = toy().ours(config(layout, load=halfway(source)))
        assert_same(resumed, ours, tolerance)
        assert logged(resumed, "learning rate") == logged(control, "learning rate")[5:]


@on_two_ranks
def test_each_expert_on_the_other_mesh_is_orthogonalized_by_itself():
    muon = functools.partial(config, "experts", optimizer="muon", weight_decay=0.0)
    first = toy().ours(muon(train_iters=1, lr_decay_style="constant"))
    assert "orthogonalize" in first.optimizer.kernels
    before = support.weights_of(toy().Model())
    for name in (name for name in before if "experts" in name):
        size = TRAINING["lr"] * 0.2 * 24**0.5
        values = torch.linalg.svdvals(first.weights[name] - before[name]) / size
        assert values.shape == (4, 16)
        assert 0.6 < values[:, :4].min() < values.max() < 1.3

    ours = toy().ours(muon(save="ours"))
    assert_same(toy().ours(muon(load=halfway("ours"))), ours, 0)


@on_four_ranks
def test_experts_that_are_sharded_over_two_meshes():
    control = toy().theirs(config("experts", save="control"))
    ours = toy().ours(config("experts"))
    assert_same(ours, control)
    assert logged(ours, "grad norm") == pytest.approx(logged(control, "grad norm"), abs=1.1e-3)
    assert_same(toy().ours(config("experts", load=halfway("control"))), control)


@on_four_ranks
def test_muon_on_two_meshes_equals_muon_on_one():
    """Nothing is clipped, since here MindSpeed-MM's own gradient norm differs by the layout."""
    keys = {"optimizer": "muon", "clip_grad": 0.0, "gradient_accumulation_steps": 1}
    by_expert = toy().ours(config("experts", **keys), "optimizer.ns_dtype=float64")
    params = [param for group in by_expert.optimizer.param_groups for param in group["params"]]
    assert {p.to_local().shape for p in params if p.ndim == 3} == {(2, 8, 24), (2, 12, 16)}
    assert_same(by_expert, toy().ours(config("fsdp2", **keys), "optimizer.ns_dtype=float64"))


@pytest.mark.parametrize("broadcast", [False, True])
@on_two_ranks
def test_released_weights_are_loaded_into_a_model_from_the_meta_device(broadcast):
    toy().theirs(config("experts", train_iters=1, save="start", no_save_optim=True))
    if dist.get_rank() == 0:
        Path("start/iter_0000001").rename("start/release")
        Path("start/latest_checkpointed_iteration.txt").write_text("release")
    keys = {"init_model_with_meta_device": True, "load_rank0_and_broadcast": broadcast}
    file = config("experts", load="start", **keys)
    assert_same(toy().ours(file), toy().theirs(file))


@on_two_ranks
def test_a_step_in_backward_has_the_bits_of_the_ordinary_one():
    file = config("experts", gradient_accumulation_steps=1)
    early = toy().ours(file, "optimizer.step_in_backward=true")
    assert_same(early, toy().ours(file, "optimizer.clip_scope=parameter"), 0)


@on_two_ranks
def test_muon_follows_mindspeeds_own_where_both_take_the_same_matrices():
    muon = functools.partial(config, "experts", optimizer="muon")
    routing = {"muon_include": [".*gate"], "muon_exclude": [".*experts"]}
    ours = toy().ours(muon(), "--optim-config", write("top.yaml", {"optimizer": routing}))
    control = toy().theirs(muon(save="control"))
    for name, before in support.weights_of(toy().Model()).items():
        change = (control.weights[name] - before).norm()
        # Its iteration runs in bfloat16, and blows up the noise in a router's null space.
        limit = 0.6 if "gate" in name else 0.1
        error = (ours.weights[name] - control.weights[name]).norm()
        assert error <= limit * change, (name, error / change)

    refused = toy().ours(muon(load=halfway("control")))
    assert "training.no_load_optim: true" in refused.error
    assert toy().ours(muon(load="control", no_load_optim=True)).error is None


@pytest.mark.parametrize("layout", ["fsdp2", "experts"])
@on_two_ranks
def test_a_checkpoint_that_we_refuse_stops_the_run(layout):
    toy().theirs(config(layout, save="control"))
    refused = toy().ours(config(layout, optimizer="muon", load="control"))
    assert "its algorithm is adamw, not muon" in refused.error
    assert refused.optimizer is None
    refused = toy().ours(config(layout, load="control"), "optimizer.optimizer_type=torch.optim.SGD")
    assert "training.no_load_optim: true" in refused.error
    toy().ours(config(layout, save="weights", no_save_optim=True))
    assert "holds no optimizer state" in toy().ours(config(layout, load="weights")).error


ON_TOP = {
    "average": {"optimizer_type": "normuon", "weight_average": {"decay": 0.9}},
    "torch": {"optimizer_type": "torch.optim.RAdam", "foreach": False},
    "schedule_free": {"optimizer_type": "schedulefree.AdamWScheduleFree", "foreach": False},
}


@pytest.mark.parametrize("name", ON_TOP)
@on_two_ranks
def test_our_file_lies_on_top_and_resumes(name):
    words = "--optim-config", write("top.yaml", {"optimizer": ON_TOP[name]})
    ours = toy().ours(config("experts", save="ours"), *words)
    assert ours.error is None, ours.error
    assert type(ours.optimizer).__name__.lower() in ON_TOP[name]["optimizer_type"].lower()
    resumed = toy().ours(config("experts", load=halfway("ours")), *words)
    assert_same(resumed, ours, 1e-5 if name == "schedule_free" else 0)


@on_two_ranks
def test_epochs_set_the_length_of_the_schedule_and_adamw_swap_offloads():
    control = toy().theirs(config("fsdp2", train_epochs=1, train_iters=3))
    ours = toy().ours(config("fsdp2", train_epochs=1, train_iters=3, optimizer="adamw_swap"))
    assert len(logged(control, "learning rate")) == 10
    assert logged(ours, "learning rate") == logged(control, "learning rate")
    assert ours.optimizer.optim_factory_run.options.offload_state


@on_two_ranks
def test_a_near_miss_is_refused_until_it_is_ignored():
    file = config("fsdp2", weight_decy=0.5)
    refused = toy().ours(file)
    assert "MindSpeed-MM's config: training.weight_decy" in refused.error
    assert "warning" not in refused.error
    assert not refused.weights  # No model was built.
    assert toy().ours(file, "--ignore", "weight_decy").error is None


@pytest.mark.parametrize("layout", ["fsdp2", "experts"])
@on_two_ranks
def test_what_is_changed_at_a_resume_takes_effect_whoever_wrote_the_checkpoint(layout):
    toy().theirs(config(layout, save="control"))
    toy().ours(config(layout, save="ours"))
    changes = {"lr": 0.02, "train_iters": 12, "lr_decay_style": "linear"}
    first, second = (
        toy().ours(config(layout, load=halfway(source), **changes), "optimizer.no_decay_1d=true")
        for source in ("control", "ours")
    )
    assert_same(first, second)
    assert {group["weight_decay"] for group in first.optimizer.param_groups} == {0, 0.1}
    fresh = toy().theirs(config(layout, **changes))
    assert logged(first, "learning rate") == logged(fresh, "learning rate")[5:]


@on_two_ranks
def test_the_decays_share_is_of_our_total_steps():
    control = toy().theirs(config("fsdp2", train_iters=20))
    ours = toy().ours(config("fsdp2"), "scheduler.num_training_steps=20")
    assert logged(ours, "learning rate") == logged(control, "learning rate")[:10]


@pytest.mark.parametrize("layout", ["fsdp2", "ddp"])
@on_two_ranks
def test_lora_leaves_the_other_weights_frozen_and_resumes(layout):
    lora = {"enable": True, "rank": 2, "dropout": 0.0, "target_modules": ["layers.{*}.proj"]}
    tuning = functools.partial(config, layout, lora=lora)
    control = toy().theirs(tuning(save="control"))
    ours = toy().ours(tuning(save="ours"))
    assert_same(ours, control)
    assert sum(len(group["params"]) for group in ours.optimizer.param_groups) == 4
    for source in ("ours", "control"):
        assert_same(toy().ours(tuning(load=halfway(source))), ours)


@on_two_ranks
def test_an_overflow_on_one_rank_skips_the_step_and_the_log_shows_statistics():
    with mock.patch.object(toy().Model, "overflow_at", 5):
        ours = toy().ours(config("experts", save="ours"), "optimizer.track_stats=5")
    assert [math.isfinite(norm) for norm in logged(ours, "grad norm")].count(False) == 1
    assert all(weight.isfinite().all() for weight in ours.weights.values())
    norms = logged(ours, "grad norm")[4::5]
    assert logged(ours, "grad_norm/base") == pytest.approx(norms, abs=1.1e-3)
    resumed = toy().ours(config("experts", load=halfway("ours")))
    assert_same(resumed, ours, 0)
    assert resumed.optimizer.skipped_steps == 1


@on_two_ranks
def test_what_would_have_no_effect_is_refused_before_the_model_is_built():
    file = config("fsdp2", save="ours", no_save_optim=True)
    for override, cause in (
        ("optimizer.weight_average.decay=0.9", "training.no_save_optim"),
        ("scheduler.scheduler_type=reduce_on_plateau", "no validation metric"),
    ):
        refused = toy().ours(file, override)
        assert cause in refused.error
        assert not refused.weights


def test_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = config("experts", optimizer="muon", save="out"), "optimizer.learning_rate=0.04"
    log = support.torchrun("tests.trainers.mindspeed_mm_toy", "mindspeed-mm", *words)
    assert "learning rate: 4.000000E-02" in log
    assert Path("out/iter_0000010/.metadata").exists()
