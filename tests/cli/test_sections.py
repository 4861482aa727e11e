"""Files with several sections, and `--import`."""

import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from optim_factory import load_config
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate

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


def test_a_bad_import_is_one_message(cli):
    Path("broken.py").write_text("1 / 0")
    Path("json.py").write_text("")
    assert "No module named 'absent'" in cli.error("--import absent list")
    assert "There is no file absent.py" in cli.error("--import absent.py list")
    assert "ZeroDivisionError" in cli.error("--import broken.py list")
    assert "already called json" in cli.error("--import json.py list")
