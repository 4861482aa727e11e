"""Other people's optimizers, by name and by class."""

import copy
import importlib.util
import math
import pickle
import pkgutil
import re
import sys

import pytest
import torch
from torch import nn

from optim_factory import (
    ConfigError,
    build_optimizer,
    build_scheduler,
    load_config,
    register_optimizer_class,
    registered_optimizers,
    save_config,
)
from optim_factory.registry import OPTIMIZERS
from tests.config.helpers import isolate, refusal
from tests.optimizer.support import (
    assert_same_bits,
    net,
    set_gradients,
    through_dcp,
    through_disk,
    train,
    weights,
)

CLASSES = {
    "torch.optim.RMSprop": {"alpha": 0.9},
    "torch.optim.NAdam": {"betas": (0.8, 0.9)},
    "bitsandbytes.optim.AdamW8bit": {"min_8bit_size": 64},
    "prodigyopt.Prodigy": {"d0": 0.1},
    "pytorch_optimizer.SOAP": {"precondition_frequency": 2},
    "schedulefree.AdamWScheduleFree": {"warmup_steps": 2},
    "timm.optim.Lamb": {"trust_clip": True},
    "timm.optim.adabelief.AdaBelief": {},
}


def find(name):
    package = name.partition(".")[0]
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    if package == "timm" and "torchvision" not in sys.modules:
        # PyPI's torchvision lacks its operators beside a CPU build of torch, and timm needs none.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.library, "register_fake", lambda *_, **__: lambda fake: fake)
            importlib.import_module("torchvision")
    return pkgutil.resolve_name(name)


def started(optimizer):
    getattr(optimizer, "train", lambda: None)()  # schedulefree has a mode.
    return optimizer


def by_name(name, **keys):
    model = net()
    section = {"optimizer_type": name, "learning_rate": 0.01, "args": CLASSES.get(name, {})}
    return model, started(build_optimizer(model, section | keys))


@pytest.mark.parametrize("name", CLASSES)
def test_it_equals_the_class_itself_with_clipping_groups_an_overflow_and_a_resume(name):
    cls, twin = find(name), net()
    params = list(twin.parameters())
    groups = [{"params": [p for p in params if p.ndim > 1]}]
    groups += [{"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0}]
    theirs = started(cls(groups, lr=0.01, weight_decay=0.1, **CLASSES[name]))
    for step in range(6):
        set_gradients(twin, step)
        nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    keys = {"weight_decay": 0.1, "no_decay_1d": True}
    (model, optimizer), (later, resumed) = by_name(name, **keys), by_name(name, **keys)
    train(model, optimizer, [9], scale=math.inf)
    train(model, optimizer, range(3))
    later.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert isinstance(resumed, cls)
    assert (type(resumed).__name__, resumed.skipped_steps) == (cls.__name__, 1)
    train(later, resumed, range(3, 6))
    # SOAP's eigenvectors magnify the last bit of the clip.
    atol = 2e-3 if "SOAP" in name else 1e-5
    torch.testing.assert_close(weights(later), weights(twin), rtol=0, atol=atol)


def test_prodigyopt_is_refused_a_second_learning_rate_at_the_build():
    find("prodigyopt.Prodigy")
    with pytest.raises(ConfigError, match="one learning rate for all"):
        by_name("prodigyopt.Prodigy", lr_groups=[{"name": "a", "include": ["bias"], "lr": 0.5}])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flat", [False, True])
def test_the_count_of_skips_survives_dcp(tmp_path, flat):
    source, target = by_name("torch.optim.RMSprop"), by_name("torch.optim.RMSprop")
    train(*source, [0])
    plain = source[1].state_dict()  # As the class itself would have saved it.
    del plain["param_groups"][0]["optim_factory"]
    source[1].load_state_dict(plain)
    train(*source, range(2), scale=math.nan)
    through_dcp(tmp_path, source, target, flat)
    train(*target, [0], scale=math.nan)
    assert target[1].skipped_steps == 3


def test_a_file_spells_its_arguments_and_loads_back(tmp_path):
    args = {"betas": [0.8, 0.9], "eps": "1e-6", "amsgrad": "yes"}
    config = load_config({"optimizer_type": "torch.optim.Adam", "args": args})
    save_config(config, tmp_path / "run.yaml")
    assert load_config(tmp_path / "run.yaml") == config == pickle.loads(pickle.dumps(config))
    optimizer = build_optimizer(net(), config)
    expected = {"betas": (0.8, 0.9), "eps": 1e-6, "amsgrad": True}
    assert optimizer.defaults.items() >= expected.items()
    assert build_scheduler(optimizer, config, num_training_steps=5).get_last_lr() == [1e-3]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("this.Zen", {}, "short list of packages.*register_optimizer_class"),
        ("torch.hub.load", {}, "short list"),
        ("torch.optimx.SGD", {}, "short list"),
        ("torch.optim.lr_scheduler.torch.optim.SGD", {}, "no such class"),
        ("torch.optim.RMSProp", {}, "Did you mean 'RMSprop'"),
        ("torch.optim.Optimizer", {}, "not an optimizer class"),
        ("torch.optim.lr_scheduler.StepLR", {}, "not an optimizer class"),
        ("torch.optim.SGD", {"args": {"momentun": 0.9}}, "args.momentun.*Did you mean 'momentum'"),
        ("pytorch_optimizer.SOAP", {"args": {"shampo_beta": 0.9}}, "Did you mean 'shampoo_beta'"),
        ("torch.optim.SGD", {"args": {"lr": 0.1}}, "Set `learning_rate`"),
        ("torch.optim.SGD", {"args": {"weight_decay": 1}, "weight_decay": 1}, "in `args` too"),
        ("torch.optim.Rprop", {"weight_decay": 0.1}, "Rprop has no weight decay"),
    ],
)
def test_refusals(name, keys, message):
    if name.startswith("pytorch_optimizer."):
        find(name)
    error = refusal({"optimizer_type": name, **keys})
    assert re.search(message, str(error)), error
    assert "this" not in sys.modules


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [])
    monkeypatch.delitem(sys.modules, "torchao", raising=False)
    assert refusal({"optimizer_type": "torchao.optim.AdamW8bit"}).fix == "Run: pip install torchao"


def test_an_argument_that_only_kwargs_could_take_is_pointed_out():
    find("pytorch_optimizer.SOAP")
    with pytest.warns(UserWarning, match="args.colour is not among the named arguments of SOAP"):
        load_config({"optimizer_type": "pytorch_optimizer.SOAP", "args": {"colour": 1}})


def test_a_value_that_the_class_refuses_is_a_config_error():
    with pytest.raises(ValueError, match=r"optimizer.args.*RMSprop refuses.*alpha"):
        by_name("torch.optim.RMSprop", args={"alpha": -1})


def test_a_class_is_registered_in_one_line(monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    register_optimizer_class("rms", torch.optim.RMSprop)
    assert "rms" in registered_optimizers()
    config = load_config({"optimizer_type": "rms", "args": {"alpha": 0.9}})
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    runs = by_name("rms", args={"alpha": 0.9}), by_name("torch.optim.RMSprop")
    for run in runs:
        train(*run, range(2))
    assert_same_bits(*(weights(model) for model, _ in runs))
    with pytest.raises(TypeError, match="not an Optimizer class"):
        register_optimizer_class("other", dict)
