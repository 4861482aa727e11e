import copy
import dataclasses
import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from optim_factory import (
    AdamWConfig,
    ConfigError,
    CosineSchedulerConfig,
    DMuonConfig,
    LRGroupConfig,
    MuonConfig,
    OptimizerConfig,
    StepSchedulerConfig,
    load_config,
)
from optim_factory.config import TrainHyperParams, blame, to_yaml
from optim_factory.loading import load_for_optimizer, load_for_scheduler, save_config
from tests.config.helpers import ignored, refusal, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BASE = """\
seed: 7
optimizer:
  learning_rate: 1e-3
  weight_decay: 0.1
  lr_groups:
    - name: head
      include: [head, out]
scheduler:
  num_training_steps: 100
"""

LARGER_FILE = """\
model: {width: 64, checkpoint: '???', path: '${now:%H}', odd: '${', 3: 2020-01-01}
seed: 5
data:
  files: !include files.yaml
  workers: 1
  workers: 2
hyperparams:
  seed: ${seed}
  batch_size_per_gpu: ${model.width}
  optimizer:
    optimizer_type: dmuon
    learning_rate: 0.0002
  scheduler:
    min_lr: ${hyperparams.optimizer.learning_rate}
    lr_start: ${..optimizer.learning_rate}
"""


def test_no_source_gives_the_defaults():
    assert load_config() == load_config({}, overrides=None) == TrainHyperParams()


def test_sections_merge_by_key_and_lists_are_replaced(tmp_path):
    top = {"optimizer": {"optimizer_type": "muon", "lr_groups": [{"name": "b", "include": ["x"]}]}}
    before = copy.deepcopy(top)
    config = load_config(write(tmp_path, BASE), top, overrides=["optimizer.learning_rate=3e-4"])
    assert config == TrainHyperParams(
        seed=7,
        optimizer=MuonConfig(
            learning_rate=3e-4, weight_decay=0.1, lr_groups=[LRGroupConfig("b", include=["x"])]
        ),
        scheduler=CosineSchedulerConfig(num_training_steps=100),
    )
    assert top == before


def test_a_heading_with_nothing_under_it_changes_nothing(tmp_path):
    base = write(tmp_path, BASE)
    assert load_config(base, write(tmp_path, "optimizer:\n", "top.yaml")) == load_config(base)


def test_only_the_hyperparams_section_of_a_larger_file_is_read(tmp_path):
    config = load_config(write(tmp_path, LARGER_FILE), overrides=["optimizer.learning_rate=1e-5"])
    assert config == TrainHyperParams(
        seed=5,
        batch_size_per_gpu=64,
        optimizer=DMuonConfig(learning_rate=1e-5),
        scheduler=CosineSchedulerConfig(min_lr=1e-5, lr_start=1e-5),
    )


@pytest.mark.parametrize("inside", ["", "  seed: 1"])
def test_a_section_that_slipped_out_of_hyperparams_is_refused(tmp_path, inside):
    text = f"hyperparams:\n{inside}\noptimizer:\n  eps: 1\nscheduler:\n  beta_end: 0.02\n"
    config = ignored("optimizer", "line 3: optimizer: is outside", write(tmp_path, text))
    assert config.optimizer.eps == 1e-8


def test_a_missing_mark_is_filled_later_and_erases_nothing():
    missing, given = {"seed": "???"}, {"seed": 3}
    assert load_config(missing, given).seed == load_config(given, missing).seed == 3


def test_keys_merge_into_a_section_that_is_a_reference():
    presets = {"fast": {"optimizer_type": "muon", "momentum": 0.9}}
    source = {"presets": presets, "hyperparams": {"optimizer": "${presets.fast}"}}
    rate = {"optimizer": {"learning_rate": 0.5}}
    expected = MuonConfig(momentum=0.9, learning_rate=0.5)
    assert load_config(source, overrides=["optimizer.learning_rate=0.5"]).optimizer == expected
    assert load_config(source, rate).optimizer == load_config(rate, source).optimizer == expected


@pytest.mark.parametrize(
    ("text", "seed"),
    [
        ("${table.${size}}", 2),
        ("${items[1]}", 9),
        ("${alias.small}", 1),
        ("${oc.select:table.huge,8}", 8),
        ("${oc.select:table.small,8}", 1),
        ("${oc.env:OF_SEED}", 11),
        ("${oc.env:OF_UNSET,12}", 12),
        ("${oc.decode:${oc.env:OF_SEED}}", 11),
        ("${table.small}${table.large}", 12),
    ],
)
def test_interpolation_forms(monkeypatch, text, seed):
    monkeypatch.setenv("OF_SEED", "11")
    others = {"table": {"small": 1, "large": 2}, "size": "large", "items": [8, 9]}
    assert load_config({**others, "alias": "${table}", "hyperparams": {"seed": text}}).seed == seed


@pytest.mark.parametrize("text", ["${absent}", "${oc.env:OF_UNSET}", "${seed}", "${", "${a b}"])
def test_a_broken_interpolation_is_blamed_on_its_line(tmp_path, text):
    error = refusal(path := write(tmp_path, f"num_epoch: 1\nseed: {text}\n"))
    assert (error.source, error.key, error.value) == (f"{path}, line 2", "seed", text)


def test_a_hydra_config_and_its_sub_nodes_keep_their_root(tmp_path):
    write(
        tmp_path,
        "rate: 0.25\nout: ${hydra:run.dir}\nname: ???\n"
        "hyperparams:\n  optimizer:\n    learning_rate: ${rate}\n",
    )
    with initialize_config_dir(str(tmp_path), version_base=None):
        root = compose("run", overrides=["rate=0.5"])
    for node in (root, root.hyperparams, root.hyperparams.optimizer):
        assert load_for_optimizer(node).optimizer == AdamWConfig(learning_rate=0.5)
    assert OmegaConf.is_interpolation(root.hyperparams.optimizer, "learning_rate")


def test_references_in_a_root_node_follow_overrides():
    node = OmegaConf.create({"seed": 1, "num_epoch": "${seed}"})
    assert load_config(node, overrides=["seed=3"]).num_epoch == 3


def test_a_structured_node_loads():
    node = OmegaConf.structured(CosineSchedulerConfig(min_lr=1e-6))
    assert load_config(node).scheduler == CosineSchedulerConfig(min_lr=1e-6)


def test_a_programs_own_dataclass_may_hold_the_section():
    run = dataclasses.make_dataclass("Run", ["name", "hyperparams"])
    hyperparams = TrainHyperParams(optimizer=MuonConfig(learning_rate=0.5))
    assert load_config(run("${not a reference}", hyperparams)) == hyperparams


def test_an_objects_defaults_reset_earlier_keys_but_do_not_leak_into_another_type():
    assert load_config({"optimizer": {"eps": 1.0}}, AdamWConfig()).optimizer == AdamWConfig()
    switched = load_config(AdamWConfig(eps=0.5), overrides=["optimizer.optimizer_type=muon"])
    assert switched.optimizer == MuonConfig(eps=0.5)
    assert load_config(OptimizerConfig(optimizer_type="muon")).optimizer == MuonConfig()


def test_an_override_of_one_item_of_a_default_holds():
    config = load_config(AdamWConfig(), overrides=["optimizer.betas[1]=0.5"])
    assert config.optimizer.betas == (0.9, 0.5)


def test_a_replaced_list_is_not_blamed_for_its_successor(tmp_path):
    top = {"optimizer": {"lr_groups": [{"include": ["x"]}]}}
    assert refusal(write(tmp_path, BASE), top).source == "dict"


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("optimizer.betas=[0.8, 0.9]", "betas", (0.8, 0.9)),
        ("optimizer.betas=(0.8,0.9)", "betas", (0.8, 0.9)),
        ("+optimizer.precision=master", "precision", "master"),
        ("optimizer.lr_groups=null", "lr_groups", None),
        ("optimizer={eps: 0.5}", "eps", 0.5),
        ("optimizer.eps=${.weight_decay}", "eps", 0.1),
        ("optimizer.lr_groups[0].lr=2", "lr_groups", [LRGroupConfig("head", 2, ["head", "out"])]),
        ("optimizer.lr_groups.0.include=[x]", "lr_groups", [LRGroupConfig("head", None, ["x"])]),
    ],
)
def test_overrides(tmp_path, override, key, value):
    config = load_config(write(tmp_path, BASE), overrides=[override])
    assert getattr(config.optimizer, key) == value
    assert config.optimizer.learning_rate == 1e-3


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.eps", "key.path=value"),
        ("optimizer.eps=", "key.path=value"),
        ("=1", "key.path=value"),
        ("learning_rate=1", "Did you mean 'optimizer.learning_rate'?"),
        ("hyperparams.seed=1", "leave it out"),
        ("optimiser.eps=1", "Did you mean 'optimizer'?"),
        ("lr=1", "Did you mean 'optimizer.learning_rate'?"),
        ("optimizer=muon", "optimizer_type: muon"),
        ("optimizer.eps=-1", "at least 0"),
        ("optimizer.eps=[1", "not valid YAML"),
        ("optimizer.lr_groups[3].lr=1", "no such list item"),
        ("optimizer.lr_groups.head.lr=1", "no such list item"),
        ("optimizer.lr_groups[0].lr=-1", "at least 0"),
    ],
)
def test_a_bad_override_is_blamed(tmp_path, override, words):
    error = refusal(write(tmp_path, BASE), overrides=[override])
    assert error.source == f"override {override!r}"
    assert words in str(error)


def test_the_source_that_set_a_key_last_is_blamed(tmp_path):
    base, top = write(tmp_path, "seed: -1\n"), write(tmp_path, "num_epoch: 0\n", "top.yaml")
    assert refusal(base, {"num_epoch": 2}).source == f"{base}, line 1"
    assert refusal({"num_epoch": 2}, top, {"seed": 1}).source == f"{top}, line 1"


def blamed(config, key):
    with pytest.raises(ConfigError) as caught, blame(load_for_optimizer(config)):
        raise ConfigError("matches nothing", key=key)
    return caught.value.source


def test_later_errors_are_blamed_on_the_file_until_the_key_is_edited(tmp_path):
    config = load_config(path := write(tmp_path, BASE))
    key = "optimizer.lr_groups[0].include"
    assert blamed(config, key) == blamed(config.optimizer, key) == f"{path}, line 7"
    assert blamed(copy.deepcopy(config), "optimizer.eps") == f"{path}, line 2"
    config.optimizer.lr_groups[0].include.append("x")
    assert blamed(config, key) == "AdamWConfig"


@pytest.mark.parametrize("source", [None, 3, b"seed: 1", AdamWConfig, ["a.yaml", "b.yaml"]])
def test_other_objects_are_not_sources(source):
    assert "Pass " in refusal(source).fix


def test_a_section_alone():
    assert load_for_optimizer({"learning_rate": 0.5, "weight_decay": 0}).optimizer == AdamWConfig(
        learning_rate=0.5, weight_decay=0
    )
    assert load_for_scheduler({"warmup_ratio": 0.5}).scheduler.warmup_ratio == 0.5
    assert load_for_scheduler(StepSchedulerConfig(gamma=0.5)).scheduler.gamma == 0.5
    assert load_for_optimizer({"seed": 1}).seed == 1
    with pytest.raises(ConfigError, match="Did you mean 'num_warmup_steps'"):
        load_for_scheduler({"warmup_steps": 5, "num_training_steps": 10})
    with pytest.raises(ConfigError, match="Did you mean 'learning_rate'"):
        load_for_optimizer({"lr": 0.5})
    with pytest.raises(ConfigError, match="has no optimizer settings"):
        load_for_optimizer(StepSchedulerConfig())


@pytest.mark.parametrize("name", ["saved.yaml", "saved.json"])
def test_a_saved_config_loads_back_equal(tmp_path, name):
    awkward = [
        "1e3",
        "null",
        "true",
        "010",
        "a: b",
        "${x}",
        "\\${x}",
        "层",
        "it's",
        " pad ",
        "a\nb",
    ]
    optimizer = MuonConfig(
        lr_groups=[LRGroupConfig("no", 1e-8, awkward)],
        muon_exclude=[r"\bhead\.\d+$"],
        ns_coefficients=[(3.0, -4.5, 2.0)],
    )
    config = TrainHyperParams(seed=2**63, optimizer=optimizer, scheduler=StepSchedulerConfig())
    save_config(config, tmp_path / name)
    assert load_config(tmp_path / name) == config
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path = write(tmp_path, to_yaml(load_config({"seed": 1})))
    with pytest.raises(ConfigError):
        save_config({"seed": -1}, path)
    assert load_config(path).seed == 1


def test_our_own_format_loads_without_the_frameworks(tmp_path):
    script = """
import sys
from optim_factory import AdamWConfig, load_config
for source in (sys.argv[1], {"hyperparams": {}}, {"optimizer_type": "muon"}, AdamWConfig()):
    load_config(load_config(source, overrides=["seed=1"]))
assert "optim_factory.frameworks" not in sys.modules
load_config(["--lr", "0.1", "--train-iters", "9"], {"hyperparams": {}, "model": "m"})
assert "optim_factory.frameworks.scripts" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, write(tmp_path, BASE)], check=True, timeout=120)
