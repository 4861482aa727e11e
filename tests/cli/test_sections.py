"""Files with several sections, and `--import`."""

import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from optim_factory import build_optimizer, load_config
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate
from tests.optimizer.support import assert_same_bits, net, train, weights

EXAMPLES = Path(__file__).parents[2] / "examples"
GAN, HYDRA = EXAMPLES / "gan.yaml", EXAMPLES / "trainers" / "conf" / "config.yaml"


def test_check_finds_and_checks_every_section(cli):
    names = ["generator", "discriminator"]
    documents = yaml.safe_load_all(cli.text(f"check --strict {GAN}"))
    assert [*map(load_config, documents)] == [load_config(GAN, section=name) for name in names]
    data = cli.json(f"check {GAN} steps=7 discriminator.optimizer.ns_steps=2 --json")
    assert [data[name]["scheduler"]["num_training_steps"] for name in names] == [7, 7]
    assert cli.json(f"check {GAN} steps=7 --section generator --json") == data["generator"]
    assert "ns_steps = 0" in cli.error(f"check {GAN} discriminator.optimizer.ns_steps=0")
    assert "above the learning rate" in cli.error(f"check {GAN} generator.scheduler.min_lr=1")


def test_the_other_commands_need_one_section(cli):
    for command in ("plot", "explain my_models:small", "bench my_models:small"):
        assert "'generator', 'discriminator'. Choose one" in cli.error(f"{command} {GAN}")
    assert "muon" in cli.text(f"explain my_models:small {GAN} --section discriminator")
    assert "The sections are 'generator'" in cli.error(f"plot {GAN} --section critic")


def test_hydras_file_and_the_copy_that_a_run_keeps(cli):
    hydra = pytest.importorskip("hydra")
    with hydra.initialize_config_dir(str(HYDRA.parent), version_base=None):
        composed = hydra.compose("config", ["lr=0.5"])
    Path(".hydra").mkdir()
    OmegaConf.save(composed, ".hydra/config.yaml")
    cfg = cli.json("check --strict --json .hydra/config.yaml")
    assert cfg == cli.json(f"check --strict --json {HYDRA} lr=0.5")
    assert load_config(cfg).optimizer == load_config(composed.optimizer).optimizer
    assert "base (muon)" in cli.text(f"plot {HYDRA} --steps 9")


def test_an_override_may_replace_a_reference_and_a_misspelt_one_is_named(cli):
    Path("a.yaml").write_text("lr: 0.1\nwidth: 4\noptimizer: {learning_rate: '${lr}'}")
    assert (
        cli.json("check a.yaml optimizer.learning_rate=2 --json")["optimizer"]["learning_rate"] == 2
    )
    assert "Did you mean 'generator'" in cli.error(f"check {GAN} genrator.optimizer.eps=1")


def test_a_section_that_names_no_type_is_found_by_its_name_and_its_keys(cli):
    Path("a.yaml").write_text(
        "critic_optimizer: {learning_rate: 0.5}\nlr_scheduler: {num_warmup_steps: 3}\n"
        "noise_scheduler: {num_train_timesteps: 9}\noptimizer_kwargs: {lr: 1}"
    )
    found = cli.json("check a.yaml --json")
    assert list(found) == ["critic_optimizer", "lr_scheduler"]
    assert found["critic_optimizer"]["optimizer"]["learning_rate"] == 0.5
    assert found["lr_scheduler"]["scheduler"]["num_warmup_steps"] == 3
    assert "'weight_decay'" in cli.error("check a.yaml critic_optimizer.weight_decy=0")
    Path("b.yaml").write_text("optimizer: {eps: 1}")
    assert "leave `section` out" in cli.error("check b.yaml --section critic")


CLASS_TARGET = """
lr: 0.01
optimizer: {_target_: optim_factory.%s, _partial_: true, params: '???', lr: '${lr}', %s}
scheduler: {_target_: optim_factory.build_scheduler, cfg: {min_lr: 0.001}}
"""


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("AdamW", "betas: [0.8, 0.9]"),
        ("AdamW", "max_grad_norm: 2, weight_average: {decay: 0.5}"),
        ("Muon", "adjust_lr_fn: original, ns_coefficients: [3.4, -4.7, 2.0]"),
    ],
)
def test_a_class_target_is_checked_as_the_config_that_trains_alike(cli, name, more):
    instantiate = pytest.importorskip("hydra.utils").instantiate
    Path("a.yaml").write_text(CLASS_TARGET % (name, more))
    ours, theirs = net(), net()
    built = build_optimizer(ours, cli.json("check --strict --json a.yaml"))
    params = theirs if name == "Muon" else theirs.parameters()
    made = instantiate(OmegaConf.load("a.yaml").optimizer, params=None)(params=params)
    train(ours, built, range(3))
    train(theirs, made, range(3))
    assert_same_bits(weights(ours), weights(theirs))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=-1", "a.yaml, line 3: optimizer.lr = -1.0: out of range"),
        ("lr=1e-4", "min_lr = 0.001: is above the learning rate"),
        ("optimizer.betas=0.9", "optimizer.betas = 0.9: expected a list"),
        ("optimizer.learning_rate=1", "Did you mean 'lr'"),
        ("optimizer.capturable=true", "cannot be capturable"),
        ("optimizer.amsgrad=true", "--ignore amsgrad"),
    ],
)
def test_a_class_targets_bad_argument_is_named(cli, override, message):
    Path("a.yaml").write_text(CLASS_TARGET % ("AdamW", "eps: 1e-6"))
    assert message in cli.error(f"check a.yaml {override}")


def test_a_schedule_alone_is_not_held_against_the_default_optimizer(cli):
    ours = {"opt": {"optimizer_type": "sgd"}, "sched": {"scheduler_type": "linear", "min_lr": 0.01}}
    Path("a.yaml").write_text(yaml.safe_dump(ours))
    assert list(cli.json("check a.yaml --json")) == ["opt", "sched"]


@pytest.mark.parametrize("spec", ["my_rule", "my_rule.py"])
def test_import_shows_the_command_a_users_own_rule(cli, monkeypatch, request, spec):
    isolate(monkeypatch, OPTIMIZERS)
    request.addfinalizer(lambda: sys.modules.pop("my_rule", None))
    source = (EXAMPLES / "plugin" / "optim_factory_signum.py").read_text()
    Path("my_rule.py").write_text(source.replace('"signum"', '"mine"') + "print('Importing.')")
    assert "--import" in cli.error("check optimizer.optimizer_type=mine")
    cfg = cli.json(f"--import {spec} check optimizer.optimizer_type=mine --json")
    assert cfg["optimizer"]["momentum"] == 0.9
    assert "sign of the momentum" in cli.text(f"--import {spec} list mine")
    assert "sign of the momentum" in cli.text(f"list --import={spec} MINE --import {spec}")


def test_a_bad_import_is_one_message(cli):
    Path("broken.py").write_text("1 / 0")
    Path("json.py").write_text("")
    assert "No module named 'absent'" in cli.error("--import absent list")
    assert "There is no file absent.py" in cli.error("--import absent.py list")
    assert "ZeroDivisionError" in cli.error("--import broken.py list")
    assert "already called json" in cli.error("--import json.py list")
