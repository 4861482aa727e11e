"""A run that is resumed with another of its framework's schedules follows that schedule."""

import itertools

import pytest
import torch

from optim_factory import build_optimizer, build_scheduler, load_config

MINDSPEED_MM = {"lr": 0.01, "train_iters": 10, "lr_min": 0.002, "lr_decay_ratio": 0.8}
MINDSPEED_LLM = {"lr": 0.01, "max_steps": 10, "min_lr": 0.002}
STYLES = "constant", "linear", "cosine"
SOURCES = {
    "mindspeed_mm": [{"training": MINDSPEED_MM | {"lr_decay_style": each}} for each in STYLES],
    "mindspeed_llm": [{"training": MINDSPEED_LLM | {"lr_scheduler_type": each}} for each in STYLES],
    "hf": [
        {"learning_rate": 0.01, "max_steps": 10, "lr_scheduler_type": name}
        | {"lr_scheduler_kwargs": kwargs}
        for name, kwargs in [
            ("cosine_with_min_lr", {"min_lr_rate": 0.5}),
            ("polynomial", {"lr_end": 0.002}),
            ("linear", {}),
        ]
    ],
}


def scheduler_of(source, dialect):
    config = load_config(source, dialect=dialect)
    return build_scheduler(build_optimizer(torch.nn.Linear(2, 2), config), config)


@pytest.mark.parametrize("dialect", SOURCES)
def test_nothing_of_the_old_schedule_stays(dialect):
    for old, new in itertools.permutations(SOURCES[dialect], 2):
        before, resumed, fresh = (scheduler_of(source, dialect) for source in (old, new, new))
        before.step(5)
        resumed.load_state_dict(before.state_dict())
        curves = ([each.multiplier(t) for t in range(5, 11)] for each in (resumed, fresh))
        assert next(curves) == next(curves), (old, new)
