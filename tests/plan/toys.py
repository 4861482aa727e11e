"""Small models, and short ways to read their plans."""

from itertools import pairwise

import torch
from torch import nn

from optim_factory.config import AdamWConfig, MuonConfig
from optim_factory.plan import make_plan


def bag(**parts):
    """A module with these attributes, in this order."""
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def bare(*shape):
    return nn.Parameter(torch.zeros(shape))


def linears(*widths):
    return [nn.Linear(i, o) for i, o in pairwise(widths)]


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        return x + self.out(self.qkv(self.norm(x)))


class Tiny(nn.Module):
    def __init__(self, depth=2, tied=False):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 11, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def adamw_plan(model, **keys):
    return make_plan(model, AdamWConfig(**{"learning_rate": 1.0, "weight_decay": 0.1, **keys}))


def muon_plan(model, **keys):
    return make_plan(model, MuonConfig(**{"learning_rate": 1.0, **keys}))


def where(plan, **fields):
    """The names of the parameters with these values."""
    return {
        name
        for name, param in plan.params.items()
        if all(getattr(param, field) == value for field, value in fields.items())
    }
