"""Keeps a checkpoint's routing and groups where the plan now has others.

A release may correct a guess about a model. A run that began before goes on as it began.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from optim_factory.checkpoint.format import Live, Saved
from optim_factory.checkpoint.names import in_given_order
from optim_factory.errors import listed, warn
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import Group
from optim_factory.plan import MatrixView

_VIEW = re.compile(r"out_dim=(\d+) stacked=(\w+) splits=(\[.*?\])")


def describe_view(view: MatrixView) -> str:
    return f"out_dim={view.out_dim} stacked={view.stacked} splits={list(view.splits)}"


def regroup(
    saved: Saved, live: Live, views: Mapping[str, MatrixView]
) -> tuple[list[Group] | None, dict[str, MatrixView]]:
    """The groups to go on with, or None for the live ones; and their matrices' views."""
    precedence = live.precedence(saved)
    is_rerouted = not precedence.changed.isdisjoint({"muon_include", "muon_exclude"})
    groups = None
    if _has_the_same_lr_groups(saved, live) and not (is_rerouted and precedence.mode == "auto"):
        groups = _groups(saved, live, precedence.takes("lr") or precedence.takes("weight_decay"))
    if saved.config is not None and not precedence.takes("splits"):
        views = {
            n: v for n, v in views.items() if n not in saved.params or not saved.params[n].view
        }
    kept = {}
    for group in groups or live.groups:
        is_matrix = live.rules.fallback and group["algorithm"] == live.algorithm
        for name in group.get("param_names", ()) if is_matrix else ():
            if not live.timeline.plans and name in saved.params and not saved.params[name].view:
                continue  # The class `Muon` once read every tensor as one (out, rest) matrix.
            if name in views:
                kept[name] = views[name]
            elif name in saved.params and (found := _VIEW.match(saved.params[name].view or "")):
                splits = tuple(json.loads(found[3]))
                kept[name] = MatrixView(int(found[1]), found[2] == "True", splits)
    return groups, kept


def renumbered(saved: Saved, before: Sequence[ParamInfo], after: Sequence[ParamInfo]) -> Saved:
    """Parameters without names go by their positions, which other groups have changed."""
    now = {id(info.param): info.name for info in after}
    names = {info.name: now[id(info.param)] for info in before}
    return saved._replace(params={names.get(name, name): p for name, p in saved.params.items()})


def _has_the_same_lr_groups(saved: Saved, live: Live) -> bool:
    """If not, the config was edited, and `resume_settings` decides as it does for any edit."""
    plans = live.timeline.plans
    if saved.foreign or saved.algorithm != live.algorithm:
        return False
    if not plans:  # A class has no lr groups, but `Muon` routes.
        return bool(_moved(saved, live))
    return all(
        f"{param.group_name}/".startswith(f"{plans[info.name].group}/")
        or param.group_name == live.groups[info.group].get("name")
        or param.was_unplanned
        for info in live.params
        if info.name in plans and (param := saved.params.get(info.name))
    )


def _moved(saved: Saved, live: Live) -> list[ParamInfo]:
    return [
        info
        for info in live.params
        if (param := saved.params.get(info.name))
        and param.settings.get("algorithm") != live.groups[info.group].get("algorithm")
    ]


def _groups(saved: Saved, live: Live, follows_config: bool) -> list[Group] | None:
    known, moved = [info for info in live.params if info.name in saved.params], _moved(saved, live)
    pairs = {(saved.params[info.name].group, info.group) for info in known}
    is_alike = len(pairs) == len(dict(pairs)) == len({now for _, now in pairs})
    if not moved and (is_alike or follows_config):
        return None
    what = f"another algorithm for {listed(p.name for p in moved)}" if moved else "other groups"
    warn(
        f"The checkpoint has {what} than the plan has now, and the run goes on with the "
        "checkpoint's. `explain` shows what a new run would get. If a scheduler of torch's has "
        "a setting for each group, build it after this load."
    )
    as_saved = {info.name for info in (moved if follows_config else known)}
    old, new = defaultdict(list), defaultdict(list)
    for info in live.params if live.timeline.plans else in_given_order(live):
        if info.name in as_saved:
            old[saved.params[info.name].group].append(info)
        else:
            new[info.group].append(info)
    restored = [_restored(old[index], saved, live, follows_config) for index in sorted(old)]
    rest = [_with_members(live.groups[index], members) for index, members in new.items()]
    return [*rest, *restored] if follows_config else [*restored, *rest]


def _restored(members: list[ParamInfo], saved: Saved, live: Live, follows_config: bool) -> Group:
    """A saved group, with the live settings of a member that has kept its algorithm."""
    param = saved.params[members[0].name]
    mates = (
        live.groups[info.group]
        for info in live.params
        if info.name in saved.params and saved.params[info.name].group == param.group
    )
    algorithm = param.settings.get("algorithm")
    unmoved = next((group for group in mates if group.get("algorithm") == algorithm), None)
    if unmoved is None and follows_config:
        names = listed(info.name for info in members)
        warn(f"The config has no {algorithm} settings for {names}, so the checkpoint's hold there.")
    group = unmoved or {**live.groups[members[0].group], **param.settings}
    return _with_members(group, members) | ({"name": param.group_name} if "name" in group else {})


def _with_members(group: Group, members: list[ParamInfo]) -> Group:
    names = {"param_names": [info.name for info in members]} if "param_names" in group else {}
    return {**group, "params": [info.param for info in members], **names}
