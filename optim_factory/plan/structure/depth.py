"""Each parameter's depth from the top, for `layer_decay`.

The head is at 0, the last block at 1, and the embeddings are one below the first block.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from optim_factory.errors import ConfigError, listed
from optim_factory.plan.structure.blocks import Stack, find_companions, find_loose_blocks
from optim_factory.plan.structure.layers import find_layers
from optim_factory.plan.structure.roles import Structure
from optim_factory.plan.structure.towers import (
    MIDDLE_WORDS,
    OUTPUT_WORDS,
    UP_WORDS,
    chain,
    decodes,
    find_multimodal,
)
from optim_factory.plan.structure.tree import Node, Param, is_named, words

# Names that place a module, since models do not always register modules in running order.
_INPUT_WORDS = frozenset({"emb", "embed", "embedding", "embeddings", "embedder", "stem", "token"})
_FEEDS_BLOCKS = re.compile(r"\b(adaln|altup|caption|in|input|per layer|timestep)\b")
_NEVER_A_PART = frozenset({"teacher", "ema"})
_COPY_WORDS = frozenset(
    {"average", "averaged", "avg", "copy", "momentum", "ref", "reference", "shadow", "target"}
)
_LATER_PART = frozenset({"decoder", "top", "up", "upper"})


class Depths:
    """The depths in one model.

    Attributes:
        guesses: A sentence for each choice that is about the whole model rather than a parameter.
    """

    def __init__(self, structure: Structure, stack_order: Sequence[str] = ()) -> None:
        self._structure = structure
        self.guesses: list[str] = []
        self._companions = find_companions(structure.root)
        if self._companions:
            lists = dict.fromkeys(n.parent for pair in self._companions.items() for n in pair)
            self.guesses.append(f"{listed(n.name for n in lists if n)} run in step")
        stacks = [s for s in structure.stacks if s.blocks[0] not in self._companions]
        self.stacks = stacks or self._loose_stack(is_ordered=bool(stack_order))
        self._of_block: dict[Node, int] = {}
        self._turn: dict[Node, int] = {}
        """Each block's place in the order of running."""
        self._towers: dict[Node, list[Stack]] = {}
        self._projectors: dict[Node, int] = {}
        self._count(_stated_levels(stack_order, self.stacks, structure.root))
        self._nearest = self._nearest_blocks()
        self._around_heads = {above for head in structure.heads for above in head.lineage()}

    def _count(self, stated: list[list[Node]]) -> None:
        """Gives each block its depth: from `stack_order` if that names it, or else by a guess."""
        named = {node for level in stated for node in level}

        def unnamed(stacks: list[Stack]) -> list[Stack]:
            left = (Stack(s.node, [b for b in s.blocks if b not in named]) for s in stacks)
            return [stack for stack in left if stack.blocks]

        model = find_multimodal(self.stacks, self._structure)
        runs = chain(unnamed(model.trunk if model else self.stacks), self._structure)
        self._add_run(stated, top=1)
        for run in runs:
            self._add_run([[block] for stack in run for block in stack.blocks], top=1)
        orders = [_names(run) for run in runs]
        if model:
            between = self._of_block[model.language.blocks[0]] + 1
            self._towers, self._projectors = model.towers, dict.fromkeys(model.projectors, between)
            for tower in model.towers.values():
                for run in chain(unnamed(tower), self._structure):
                    self._add_run([[b] for stack in run for b in stack.blocks], top=between + 1)
                    orders.append(_names([*run, model.language]))
            orders = [order for order in orders if order != model.language.node.name]
        is_plain = len(orders) == 1 and not (stated or model)
        if orders and not (is_plain and all(decodes(b, a) for a, b in pairwise(runs[0]))):
            how = "stack_order leaves out" if stated else "the stacks run as"
            self.guesses.append(f"{how} {', beside '.join(orders)} (see stack_order)")

    def _add_run(self, levels: list[list[Node]], top: int) -> None:
        for depth, level in zip(range(top + len(levels) - 1, 0, -1), levels, strict=False):
            for block in level:
                self._of_block[block], self._turn[block] = depth, len(self._turn)

    def of(self, param: Param) -> tuple[int, str]:
        """The depth, and what a guess rests on. A tied weight takes its lowest place."""
        return max(self._at(param, node, attribute) for node, attribute in param.sites)

    def _at(self, param: Param, node: Node, attribute: str) -> tuple[int, str]:
        is_input = any(n in self._towers or n in self._projectors for n in node.lineage())
        for above in node.lineage():
            if above in self._structure.heads and not is_input:
                return 0, self._structure.heads[above]
            if above in self._companions:
                return self._at(param, self._companions[above], attribute)
            if above in self._of_block:
                return self._of_block[above], ""
            if above in self._projectors:
                return self._projectors[above], ""
        return self._between_blocks(param, node, attribute)

    def _between_blocks(self, param: Param, node: Node, attribute: str) -> tuple[int, str]:
        """A parameter outside the blocks is one below the next block, or one above the last."""
        lineage = list(node.lineage())
        level = next(level for level, above in enumerate(lineage) if above in self._nearest)
        blocks, first, last = self._nearest[lineage[level]]
        branch = lineage[level - 1] if level else None
        name = words(branch.key if branch else attribute)
        position = bisect(blocks, node.index, key=lambda block: block.index)
        following = blocks[position : position + 1] if position else [first]
        is_output = not OUTPUT_WORDS.isdisjoint(name)
        by_name, guess = "its depth, by its name", ""
        if self._is_table(param, branch):
            following = following or [first]
        elif branch in self._around_heads:
            following = []
        elif not _INPUT_WORDS.isdisjoint(name) or (
            not (is_output or following) and _FEEDS_BLOCKS.search(" ".join(name))
        ):
            following, guess = (following, "") if following else ([first], by_name)
        elif is_output:
            following, guess = [], by_name if following else ""
        elif not branch:
            following, guess = [], "it comes after the blocks"
        elif not MIDDLE_WORDS.isdisjoint(name) and (up := _going_up(blocks, branch)):
            following = [up]
        else:
            guess = "its depth, by the order of registration" if len(param.shape) > 1 else ""
            before = blocks[position - 1]
            if position and following and self._turn[following[0]] != self._turn[before] + 1:
                following, last = [], before  # The block that is registered next does not run next.
        return self._of_block[following[0]] + 1 if following else self._of_block[last] - 1, guess

    def _is_table(self, param: Param, branch: Node | None) -> bool:
        """Whether a parameter is an embedding, and no part of a module such as a pooling head."""
        return self._structure.role(param).kind == "embedding" and (
            not branch or all(layer.kind == "embedding" for layer in find_layers(branch).values())
        )

    def _loose_stack(self, *, is_ordered: bool) -> list[Stack]:
        """The blocks of a model with no list of them: repeated attributes, or each hidden layer."""
        structure = self._structure
        blocks = find_loose_blocks(structure.root) or [
            node
            for node, layer in structure.layers.items()
            if layer.kind != "embedding" and node not in structure.heads and node.parent
            if self._companions.keys().isdisjoint(node.lineage())
        ]
        if not (is_ordered or all(node.key.isdigit() for node in blocks)):
            names = listed(node.name for node in blocks)
            self.guesses.append(f"{names} run in the order of registration (see stack_order)")
        return [Stack(structure.root, blocks)] if blocks else []

    def _nearest_blocks(self) -> dict[Node, tuple[list[Node], Node, Node]]:
        """For each module that holds blocks, the blocks that its other parameters lie between.

        Each value is the blocks in order of registration, the first to run and the last to run.
        """
        beneath: dict[Node, list[Node]] = defaultdict(list)
        for block in self._of_block:
            for above in list(block.lineage())[1:]:
                beneath[above].append(block)
                if above in self._towers:
                    break
        return {
            node: (sorted(blocks, key=lambda block: block.index), blocks[0], blocks[-1])
            for node, blocks in beneath.items()
        }


def _stated_levels(patterns: Sequence[str], stacks: list[Stack], root: Node) -> list[list[Node]]:
    """What `stack_order` names, from the input up: each block, and other modules as one level."""
    levels: list[list[Node]] = []
    taken: set[Node] = set()
    blocks = [block for stack in stacks for block in stack.blocks]
    for index, pattern in enumerate(patterns):
        match = re.compile(pattern).match
        found = [[block] for block in blocks if match(block.name)]
        found = found or [list(_modules_between(root, pattern, set(blocks)))]
        fresh = [level for level in found if level and taken.isdisjoint(level)]
        if not fresh:
            problem = "matches only what earlier entries took" if found[0] else "matches no stack"
            names = listed((stack.node.name or stack.blocks[0].name for stack in stacks), 12)
            fix = f"A pattern matches from the start of a name, and the stacks are {names}."
            raise ConfigError(
                problem, fix=fix, key=f"optimizer.stack_order[{index}]", value=pattern
            )
        levels += fresh
        taken.update(*fresh)
    return levels


def _modules_between(node: Node, pattern: str, blocks: set[Node]) -> Iterator[Node]:
    for child in (child for child in node.children.values() if child not in blocks):
        if re.match(pattern, child.name) and blocks.isdisjoint(child.subtree()):
            yield child
        else:
            yield from _modules_between(child, pattern, blocks)


def _going_up(blocks: list[Node], middle: Node) -> Node | None:
    """The first block of a U-Net's second half."""
    for block in blocks:
        if any(n.parent is middle.parent and is_named(n, UP_WORDS) for n in block.lineage()):
            return block
    return None


def _names(run: Iterable[Stack]) -> str:
    return " -> ".join(stack.node.name or stack.blocks[0].name for stack in run)


def find_copies(structure: Structure, is_frozen: Callable[[Param], bool]) -> list[Node]:
    """The outermost frozen copies of other modules, such as a teacher or a weight average.

    Shapes alone cannot tell a copy from frozen lower blocks. So a module whose name does not
    say that it is a copy must be registered after a twin that trains.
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
    """Whether a module's weights are frozen, but for those that it shares with other modules."""
    own = [p for p in _params(node) if all(node in site.lineage() for site, _ in p.sites)]
    return bool(own) and all(map(is_frozen, own))


def _twins(node: Node, candidates: Iterable[Node]) -> Iterator[Node]:
    """The candidates with the class and shapes of `node`, leaving `node` out of its ancestors."""
    shapes = [param.shape for param in _params(node)]
    for other in candidates:
        if other.class_name == node.class_name and node not in other.lineage():
            outside = (below for below in other.subtree() if node not in below.lineage())
            if shapes == [param.shape for below in outside for param in below.params.values()]:
                yield other


def _params(node: Node) -> Iterator[Param]:
    return (param for below in node.subtree() for param in below.params.values())
