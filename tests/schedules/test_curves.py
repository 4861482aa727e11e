"""Each schedule against its formula at every update, past the horizon too."""

import math
from dataclasses import dataclass

import pytest

from optim_factory import (
    ConfigError,
    SchedulerConfig,
    build_scheduler,
    register_scheduler,
    register_scheduler_config,
    registered_schedulers,
)
from optim_factory.registry import SCHEDULERS
from tests.config.helpers import close, isolate, refusal, run, sgd, wave, write

RATE, W, T = 0.5, 4, 24
BUILT_IN = registered_schedulers()


def p(t, end=T):
    return min(1, (t - W) / (end - W))


def schedule(name, **keys):
    section = {"scheduler_type": name, "num_warmup_steps": W, "num_training_steps": T, **keys}
    return build_scheduler(sgd(RATE), section)


FORMULAS = [
    ("constant", {}, lambda t: 1),
    ("step", {"step_size": 5, "gamma": 0.5}, lambda t: 0.5 ** (t // 5)),
    ("cosine", {}, lambda t: 0.1 + 0.9 * wave(p(t))),
    ("cosine", {"min_lr": 0.1}, lambda t: 0.2 + 0.8 * wave(p(t))),
    ("cosine", {"min_lr_ratio": 0, "decay_end_step": 14}, lambda t: wave(p(t, 14))),
    ("linear", {}, lambda t: 1 - p(t)),
    ("linear", {"min_lr": 0.1}, lambda t: 1 - 0.8 * p(t)),
    ("linear", {"min_lr": 0.1, "clip_at_min_lr": True}, lambda t: max(0.2, 1 - p(t))),
    ("polynomial", {"power": 3, "min_lr": 0.1}, lambda t: 0.2 + 0.8 * (1 - p(t)) ** 3),
    ("inverse_sqrt", {}, lambda t: math.sqrt(W / t)),
    ("inverse_sqrt", {"timescale": 9, "min_lr": 0.3}, lambda t: max(0.6, 3 / math.sqrt(t + 5))),
    ("cosine_with_restarts", {"num_cycles": 2}, lambda t: wave((t - W) % 10 / 10) * (t < T)),
    ("cyclic_cosine", {}, lambda t: wave((t - W) / 10 if t < 14 else (t - 14) % 5 / 5)),
    ("warmup_stable_decay", {}, lambda t: wave(max(0, t - 22) / 2)),
    ("warmup_stable_decay", {"stable_ratio": 0.5}, lambda t: wave(max(0, t - 14) / 10)),
    (
        "warmup_stable_decay",
        {"num_stable_steps": 6, "num_decay_steps": 8, "decay_shape": "linear", "min_lr": 0.1},
        lambda t: 1 - 0.8 * min(1, max(0, t - 10) / 8),
    ),
    ("reduce_on_plateau", {}, lambda t: 1),
    ("growing_batch", {"decay_shape": "linear"}, lambda t: (T - t) / (T - W)),
]
# These are compared with their frameworks' own schedulers, in tests/config/dialects.
OWN_WARMUP = {"cosine_from_one", "deepspeed_warmup"}


def test_every_type_has_a_formula():
    assert {name for name, _, _ in FORMULAS} | OWN_WARMUP == set(BUILT_IN)


@pytest.mark.parametrize(("name", "keys", "formula"), FORMULAS)
@pytest.mark.parametrize("lr_start", [None, 0, 0.125])
def test_the_rate_at_every_update(name, keys, formula, lr_start):
    if lr_start is None:
        warmup = [RATE * (t + 1) / (W + 1) for t in range(W)]
    else:
        warmup = [lr_start + (RATE - lr_start) * t / W for t in range(W)]
    rest = [RATE * formula(min(t, T)) for t in range(W, T + 10)]
    assert run(schedule(name, lr_start=lr_start, **keys), T + 10) == close(warmup + rest)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(("warmup", "horizon"), [(5, 5), (7, 5), (0, 1), (1, 1)])
def test_a_warm_up_that_fills_the_horizon_stays_finite(name, warmup, horizon):
    rates = run(schedule(name, num_warmup_steps=warmup, num_training_steps=horizon), 12)
    if name not in OWN_WARMUP:
        assert rates[:warmup] == close(RATE * (t + 1) / (warmup + 1) for t in range(warmup))
    assert all(0 <= rate <= RATE for rate in rates)
    assert rates[-1] == rates[-2]


@pytest.mark.parametrize(("rounding", "length"), [("up", 3), ("down", 2), ("exact", 2.4)])
def test_a_ratio_of_the_horizon(rounding, length):
    keys = {"num_warmup_steps": 0, "warmup_ratio": 0.1, "warmup_rounding": rounding, "lr_start": 0}
    assert run(schedule("constant", **keys), 5) == close(
        RATE * min(1, t / length) for t in range(5)
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_should_stop_at_the_horizon(name):
    scheduler = schedule(name)
    run(scheduler, T - 1)
    assert not scheduler.should_stop
    run(scheduler, 1)
    assert scheduler.should_stop


@pytest.mark.parametrize("horizon", [None, 0])
def test_without_a_horizon_a_schedule_goes_on(horizon):
    scheduler = schedule("step", num_training_steps=horizon, step_size=20)
    assert run(scheduler, 50)[-1] == pytest.approx(RATE / 100)
    assert not scheduler.should_stop


def test_the_keyword_supplies_a_horizon_and_never_replaces_one():
    for section, horizon in [({}, 7), ({"num_training_steps": 3}, 3)]:
        scheduler = build_scheduler(sgd(RATE), section, num_training_steps=7)
        assert scheduler.config.num_training_steps == horizon


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("scheduler_type: cosine", "num_training_steps", "pass num_training_steps="),
        (
            "{scheduler_type: step, warmup_ratio: 0.1}",
            "num_training_steps",
            "needs the total training steps",
        ),
        ("{num_training_steps: 5, min_lr: 0.6}", "min_lr", "above the learning rate, 0.5"),
        ("{scheduler_type: constant, lr_start: 1}", "lr_start", "above the learning rate"),
    ],
)
def test_a_schedule_that_cannot_be_built_names_its_file_and_changes_nothing(
    tmp_path, line, key, words
):
    path, optimizer = write(tmp_path, f"scheduler:\n  {line}\n"), sgd(RATE)
    with pytest.raises(ConfigError, match=words) as caught:
        build_scheduler(optimizer, path)
    assert caught.value.source.startswith(f"{path}, line ")
    assert caught.value.key == f"scheduler.{key}"
    assert optimizer.state_dict() == sgd(RATE).state_dict()


@pytest.mark.parametrize("horizon", [-1, 2.5, True, "soon"])
def test_a_bad_keyword(horizon):
    with pytest.raises(ConfigError, match="build_scheduler: num_training_steps"):
        build_scheduler(sgd(RATE), {}, num_training_steps=horizon)


def test_a_users_curve_gets_warm_up_and_the_horizon(monkeypatch):
    isolate(monkeypatch, SCHEDULERS)

    @register_scheduler_config("ramp")
    @dataclass
    class RampConfig(SchedulerConfig):
        slope: float = 0.01

    @register_scheduler("ramp")
    def ramp(config):
        return lambda t: 1 - config.slope * (t - config.num_warmup_steps)

    scheduler = schedule("ramp", num_warmup_steps=0, warmup_ratio=0.125, slope=0.02)
    expected = [(t + 1) / 4 if t < 3 else 1 - 0.02 * (min(t, T) - 3) for t in range(T + 3)]
    assert run(scheduler, T + 3) == close(RATE * factor for factor in expected)
    with pytest.raises(ValueError, match=r"'ramp': gives the multiplier -1\.0 at update 6"):
        run(schedule("ramp", slope=1), T)


@pytest.mark.parametrize(("ratio", "steps"), [(0.07, 7), (0.29, 29), (0, 0), (1, 100)])
def test_decay_ratio_is_a_share_of_the_horizon(ratio, steps):
    section = {"scheduler_type": "warmup_stable_decay", "num_training_steps": 100}
    by_ratio, by_steps = (
        run(build_scheduler(sgd(1.0), section | keys), 101)
        for keys in ({"decay_ratio": ratio}, {"num_decay_steps": steps})
    )
    assert by_ratio == by_steps
    both = section | {"decay_ratio": ratio, "num_decay_steps": steps}
    assert "cannot be combined with num_decay_steps" in str(refusal(both))
