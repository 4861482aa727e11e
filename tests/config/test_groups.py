"""What an entry of `lr_groups` takes, and that it survives files, overrides and copies."""

import dataclasses
import pickle

import pytest
from omegaconf import OmegaConf

from optim_factory import (
    AdamWConfig,
    ConfigError,
    CosineSchedulerConfig,
    LRGroupConfig,
    TrainHyperParams,
    load_config,
    save_config,
)

FILE = """\
optimizer:
  optimizer_type: muon
  lr_groups:
    - name: vision
      match: '.*visual\\.'
      betas: [0.8, 0.95]
      eps: 1e-10
      scheduler:
        scheduler_type: Linear
        num_warmup_steps: 200
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.yaml").write_text(FILE)
    return tmp_path / "a.yaml"


def group_of(rule, **keys):
    config = {"optimizer_type": rule, "lr_groups": [{"name": "g", "include": ["w"], **keys}]}
    return load_config(config).optimizer.lr_groups[0]


def test_a_file_writes_the_rules_keys_straight_into_the_group(path):
    (group,) = load_config(path).optimizer.lr_groups
    assert (group.match, group.settings) == ([r".*visual\."], {"betas": (0.8, 0.95), "eps": 1e-10})
    assert (
        group.scheduler
        == load_config({"scheduler_type": "linear", "num_warmup_steps": 200}).scheduler
    )


@pytest.mark.parametrize("name", ["b.yaml", "b.json"])
def test_it_survives_every_kind_of_copy(path, name):
    config = load_config(path)
    save_config(config, path.with_name(name))
    assert '"settings"' not in (text := path.with_name(name).read_text())
    assert " settings:" not in text
    for copy in (path.with_name(name), config, dataclasses.asdict(config)):
        assert load_config(copy) == config
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize("loaded", [False, True])
def test_overrides_reach_into_a_group(path, loaded):
    changes = ["betas[0]=0.5", "momentum=0.9", "scheduler.num_warmup_steps=7"]
    overrides = [f"optimizer.lr_groups[0].{change}" for change in changes]
    source = load_config(path) if loaded else path
    (group,) = load_config(source, overrides=overrides).optimizer.lr_groups
    assert group.settings == {"betas": (0.5, 0.95), "eps": 1e-10, "momentum": 0.9}
    assert group.scheduler.num_warmup_steps == 7


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.95]", "1.5]", r"line 6: optimizer.lr_groups\[0\].betas\[1\] = 1.5: out of range"),
        ("200", "-1", r"line 10: optimizer.lr_groups\[0\].scheduler.num_warmup_steps = -1"),
        ("match", "mach", r"line 5: .*unknown key. Did you mean 'match'"),
    ],
)
def test_an_error_names_the_line(path, old, new, message):
    path.write_text(FILE.replace(old, new))
    with pytest.raises(ConfigError, match=message):
        load_config(path)


@pytest.mark.parametrize("key", ["betas", "adamw_betas"])
def test_dmuons_groups_take_either_spelling(key):
    assert group_of("dmuon", **{key: [0.5, 0.6]}).settings == {"betas": (0.5, 0.6)}
    with pytest.raises(ConfigError, match=rf"\[0\]\.{key}\[0\] = 2"):
        group_of("dmuon", **{key: [2, 0.6]})


@pytest.mark.parametrize(
    ("rule", "keys", "message"),
    [
        ("adamw", {"momentum": 0.9}, "momentum = 0.9: unknown key"),
        ("adamw", {"beta": 0.9}, "Did you mean 'betas'"),
        ("adamw", {"learning_rate": 1}, "Did you mean 'lr'"),
        ("adamw", {"fused": False}, "fused = False: holds for the whole optimizer"),
        ("adamw", {"max_grad_norm": 2}, "holds for the whole optimizer"),
        ("adamw", {"adamw_lr": 1}, "adamw has one learning rate"),
        ("adamw", {"lr": 1, "lr_scale": 2}, "lr_scale = 2.0: cannot be combined with lr"),
        ("adamw", {"start_step": 5, "stop_step": 5}, "stop_step = 5: is not after start_step"),
        ("adamw", {"roles": ["heads"]}, "Did you mean 'head'"),
        ("adamw", {"match": "("}, "not a valid regex"),
        ("adamw", {"include": [], "eps": 1}, "selects nothing"),
        ("adamw", {"scheduler": "cosine"}, "scheduler = 'cosine'.*`scheduler_type: cosine`"),
        ("muon", {"splits": "auto"}, "holds for the whole optimizer"),
        ("sgd", {"nesterov": True}, "nesterov = True: does nothing without momentum"),
        ("dmuon", {"lr_scale": 2}, "under dmuon a group has one learning rate"),
        ("dmuon", {"muon_lr": 2}, "Did you mean 'lr'"),
        ("dmuon", {"eps": 1, "adamw_eps": 1}, "sets eps a second time"),
        ("torch.optim.RMSprop", {"alfa": 1}, r"\[0\]\.alfa = 1: RMSprop has no such argument"),
        ("torch.optim.RMSprop", {"args": {"alpha": 1}}, "straight into the group"),
    ],
)
def test_what_a_group_cannot_set(rule, keys, message):
    with pytest.raises(ConfigError, match=message):
        group_of(rule, **keys)


def test_a_fault_of_the_section_is_not_blamed_on_a_group():
    group = {"name": "g", "match": "w", "eps": 1}
    with pytest.raises(ConfigError) as caught:
        load_config({"optimizer_type": "muon", "ns_coefficients": "x", "lr_groups": [group]})
    assert caught.value.key == "optimizer.ns_coefficients"


def test_a_groups_schedule_keeps_the_class_that_it_was_given():
    @dataclasses.dataclass
    class Mine(CosineSchedulerConfig):
        extra: int = 0

    config = AdamWConfig(lr_groups=[LRGroupConfig("g", match="w", scheduler=Mine(extra=3))])
    assert load_config(config).optimizer.lr_groups[0].scheduler == Mine(extra=3)


def test_a_config_can_be_a_structured_config_of_omegaconf():
    group = LRGroupConfig("g", match="w", settings={"eps": 0.5})
    config = TrainHyperParams(optimizer=AdamWConfig(lr_groups=[group]))
    assert load_config(OmegaConf.structured(config)) == config


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("keys", "cycles"), [({}, 1.0), ({"num_cycles": 0.5}, 0.5)])
def test_a_groups_schedule_that_changes_its_type_takes_that_types_defaults(keys, cycles):
    def config_with(scheduler):
        return AdamWConfig(lr_groups=[LRGroupConfig("g", match="w", scheduler=scheduler)])

    written = {"optimizer": {"lr_groups": [{"name": "g", "match": "w", "scheduler": keys}]}}
    edited = load_config(config_with(CosineSchedulerConfig()))
    for key, value in keys.items():
        setattr(edited.optimizer.lr_groups[0].scheduler, key, value)
    switch = "optimizer.lr_groups[0].scheduler.scheduler_type=cosine_with_restarts"
    in_code = config_with(CosineSchedulerConfig(**keys))
    for source in (written, load_config(load_config(written)), in_code, edited):
        (group,) = load_config(source, overrides=[switch]).optimizer.lr_groups
        assert group.scheduler.num_cycles == cycles


@pytest.mark.parametrize("value", [True, 0.99])
def test_a_lone_value_for_a_section_is_told_the_sections_keys(value):
    with pytest.raises(ConfigError, match="Its keys are decay, warmup"):
        load_config({"optimizer": {"weight_average": value}})
