"""How a model's stacks of blocks connect: one after the other, or side by side."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from optim_factory.plan.structure.blocks import Stack
from optim_factory.plan.structure.layers import find_layers
from optim_factory.plan.structure.roles import Structure
from optim_factory.plan.structure.tree import Node, is_named, words

MIDDLE_WORDS = frozenset({"mid", "middle", "bottleneck"})
UP_WORDS = frozenset({"up", "ups"})
OUTPUT_WORDS = frozenset({"final", "post", "out", "output", "unembed"})
_SENSES = frozenset(
    {"vision", "visual", "vit", "image", "img", "video", "audio", "speech", "tower"}
)
_LANGUAGE = frozenset({"language", "llm", "lm"})
_PROJECTORS = frozenset(
    {"aligner", "connector", "merger", "mergers", "projector", "qformer", "resampler"}
)
_PROJECTIONS = frozenset({"proj", "projection", "projector", "adapter"})


def chain(stacks: list[Stack], structure: Structure) -> list[list[Stack]]:
    """Runs of stacks that feed each other. One with embeddings of its own starts a new run."""
    stacks = _middle_before_up(stacks)
    runs = [stacks[:1]] if stacks else []
    for previous, stack in pairwise(stacks):
        branch = _branch(stack, previous)
        if branch and not decodes(stack, previous) and _has_table(branch[-1], stack, structure):
            runs.append([])
        runs[-1].append(stack)
    return runs


def decodes(stack: Stack, previous: Stack) -> bool:
    return any("decoder" in words(node.key) for node in _branch(stack, previous))


@dataclass
class Multimodal:
    """Towers whose outputs a language model reads, most often through a projector."""

    language: Stack
    """The language model's first stack."""
    towers: dict[Node, list[Stack]]
    projectors: set[Node]
    trunk: list[Stack]
    """The stacks that lie in no tower and in no projector."""


def find_multimodal(stacks: list[Stack], structure: Structure) -> Multimodal | None:
    if len(stacks) < 2:
        return None
    blocks = {block for stack in stacks for block in stack.blocks}
    projectors = set(_outermost(structure.root, _PROJECTORS, blocks))
    stacks = [stack for stack in stacks if projectors.isdisjoint(stack.node.lineage())]
    named = [stack for stack in stacks if _own_names(stack, stacks) & _LANGUAGE]
    towers: dict[Node, list[Stack]] = {}
    trunk = []
    for stack in stacks:
        tower_words = _SENSES | {"encoder"} if named and stack not in named else _SENSES
        roots = [node for node in _own_path(stack, stacks) if is_named(node, tower_words)]
        if roots and stack not in named and not any(is_named(n, {"decoder"}) for n in roots):
            towers.setdefault(roots[-1], []).append(stack)
        else:
            trunk.append(stack)
    if not (towers and trunk):
        return None
    language = (named or trunk)[0]
    beside = _beside(language, towers, blocks)
    if _writes_tokens(structure):
        if not (projectors or named) and "decoder" in _own_names(language, stacks):
            return None  # An encoder and a decoder, with nothing in between.
    elif not (projectors or named) or any(map(_projects_text, beside)):
        return None  # Towers whose outputs are compared, as CLIP's are.
    projectors.update(node for node in beside if _projects(node, language))
    return Multimodal(language, towers, projectors, trunk)


def _middle_before_up(stacks: list[Stack]) -> list[Stack]:
    """The stacks in running order, where a U-Net registers its middle after its way up."""

    def place(stack: Stack) -> tuple[int, int]:
        for node in stack.node.lineage():
            if node.parent and is_named(node, MIDDLE_WORDS):
                ups = [n.index for n in node.parent.children.values() if is_named(n, UP_WORDS)]
                if ups and ups[0] < node.index:
                    return ups[0], -1
        return stack.node.index, 0

    return sorted(stacks, key=place)


def _branch(stack: Stack, other: Stack) -> list[Node]:
    """The modules around a stack that are not around the other, from the inside out."""
    shared = set(other.node.lineage())
    return [node for node in stack.node.lineage() if node not in shared]


def _own_path(stack: Stack, stacks: list[Stack]) -> list[Node]:
    """The modules around a stack that are not around all of them."""
    return max((_branch(stack, other) for other in stacks), key=len)


def _own_names(stack: Stack, stacks: list[Stack]) -> set[str]:
    return {word for node in _own_path(stack, stacks) for word in words(node.key)}


def _has_table(node: Node, stack: Stack, structure: Structure) -> bool:
    return node is not stack.node and (
        any(structure.role(param).kind == "embedding" for param in node.params.values())
        or any(_has_table(child, stack, structure) for child in node.children.values())
    )


def _outermost(node: Node, names: frozenset[str], blocks: set[Node]) -> Iterator[Node]:
    for child in node.children.values():
        if is_named(child, names):
            yield child
        elif child not in blocks:
            yield from _outermost(child, names, blocks)


def _beside(language: Stack, towers: dict[Node, list[Stack]], blocks: set[Node]) -> list[Node]:
    """The modules without blocks that lie where the towers and the language model meet."""
    above_language = set(language.node.lineage())
    meetings = (next(n for n in tower.lineage() if n in above_language) for tower in towers)
    holders = {above for block in blocks for above in block.lineage()}
    places = {above for node in meetings for above in node.lineage()}
    return [child for node in places for child in node.children.values() if child not in holders]


def _writes_tokens(structure: Structure) -> bool:
    layers = structure.layers
    tables = {
        (layer.outputs, layer.inputs) for layer in layers.values() if layer.kind == "embedding"
    }
    heads = (layers[head] for head in structure.heads if head in layers)
    return any((head.inputs, head.outputs) in tables for head in heads)


def _projects_text(node: Node) -> bool:
    return is_named(node, {"text", *_LANGUAGE}) and is_named(node, _PROJECTIONS)


def _projects(node: Node, language: Stack) -> bool:
    """Whether a module belongs to a tower by its name, or maps into the language model's width."""
    if is_named(node, OUTPUT_WORDS | {"head", "decoder"}):
        return False
    layers = list(find_layers(node).values())
    if is_named(node, _SENSES) and is_named(
        node, _PROJECTIONS | {"embed", "neck", "norm", "tower"}
    ):
        return "embed" not in words(node.key) or all(each.kind != "conv" for each in layers)
    first = next(iter(find_layers(language.blocks[0]).values()), None)
    if not (first and layers and layers[-1].outputs == first.inputs):
        return False
    is_linear = all(layer.kind == "linear" for layer in layers)
    return is_linear and (layers[0].inputs != first.inputs or is_named(node, _PROJECTIONS))
