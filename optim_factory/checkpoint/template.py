"""Fits the `state_dict()` that DCP loads into to the checkpoint that it is about to read.

DCP reads exactly the keys that it is given, and raises on one that the checkpoint lacks. So it
could not load a checkpoint with other groups, another routing or fewer parameters. It tells an
optimizer nothing, but its planner walks the dict first, with the checkpoint's metadata at hand.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_factory.call_stack import planned_dcp_load
from optim_factory.optimizer.params.table import Group

_ALL_GROUPS = "all_saved_groups"


class _FirstGroup(dict[str, Any]):
    """A group that notices DCP's walk. It is saved and copied as an ordinary mapping."""

    _is_fitted = False
    optional: Collection[int] = ()
    can_regroup = False

    def items(self) -> Any:
        if not self._is_fitted and (loading := planned_dcp_load()):
            self._is_fitted = True
            root, stored = loading
            for prefix, packed in list(_holders(root, self, "")):
                _fit(packed, _below(stored, prefix), self)
        return super().items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter(super().items())


class _AllGroups(dict[str, Any]):
    """Carries the saved groups past `set_optimizer_state_dict`, which keeps one for each live one.

    It is empty, so it adds no key for DCP to look for.
    """

    groups: tuple[Group, ...] = ()


def as_template(
    packed: dict[str, Any], optional: Collection[int], can_regroup: bool
) -> dict[str, Any]:
    """`optional` are the groups whose parameters may have no state in the checkpoint."""
    if groups := packed["param_groups"]:
        groups[0] = first = _FirstGroup(groups[0])
        first.optional, first.can_regroup = optional, can_regroup
    return packed


def unpack_groups(groups: list[Group]) -> tuple[list[Group], Sequence[Group]]:
    """The groups as given, and all that were saved if DCP loaded them into a template."""
    carriers = (group.get(_ALL_GROUPS) for group in groups)
    saved = next((each.groups for each in carriers if isinstance(each, _AllGroups)), ())
    return list(map(_without_carrier, groups)), list(map(_without_carrier, saved))


def _without_carrier(group: Group) -> Group:
    return {key: group[key] for key in group if key != _ALL_GROUPS}


def _holders(node: Any, group: Group, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The optimizer checkpoints that hold this group, each with the start of its keys."""
    if isinstance(node, dict) and isinstance(groups := node.get("param_groups"), list):
        if "state" in node and any(each is group for each in groups):
            yield prefix, node
    elif isinstance(node, dict | list):
        for key, child in dict.items(node) if isinstance(node, dict) else enumerate(node):
            yield from _holders(child, group, f"{prefix}{key}.")


def _below(stored: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        key.removeprefix(prefix): item for key, item in stored.items() if key.startswith(prefix)
    }


def _fit(packed: dict[str, Any], stored: Mapping[str, Any], first: _FirstGroup) -> None:
    """Changes nothing where the checkpoint is another run's. DCP then names what it misses."""
    groups, states = packed["param_groups"], packed["state"]
    by_group = _by_owner(_below(stored, "param_groups."), str.isdigit)
    by_param = _by_owner(_below(stored, "state."), set(map(str, states)).__contains__)
    start = next(index for index, group in enumerate(groups) if group is first)
    optional = {key for index in first.optional for key in groups[start + index]["params"]}
    lacks_state = any(str(key) not in by_param for key in states.keys() - optional)
    if lacks_state or not by_group or (len(by_group) != len(groups) and not first.can_regroup):
        return

    groups[:] = [*groups, *({} for _ in by_group)][: len(by_group)]
    carrier = _AllGroups()
    carrier.groups = tuple(groups)
    for index, group in enumerate(groups):
        _fit_keys(group, by_group[str(index)])
        group[_ALL_GROUPS] = carrier
    for key, state in states.items():
        if isinstance(state, dict):
            states[key] = dict(state)  # It may be the optimizer's own.
            _fit_keys(states[key], by_param[str(key)], by_position=isinstance(key, int))


def _by_owner(stored: Mapping[str, Any], owns: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
    """Splits each path after its longest start that is an owner: names hold dots too."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, item in stored.items():
        owner = path
        while owner and not owns(owner):
            owner = owner.rpartition(".")[0]
        if owner:
            found[owner][path[len(owner) + 1 :]] = item
    return found


def _fit_keys(wanted: dict[str, Any], stored: Mapping[str, Any], by_position: bool = False) -> None:
    """Gives `wanted` exactly the stored keys, each with something for DCP to load into.

    Under other groups, a position may stand for another parameter, with another shape and dtype.
    """
    tensors = [value for value in wanted.values() if isinstance(value, Tensor)]
    for key in wanted.keys() - {path.partition(".")[0] for path in stored}:
        del wanted[key]
    for key, item in stored.items():
        size, target = getattr(item, "size", None), wanted.get(key)
        if size is None and "." not in key:
            wanted.setdefault(key, None)
        if size is None or "." in key:
            continue
        dtype = item.properties.dtype
        # DCP would cast, and the checkpoint may have another precision or state_dtype.
        is_alike = isinstance(target, Tensor) and target.dtype == dtype
        if is_alike and (not by_position or wanted[key].shape == size):
            continue
        model = next((tensor for tensor in tensors if tensor.shape == size), None)
        if model is None:
            wanted[key] = torch.zeros(size, dtype=dtype)
        else:  # Sharded as that one is.
            wanted[key] = torch.zeros_like(model, dtype=dtype)
