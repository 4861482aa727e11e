"""Several modules and parameters under one optimizer, such as an actor, a critic and a scalar."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

from torch import Tensor, nn

from optim_factory._compat import own_modules, own_parameters
from optim_factory.errors import ConfigError
from optim_factory.plan.structure.tree import Node

Model: TypeAlias = "nn.Module | Tensor | Mapping[str, Model] | Sequence[Model]"


class Networks(nn.Module):
    """Holds networks that do not feed each other, so each has its own output head and depths."""

    def __init__(self, parts: Mapping[str, nn.Module | Tensor]) -> None:
        super().__init__()
        for name, part in parts.items():
            # torch's own methods would refuse names such as `train`, and plain tensors.
            table = own_modules(self) if isinstance(part, nn.Module) else own_parameters(self)
            cast(Any, table)[name] = part


def as_module(model: Model) -> nn.Module:
    """A module as it is, or else one whose names start with the dict's keys or list's positions."""
    if isinstance(model, nn.Module):
        return model
    parts = list(_parts([model] if isinstance(model, Tensor) else model, ()))
    places: dict[int, str] = {}
    names = Counter(name for name, part in parts if isinstance(part, nn.Module))
    for name, part in parts:
        named = [(name, part)] if isinstance(part, Tensor) else part.named_parameters(name)
        for place, param in named:
            names[place] += 1
            if param.requires_grad and places.setdefault(id(param), place) != place:
                raise ConfigError(
                    f"one parameter is given twice, as {places[id(param)]} and as {place}",
                    fix="Give it once. If two networks share it on purpose, pass them in one "
                    "nn.ModuleDict, which makes it a tied weight.",
                    source="model",
                )
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"Two parts of the model have one name, {repeated[0]}. Rename one.")
    return Networks(dict(parts))


def find_networks(root: Node) -> list[Node]:
    """The modules that were given in a dict or a list, or else the model alone."""
    return list(root.children.values()) if isinstance(root.module, Networks) else [root]


def _parts(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, nn.Module | Tensor]]:
    name = ".".join(path)
    if isinstance(value, Tensor) and not value.is_leaf:
        raise TypeError(
            f"The model's part {name} was computed from other tensors, so it gets no gradient of "
            "its own. Make it an nn.Parameter on its device, and do not move or cast it afterwards."
        )
    if isinstance(value, Tensor) and not (value.requires_grad or isinstance(value, nn.Parameter)):
        raise TypeError(
            f"The model's part {name} is a tensor that needs no gradient, so it would never train. "
            "Make it an nn.Parameter."
        )
    if isinstance(value, nn.Module | Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(item, (*path, str(key)))
    else:
        raise TypeError(
            "Expected the model itself, a parameter, or a dict or a list of modules and "
            f"parameters, but got {type(value).__name__}{f' at {name}' if name else ''}. "
            "Pass modules in place of their parameters(), and put the settings of parameter "
            "groups in the config's lr_groups."
        )
