"""Output heads. A model can declare them; otherwise their place, width or name gives them away."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from torch import nn

from optim_factory.plan.layers import Layer, find_layers
from optim_factory.plan.tree import Node, words

# The methods by which transformers' and timm's models point at their heads.
_GETTERS = ("get_output_embeddings", "get_classifier")
_NAME = re.compile(r"heads?|classifier|score|logits|unembed|predict(or)?")


def find_heads(root: Node, layers: Mapping[Node, Layer], blocks: set[Node]) -> dict[Node, str]:
    """Each head, with the clue that a guess rests on, or "" where the model declares it."""
    outside = [
        node
        for node, layer in layers.items()
        if layer.kind in ("linear", "conv") and blocks.isdisjoint(node.lineage())
    ]
    heads = {}
    if outside and _ends_model(outside[-1], layers):
        heads[outside[-1]] = "it is the last layer"
    heads.update(
        dict.fromkeys(_vocabulary_wide(outside, layers), "it has one output for each token")
    )
    for node in root.subtree():
        name = words(node.key)
        if any(map(_NAME.fullmatch, name[:1] + name[-1:])) and blocks.isdisjoint(node.lineage()):
            heads.update(dict.fromkeys(_last_layers(node), "by its name"))
    for node in _declared(root):
        heads.update(dict.fromkeys(_last_layers(node) or [node], ""))
    return heads


def _declared(root: Node) -> list[Node]:
    modules = set()
    for node in root.subtree():
        for name in _GETTERS:
            if node.children and (getter := getattr(type(node.module), name, None)):
                with suppress(Exception):  # Backbones inherit the method without having a head.
                    modules.add(id(getter(node.module)))
    return [
        node
        for node in (root.subtree() if modules else ())
        if not modules.isdisjoint(map(id, (node.module, *node.wrappers)))
    ]


def _last_layers(node: Node) -> list[Node]:
    """The layer that ends a head, or each head of a list. Earlier layers are hidden ones."""
    if isinstance(node.module, nn.ModuleList | nn.ModuleDict):
        return [layer for child in node.children.values() for layer in _last_layers(child)]
    return list(find_layers(node))[-1:]


def _vocabulary_wide(outside: list[Node], layers: Mapping[Node, Layer]) -> Iterator[Node]:
    """Layers that mirror an embedding, and whose output nothing else could read."""
    tables = {(e.outputs, e.inputs) for e in layers.values() if e.kind == "embedding"}
    read = {(node.parent, layers[node].inputs) for node in outside}
    for node in outside:
        layer = layers[node]
        if (layer.inputs, layer.outputs) in tables and (node.parent, layer.outputs) not in read:
            yield node


def _ends_model(node: Node, layers: Mapping[Node, Layer]) -> bool:
    """Whether a layer is the last, reads an earlier one, and is not one more hidden layer."""
    *earlier, last = layers.values()
    if layers[node] is not last or last in earlier:
        return False
    if all(isinstance(above.module, nn.Sequential) for above in list(node.lineage())[1:]):
        return any(_feeds(layer, last) for layer in earlier[-1:])  # The order is known here.
    hidden = {layer.outputs for layer in earlier}
    hidden.update(layer.inputs for layer in earlier if layer.kind != "embedding")
    return last.outputs not in hidden and any(_feeds(layer, last) for layer in earlier)


def _feeds(layer: Layer, reader: Layer) -> bool:
    if layer.kind != "linear" and reader.kind == "linear" and layer.outputs:
        return reader.inputs % layer.outputs == 0  # Positions may be flattened in between.
    return reader.inputs == layer.outputs
