"""Mixtures of experts: a set of experts beside a router with one output for each."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from optim_factory.plan.structure.layers import adapted, describe, find_layers, is_container
from optim_factory.plan.structure.tree import Node, Param, words


@dataclass
class Mixtures:
    """The parts of a model's mixtures of experts."""

    routers: dict[Node, str] = field(default_factory=dict)
    """Each router, with the clue that the guess rests on, or "" where it is certain."""
    lists: set[Node] = field(default_factory=set)
    """Containers whose modules work side by side, and so are no stack of blocks."""
    stacks: dict[Param, int | None] = field(default_factory=dict)
    """3-D weights of experts, with the dimension that counts outputs where it is known."""
    counts: dict[Node, int] = field(default_factory=dict)
    """How many experts a module may hold, as stacks of its own or in a child called `experts`."""


def find_mixtures(root: Node) -> Mixtures:
    found = Mixtures()
    for node in root.subtree():
        if count := _count(node):
            found.counts[node] = count
        elif _mentions(node, "router") and node.parent not in found.routers:
            found.routers.setdefault(node, "by its name")
        if _mentions(node, "experts"):
            found.lists.add(node)
            found.stacks.update({s: None for s in _stacks(node) if s not in found.stacks})
        if node.children and not is_container(node):
            _find_router(node, found)
    for stack in found.stacks:
        # transformers says which way round its experts are stored.
        transposed = vars(stack.sites[0][0].module).get("is_transposed")
        if isinstance(transposed, bool):
            found.stacks[stack] = 2 if transposed else 1
    return found


def _find_router(parent: Node, found: Mixtures) -> None:
    """Adds the child of `parent` that scores the experts beside it, if there is one."""
    children = parent.children.values()
    stacks = [stack for node in (parent, *children) for stack in _stacks(node)]
    lists = {c: len(c.children) for c in children if is_container(c) and len(c.children) > 1}
    named = any(_mentions(child, "experts") for child in children)
    if not (stacks or lists or named):
        return
    # A router's (outputs, inputs) are the number of experts and the width that they read.
    fits: dict[tuple[int, int], Node | None] = {
        (stack.shape[0], width): None for stack in stacks for width in stack.shape[1:]
    }
    for experts, count in lists.items():
        first = next(iter(experts.children.values()))
        if not isinstance(experts.module, nn.Sequential) and (size := _size(first, 0)):
            fits[count, size[1]] = experts
    for child in children:
        is_gate = words(child.key) in (("gate",), ("gating",), ("router",))
        is_experts = (
            _mentions(child, "experts") or _stacks(child) or (child in lists and not is_gate)
        )
        size = None if is_experts else _size(child, -1)
        if size is None or not ((named and is_gate) or (size in fits and size[0] != size[1])):
            continue
        is_sure = named or is_gate
        found.routers[child] = "" if is_sure else "it has one output for each expert"
        # Shapes do not prove it: a classifier may have as many classes as there are blocks.
        if is_sure and (scored := fits.get(size)):
            found.lists.add(scored)
        if own := [stack for stack in stacks if stack.shape[0] == size[0]]:
            found.stacks.update(dict.fromkeys(own, _out_dim(own, width=size[1])))


def _count(node: Node) -> int:
    if experts := node.children.get("experts"):
        return _count(experts) or len(experts.children)
    return next((stack.shape[0] for stack in _stacks(node)), 0)


def _out_dim(stacks: list[Param], width: int) -> int | None:
    """The first of an expert's weights reads the router's width, which tells the layout of all."""
    _, rows, columns = stacks[0].shape
    return {(False, True): 1, (True, False): 2}.get((rows == width, columns == width))


def _stacks(node: Node) -> list[Param]:
    """The 3-D weights that a node holds itself, kernels aside."""
    if inner := adapted(node):
        return _stacks(inner)
    stacks = [param for param in node.params.values() if len(param.shape) == 3]
    return stacks if stacks and describe(node) is None else []


def _size(node: Node, position: int) -> tuple[int, int] | None:
    """(outputs, inputs) of the node's own weight, or of its layer at `position`."""
    if layers := list(find_layers(node).values()):
        layer = layers[position]
        return (layer.outputs, layer.inputs) if layer.kind == "linear" else None
    shapes = (param.shape for param in (adapted(node) or node).params.values())
    return next(((shape[0], shape[1]) for shape in shapes if len(shape) == 2), None)


def _mentions(node: Node, word: str) -> bool:
    return word in words(node.key)
