import pytest

from optim_factory import (
    AdagradConfig,
    AdamConfig,
    JitLambConfig,
    SgdConfig,
    build_scheduler,
    load_config,
)
from tests.config.helpers import close, evaluate, ignored, rates_of, refusal, sgd, wave

L, M, W, T, H = 0.5, 0.1, 4, 45, 30
KEYS = {
    "learning_rate": L,
    "lr_scheduler_min_lr": M,
    "lr_scheduler_warmup_steps": W,
    "max_steps": T,
}


def cyclic(t):
    if t < W:
        return L + (0.01 * L - L) * wave(t / W)
    return M + (L - M) * wave((t - W) / 20 if t < W + 20 else (t - W - 20) % 10 / 10)


FORMULAS = {
    "constant": lambda t: L * min(1, t / W),
    "cosine": lambda t: L * t / W if t < W else M + (L - M) * wave(min(1, (t - W) / (H - W))),
    "inv_sqrt": lambda t: L * t / W**1.5 if t <= W else L / t**0.5,
    "cyclic_cosine": cyclic,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_rate_at_every_update(name):
    config = load_config({**KEYS, "lr_scheduler_type": name, "lr_scheduler_max_steps": H})
    assert rates_of(config, T + 1) == close(map(FORMULAS[name], range(T + 1)))


def test_dev_perf_warms_up_and_then_follows_the_metric():
    config = load_config({**KEYS, "lr_scheduler_type": "dev_perf", "lr_scheduler_patience": 1})
    rates = evaluate(build_scheduler(sgd(L), config), [9, 8, 7, 6, 6, 6, 6, 6, 6, 6])
    assert rates == close([0.125, 0.25, 0.375, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, M])


def test_the_defaults():
    config = load_config({}, dialect="archai")
    assert config.optimizer == JitLambConfig(learning_rate=0.01, max_grad_norm=0.25)
    schedule = config.scheduler
    assert (schedule.scheduler_type, schedule.min_lr) == ("cosine", 0.001)
    assert (schedule.num_warmup_steps, schedule.num_training_steps) == (1000, 40_000)


@pytest.mark.parametrize(
    ("name", "cls", "keys"),
    [
        ("sgd", SgdConfig, {"momentum": 0.9}),
        ("Adam", AdamConfig, {"weight_decay": 0.1}),
        ("adagrad", AdagradConfig, {}),
        ("lamb", JitLambConfig, {"weight_decay": 0.1}),
    ],
)
def test_optimizers(name, cls, keys):
    config = load_config({**KEYS, "optim": name, **keys})
    assert config.optimizer == cls(learning_rate=L, max_grad_norm=0.25, **keys)


def test_a_setting_that_archai_ignores_is_refused():
    keys = {**KEYS, "optim": "sgd", "weight_decay": 1}
    assert not ignored("weight_decay", "has no effect", keys).optimizer.weight_decay


def test_a_fractional_patience_counts_whole_evaluations():
    config = load_config({**KEYS, "lr_scheduler_type": "dev_perf", "lr_scheduler_patience": 1.5})
    assert config.scheduler.patience == 1


def test_a_default_that_does_not_fit_is_named_as_archai_names_it():
    with pytest.raises(ValueError, match=r"lr_scheduler_min_lr = 0\.001: is above"):
        rates_of(load_config({"learning_rate": 1e-4}, dialect="archai"), 1)


def test_an_optimizer_that_we_lack():
    assert refusal({**KEYS, "optim": "lion"}).key == "optim"
