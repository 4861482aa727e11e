"""`load_config(..., section=)`. Hydra's `instantiate` and OmegaConf are the controls."""

import pytest
from omegaconf import OmegaConf

from optim_factory import MuonConfig, load_config
from optim_factory.loading import sections_in
from tests.config.helpers import ignored, refusal, write

pytestmark = pytest.mark.filterwarnings("error")

GAN = """\
rate: 0.5
nets:
  generator:
    width: 8
    seed: 3
    optimizer:
      optimizer_type: muon
      learning_rate: ${rate}
      adamw_lr: ${.learning_rate}
      weight_decay: ${....rate}
    scheduler:
      min_lr: ${nets.generator.optimizer.learning_rate}
  discriminator:
    optimizer: {learning_rate: 0.25}
    scheduler: ${..generator.scheduler}
  twin: ${nets.discriminator}
noise:
  scheduler: {_target_: diffusers.DDPMScheduler}
unread: ${now:%H}
"""
HYDRA = """\
lr: 0.5
optimizer:
  _target_: optim_factory.build_optimizer
  _partial_: true
  cfg: {optimizer_type: sgd, learning_rate: "${lr}"}
scheduler: {_target_: optim_factory.build_scheduler, cfg: {num_warmup_steps: 4}}
critic:
  _target_: optim_factory.MuonConfig
  learning_rate: ${lr}
  lr_groups: [{_target_: optim_factory.LRGroupConfig, name: a, lr: 1, include: [head]}]
theirs: {optimizer: {_target_: torch.optim.SGD, lr: 1}}
"""


@pytest.fixture
def gan(tmp_path):
    return write(tmp_path, GAN, "gan.yaml")


@pytest.mark.parametrize("read", [str, OmegaConf.load])
@pytest.mark.parametrize("name", ["generator", "discriminator", "twin"])
def test_a_section_reads_as_omegaconf_resolves_it(gan, read, name):
    plain = OmegaConf.to_container(OmegaConf.load(gan).nets[name], resolve=True)
    plain.pop("width", None)
    assert load_config(read(gan), section=f"nets.{name}") == load_config(plain)
    alone = load_config(read(gan), section=f"nets.{name}.optimizer")
    assert alone == load_config({"optimizer": plain["optimizer"]})


@pytest.mark.parametrize(
    "override",
    ["rate=0.125", "optimizer.learning_rate=0.125", "nets.generator.optimizer.learning_rate=0.125"],
)
def test_an_override_addresses_the_section_or_the_file_and_references_follow_it(gan, override):
    cfg = load_config(gan, section="nets.generator", overrides=[override])
    assert cfg.optimizer.learning_rate == cfg.optimizer.adamw_lr == cfg.scheduler.min_lr == 0.125


def test_an_override_of_another_section_or_of_an_item(gan):
    overrides = ["nets.generator.optimizer.momentum=0.5", "optimizer.betas.0=0.5", "seed=7"]
    cfg = load_config(gan, section="nets.twin", overrides=overrides)
    assert (cfg.optimizer.betas, cfg.seed) == ((0.5, 0.98), 7)
    for typo in ("rat=1", "nets.generator.optimzer.eps=1"):
        assert "unknown key" in refusal(gan, section="nets.generator", overrides=[typo]).problem


def test_files_of_sections_merge_and_plain_configs_lie_under_or_over_them(gan):
    before, after = {"optimizer": {"eps": 0.5, "learning_rate": 9}}, {"optimizer": {"ns_steps": 2}}
    other = {"nets": {"discriminator": {"optimizer": {"eps": 0.75}}}}
    cfg = load_config(before, gan, {"rate": 0.125}, other, after, section="nets.generator")
    assert (cfg.optimizer.eps, cfg.optimizer.learning_rate, cfg.optimizer.ns_steps) == (
        0.5,
        0.125,
        2,
    )
    assert "stands between" in refusal(gan, before, other, section="nets.generator").problem
    typo = {"net": {"generator": {"optimizer": {"eps": 1}}}}
    assert "Did you mean 'net.generator'" in refusal(gan, typo, section="nets.generator").fix


def test_a_missing_section_lists_those_that_are_there(gan):
    names = "'nets.generator', 'nets.discriminator', 'nets.twin'"
    assert names in refusal(gan, section="generator").fix
    assert names in refusal(gan).problem
    assert "leave `section` out" in refusal({"seed": 1}, section="a").fix


def test_an_error_has_the_line_in_the_whole_file(tmp_path):
    path = write(tmp_path, GAN.replace("adamw_lr", "adamw_lrr"))
    assert refusal(path, section="nets.generator").source.endswith("line 9")
    path = write(tmp_path, GAN.replace("${rate}", "${rat}"))
    assert refusal(path, section="nets.generator").key == "optimizer.learning_rate"


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("lr", 0.1, "optimizer.learning_rate"),
        ("num_warmup_steps", 5, "scheduler.num_warmup_steps"),
        ("schedular", {"min_lr": 0}, "Rename it to scheduler"),
        ("lr_scheduler", {"scheduler_type": "step"}, "Rename it to scheduler"),
    ],
)
def test_a_key_that_is_meant_for_us_is_not_passed_over(key, value, fix):
    ignored(key, fix, {"actor": {"optimizer": {"eps": 0.5}, key: value}}, section="actor")


def test_hydras_targets(tmp_path):
    instantiate = pytest.importorskip("hydra.utils").instantiate
    path = write(tmp_path, HYDRA)
    assert sections_in(path) == [".", "critic"]
    assert load_config(path, section="critic") == load_config(
        instantiate(OmegaConf.load(path).critic)
    )
    plain = {"optimizer_type": "sgd", "learning_rate": 0.5, "momentum": 0.5}
    expected = load_config({"optimizer": plain, "scheduler": {"num_warmup_steps": 4}})
    for override in ("optimizer.momentum=0.5", "+optimizer.cfg.momentum=0.5"):
        assert load_config(path, section=".", overrides=[override]) == expected
    assert "_target_" in refusal(path, section="theirs.optimizer").key
    group_file = {"_target_": "optim_factory.MuonConfig", "momentum": 0.5}
    assert sections_in(group_file) == sections_in({"optimizer": group_file}) == ["."]
    assert load_config(group_file, section=".").optimizer == MuonConfig(momentum=0.5)


def test_a_section_may_be_a_config_object_a_list_item_or_another_frameworks():
    nets = {"nets": [{"optimizer": MuonConfig(momentum=0.5)}]}
    assert load_config(nets, section="nets.0").optimizer == MuonConfig(momentum=0.5)
    arguments = {"learning_rate": 0.5, "lr_scheduler_type": "linear"}
    larger = {"rate": 0.5, "trainer": arguments | {"learning_rate": "${rate}"}}
    assert load_config(larger, section="trainer", dialect="hf") == load_config(
        arguments, dialect="hf"
    )


@pytest.mark.parametrize(
    ("data", "sections"),
    [
        ({"optimizer": {"eps": 1}, "sed": 1}, []),
        ({"hyperparams": {"seed": 1}, "data": {}}, []),
        ({"optimizer": {"type": "AdamW", "params": {}}, "zero_optimization": {}}, []),
        ({"optimizer": {"eps": 1}, "model": {}}, ["."]),
        ({"optimizer": {"eps": 1}, "d": {"optimizer": {"epz": 1}}}, [".", "d"]),
        ({"a": {"optimizer": {"eps": 1}}, "b": {"optimiser": {"eps": 1}}}, ["a", "b"]),
        ({"a": {"hyperparams": {}}, "b": {"optimizer_type": "sgd"}}, ["a", "b"]),
        (
            {"optimizer": {"eps": 1}, "lr_scheduler": {"scheduler_type": "step"}, "model": {}},
            ["optimizer", "lr_scheduler"],
        ),
        ({"optimizer": {"eps": 1}, "scheduler": {"_target_": "x.Y"}, "model": {}}, ["optimizer"]),
    ],
)
def test_which_sections_are_found(data, sections):
    assert sections_in(data) == sections
