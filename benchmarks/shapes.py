"""The named shape sets, as models without a forward pass. Build them on the meta device."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import nn


def _layers(**layers: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(layers)


def _stack(block: Callable[[], nn.Module], depth: int) -> nn.ModuleList:
    return nn.ModuleList(block() for _ in range(depth))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _gpt2_block(width: int, vectors: bool) -> nn.Module:
    linear = nn.Linear if vectors else _linear
    norms = {"ln_1": nn.LayerNorm(width), "ln_2": nn.LayerNorm(width)} if vectors else {}
    return _layers(
        qkv=linear(width, 3 * width),
        proj=linear(width, width),
        up=linear(width, 4 * width),
        down=linear(4 * width, width),
        **norms,
    )


def blocks(depth: int, width: int = 768, vectors: bool = False) -> nn.Module:
    """GPT-2's blocks. Without `vectors`, only their four matrices."""
    return _layers(blocks=_stack(lambda: _gpt2_block(width, vectors), depth))


def gpt2() -> nn.Module:
    """GPT-2 small cut to three blocks: 61M weights."""
    return _layers(
        tokens=nn.Embedding(50257, 768),
        positions=nn.Embedding(1024, 768),
        blocks=_stack(lambda: _gpt2_block(768, vectors=True), 3),
        norm=nn.LayerNorm(768),
    )


def _attention(width: int, kv: int) -> dict[str, nn.Module]:
    sizes = {"q_proj": width, "k_proj": kv, "v_proj": kv, "o_proj": width}
    return {name: _linear(width, size) for name, size in sizes.items()}


def llama(width: int, kv: int, hidden: int) -> nn.Module:
    """One block with grouped-query attention."""
    block = _layers(
        **_attention(width, kv),
        gate_proj=_linear(width, hidden),
        up_proj=_linear(width, hidden),
        down_proj=_linear(hidden, width),
        input_norm=nn.RMSNorm(width),
        post_norm=nn.RMSNorm(width),
    )
    return _layers(blocks=nn.ModuleList([block]))


class Experts(nn.Module):
    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.up_proj = nn.Parameter(torch.randn(count, hidden, width))
        self.down_proj = nn.Parameter(torch.randn(count, width, hidden))


def moe() -> nn.Module:
    """One block with 32 stacked experts of 256×512."""
    mlp = _layers(router=_linear(512, 32), experts=Experts(32, 512, 256))
    return _layers(blocks=nn.ModuleList([_layers(**_attention(512, 128), mlp=mlp)]))


def conv() -> nn.Module:
    """ResNet-18."""
    layers: list[nn.Module] = []

    def add(inputs: int, outputs: int, kernel: int) -> None:
        layers.extend([nn.Conv2d(inputs, outputs, kernel, bias=False), nn.BatchNorm2d(outputs)])

    add(3, 64, 7)
    for inputs, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        for each in (inputs, width, width, width):
            add(each, width, 3)
        if inputs != width:
            add(inputs, width, 1)
    return _layers(features=nn.Sequential(*layers), classifier=nn.Linear(512, 1000))


def lora() -> nn.Module:
    """Rank-16 adapters on the attention of 32 blocks that are 4096 wide."""

    def block() -> nn.Module:
        adapters = {
            name: _layers(lora_A=_linear(4096, 16), lora_B=_linear(16, size))
            for name, size in (
                ("q_proj", 4096),
                ("k_proj", 1024),
                ("v_proj", 1024),
                ("o_proj", 4096),
            )
        }
        return _layers(**adapters)

    return _layers(blocks=_stack(block, 32))


SETS: dict[str, Callable[[], nn.Module]] = {
    "two_blocks": functools.partial(blocks, 2),
    "gpt2": gpt2,
    "llama": functools.partial(llama, 1024, 256, 3584),
    "llama_8b": functools.partial(llama, 4096, 1024, 14336),
    "moe": moe,
    "conv": conv,
    "lora": lora,
    "tiny": functools.partial(blocks, 250, 16, vectors=True),  # 3,000 tensors.
}


def usual_sets(device: str) -> list[str]:
    return [name for name in SETS if name != "llama_8b" or device != "cpu"]


# Count, rows and columns.
MATRICES = [(1, 768, 768), (1, 3072, 768), (1, 768, 3072), (32, 256, 512), (256, 64, 64)]
MATRICES += [(64, 16, 4096)]
LARGE_MATRICES = [(1, 4096, 4096), (1, 1024, 4096), (1, 14336, 4096)]
