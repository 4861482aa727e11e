"""What each parameter is for: by its module first, then by its shape, last by its name."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from optim_factory.plan.blocks import find_stacks
from optim_factory.plan.experts import find_mixtures
from optim_factory.plan.heads import find_heads
from optim_factory.plan.layers import adapted, describe, find_layers
from optim_factory.plan.records import MatrixView
from optim_factory.plan.tree import Node, Param, Tree, words

# A bare tensor named with one of these words is looked up or added, not multiplied by.
_TABLE = re.compile(
    r"\b(emb|embed|embedding|wte|wpe|pe|pos|position|positional|rel|table|cls|token|latent|queries"
    r"|prompt|codebook|codevector)s?\b"
)
_ELEMENTWISE = re.compile(r"\b(bias|biases|scale|gain|gamma|log|decay)\b")

Kind = Literal["embedding", "head", "other", "matrix"]
_PRECEDENCE: tuple[Kind, ...] = ("embedding", "head", "other", "matrix")


@dataclass(frozen=True, slots=True)
class Role:
    """Muon takes the kind "matrix"; AdamW takes the rest."""

    kind: Kind
    what: str
    guess: str = ""
    """What a guess rests on; empty where the structure is clear."""


class Structure:
    """A model's layers, mixtures of experts, stacks of blocks and heads."""

    def __init__(self, tree: Tree) -> None:
        self.root = tree.root
        self.layers = find_layers(tree.root)
        self.mixtures = find_mixtures(tree.root)
        self.stacks = find_stacks(tree.root, self.mixtures.lists)
        self.heads = find_heads(tree.root, self.layers, self.stacks)

    def role(self, param: Param) -> Role:
        """The role of a parameter. A weight tied to an embedding is an embedding."""
        roles = [self._role_at(param, *_owner(*site)) for site in param.sites]
        role = min(roles, key=lambda role: _PRECEDENCE.index(role.kind))
        if role.kind == "embedding" and any(other.kind != "embedding" for other in roles):
            return Role("embedding", "embedding, tied to the output head")
        return role

    def view(self, param: Param) -> tuple[MatrixView, bool]:
        """How to read a parameter as matrices, and whether its layout is known or assumed."""
        node, attribute = _owner(*param.sites[0])
        layer = describe(node)
        if layer and attribute.startswith("weight"):
            return MatrixView(layer.out_dim), True
        if isinstance(
            node.module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase | nn.Bilinear
        ):
            return MatrixView(), True
        if len(param.shape) == 3:
            out_dim = self.mixtures.stacks.get(param)
            return MatrixView(out_dim or 1, stacked=True), out_dim is not None
        return MatrixView(), False

    def _role_at(self, param: Param, node: Node, attribute: str) -> Role:
        shape = param.shape
        if len(shape) < 2:
            return Role("other", "vector" if shape else "scalar")
        if role := self._inherited(node):
            return role
        view, known = self.view(param)
        is_bare = not known and param not in self.mixtures.stacks
        if is_bare and (role := self._bare_role(shape, node, attribute)):
            return role
        matrix = shape[1:] if view.stacked else shape
        if math.prod(matrix) in (0, shape[view.out_dim]) or shape[view.out_dim] == 1:
            return Role("other", "single row or column")
        what = "stack of matrices" if view.stacked else "kernel" if len(shape) > 2 else "matrix"
        if known:
            return Role("matrix", what + (", inputs first" if view.out_dim > view.stacked else ""))
        return Role("matrix", what, "outputs come first")

    def _inherited(self, node: Node) -> Role | None:
        """The role of a whole module, which adapters on that module share."""
        for above in node.lineage():
            layer = self.layers.get(above) if above is node or adapted(above) else None
            if layer and layer.kind == "embedding":
                return Role("embedding", "embedding")
            if layer and layer.kind == "depthwise":
                return Role("other", "depthwise kernel")
            unsure = self.mixtures.routers.get(above)
            if above in self.heads and unsure is not False:
                return Role("head", "output head", self.heads[above])
            if unsure is not None:
                return Role(
                    "other", "router", "it has one output for each expert" if unsure else ""
                )
        return None

    def _bare_role(self, shape: tuple[int, ...], node: Node, attribute: str) -> Role | None:
        """The role of a tensor that no known layer holds, unless it passes for a matrix."""
        name = words(attribute)
        if name == ("weight",):
            name = words(node.key) + words(node.class_name)[-1:]
        if "norm" in words(node.class_name)[-2:]:
            return Role("other", "norm weight")
        if len(shape) > 2 and shape[0] == 1:
            return Role("embedding", "position table or token")
        if _ELEMENTWISE.search(" ".join(name)):
            return Role("other", "elementwise weight", "by its name")
        if _TABLE.search(" ".join(name)):
            return Role("embedding", "table", "by its name")
        sides = shape if "gate" in name else shape[:1]
        if len(shape) == 2 and self.mixtures.counts.get(node) in sides:
            return Role("other", "router or biases", "it has one vector for each expert")
        return Role("other", "router", "by its name") if "router" in name else None


def _owner(node: Node, attribute: str) -> tuple[Node, str]:
    """The module that uses a tensor, past parametrize's and ParameterList's containers."""
    if isinstance(node.module, ParametrizationList) and node.parent and node.parent.parent:
        return node.parent.parent, node.key
    if isinstance(node.module, nn.ParameterList | nn.ParameterDict) and node.parent:
        return node.parent, f"{node.key}_{attribute}"
    return node, attribute
