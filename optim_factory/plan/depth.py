"""Each parameter's depth from the top, for `layer_decay`.

The head is at 0, the last block at 1, and the embeddings are one below the first block.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from itertools import pairwise

from optim_factory.plan.blocks import Stack, find_companions, find_loose_blocks
from optim_factory.plan.layers import find_layers
from optim_factory.plan.roles import Structure
from optim_factory.plan.tree import Node, Param, words

# Models do not always register these in the order in which they run them.
_INPUT_WORDS = frozenset({"emb", "embed", "embedding", "embeddings", "embedder", "stem", "token"})
_OUTPUT_WORDS = frozenset({"final", "post", "out", "output"})


class Depths:
    """The depths in one model."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._guess = ""
        self._companions = find_companions(structure.root)
        stacks = [s for s in structure.stacks if s.blocks[0] not in self._companions]
        self.stacks = stacks or self._loose_stack()
        self._of_block: dict[Node, int] = {}
        for tower in self._towers():
            blocks = [block for stack in tower for block in stack.blocks]
            self._of_block.update(zip(blocks, range(len(blocks), 0, -1), strict=True))
        self._nearest = self._nearest_blocks()
        self._around_heads = {above for head in structure.heads for above in head.lineage()}

    def of(self, param: Param) -> tuple[int, str]:
        """The depth, and what a guess rests on. A tied weight takes its lowest place."""
        return max(self._at(param, node, attribute) for node, attribute in param.sites)

    def _at(self, param: Param, node: Node, attribute: str) -> tuple[int, str]:
        for above in node.lineage():
            if above in self._structure.heads:
                return 0, self._structure.heads[above]
            if above in self._companions:
                depth, _ = self._at(param, self._companions[above], attribute)
                return depth, "lists of one length run in step"
            if above in self._of_block:
                return self._of_block[above], self._guess
        depth, guess = self._between_blocks(param, node, attribute)
        return depth, guess or self._guess

    def _between_blocks(self, param: Param, node: Node, attribute: str) -> tuple[int, str]:
        """One below the block that follows, or one above the last."""
        lineage = list(node.lineage())
        level = next(level for level, above in enumerate(lineage) if above in self._nearest)
        blocks = self._nearest[lineage[level]]
        branch = lineage[level - 1] if level else None
        name = words(branch.key if branch else attribute)
        position = bisect(blocks, node.index, key=lambda block: block.index)
        following = blocks[position : position + 1]
        by_name, guess = "its depth, by its name", ""
        if self._is_table(param, branch):
            following = following or blocks[:1]
        elif branch in self._around_heads:
            following = []
        elif not _INPUT_WORDS.isdisjoint(name):
            following, guess = (following, "") if following else (blocks[:1], by_name)
        elif not _OUTPUT_WORDS.isdisjoint(name):
            following, guess = [], by_name if following else ""
        elif not branch:
            following, guess = [], "it comes after the blocks"
        elif len(param.shape) > 1:
            guess = "its depth, by the order of registration"
        depth = self._of_block[following[0]] + 1 if following else self._of_block[blocks[-1]] - 1
        return depth, guess

    def _is_table(self, param: Param, branch: Node | None) -> bool:
        """Whether a parameter is an embedding, and no part of a module such as a pooling head."""
        return self._structure.role(param).kind == "embedding" and (
            not branch or all(layer.kind == "embedding" for layer in find_layers(branch).values())
        )

    def _loose_stack(self) -> list[Stack]:
        """Without a container of blocks: repeated attributes, or else each hidden layer."""
        structure = self._structure
        blocks = find_loose_blocks(structure.root) or [
            node
            for node, layer in structure.layers.items()
            if layer.kind != "embedding" and node not in structure.heads and node.parent
            if self._companions.keys().isdisjoint(node.lineage())
        ]
        if not all(node.key.isdigit() for node in blocks):
            self._guess = "layers run in the order of registration"
        return [Stack(structure.root, blocks)] if blocks else []

    def _towers(self) -> list[list[Stack]]:
        """Stacks that feed each other. One with embeddings of its own starts a new tower."""
        towers = [self.stacks[:1]]
        for previous, stack in pairwise(self.stacks):
            shared = set(previous.node.lineage())
            branch = [node for node in stack.node.lineage() if node not in shared]
            if any("decoder" in words(node.key) for node in branch):
                towers[-1].append(stack)
                continue
            self._guess = "how the stacks of blocks connect"
            if branch and self._has_embedding(branch[-1], stack):
                towers.append([])
            towers[-1].append(stack)
        return towers

    def _has_embedding(self, node: Node, stack: Stack) -> bool:
        return node is not stack.node and (
            any(self._structure.role(param).kind == "embedding" for param in node.params.values())
            or any(self._has_embedding(child, stack) for child in node.children.values())
        )

    def _nearest_blocks(self) -> dict[Node, list[Node]]:
        """For each module above blocks, the blocks that its other parameters are placed among."""
        beneath: dict[Node, list[Node]] = defaultdict(list)
        for block in self._of_block:
            for above in list(block.lineage())[1:]:
                beneath[above].append(block)
        return {node: sorted(blocks, key=lambda b: b.index) for node, blocks in beneath.items()}
