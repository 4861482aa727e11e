"""Which live parameter each saved one is."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from optim_factory.checkpoint import migrations
from optim_factory.checkpoint.contents import Live
from optim_factory.errors import CheckpointError
from optim_factory.optimizer.params.table import Group
from optim_factory.plan import canonical_name, named_parameters

REGROUPED = (
    "The checkpoint has other groups, and set_optimizer_state_dict has dropped some of them. "
    "Restore the old groups; or have dcp.load fill the get_optimizer_state_dict of a new "
    "optimizer, not flattened; or pass a whole checkpoint straight to optimizer.load_state_dict."
)


def match_groups(
    groups: Sequence[Group], all_saved: Sequence[Group], live: Live
) -> tuple[Sequence[Group], list[list[str]]]:
    """The saved groups, and for each the name that each of its `params` has here."""
    ours = {canonical_name(info.name): info.name for info in live.params}
    ours |= migrations.names_of_numbered(all_saved or groups, live)

    def translate(names: Sequence[str]) -> list[str]:
        return [ours.get(canonical_name(name), name) for name in names]

    saved = all_saved or groups
    named = all("param_names" in group for group in (*saved, *live.groups))
    listed = [translate(group["param_names"]) for group in saved] if named else None
    keys = [key for group in groups for key in group["params"]]
    if not any(isinstance(key, str) for key in keys):
        return groups, listed or _by_position(groups, live)

    # DCP puts its names for the live parameters into `params`. All other keys are the saved ones.
    if all(canonical_name(key) in ours for key in keys):
        found = [translate(group["params"]) for group in groups]
    else:
        found = _by_group(groups, live)
    key_of = dict(zip(itertools.chain(*found), keys, strict=True))
    if listed is None and live.run.rules.fallback and all_saved:
        name_of = {key: name for name, key in key_of.items()}
        listed = [[name_of[key] for key in g["params"] if key in name_of] for g in all_saved]
    if listed is None:
        return groups, found
    if all_saved or key_of.keys() <= set(itertools.chain(*listed)):
        return _as_saved(saved, listed, key_of)
    if live.run.options.resume_settings != "config":
        raise CheckpointError(REGROUPED)
    return groups, found


def _as_saved(
    groups: Sequence[Group], listed: list[list[str]], key_of: Mapping[str, str]
) -> tuple[list[Group], list[list[str]]]:
    """Each saved group once, with those of its own parameters that are still here."""
    here = (tuple(name for name in names if name in key_of) for names in listed)
    distinct = {names: group for names, group in zip(here, groups, strict=True) if names}
    restored = [{**g, "params": [key_of[name] for name in names]} for names, g in distinct.items()]
    return restored, list(map(list, distinct))


def _by_position(groups: Sequence[Group], live: Live) -> list[list[str]]:
    """One group is taken to be `model.parameters()`; several, to be groups like ours."""
    if (model := live.run.planner.model) is not None and len(groups) == 1:
        params = named_parameters(model)
        for names in (list(params), [name for name, p in params.items() if p.requires_grad]):
            if len(names) == len(groups[0]["params"]):
                return [names]
    return migrations.matched_by_shape(groups, live) or _by_group(groups, live)


def _by_group(groups: Sequence[Group], live: Live) -> list[list[str]]:
    sizes, ours = ([len(group["params"]) for group in side] for side in (groups, live.groups))
    if sizes != ours:
        raise CheckpointError(
            f"The parameters pair up by position, and the checkpoint's groups have the sizes "
            f"{sizes} where these have {ours}. Configure the same groups, or give both sides "
            "`param_names`."
        )
    names = (info.name for info in live.params)
    return [list(itertools.islice(names, size)) for size in ours]
