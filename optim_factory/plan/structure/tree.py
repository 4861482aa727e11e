"""The model as a tree without its wrappers, so that names are the same under all of them."""

from __future__ import annotations

import re
import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from optim_factory._compat import WRAPPED_MODULE_KEYS, fsdp1_slices, own_modules, own_parameters

# FSDP2, replicate and parametrize swap a module's class for a subclass with one of these prefixes.
_GENERATED = ("FSDP", "DDP", "Replicate", "Parametrized")


@dataclass(eq=False, slots=True)
class Node:
    """A module at one place in the model. A module used in two places is two nodes."""

    module: nn.Module
    name: str
    key: str
    """The last part of `name`."""
    parent: Node | None = field(repr=False)
    index: int
    """The position in order of registration, parents first."""
    wrappers: tuple[nn.Module, ...] = ()
    params: dict[str, Param] = field(default_factory=dict, repr=False)
    children: dict[str, Node] = field(default_factory=dict, repr=False)
    """Only those with a parameter somewhere beneath them."""

    @property
    def class_name(self) -> str:
        """The name of the module's class, seen through subclasses that torch generates."""
        cls = type(self.module)
        while cls.__name__.removesuffix(cls.__bases__[-1].__name__) in _GENERATED:
            cls = cls.__bases__[-1]
        return cls.__name__

    def lineage(self) -> Iterator[Node]:
        """This node, then its ancestors."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def subtree(self) -> Iterator[Node]:
        """This node, then its descendants, in order of registration."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.children.values()))


@dataclass(eq=False, slots=True)
class Param:
    """One tensor, and every place that holds it."""

    tensor: nn.Parameter = field(repr=False)
    shape: tuple[int, ...]
    """The global shape."""
    names: list[str] = field(default_factory=list)
    sites: list[tuple[Node, str]] = field(default_factory=list, repr=False)
    """The node and the attribute, for each name."""

    @property
    def name(self) -> str:
        return self.names[0]


class Tree:
    """Every module that holds parameters, and every parameter once, in the model's order."""

    def __init__(self, model: nn.Module, without: Container[str] = ()) -> None:
        """`without` names the modules to leave out."""
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"Expected the model itself, a torch.nn.Module, but got {type(model).__name__}: "
                "the config selects parameters by their names and modules."
            )
        self.flattened = {id(each.param): each.shape for each in fsdp1_slices(model)}
        """The true shapes of the parameters that FSDP1 has flattened, by id."""
        self._count, self._without = 0, without
        self._by_id: dict[int, Param] = {}
        self.root = self._visit(model, "", None)
        self.params = list(self._by_id.values())
        # Without this, the tree's cycles would keep replaced weights alive until a collection.
        weakref.finalize(self, _unlink, self.root)

    def _visit(self, module: nn.Module, key: str, parent: Node | None) -> Node:
        shells = _unwrap(module)
        name = _join(parent.name, key) if parent else ""
        node = Node(shells[-1], name, key, parent, self._count, shells[:-1])
        self._count += 1
        for shell in shells:
            for attribute, tensor in own_parameters(shell).items():
                if tensor is not None:
                    self._add(tensor, node, attribute)
        for shell in shells:
            for child_key, child in own_modules(shell).items():
                if (
                    child is None
                    or _wraps(shell, child_key)
                    or _join(name, child_key) in self._without
                ):
                    continue
                if own_modules(child) and any(child is above.module for above in node.lineage()):
                    continue  # A reference back to a parent.
                below = self._visit(child, child_key, node)
                if below.params or below.children:
                    node.children[child_key] = below
        return node

    def _add(self, tensor: nn.Parameter, node: Node, attribute: str) -> None:
        param = self._by_id.get(id(tensor))
        if param is None:
            param = self._by_id[id(tensor)] = Param(
                tensor, self.flattened.get(id(tensor), _shape(tensor))
            )
        param.names.append(_join(node.name, attribute))
        param.sites.append((node, attribute))
        node.params[attribute] = param


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter once, frozen ones too, by canonical name and in the model's order."""
    return {param.name: param.tensor for param in Tree(model).params}


def canonical_name(raw: str) -> str:
    """A name from a checkpoint without the parts that wrappers add.

    DDP's `module` stays: only the model can tell it from an attribute of that name.
    """
    return ".".join(part for part in raw.split(".") if part not in WRAPPED_MODULE_KEYS)


@lru_cache(maxsize=1024)
def words(name: str) -> tuple[str, ...]:
    """The lower-cased words of a snake_case or CamelCase name, without its numbers."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def is_named(node: Node, names: Container[str]) -> bool:
    """Whether one of these words is in a module's own name."""
    return any(word in names for word in words(node.key))


def _wraps(module: nn.Module, key: str) -> bool:
    if key == "module":
        return isinstance(module, DistributedDataParallel | DataParallel)
    return key in WRAPPED_MODULE_KEYS


def wrapped_key(module: nn.Module) -> str | None:
    """The name under which a wrapper holds its module. None for any other module."""
    children = own_modules(module).items()
    return next((key for key, child in children if child is not None and _wraps(module, key)), None)


def _unwrap(module: nn.Module) -> tuple[nn.Module, ...]:
    """The wrappers from the outside in, then the module inside them."""
    key = wrapped_key(module)
    return (module, *_unwrap(module.get_submodule(key))) if key else (module,)


def _shape(tensor: nn.Parameter) -> tuple[int, ...]:
    if is_lazy(tensor):
        return ()
    # DeepSpeed ZeRO-3 empties the tensor and keeps its shape beside it.
    return tuple(getattr(tensor, "ds_shape", None) or tensor.shape)


def _unlink(root: Node) -> None:
    for node in root.subtree():
        node.parent = None
        node.params.clear()


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
