"""Single layers: what kind each one is, and how wide."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from torch import nn

from optim_factory._compat import ConvNd
from optim_factory.plan.structure.tree import Node

# A bare tensor named with one of these words is looked up or added, not multiplied by.
TABLE = re.compile(
    r"(emb|embed|embedding|wte|wpe|pe|pos|position|positional|rel|table|cls|token|latent|queries"
    r"|prompt|codebook|codevector)s?"
)


class Layer(NamedTuple):
    """A module that maps one width to another with its weight."""

    kind: Literal["linear", "conv", "depthwise", "embedding"]
    inputs: int
    outputs: int
    out_dim: int = 0


def adapted(node: Node) -> Node | None:
    """The module that one of PEFT's adapters or trainable copies stands in for."""
    return node.children.get("base_layer") or node.children.get("original_module")


def describe(node: Node) -> Layer | None:
    """The layer that a node is or adapts. Sizes count, not classes, so look-alikes are found."""
    if inner := adapted(node):
        return describe(inner)
    module, sizes = node.module, vars(node.module)
    if isinstance(module, nn.Linear):
        return Layer("linear", module.in_features, module.out_features)
    if isinstance(module, ConvNd):
        kind: Literal["conv", "depthwise"] = (
            "depthwise" if 1 < module.groups == module.in_channels else "conv"
        )
        return Layer(kind, module.in_channels, module.out_channels, int(module.transposed))
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Layer("embedding", module.num_embeddings, module.embedding_dim)
    weight = node.params.get("weight")
    if weight is None or len(shape := weight.shape) != 2:
        return None
    if "num_embeddings" in sizes:
        return Layer("embedding", *shape)
    if shape == (sizes.get("out_features"), sizes.get("in_features")):
        return Layer("linear", shape[1], shape[0])
    inputs_first = (sizes.get("in_features"), sizes.get("out_features"))
    if shape in (inputs_first, (sizes.get("nx"), sizes.get("nf"))):  # transformers' Conv1D
        return Layer("linear", *shape, out_dim=1)
    return None


def find_layers(root: Node) -> dict[Node, Layer]:
    """The layers beneath a node, in order of registration. An adapted layer counts as one."""
    layers = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if layer := describe(node):
            layers[node] = layer
        if not (layer and adapted(node)) and "base_layer" not in node.children:
            pending.extend(reversed(node.children.values()))
    return layers


def is_composite(node: Node) -> bool:
    """Whether a node is more than one torch layer, adapted or not."""
    if inner := adapted(node):
        return is_composite(inner)
    if node.children.keys() - {"parametrizations"}:
        return True
    return any(len(param.shape) > 1 for param in node.params.values()) and describe(node) is None


def is_norm(node: Node) -> bool:
    return bool(re.search(r"Norm(\dd|Gated)?$", node.class_name))


def is_container(node: Node) -> bool:
    """Whether a node is a plain list of modules."""
    return isinstance(node.module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
