"""DeepSpeed's JSON, against its own schedulers."""

import json

import pytest

from optim_factory import AdamConfig, AdamWConfig, LionConfig, SgdConfig, load_config
from tests.config.helpers import close, ignored, rates_of, refusal, run, sgd, write

pytestmark = pytest.mark.filterwarnings("error:.*(is not read|stand in|finds none)")

RATE, T = 0.01, 30
ADAM = {"type": "Adam", "params": {"lr": RATE}}


@pytest.mark.parametrize(
    "warmup", [{"warmup_num_steps": 1}, {"warmup_num_steps": 6, "warmup_type": "linear"}, {}]
)
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.1, "warmup_max_lr": 0.5}),
        ("WarmupDecayLR", {"total_num_steps": T}),
        ("WarmupDecayLR", {"total_num_steps": T, "warmup_min_lr": 0.1, "warmup_max_lr": 0.5}),
        ("WarmupCosineLR", {"total_num_steps": T}),
        ("WarmupCosineLR", {"total_num_steps": T, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ],
)
@pytest.mark.stacks  # Where DeepSpeed is installed.
def test_schedules_equal_deepspeeds(name, params, warmup):
    schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
    params = params | warmup
    config = load_config({"optimizer": ADAM, "scheduler": {"type": name, "params": params}})
    assert rates_of(config, T) == close(run(getattr(schedules, name)(sgd(RATE), **params), T))


ADAMS = {"betas": (0.9, 0.999), "weight_decay": 0}


@pytest.mark.parametrize(
    ("name", "params", "cls", "keys"),
    [
        ("Adam", {}, AdamWConfig, ADAMS),
        ("adam", {"adam_w_mode": False}, AdamConfig, ADAMS),
        ("AdamW", {"torch_adam": True}, AdamWConfig, ADAMS | {"weight_decay": 0.01}),
        ("Lion", {"weight_decay": 0.5}, LionConfig, ADAMS | {"weight_decay": 0.5}),
        ("SGD", {"momentum": 0.5}, SgdConfig, {"momentum": 0.5}),
    ],
)
def test_optimizers_decay_everything_at_a_constant_rate(name, params, cls, keys):
    config = load_config({"optimizer": {"type": name, "params": params}, "gradient_clipping": 3})
    assert config.optimizer == cls(learning_rate=1e-3, max_grad_norm=3, **keys)
    assert config.scheduler.scheduler_type == "constant"


AUTO = {
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
}
TRAINER = {"learning_rate": 0.5, "weight_decay": 0.1, "max_grad_norm": 2, "warmup_ratio": 0.1}


def test_a_trainers_file_fills_in_the_one_that_it_points_to(tmp_path):
    (tmp_path / "runs").mkdir()
    write(tmp_path, json.dumps(AUTO), "ds.json")
    keys = TRAINER | {"model_name_or_path": "m", "deepspeed": "ds.json"}
    config = load_config(write(tmp_path / "runs", json.dumps(keys), "sft.json"))
    assert config == load_config(keys | {"deepspeed": AUTO}) == load_config(AUTO, TRAINER)
    assert config.optimizer == AdamWConfig(
        learning_rate=0.5, weight_decay=0.1, max_grad_norm=2, betas=(0.9, 0.999)
    )
    rates = rates_of(config, T, num_training_steps=T)
    assert (rates[1], rates[3], rates[-1]) == pytest.approx((0, 0.5, 0.5 * 2 / 27))


def test_a_file_without_blocks_leaves_the_trainers_settings():
    plain = load_config(TRAINER, dialect="hf")
    for file in ({"gradient_clipping": "auto"}, "examples/deepspeed/ds_z3_config.json"):
        assert load_config(TRAINER | {"deepspeed": file}, dialect="hf") == plain


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (AUTO, "leaves .*optimizer.params.lr.* to a Trainer"),
        ({"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}, "names no optimizer"),
    ],
)
def test_what_cannot_be_known_is_told(source, words):
    with pytest.warns(UserWarning, match=words) as caught:
        load_config(source, dialect="hf")
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("keys", "name", "words"),
    [
        ({"deepspeed": "absent.json"}, "deepspeed", "'absent.json': no such file"),
        ({"deepspeed": "{oops"}, "deepspeed", "not valid JSON"),
        ({"deepspeed": {"optimizer": {"type": "Lamb"}}}, "optimizer.type", "no such optimizer"),
        ({"deepspeed": {"optimizer": ADAM}, "use_muon": True}, "deepspeed", "place of Muon"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(keys, name, words):
    config = ignored(name, words, TRAINER | {"max_grad_norm": 1} | keys, dialect="hf")
    rest = {key: value for key, value in keys.items() if key != "deepspeed"}
    assert config == load_config(TRAINER | {"max_grad_norm": 1} | rest, dialect="hf")


@pytest.mark.parametrize(("key", "words"), [("amsgrad", "not read"), ("weight_dacay", "'weight_d")])
def test_an_unread_argument_of_the_optimizer_is_refused(key, words):
    source = {"optimizer": ADAM | {"params": {"lr": 1, key: 1, "set_grad_none": False}}}
    assert ignored(f"optimizer.params.{key}", words, source).optimizer.learning_rate == 1


def test_what_we_lack_is_refused_by_its_own_key():
    error = refusal({"optimizer": ADAM, "scheduler": {"type": "OneCycle", "params": {}}})
    assert (error.key, error.value) == ("scheduler.type", "OneCycle")
