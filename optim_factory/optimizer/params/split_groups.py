"""The pieces into which a plan splits one group: their names, and keeping their rates together."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from optim_factory._compat import monitors_group_names
from optim_factory.errors import warn
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.timeline import Timeline


def name_pieces(groups: Sequence[Group], options: Options, timeline: Timeline) -> None:
    """Where names must differ, the first keeps its own and the others grow: `base/no_decay`."""
    if not (options.unique_group_names or monitors_group_names()):
        return
    taken = {group.get("name") for group in groups}
    first: dict[str, Group] = {}
    for group in (group for group in groups if "name" in group):
        if (model := first.setdefault(group["name"], group)) is not group:
            stem = "/".join([str(group["name"]), *_differences(group, model, timeline)])
            names = itertools.chain([stem], (f"{stem}/{n}" for n in itertools.count(2)))
            group["name"] = next(name for name in names if name not in taken)
            taken.add(group["name"])


def _differences(group: Group, first: Group, timeline: Timeline) -> list[str]:
    words = []
    if group.get("algorithm") != first.get("algorithm"):
        words.append(str(group.get("algorithm")))
    if first.get("weight_decay") and group.get("weight_decay") == 0:
        words.append("no_decay")
    depths = [plan.depth for plan in timeline.plans_of(group) if plan.depth is not None]
    return [*words, f"depth{depths[0]}"] if depths else words


class AddedPieces:
    """Callbacks add one group and then edit `param_groups[-1]["lr"]`: pieces of one rate follow.

    A group is known by its first parameter, since Lightning replaces the dicts when it resumes.
    """

    def __init__(self) -> None:
        self._calls: dict[int, int] = {}
        """For each piece, a number that the pieces of one call share."""
        self._rates: dict[int | None, float] = {}
        """Those that were last seen."""

    def link(self, groups: Sequence[Group], pieces: Sequence[Group]) -> None:
        self._calls |= dict.fromkeys((id(g["params"][0]) for g in pieces), self._unused_number())
        self._note(groups)

    def _unused_number(self) -> int:
        return next(reversed(self._calls.values()), 0) + 1

    def call_of(self, group: Group) -> int | None:
        return self._calls.get(id(group["params"][0])) if group["params"] else None

    def restore(self, groups: Sequence[Group], calls: Sequence[int | None]) -> None:
        """After a load. A checkpoint that links nothing leaves the links as they are."""
        if any(calls):
            pairs = sorted(zip(calls, map(_key, groups), strict=True), key=lambda p: p[0] or 0)
            self._calls = {key: call for call, key in pairs if call and key}
        self._note(groups)

    def follow(self, groups: Sequence[Group]) -> None:
        if not self._calls:
            return
        known = [group for group in groups if _key(group) in self._rates and _is_float(group)]
        by_call = defaultdict(list)
        for group in known:
            by_call[self.call_of(group)].append(group)
        for *others, last in (pieces for call, pieces in by_call.items() if call):
            if self._was_singled_out(last, known):
                for piece in others:
                    self._follow(piece, last, known[0])
        self._note(groups)

    def _was_singled_out(self, last: Group, groups: Sequence[Group]) -> bool:
        """Not if a schedule moved it, or an edit of all groups of its kind."""
        has_moved = last["lr"] != self._rates[_key(last)]
        return has_moved and not any(self._moved_alike(g, last) for g in groups if g is not last)

    def _moved_alike(self, a: Group, b: Group) -> bool:
        was_a, was_b = self._rates[_key(a)], self._rates[_key(b)]
        is_set_alike = a["lr"] == b["lr"] and was_a != a["lr"] and was_b != b["lr"]
        return is_set_alike or bool(
            was_a and was_b and math.isclose(a["lr"] * was_b, b["lr"] * was_a)
        )

    def _follow(self, piece: Group, last: Group, first: Group) -> None:
        was = self._rates[_key(piece)]
        is_untouched = piece["lr"] == was or self._moved_alike(piece, first)
        if is_untouched and was == self._rates[_key(last)]:
            piece["lr"] = last["lr"]
        elif is_untouched or was == self._rates[_key(last)]:
            warn(
                "add_param_group split a group into pieces, and the last one's rate has moved "
                "apart from the others'. If that is not meant, set the rate of every group that "
                "it appended."
            )

    def _note(self, groups: Sequence[Group]) -> None:
        """Reading a tensor's value might wait for the device, so those are left alone."""
        self._rates |= {_key(g): g["lr"] for g in groups if _is_float(g)}


def _is_float(group: Group) -> bool:
    return isinstance(group["lr"], int | float)


def _key(group: Group) -> int | None:
    return id(group["params"][0]) if group["params"] else None
