"""The recipes in examples/configs do what their comments say."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

from optim_factory import build_optimizer, build_scheduler, explain, load_config
from tests.optimizer.support import assert_same_bits, config, net, through_disk, train, weights

CONFIGS = Path(__file__).parents[2] / "examples" / "configs"


def start(model, cfg):
    optimizer = build_optimizer(model, cfg)
    return model, optimizer, build_scheduler(optimizer, cfg)


def test_the_vision_tower_waits_then_warms_up_to_a_tenth_of_the_rate():
    parts = {name: nn.Linear(4, 4) for name in ("visual", "language", "action_head")}
    cfg = load_config(CONFIGS / "staged_vla.yaml")
    model, optimizer, scheduler = start(nn.ModuleDict(parts), cfg)

    def rates_at(update):
        scheduler.step(update)
        return {group["name"]: group["lr"] for group in optimizer.param_groups}

    before = weights(model)
    rates_at(999)
    train(model, optimizer, [0], scheduler)
    moved = {name for name, w in weights(model).items() if not torch.equal(w, before[name])}
    assert moved == {name for name in before if "visual" not in name}
    train(model, optimizer, [1], scheduler)
    assert not torch.equal(model.visual.weight, before["visual.weight"])

    assert rates_at(1000)["vision"] == pytest.approx(5e-6 / 201)
    base = 5e-5 * (0.1 + 0.9 * (1 + math.cos(math.pi * 700 / 9500)) / 2)
    assert rates_at(1200) == pytest.approx({"base": base, "vision": 5e-6, "action": 5e-4})
    assert rates_at(9000)["action"] == pytest.approx(2.5e-4)
    assert "vision" in "".join(explain(model, cfg).recipe)


def test_a_cooldown_from_a_checkpoint_equals_a_run_that_planned_it():
    schedule = {"scheduler_type": "constant", "num_warmup_steps": 2}
    trunk = {"optimizer": config("muon"), "scheduler": schedule}
    shorter = ["scheduler.num_training_steps=10"]
    cooling = load_config(trunk, CONFIGS / "cooldown.yaml", overrides=shorter)

    first, branch, planned = start(net(), trunk), start(net(), cooling), start(net(), cooling)
    train(*first[:2], range(7), first[2])
    branch[0].load_state_dict(first[0].state_dict())
    branch[1].load_state_dict(through_disk(first[1].state_dict()))
    branch[2].load_state_dict(first[2].state_dict())
    train(*branch[:2], range(7, 10), branch[2])
    train(*planned[:2], range(10), planned[2])
    assert_same_bits(weights(branch[0]), weights(planned[0]))
    assert (branch[2].should_stop, max(branch[2].get_last_lr())) == (True, 0)
