"""The pieces into which a plan splits one group: their names, and keeping their rates together."""

from __future__ import annotations

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence

from optim_factory.engine.table import Group
from optim_factory.engine.timeline import Timeline


def name_uniquely(groups: Sequence[Group], timeline: Timeline) -> None:
    """The first group of a name keeps it. Each other adds what sets it apart: `base/no_decay`."""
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
    """Callbacks add one group and then edit `param_groups[-1]["lr"]`: all its pieces follow.

    A group is known by its first parameter, since Lightning replaces the dicts when it resumes.
    """

    def __init__(self) -> None:
        self._calls: dict[int, int] = {}
        """For each piece, a number that the pieces of one call share."""
        self._rates: dict[int | None, float] = {}
        """Those that were last seen."""

    def link(self, groups: Sequence[Group], pieces: Sequence[Group]) -> None:
        self._calls |= dict.fromkeys((id(g["params"][0]) for g in pieces), self._unused_number())
        self._note([groups[0], *pieces])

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
        by_call = defaultdict(list)
        for group in groups:
            if (call := self.call_of(group)) and _key(group) in self._rates:
                by_call[call].append(group)
        for *others, last in by_call.values():
            for piece in others if self._has_moved(last) else ():
                self._follow(piece, last, groups[0])
        self._note(groups)

    def _follow(self, piece: Group, last: Group, first: Group) -> None:
        if not isinstance(piece["lr"], int | float):
            return
        was, last_was = self._rates[_key(piece)], self._rates[_key(last)]
        if not self._has_moved(piece) and (last_was or was == last_was):
            piece["lr"] = last["lr"] if was == last_was else last["lr"] * was / last_was
        elif was == last_was and piece["lr"] != last["lr"]:
            first_was = self._rates.get(_key(first))
            # A scheduler has moved all groups by one factor, and then the last one was edited.
            if first_was and math.isclose(piece["lr"] * first_was, was * float(first["lr"])):
                piece["lr"] = last["lr"]
            else:
                warnings.warn(
                    "add_param_group split a group into pieces, whose rates now differ. If that "
                    "is not meant, set the rate of every group that it appended.",
                    stacklevel=2,
                )

    def _has_moved(self, group: Group) -> bool:
        return isinstance(group["lr"], int | float) and group["lr"] != self._rates[_key(group)]

    def _note(self, groups: Sequence[Group]) -> None:
        """Reading a tensor's value might wait for the device, so those are left alone."""
        self._rates |= {_key(g): g["lr"] for g in groups if isinstance(g["lr"], int | float)}


def _key(group: Group) -> int | None:
    return id(group["params"][0]) if group["params"] else None
