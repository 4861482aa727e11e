"""Repeated blocks, found from the containers that hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from optim_factory._compat import own_modules
from optim_factory.plan.structure.layers import is_composite, is_container
from optim_factory.plan.structure.tree import Node, words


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
        callables = (c for c in node.children.values() if not isinstance(c.module, nn.ModuleList))
        if blocks := _repeated(list(filter(is_composite, callables))):
            return blocks
    return []


def find_companions(root: Node) -> dict[Node, Node]:
    """Maps each part of a block to the block's first part, where the parts lie in separate lists.

    XLM has one list of attentions, one of MLPs and two of norms. A list of norms shows such a
    layout, as norms never run one straight after the other.
    """
    companions: dict[Node, Node] = {}
    for node in root.subtree():
        lists = [c for c in node.children.values() if isinstance(c.module, nn.ModuleList)]
        lists = [c for c in lists if len(c.children) > 1 and "decoder" not in words(c.key)]
        if len(lists) < 2:
            continue
        norms = [c for c in lists if not any(len(shape) > 1 for shape in _shapes(c))]
        for length in {len(each.children) for each in norms}:
            together = [each for each in lists if len(each.children) == length]
            first, *others = sorted(together, key=norms.__contains__)
            for other in others:
                parts = zip(other.children.values(), first.children.values(), strict=True)
                companions.update(parts)
    return companions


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
    """Replaces the stages of a ResNet or a Swin by their blocks.

    A stage differs from the others in its shapes, or is a plain list of equal modules.
    """
    is_list = is_container(blocks[0]) and _are_alike(list(blocks[0].children.values()))
    if _are_alike(blocks) and not is_list:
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


def _are_alike(nodes: list[Node]) -> bool:
    first = _shapes(nodes[0]) if len(nodes) > 1 else None
    return first is not None and all(_shapes(node) == first for node in nodes[1:])


def _shapes(node: Node) -> list[tuple[int, ...]]:
    return [param.shape for below in node.subtree() for param in below.params.values()]


def lacks_blocks(model: nn.Module) -> bool:
    """Whether numbered blocks were taken out, as is done to make a pipeline stage."""
    for module in model.modules():
        children = own_modules(module)
        if isinstance(module, nn.ModuleList) and None in children.values():
            return True
        is_numbered = children and all(map(str.isdecimal, children))
        if is_numbered and not isinstance(module, nn.Sequential) and "0" not in children:
            return True
    return False
