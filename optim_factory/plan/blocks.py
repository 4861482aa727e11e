"""Repeated blocks, found from the containers that hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from optim_factory.plan.layers import is_composite, is_container
from optim_factory.plan.tree import Node


@dataclass(frozen=True, eq=False)
class Stack:
    """Blocks that run one after the other."""

    node: Node
    blocks: list[Node]


def find_stacks(node: Node, parallel: Collection[Node]) -> list[Stack]:
    """The outermost stacks, in order of registration. No container in `parallel` is one."""
    blocks = _blocks(node, parallel)
    stacks = [Stack(node, _open_stages(blocks, parallel))] if blocks else []
    taken = set(blocks)
    for child in node.children.values():
        if child.children and child not in taken:
            stacks += find_stacks(child, parallel)
    return stacks


def find_loose_blocks(root: Node) -> list[Node]:
    """The first composite modules of one class that a module holds as attributes."""
    for node in root.subtree():
        if blocks := _repeated([child for child in node.children.values() if is_composite(child)]):
            return blocks
    return []


def _blocks(node: Node, parallel: Collection[Node]) -> list[Node]:
    if not is_container(node) or node in parallel:
        return []
    children = list(node.children.values())
    composites = [child for child in children if is_composite(child)]
    numbered = all(child.key[-1].isdigit() for child in children)
    if isinstance(node.module, nn.ModuleDict) and not numbered:
        return []  # Named parts, such as {"wte": ..., "h": ..., "ln_f": ...}.
    if not isinstance(node.module, nn.Sequential) or len(children) == 1:
        return composites
    # A Sequential may be a whole model, stem and head included: only what repeats is a block.
    return _repeated(composites)


def _repeated(nodes: list[Node]) -> list[Node]:
    counts = Counter(node.class_name for node in nodes)
    return [node for node in nodes if counts[node.class_name] > 1]


def _open_stages(blocks: list[Node], parallel: Collection[Node]) -> list[Node]:
    """Replaces the stages of a ResNet or a Swin by their blocks. Stages differ; blocks do not."""
    first = _shapes(blocks[0])
    if len(blocks) > 1 and all(_shapes(block) == first for block in blocks[1:]):
        return blocks
    opened: list[Node] = []
    for stage in blocks:
        places = [stage] if is_container(stage) else stage.children.values()
        inner = [place for place in places if _is_uniform(place, parallel)]
        opened += inner[0].children.values() if len(inner) == 1 else [stage]
    return opened


def _is_uniform(node: Node, parallel: Collection[Node]) -> bool:
    """Whether a node holds blocks of one class and nothing else."""
    blocks = _blocks(node, parallel)
    return len(blocks) == len(node.children) and len({block.class_name for block in blocks}) == 1


def _shapes(node: Node) -> list[tuple[int, ...]]:
    return [param.shape for below in node.subtree() for param in below.params.values()]
