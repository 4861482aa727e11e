import copy
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from optim_factory import AdamW, CheckpointError, build_optimizer, build_scheduler
from tests.optimizer.support import (
    assert_same_bits,
    build,
    config,
    net,
    reported,
    snapshot,
    through_disk,
    train,
    weights,
)
from tests.released import runs as released
from tests.versions import needs

COSINE = {"scheduler_type": "cosine", "num_training_steps": 10}
FORMAT_1 = Path(__file__).with_name("format_1.pt")
UP = {"name": "up", "include": ["up"], "lr": 0.5}


def trained(rule="muon", dtype=torch.float32, **keys):
    model, optimizer = build(rule, dtype, **keys)
    train(model, optimizer, range(2))
    return model, optimizer


def test_it_is_plain_data_whatever_the_settings_were_made_from():
    model = net()
    section = config("muon", betas=[0.8, 0.9], ns_coefficients=[[3.0, -4.0, 2.0]])
    optimizer = build_optimizer(model, OmegaConf.create(section))
    optimizer.param_groups[0].update(lr=np.float64(0.5), betas=OmegaConf.create([0.1, 0.2]))
    group = through_disk(optimizer.state_dict())["param_groups"][0]
    assert (group["lr"], group["betas"]) == (0.5, [0.1, 0.2])
    assert json.loads(group["optim_factory"])["format"] == 4


def test_loaded_state_does_not_alias_its_source():
    source, (model, optimizer) = trained()[1].state_dict(), build("muon")
    before = copy.deepcopy(source["state"])
    optimizer.load_state_dict(source)
    train(model, optimizer, [2])
    assert_same_bits(source["state"], before)


def test_state_goes_by_name_and_not_by_position():
    model, twin = net(), net()
    optimizer = AdamW(model.named_parameters())
    backwards = AdamW(list(twin.named_parameters())[::-1])
    train(model, optimizer, range(2))
    backwards.load_state_dict(optimizer.state_dict())
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same_bits(backwards.state[theirs], optimizer.state[ours])


def test_a_contiguous_checkpoint_resumes_a_channels_last_model(kernel):
    torch.manual_seed(0)
    model = nn.Conv2d(4, 8, 3)
    optimizer = build_optimizer(model, config("adamw"))
    train(model, optimizer, [0])
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    resumed = build_optimizer(twin, config("adamw"))
    resumed.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [1])
    train(twin, resumed, [1])
    torch.testing.assert_close(weights(twin), weights(model))


def of_another_model(edit):
    def make():
        model = net()
        edit(model)
        return build_optimizer(model, config("muon")).state_dict()

    return make


def damaged(edit):
    def make():
        saved = through_disk(trained()[1].state_dict())
        edit(saved)
        return saved

    return make


def newer(saved):
    for group in saved["param_groups"]:
        group["optim_factory"] = json.dumps({"format": 99})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (of_another_model(lambda m: setattr(m, "extra", nn.LayerNorm(2))), "it has extra.weight"),
        (of_another_model(lambda m: delattr(m, "norm")), "it lacks norm.weight, norm.bias"),
        (
            of_another_model(lambda m: setattr(m, "norm", nn.LayerNorm(5))),
            r"norm.weight: its shape is \(5,\), not \(6,\)",
        ),
        (of_another_model(lambda m: m.double()), "is torch.float64, not torch.float32"),
        (lambda: trained("adamw")[1].state_dict(), "its algorithm is adamw, not muon"),
        (
            lambda: trained(muon_exclude=["up"], lr_groups=[UP])[1].state_dict(),
            "up.weight: its algorithm is adamw",
        ),
        (lambda: torch.optim.SGD(net().parameters()).state_dict(), "optimizer that wrote it"),
        (damaged(newer), "format 99.*Upgrade"),
        (damaged(lambda saved: saved.pop("state")), "missing a part"),
        (damaged(lambda saved: saved["state"].pop(0)), "its state lacks momentum_buffer, step"),
        (damaged(lambda saved: saved["state"][6].pop("exp_avg")), "its state lacks exp_avg"),
        (damaged(lambda saved: saved["param_groups"][0].pop("lr")), "its groups lack lr"),
        (dict, "missing a part"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(make, message):
    saved = make()
    model, optimizer = build("muon")
    train(model, optimizer, [7])
    before = snapshot(model, optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(model, optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]


@pytest.mark.parametrize(
    ("whose", "rate", "limit"), [("checkpoint", 0.01, 1), ("config", 0.03, 9), ("auto", 0.03, 9)]
)
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_edited_settings_are_reported_and_one_side_holds(
    whose, rate, limit, scheduler_first, caplog
):
    model, optimizer = build("adamw")
    scheduler = build_scheduler(optimizer, COSINE)
    train(model, optimizer, range(5), scheduler)
    _, resumed = build("adamw", learning_rate=0.03, max_grad_norm=9, resume_settings=whose)
    its_scheduler = build_scheduler(resumed, COSINE)
    if scheduler_first:
        its_scheduler.load_state_dict(scheduler.state_dict())
    with reported(caplog, r"(?s)max_grad_norm.*lr of .*0.01 in the checkpoint, 0.03", whose):
        resumed.load_state_dict(optimizer.state_dict())
    if not scheduler_first:
        its_scheduler.load_state_dict(scheduler.state_dict())
    saved = resumed.state_dict()
    assert_same_bits(saved["state"], optimizer.state_dict()["state"])
    group = saved["param_groups"][0]
    assert group["lr"] == pytest.approx(rate * 0.55)
    assert json.loads(group["optim_factory"])["options"]["max_grad_norm"] == limit


def test_groups_that_have_merged_need_the_configs_settings(caplog):
    saved = trained("adamw", lr_groups=[UP])[1].state_dict()
    with pytest.raises(CheckpointError, match="resume_settings: config"):
        build("adamw")[1].load_state_dict(saved)
    model, optimizer = build("adamw", resume_settings="config")
    with reported(caplog, "lr of group 0"):
        optimizer.load_state_dict(saved)
    assert optimizer.state[model.up.bias]["step"] == 2


def test_the_count_of_skips_is_resumed_and_checkpoint_hooks_run():
    (model, optimizer), (_, resumed) = build("adamw"), build("adamw")
    train(model, optimizer, [0], scale=torch.inf)
    calls = []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    resumed.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    resumed.register_load_state_dict_post_hook(calls.append)
    resumed.load_state_dict(optimizer.state_dict())
    assert (resumed.skipped_steps, calls) == (1, [resumed])


def decayed_then_rest(model):
    params = list(model.parameters())
    rest = {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0}
    return [{"params": [p for p in params if p.ndim > 1]}, rest]


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        (nn.Module.parameters, {}),
        (nn.Module.named_parameters, {}),
        (nn.Module.parameters, {"lr_groups": [{"name": "up", "include": ["up"]}]}),
        (decayed_then_rest, {"no_decay_1d": True}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_run_switches_from_torchs_adamw_midway(given, keys):
    model = net()
    theirs = torch.optim.AdamW(given(model), lr=0.01, betas=(0.9, 0.98), weight_decay=0.1)
    train(model, theirs, range(3), without=["down.weight"])
    twin = copy.deepcopy(model)
    ours = build_optimizer(twin, config("adamw", max_grad_norm=0, **keys))
    ours.load_state_dict(through_disk(theirs.state_dict()))
    train(model, theirs, range(3, 6))
    train(twin, ours, range(3, 6))
    torch.testing.assert_close(weights(twin), weights(model), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        pytest.param(
            lambda m: torch.optim.Adam(m.parameters(), weight_decay=0.1),
            "algorithm is adam,",
            marks=needs("torch", "2.7", "a checkpoint that tells Adam from AdamW"),
        ),
        (lambda m: torch.optim.AdamW(decayed_then_rest(m)), r"sizes \[4, 3\]"),
    ],
)
def test_other_torch_checkpoints_are_refused(make, message):
    with pytest.raises(CheckpointError, match=message):
        build("adamw")[1].load_state_dict(make(net()).state_dict())


@pytest.mark.parametrize("rule", released.RULES)
@pytest.mark.filterwarnings("error")
def test_format_1_still_loads_and_its_keys_are_frozen(rule):
    """DCP raises on a key that a checkpoint lacks. Never regenerate the stored file."""
    stored = torch.load(FORMAT_1, weights_only=True)[rule]
    _, optimizer = build(rule, torch.bfloat16, precision="master")
    scheduler = build_scheduler(optimizer, COSINE)
    fresh = optimizer.state_dict()
    assert [set(g) for g in fresh["param_groups"]] == [
        set(g) for g in stored["optimizer"]["param_groups"]
    ]
    assert set(scheduler.state_dict()) == set(stored["scheduler"])
    optimizer.load_state_dict(stored["optimizer"])
    scheduler.load_state_dict(stored["scheduler"])
    assert_same_bits(optimizer.state_dict()["state"], stored["optimizer"]["state"])
    assert scheduler.get_last_lr() == [g["lr"] for g in stored["optimizer"]["param_groups"]]


def run_with_checkpoints(path, die_at=None):
    model, optimizer = build("muon", torch.bfloat16, precision="stochastic")
    parts = model, optimizer, scheduler = model, optimizer, build_scheduler(optimizer, COSINE)
    if Path(path).exists():
        for part, saved in zip(parts, torch.load(path, weights_only=True), strict=True):
            part.load_state_dict(saved)
    for step in range(scheduler.last_epoch, 10):
        if step == die_at:
            signal.raise_signal(signal.SIGKILL)
        train(model, optimizer, [step], scheduler)
        if step % 4 == 3:
            torch.save([part.state_dict() for part in parts], path)
    return snapshot(model, optimizer)


def test_a_killed_process_resumes_to_the_same_bits(tmp_path):
    path = tmp_path / "killed.pt"
    script = f"import {__name__} as t; t.run_with_checkpoints({str(path)!r}, die_at=6)"
    root = Path(__file__).parents[2]
    killed = subprocess.run([sys.executable, "-c", script], cwd=root, timeout=120)
    assert (killed.returncode, path.exists()) == (-signal.SIGKILL, True)
    assert_same_bits(run_with_checkpoints(path), run_with_checkpoints(tmp_path / "alone.pt"))


def test_an_unnamed_checkpoint_finds_its_parameters_in_other_groups():
    model = net()
    unnamed = AdamW(model.parameters(), 0.01, (0.9, 0.98), weight_decay=0.1, max_grad_norm=1.0)
    train(model, unnamed, [0])
    twin, grouped = build("adamw", lr_groups=[{"name": "table", "include": ["embed"]}])
    grouped.load_state_dict(unnamed.state_dict())
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same_bits(grouped.state[theirs], unnamed.state[ours])


def test_a_wrappers_own_state_is_kept_and_resumed():
    (model, optimizer), (twin, resumed) = trained(), build("muon")
    optimizer.state[model.up.weight].update(slow=torch.ones(2), count=3)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    for state in (optimizer.state[model.up.weight], resumed.state[twin.up.weight]):
        assert (state["slow"].tolist(), state["count"]) == ([1, 1], 3)


def test_groups_that_share_a_tensor_lr_take_their_own_rates():
    groups = [{"params": [param]} for param in net().norm.parameters()]
    saved = AdamW([groups[0], {**groups[1], "lr": 0.5}], lr=0.25).state_dict()
    optimizer = AdamW(groups, lr=torch.tensor(0.25))
    with pytest.warns(UserWarning, match="lr of group 1"):
        optimizer.load_state_dict(saved)
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.25, 0.5]


def test_cautious_decay_is_off_in_an_older_checkpoint(caplog):
    stored = torch.load(FORMAT_1, weights_only=True)["adamw"]["optimizer"]
    for whose in ("checkpoint", "config"):
        keys = {"precision": "master", "cautious_weight_decay": True, "resume_settings": whose}
        _, optimizer = build("adamw", torch.bfloat16, **keys)
        with reported(caplog, "cautious_weight_decay: False in the checkpoint", whose):
            optimizer.load_state_dict(stored)
        record = json.loads(optimizer.state_dict()["param_groups"][0]["optim_factory"])
        assert record["options"]["cautious_weight_decay"] == (whose == "config")


def test_a_checkpoint_whose_precision_was_misspelled_and_so_native_loads_into_master():
    saved = trained("adamw", torch.bfloat16, precision="native")[1].state_dict()
    for group in saved["param_groups"]:
        group["optim_factory"] = group["optim_factory"].replace("native", "Master")
    model, optimizer = build("adamw", torch.bfloat16, precision="master")
    optimizer.load_state_dict(saved)
    assert_same_bits(
        optimizer.state[model.embed.weight]["exp_avg"], saved["state"][0]["exp_avg"].float()
    )
