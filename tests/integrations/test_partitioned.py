"""The optimizer that DeepSpeed steps, under a stand-in engine. tests/stacks runs the real one."""

import copy
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from optim_factory import CheckpointError, load_config
from optim_factory.integrations.deepspeed.building import build_for
from optim_factory.optimizer.step.updater import Updater


class Engine(nn.Module):
    """As ZeRO 1 on one rank: a flat partition for each group, and a `step()` call for each."""

    pipeline_parallelism, skipped_steps = False, 0

    def __init__(self, **keys):
        super().__init__()
        torch.manual_seed(0)
        cfg = load_config({"optimizer": {"weight_decay": 0.1, "no_decay_1d": True, **keys}})
        settings = {"zero_optimization": {"stage": 1}}
        self.basic_optimizer, self.optimizer = (
            build_for(settings, nn.Linear(3, 2), cfg),
            mock.Mock(),
        )
        for group in self.basic_optimizer.param_groups:
            group["params"] = [nn.utils.parameters_to_vector(group["params"]).detach()]
        self.partitions = [group["params"][0] for group in self.basic_optimizer.param_groups]
        self.basic_optimizer.bind(self)

    def zero_optimization_stage(self):
        return 1

    def step(self, calls=2):
        optimizer, groups = self.basic_optimizer, self.basic_optimizer.param_groups
        try:
            for group in groups[:calls]:
                group["params"][0].grad = group["params"][0].cos()
                optimizer.param_groups = [group]
                optimizer.step()
        finally:
            optimizer.param_groups = groups


@pytest.fixture
def run():
    engine = Engine()
    engine.step()
    optimizer = engine.basic_optimizer
    saved = copy.deepcopy(optimizer.state_dict())
    return SimpleNamespace(engine=engine, optimizer=optimizer, saved=saved)


def assert_same(packed, expected):
    assert packed["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(packed["state"], expected["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["state"][1].pop("exp_avg"), "lacks exp_avg"),
        (lambda saved: saved["state"][1].pop("step"), "lacks step"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(5)), r"shape \(5,\)"),
        (lambda saved: saved["state"][1].update(exp_avg=None), "not a tensor"),
        (lambda saved: saved["param_groups"][1]["params"].append(2), "other groups"),
    ],
)
def test_a_refused_load_changes_nothing(run, damage, message):
    run.engine.step()
    before = copy.deepcopy(run.optimizer.state_dict())
    run.saved["param_groups"][0]["lr"] = 0.5
    damage(run.saved)
    with pytest.raises(CheckpointError, match=message):
        run.optimizer.load_state_dict(run.saved)
    assert_same(run.optimizer.state_dict(), before)


def inside_a_step(run):
    with mock.patch.object(Updater, "apply", side_effect=MemoryError), pytest.raises(MemoryError):
        run.engine.step()


def between_two_partitions(run):
    run.engine.step(calls=1)


def inside_a_load(run):
    with mock.patch.object(torch.Tensor, "to", side_effect=MemoryError), pytest.raises(MemoryError):
        run.optimizer.load_state_dict(run.saved)


@pytest.mark.parametrize("call", ["step", "state_dict"])
@pytest.mark.parametrize("stop", [inside_a_step, between_two_partitions, inside_a_load])
def test_after_an_interruption_only_a_load_is_allowed(run, stop, call):
    stop(run)
    with pytest.raises(RuntimeError, match="did not finish"):
        run.engine.step() if call == "step" else run.optimizer.state_dict()
    run.optimizer.load_state_dict(run.saved)
    assert_same(run.optimizer.state_dict(), run.saved)
    run.engine.step()


def test_a_moment_that_is_needed_only_since_the_last_step_is_saved():
    engine, resumed = (Engine(optimizer_type="sgd", momentum=0.0) for _ in range(2))
    engine.step()
    engine.basic_optimizer.param_groups[0]["momentum"] = 0.9
    resumed.basic_optimizer.load_state_dict(saved := engine.basic_optimizer.state_dict())
    assert_same(resumed.basic_optimizer.state_dict(), saved)


@pytest.mark.parametrize("more", [{}, {"ramped": []}])
def test_a_checkpoint_of_format_1_loads(run, more):
    options = {"max_grad_norm": 0.5, "skip_nonfinite": True, "precision": "native", "seed": 42}
    for group in run.saved["param_groups"]:
        fields = {"format": 1, "algorithm": "adamw", "options": options, **more}
        group["optim_factory"] = json.dumps(fields)
    resumed = Engine()
    for theirs, ours in zip(run.engine.partitions, resumed.partitions, strict=True):
        ours.copy_(theirs)
    resumed.basic_optimizer.load_state_dict(run.saved)
    assert resumed.optimizer.clip_grad == 0.5
    for engine in (run.engine, resumed):
        engine.step()
    torch.testing.assert_close(resumed.partitions, run.engine.partitions, rtol=0, atol=0)
