"""Small models, and short ways to read their plans."""

from itertools import pairwise

import torch
from torch import nn

from optim_factory import AdamWConfig, MuonConfig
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


def stack(count, width=8):
    return nn.ModuleList(Block(width) for _ in range(count))


def depths(model, *prefixes, **keys):
    """The one depth beneath each prefix, checked against the rates."""
    params = adamw_plan(model, layer_decay=0.5, **keys).params.values()
    assert all(param.lr == 0.5**param.depth for param in params)
    found = [{p.depth for p in params if f"{p.name}.".startswith(f"{at}.")} for at in prefixes]
    assert all(len(depth) == 1 for depth in found)
    return [depth.pop() for depth in found]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))

    def forward(self, x):
        return x + self.conv2(self.conv1(x).tanh())


class UNet(nn.Module):
    """Registered as diffusers' U-Nets are: the middle comes after the way up."""

    def __init__(self):
        super().__init__()
        self.conv_in = nn.Conv2d(3, 8, 3, padding=1)
        self.down_blocks = nn.ModuleList([Residual(), Residual()])
        self.up_blocks = nn.ModuleList([Residual(), Residual()])
        self.mid_block = bag(resnets=nn.ModuleList([Residual()]))
        self.conv_norm_out = nn.GroupNorm(2, 8)
        self.conv_out = nn.Conv2d(8, 3, 3, padding=1)

    def forward(self, x):
        x = self.conv_in(x)
        for block in (*self.down_blocks, *self.mid_block.resnets, *self.up_blocks):
            x = block(x)
        return self.conv_out(self.conv_norm_out(x))


class VisionLanguage(nn.Module):
    """A tower, a projector and a language model."""

    def __init__(self):
        super().__init__()
        self.vision = bag(patch_embed=nn.Linear(3, 4), blocks=stack(2, 4), norm=nn.LayerNorm(4))
        self.projector = nn.Linear(4, 8)
        self.language_model = Tiny()
