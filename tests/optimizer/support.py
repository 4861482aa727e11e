"""A small model, seeded gradients, and a float64 run to compare an optimizer with."""

import contextlib
import io
import re
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optim_factory import (
    OptimFactoryWarning,
    build_optimizer,
    explain,
    load_config,
    registered_optimizers,
)
from optim_factory.registry import OPTIMIZERS
from tests import oracles

RULES = [
    name
    for name in registered_optimizers()
    if OPTIMIZERS.builder(name).__module__.startswith("optim_factory.")
    and not name.startswith("fused_")
]
FUSED = ["adagrad", "adam", "adamw", "dmuon", "ema_adamw", "jitlamb", "lamb", "lion", "muon", "sgd"]
FUSED += ["adafactor"]
DECOUPLED = [name for name in RULES if getattr(OPTIMIZERS.rule(name), "decoupled_decay", True)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.up = nn.Linear(6, 19)
        self.down = nn.Linear(19, 6, bias=False)
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 11, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.norm(x + self.down(self.up(x).relu())))

    def loss(self):
        tokens = torch.arange(11)
        return nn.functional.cross_entropy(self(tokens).float(), tokens.roll(1))


def net(dtype=torch.float32):
    torch.manual_seed(0)
    return Net().to(dtype)


def wide_net(dtype=torch.float32):
    """Large enough for int8 state, with rows that are not whole blocks."""
    model = net()
    model.embed, model.head = nn.Embedding(61, 70), nn.Linear(70, 61, bias=False)
    model.up, model.down = nn.Linear(70, 128), nn.Linear(128, 70, bias=False)
    model.conv, model.small = nn.Conv2d(15, 31, 3), nn.Linear(70, 40)
    model.head = model._modules.pop("head")
    return model.to(dtype)


def config(rule, **keys):
    """Settings under which clipping, decay and momentum all show."""
    if rule == "dmuon":
        base = {"muon_weight_decay": 0.1}
    else:
        base = {"learning_rate": 0.01, "weight_decay": 0.1}
    return {"optimizer_type": rule, **base, **({"momentum": 0.9} if rule == "sgd" else {}), **keys}


def build(rule, dtype=torch.float32, **keys):
    model = net(dtype)
    return model, build_optimizer(model, config(rule, **keys))


def gradient(name, shape, step):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    return torch.randn(shape, generator=generator)


def set_gradients(model, step, scale=1.0, without=()):
    for name, param in model.named_parameters():
        grad = (gradient(name, param.shape, step) * scale).to(param.dtype)
        param.grad = None if name in without or not param.requires_grad else grad


def train(model, optimizer, steps, scheduler=None, **keys):
    for step in steps:
        set_gradients(model, step, **keys)
        optimizer.step()
        if scheduler:
            scheduler.step()


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def through_disk(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def through_dcp(folder, source, target, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save(get_optimizer_state_dict(*source, options=options), checkpoint_id=folder)
    template = get_optimizer_state_dict(*target, options=options)
    dcp.load(template, checkpoint_id=folder)
    set_optimizer_state_dict(*target, template, options=options)


def snapshot(model, optimizer):
    return weights(model), through_disk(optimizer.state_dict())["state"]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def kernels_of(optimizer):
    return {kernel for ran in optimizer.kernels.values() for kernel in ran}


class Oracle:
    """The formulas in float64, at the rates and decays of the plan."""

    def __init__(self, model, section):
        self.config = load_config({"optimizer": section}).optimizer
        self.plan = explain(model, section)
        self.weights = {name: w.double() for name, w in weights(model).items()}
        self.state = {name: {} for name in self.weights}
        self.lr_factor = 1.0

    def step(self, model):
        grads = {n: p.grad.double() for n, p in model.named_parameters() if p.grad is not None}
        if not all(grad.isfinite().all() for grad in grads.values()):
            return
        clip = oracles.clip_factor(grads.values(), self.config.max_grad_norm)
        for name, grad in grads.items():
            planned = self.plan.params[name]
            rule, settings = self._rule(planned.algorithm)
            self.weights[name] = rule(
                self.weights[name],
                grad * clip,
                self.state[name],
                lr=planned.lr * self.lr_factor,
                weight_decay=planned.weight_decay,
                **settings,
            )

    def _rule(self, algorithm):
        config = vars(self.config)
        if config["optimizer_type"] == "dmuon":
            config = {**config, "betas": config["adamw_betas"], "eps": config["adamw_eps"]}
        lamb = "betas eps bias_correction max_weight_norm"
        keys = {
            "adafactor": "beta2_decay eps d scale_parameter relative_step",
            "adagrad": "eps",
            "adam": "betas eps",
            "adamw": "betas eps",
            "ema_adamw": "betas eps ema_decay",
            "jitlamb": lamb,
            "lamb": lamb,
            "lion": "betas",
            "muon": "momentum nesterov",
            "normuon": "momentum nesterov normuon_beta2",
            "sgd": "momentum nesterov",
        }[algorithm]
        rule = getattr(oracles, algorithm.removeprefix("jit"))
        rule = oracles.cautious(rule) if self.config.cautious_weight_decay else rule
        return rule, {key: config[key] for key in keys.split()}

    def assert_matches(self, model):
        for name, actual in weights(model).items():
            # Newton-Schulz in float32 is good to about 1e-3 of an update.
            atol = 5e-5 if self.plan.params[name].matrix else 2e-6
            torch.testing.assert_close(
                actual.double(), self.weights[name], rtol=0, atol=atol, msg=lambda m, n=name: n + m
            )


@contextlib.contextmanager
def reported(caplog, pattern, whose="config"):
    """A load logs the settings that take effect, and warns of those that it discards."""
    if whose == "checkpoint":
        with pytest.warns(OptimFactoryWarning, match=pattern):
            yield
        return
    caplog.clear()
    yield
    assert re.search(pattern, caplog.text), caplog.text
