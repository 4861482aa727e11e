import pytest

from optim_factory import AdamWConfig, load_config
from tests.config.helpers import close, ignored, rates_of, wave, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

L, LOW, T, W = 0.5, 0.1, 50, 5
FORMULAS = {
    "constant": lambda p: L,
    "linear": lambda p: L * (1 - p),
    "cosine": lambda p: LOW + (L - LOW) * wave(p),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_rate_at_every_update(name):
    keys = {"lr": L, "min_lr": LOW, "max_steps": T, "warmup_ratio": 0.119}
    config = load_config({"training": {**keys, "lr_scheduler_type": name}})
    expected = (L * t / W if t < W else FORMULAS[name]((t - W) / (T - W)) for t in range(T + 1))
    assert rates_of(config, T + 1) == close(expected)


def test_the_defaults():
    config = load_config({"training": {"max_grad_norm": 2}})
    expected = {"betas": (0.9, 0.95), "weight_decay": 0.01, "max_grad_norm": 2}
    assert config.optimizer == AdamWConfig(learning_rate=1e-5, **expected)
    assert (config.scheduler.warmup_ratio, config.scheduler.min_lr) == (0.03, 1e-6)


def test_dotted_flags_change_the_file(tmp_path):
    file = write(tmp_path, "training: {lr: 1e-4, max_steps: 9}")
    config = load_config(file, ["--training.lr", "0.5", "--parallel.ep_size", "2"])
    assert (config.optimizer.learning_rate, config.scheduler.num_training_steps) == (0.5, 9)


def test_an_error_of_the_build_names_the_users_key_and_line(tmp_path):
    config = load_config(write(tmp_path, "training:\n  max_steps: 9\n  min_lr: 1\n"))
    with pytest.raises(ValueError, match=r"line 3: training\.min_lr = 1: is above"):
        rates_of(config, 1)


def test_a_schedule_that_we_lack_is_refused():
    source = {"training": {"lr": 0.5, "lr_scheduler_type": "wsd"}}
    config = ignored("lr_scheduler_type", "no such scheduler", source)
    assert config == load_config({"training": {"lr": 0.5, "lr_scheduler_type": "cosine"}})
