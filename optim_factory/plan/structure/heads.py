"""Output heads. A model can declare them; otherwise their place, width or name gives them away."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise

from torch import nn

from optim_factory.plan.structure.layers import TABLE, Layer, adapted, find_layers, is_norm
from optim_factory.plan.structure.networks import Networks
from optim_factory.plan.structure.tree import Node, words

# The methods by which transformers' and timm's models point at their heads.
_GETTERS = ("get_output_embeddings", "get_classifier")
_NAME = re.compile(r"heads?|classifiers?|score|logits|unembed|predict(or)?")
# A block may read a few of its outputs side by side, as in message passing, but not more.
_MOST_CONCATENATED = 4


def find_head_lists(root: Node) -> set[Node]:
    """Lists of heads. They work side by side, and so are no stacks of blocks."""
    return {
        node
        for node in root.subtree()
        if _is_list(node) and (_ends_in_head(node) or _cannot_chain(node))
    }


def find_heads(root: Node, layers: Mapping[Node, Layer], blocks: set[Node]) -> dict[Node, str]:
    """Each head, with the clue that a guess rests on, or "" where the model declares it."""
    inside = {node for block in blocks for node in block.subtree()}
    # A Sequential among Sequentials may as well be the head as a block.
    unsure = (block for block in blocks if isinstance(block.module, nn.Sequential))
    ruled_out = inside.difference(*(block.subtree() for block in unsure))
    outside = [n for n in layers if layers[n].kind in ("linear", "conv") and n not in ruled_out]

    declared = [layer for node in _declared(root) for layer in _last_layers(node) or [node]]
    named = {
        layer: node
        for node in root.subtree()
        if node not in ruled_out and _is_named_head(node)
        for layer in _last_layers(node)
    }
    # Where several clues find one head, the plan shows the later one, which is the stronger.
    heads = dict.fromkeys(_vocabulary_wide(outside, layers), "it mirrors an embedding")
    heads.update(dict.fromkeys(_dead_ends(layers, inside), "no later layer reads its outputs"))
    if outside and _ends_model(outside[-1], layers):
        heads[outside[-1]] = "it is the last layer"
    heads.update(
        dict.fromkeys(_image_writers(outside, layers, inside), "it mirrors the first layer")
    )
    if last := _last_of_any_class(root, layers, inside - blocks):
        heads[last] = "it is the last layer"
    heads.update(dict.fromkeys(named, "by its name"))
    heads.update(dict.fromkeys(declared, ""))
    for layer, holder in named.items():
        if heads[layer] and (_is_pooling(holder) or _leads_to_head(layer, holder, heads, layers)):
            del heads[layer]
    return heads


def _is_list(node: Node) -> bool:
    return isinstance(node.module, nn.ModuleList | nn.ModuleDict)


def _ends_in_head(node: Node) -> bool:
    return any(map(_NAME.fullmatch, words(node.key)[-1:]))


def _is_named_head(node: Node) -> bool:
    return _ends_in_head(node) or any(map(_NAME.fullmatch, words(node.key)[:1]))


def _cannot_chain(node: Node) -> bool:
    return len(node.children) > 1 and all(map(_narrows_for_good, node.children.values()))


def _narrows_for_good(node: Node) -> bool:
    """Whether a module is an MLP whose outputs are too few to feed another like it."""
    chain = list(find_layers(node).values())
    return (
        len(chain) > 1
        and all(layer.kind == "linear" for layer in chain)
        and all(layer.outputs == reader.inputs for layer, reader in pairwise(chain))
        and chain[0].inputs > _MOST_CONCATENATED * chain[-1].outputs
    )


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
    if _is_list(node):
        return [layer for child in node.children.values() for layer in _last_layers(child)]
    holds_matrix = any(len(param.shape) > 1 for param in node.params.values())
    return list(find_layers(node))[-1:] or ([node] if holds_matrix else [])


def _is_pooling(node: Node) -> bool:
    """Whether a so-called head is attention and an MLP that ends at the attention's width."""
    attention = (n.module for n in node.subtree() if isinstance(n.module, nn.MultiheadAttention))
    ends = list(find_layers(node).values())[-1:]
    return any(module.embed_dim == end.outputs < end.inputs for module in attention for end in ends)


def _leads_to_head(
    node: Node, holder: Node, heads: Mapping[Node, str], layers: Mapping[Node, Layer]
) -> bool:
    """Whether a square layer is followed by a head that reads it, as `pre_classifier` is."""
    layer = layers.get(node)
    if layer is None or layer.inputs != layer.outputs or not holder.parent or _is_list(holder):
        return False
    following = next((n for n in holder.parent.children.values() if n.index > holder.index), None)
    if not following or following not in heads or following not in layers:
        return False
    return layer.outputs == layers[following].inputs != layers[following].outputs


def _vocabulary_wide(outside: list[Node], layers: Mapping[Node, Layer]) -> Iterator[Node]:
    """Layers that mirror an embedding, and whose output nothing else could read."""
    tables = {(e.outputs, e.inputs) for e in layers.values() if e.kind == "embedding"}
    read = {(node.parent, layers[node].inputs) for node in outside}
    for node in outside:
        layer = layers[node]
        if (layer.inputs, layer.outputs) in tables and (node.parent, layer.outputs) not in read:
            yield node


def _dead_ends(layers: Mapping[Node, Layer], inside: set[Node]) -> Iterator[Node]:
    """Layers after the first block that narrow to a width that no block or later layer has."""
    first = min((node.index for node in inside), default=None)
    hidden = [layers[node] for node in inside if node in layers]
    in_use = {layer.inputs for layer in hidden} | {layer.outputs for layer in hidden}
    unfinished = set()  # Modules that end in a hidden layer, as attention does after q and k.
    for node in reversed(list(layers)):
        if first is None or node.index < first:
            return
        layer = layers[node]
        if layer.outputs in in_use:
            unfinished.add(node.parent)
        if (
            layer.kind == "linear"
            and layer.inputs > layer.outputs
            and node.parent not in unfinished
        ):
            yield node
        if layer.kind != "embedding":
            in_use.add(layer.inputs)


def _image_writers(
    outside: list[Node], layers: Mapping[Node, Layer], inside: set[Node]
) -> Iterator[Node]:
    """Convolutions after the blocks that narrow to the input's channels, as a U-Net's last does."""
    first = next(iter(layers.values()), None)
    start = min((node.index for node in inside), default=None)
    if first is None or first.kind != "conv" or start is None:
        return
    if all(layers[node].outputs != first.inputs for node in inside if node in layers):
        for node in outside:
            kind, inputs, outputs, _ = layers[node]
            if kind == "conv" and node.index > start and inputs > outputs == first.inputs:
                yield node


def _last_of_any_class(root: Node, layers: Mapping[Node, Layer], inside: set[Node]) -> Node | None:
    """The last matrix, where it is a module of its own and maps a known width to a new one.

    This serves layers that do not say how wide they are, and stages that lack the embedding.
    """
    shapes = [
        (node, param.shape)
        for node in root.subtree()
        if node not in layers or layers[node].kind != "embedding"
        for param in node.params.values()
        if len(param.shape) > 1
    ]
    if len(shapes) < 2:
        return None
    *earlier, (node, shape) = shapes
    name = {*words(node.key), *words(node.class_name), *words(next(iter(node.params)))}
    if node in inside or node.children or node is earlier[-1][0] or len(shape) != 2:
        return None
    if any(map(TABLE.fullmatch, name)) or is_norm(node) or any(map(adapted, node.lineage())):
        return None
    widths = {size for _, each in earlier for size in each}
    if node.key in ("output", "output_layer") and shape[0] > shape[1]:
        return node if inside and shape[1] in widths else None
    is_layer = len(node.params.keys() - {"bias"}) == 1 and node not in layers
    return node if is_layer and (shape[0] in widths) != (shape[1] in widths) else None


def _ends_model(node: Node, layers: Mapping[Node, Layer]) -> bool:
    """Whether a layer is the last, reads an earlier one, and is not one more hidden layer."""
    *earlier, last = layers.values()
    if layers[node] is not last or last in earlier:
        return False
    if all(isinstance(up.module, nn.Sequential | Networks) for up in list(node.lineage())[1:]):
        return any(_feeds(layer, last) for layer in earlier[-1:])  # The order is known here.
    hidden = {layer.outputs for layer in earlier}
    hidden.update(layer.inputs for layer in earlier if layer.kind != "embedding")
    return last.outputs not in hidden and any(_feeds(layer, last) for layer in earlier)


def _feeds(layer: Layer, reader: Layer) -> bool:
    if layer.kind != "linear" and reader.kind == "linear" and layer.outputs:
        return reader.inputs % layer.outputs == 0  # Positions may be flattened in between.
    return reader.inputs == layer.outputs
