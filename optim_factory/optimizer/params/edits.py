"""Edits of one parameter group that are meant for other groups or other keys too."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from optim_factory.errors import warn
from optim_factory.optimizer.params.table import Group


def cycled_keys(group: Group) -> tuple[str, ...]:
    """What `OneCycleLR` and `CyclicLR` move beside `lr`. They leave their bounds in the group."""
    return ("betas", "momentum") if "max_momentum" in group else ()


class GroupEdits:
    """Completes two kinds of edit.

    Lightning's callbacks add one group and then edit `param_groups[-1]["lr"]`. Where the plan split
    that group, the others that had the same learning rate follow. torch's cyclic schedulers write
    only `betas`, so a matrix rule's `momentum` follows that.

    A group is known by its first parameter, since Lightning replaces the dicts when it resumes.
    """

    def __init__(self) -> None:
        self._calls: dict[int, int] = {}
        """For each group, a number that the groups of one `add_param_group` call share."""
        self._lrs: dict[int | None, float] = {}
        self._betas: dict[int, object] = {}
        """By group index. Each write makes a new tuple, so its identity shows a write."""

    def link(self, groups: Sequence[Group], added: Sequence[Group]) -> None:
        number = next(reversed(self._calls.values()), 0) + 1
        self._calls |= dict.fromkeys((id(group["params"][0]) for group in added), number)
        self._note_lrs(groups)

    def call_of(self, group: Group) -> int | None:
        return self._calls.get(id(group["params"][0])) if group["params"] else None

    def restore(self, groups: Sequence[Group], calls: Sequence[int | None]) -> None:
        """After a load: restores the links between split groups, if the checkpoint has any."""
        if any(calls):
            pairs = sorted(zip(calls, map(_key, groups), strict=True), key=lambda p: p[0] or 0)
            self._calls = {key: call for call, key in pairs if call and key}
        self._note_lrs(groups)
        self._betas = {index: group.get("betas") for index, group in enumerate(groups)}

    def follow(self, groups: Sequence[Group], algorithm: str) -> None:
        if self._calls:
            self._follow_lrs(groups)
        for index, group in enumerate(groups):
            is_written = cycled_keys(group) and group.get("betas") is not self._betas.get(index)
            if is_written and group.get("algorithm") == algorithm:
                self._betas[index] = group["betas"]
                group["momentum"] = group["betas"][0]

    def _follow_lrs(self, groups: Sequence[Group]) -> None:
        known = [group for group in groups if _key(group) in self._lrs and _has_float_lr(group)]
        by_call = defaultdict(list)
        for group in known:
            by_call[self.call_of(group)].append(group)
        for *others, last in (added for call, added in by_call.items() if call):
            if self._was_singled_out(last, known):
                for group in others:
                    self._follow_lr(group, last, known[0])
        self._note_lrs(groups)

    def _was_singled_out(self, last: Group, groups: Sequence[Group]) -> bool:
        """False where a scheduler, or an edit of all groups, has moved its learning rate."""
        has_moved = last["lr"] != self._lrs[_key(last)]
        return has_moved and not any(self._moved_alike(g, last) for g in groups if g is not last)

    def _moved_alike(self, a: Group, b: Group) -> bool:
        was_a, was_b = self._lrs[_key(a)], self._lrs[_key(b)]
        is_set_alike = a["lr"] == b["lr"] and was_a != a["lr"] and was_b != b["lr"]
        return is_set_alike or bool(
            was_a and was_b and math.isclose(a["lr"] * was_b, b["lr"] * was_a)
        )

    def _follow_lr(self, group: Group, last: Group, first: Group) -> None:
        was = self._lrs[_key(group)]
        is_untouched = group["lr"] == was or self._moved_alike(group, first)
        if is_untouched and was == self._lrs[_key(last)]:
            group["lr"] = last["lr"]
        elif is_untouched or was == self._lrs[_key(last)]:
            warn(
                "add_param_group split a group into several, and the last one's learning rate has "
                "moved apart from the others'. If that is not meant, set the learning rate of "
                "every group that it appended."
            )

    def _note_lrs(self, groups: Sequence[Group]) -> None:
        """Reading a tensor's value might wait for the device, so those are left alone."""
        self._lrs |= {_key(group): group["lr"] for group in groups if _has_float_lr(group)}


def _has_float_lr(group: Group) -> bool:
    return isinstance(group["lr"], int | float)


def _key(group: Group) -> int | None:
    return id(group["params"][0]) if group["params"] else None
