"""Frozen copies that a model holds beside its own blocks, such as a teacher or an average."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from optim_factory.plan.structure.roles import Structure
from optim_factory.plan.structure.tree import Node, Param, words

_NEVER_A_PART = frozenset({"teacher", "ema"})
_COPY_WORDS = frozenset(
    {"average", "averaged", "avg", "copy", "momentum", "ref", "reference", "shadow", "target"}
)
_LATER_PART = frozenset({"decoder", "top", "up", "upper"})


def find_copies(structure: Structure, is_frozen: Callable[[Param], bool]) -> list[Node]:
    """The outermost modules that are frozen, and that the gradient does not pass through.

    Shapes alone cannot tell a copy from frozen lower blocks. So one without a telling name must
    come after a twin that trains.
    """
    blocks = {block for stack in structure.stacks for block in stack.blocks}
    holders = {above: None for stack in structure.stacks for above in stack.node.lineage()}

    def is_copy(node: Node) -> bool:
        name = {word for above in node.lineage() for word in words(above.key)}
        if not _NEVER_A_PART.isdisjoint(words(node.key)):
            return True
        if not _COPY_WORDS.isdisjoint(name):
            return any(_twins(node, structure.root.subtree()))
        if node not in holders or not _LATER_PART.isdisjoint(name):
            return False
        return any(
            twin.index < node.index
            and words(twin.name) != words(node.name)  # As `stage1` and `stage2` have.
            and not all(map(is_frozen, _params(twin)))
            for twin in _twins(node, holders)
        )

    copies: list[Node] = []
    pending = [structure.root]
    while pending:
        for child in pending.pop(0).children.values():
            if child.children and child not in blocks:
                is_found = _is_all_frozen(child, is_frozen) and is_copy(child)
                (copies if is_found else pending).append(child)
    return copies


def _is_all_frozen(node: Node, is_frozen: Callable[[Param], bool]) -> bool:
    """A weight that it shares with the rest of the model may train."""
    own = [p for p in _params(node) if all(node in site.lineage() for site, _ in p.sites)]
    return bool(own) and all(map(is_frozen, own))


def _twins(node: Node, candidates: Iterable[Node]) -> Iterator[Node]:
    """The other modules of its class and shapes. One around it counts without it."""
    shapes = [param.shape for param in _params(node)]
    for other in candidates:
        if other.class_name == node.class_name and node not in other.lineage():
            outside = (below for below in other.subtree() if node not in below.lineage())
            if shapes == [param.shape for below in outside for param in below.params.values()]:
                yield other


def _params(node: Node) -> Iterator[Param]:
    return (param for below in node.subtree() for param in below.params.values())
