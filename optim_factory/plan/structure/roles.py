"""What each parameter is for: by its module first, then by its shape, last by its name."""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from optim_factory.plan.records import MatrixView
from optim_factory.plan.structure.blocks import Stack, find_stacks
from optim_factory.plan.structure.experts import find_mixtures
from optim_factory.plan.structure.heads import find_head_lists, find_heads
from optim_factory.plan.structure.layers import TABLE, adapted, describe, find_layers, is_norm
from optim_factory.plan.structure.networks import find_networks
from optim_factory.plan.structure.tree import Node, Param, Tree, words

_ELEMENTWISE = re.compile(r"bias|biases|scale|gain|gamma|log|decay")
_OUTPUTS_FIRST = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)

TIED = "embedding, tied to the output head"

Kind = Literal["embedding", "head", "other", "matrix"]
_PRECEDENCE: tuple[Kind, ...] = ("embedding", "head", "other", "matrix")


class Role(NamedTuple):
    """What a parameter is for. Only the kind "matrix" has a `matrix` view, and goes to Muon."""

    kind: Kind
    what: str
    guess: str = ""
    """What a guess rests on; empty where the structure is clear."""
    matrix: MatrixView | None = None


class Structure:
    """A model's layers, mixtures of experts, stacks of blocks and heads."""

    def __init__(self, tree: Tree) -> None:
        self.root = tree.root
        self.layers = find_layers(tree.root)
        self.mixtures = find_mixtures(tree.root)
        self.stacks = find_stacks(tree.root, self.mixtures.lists | find_head_lists(tree.root))
        blocks = {block for stack in self.stacks for block in stack.blocks}
        self.heads: dict[Node, str] = {}
        self._possible_heads: set[Node] = set()
        for network in find_networks(tree.root):
            self._add_heads(network, blocks)
        # A head of an unknown class passes for a block where it shares a list with them.
        kept = (Stack(s.node, [b for b in s.blocks if b not in self.heads]) for s in self.stacks)
        self.stacks = [stack for stack in kept if stack.blocks]
        self._of_module = self._module_roles()

    def _add_heads(self, network: Node, blocks: set[Node]) -> None:
        inside = set(network.subtree())
        layers = {node: layer for node, layer in self.layers.items() if node in inside}
        self.heads |= (heads := find_heads(network, layers, blocks & inside))
        last = next(reversed(layers), None)
        if last and not heads and blocks.isdisjoint(last.lineage()):
            self._possible_heads.add(last)

    def role(self, param: Param) -> Role:
        """The role of a parameter. A weight tied to an embedding is an embedding."""
        roles = [self._role_at(param, *owner(*site)) for site in param.sites]
        if len(roles) == 1:
            return roles[0]
        role = min(roles, key=lambda role: _PRECEDENCE.index(role.kind))
        if role.kind == "embedding" and any(other.kind != "embedding" for other in roles):
            return Role("embedding", TIED)
        return role

    def view(self, param: Param) -> tuple[MatrixView, bool]:
        """How to read a parameter as matrices, and whether its layout is known or assumed."""
        node, attribute = owner(*param.sites[0])
        layer = self.layers.get(node) or describe(node)
        if layer and attribute.startswith("weight"):
            return MatrixView(layer.out_dim), True
        if isinstance(node.module, _OUTPUTS_FIRST):
            return MatrixView(), True
        if param in self.mixtures.stacks:
            out_dim = self.mixtures.stacks[param]
            return MatrixView(out_dim or 1, stacked=True), out_dim is not None
        if len(param.shape) == 3 and "kernel_size" not in vars(node.module):
            count, rows, columns = param.shape
            if count != rows * columns:  # Else (width, heads, head width), which is one matrix.
                return MatrixView(1, stacked=True), False
        return MatrixView(), False

    def _role_at(self, param: Param, node: Node, attribute: str) -> Role:
        shape = param.shape
        if len(shape) < 2:
            return Role("other", "vector" if shape else "scalar")
        if node not in self.layers and is_norm(node):
            return Role("other", "norm weight")
        if role := self._of_module.get(node):
            return role
        view, known = self.view(param)
        is_bare = not known and param not in self.mixtures.stacks
        if is_bare and len(shape) > 2 and shape[0] == 1:
            return Role("embedding", "position table or token")
        outputs = shape[view.out_dim]
        if outputs == 1 or math.prod(shape[view.stacked :]) in (0, outputs):
            return Role("other", "single row or column")
        if is_bare and (role := self._by_name(shape, node, attribute)):
            return role
        what = "kernel" if known and len(shape) > 2 else "matrix"
        if view.stacked:
            what = "stack of matrices"
        if view.out_dim > view.stacked:
            what += ", inputs first"
        if node in self._possible_heads:
            return Role("matrix", what, "it is not the output head", view)
        if self._adapts_experts(node):
            return Role("matrix", what, "all experts' adapters count as one matrix", view)
        return Role("matrix", what, "" if known else "outputs come first", view)

    def _adapts_experts(self, node: Node) -> bool:
        """Whether a layer is `experts.lora_A.default`, which holds an adapter for each expert."""
        wrapper = node.parent and node.parent.parent
        return bool(wrapper and wrapper in self.mixtures.counts and adapted(wrapper))

    def _module_roles(self) -> dict[Node | None, Role]:
        """Roles that hold for a whole module, and so for the adapters on it."""
        roles: dict[Node | None, Role] = {}
        for node in self.root.subtree():
            layer, router_clue = self.layers.get(node), self.mixtures.routers.get(node)
            if layer and layer.kind == "embedding":
                roles[node] = Role("embedding", "embedding")
            elif layer and layer.kind == "depthwise":
                roles[node] = Role("other", "depthwise kernel")
            elif node in self.heads and router_clue != "":
                roles[node] = Role("head", "output head", self.heads[node])
            elif router_clue is not None:
                roles[node] = Role("other", "router", router_clue)
            elif node.parent in roles and (layer is None or roles[node.parent].what == "router"):
                roles[node] = roles[node.parent]
        return roles

    def _by_name(self, shape: tuple[int, ...], node: Node, attribute: str) -> Role | None:
        """The role that its name suggests for a tensor in no known layer. None: it is a matrix."""
        name = words(attribute)
        if name == ("weight",):
            name = words(node.key) + words(node.class_name)[-1:]
        if any(map(TABLE.fullmatch, name)):
            return Role("embedding", "table", "by its name")
        if any(map(_ELEMENTWISE.fullmatch, name)):
            return Role("other", "elementwise weight", "by its name")
        sides = shape if "gate" in name else shape[:1]
        if len(shape) == 2 and self.mixtures.counts.get(node) in sides:
            return Role("other", "router or biases", "it has one vector for each expert")
        return Role("other", "router", "by its name") if "router" in name else None


def owner(node: Node, attribute: str) -> tuple[Node, str]:
    """The module that uses a tensor, past parametrize's and ParameterList's containers."""
    if isinstance(node.module, ParametrizationList) and node.parent and node.parent.parent:
        return node.parent.parent, node.key
    if isinstance(node.module, nn.ParameterList | nn.ParameterDict) and node.parent:
        return node.parent, f"{node.key}_{attribute}"
    return node, attribute
