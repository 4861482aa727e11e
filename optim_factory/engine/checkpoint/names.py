"""Which live parameter each saved one is."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from optim_factory.engine.checkpoint.format import Live
from optim_factory.engine.table import Group
from optim_factory.errors import CheckpointError
from optim_factory.plan import canonical_name, named_parameters

REGROUPED = (
    "The checkpoint has other groups, and torch.distributed.checkpoint pairs groups by position. "
    "Restore the old groups. To regroup, save and load with flatten_optimizer_state_dict=True, "
    "and set `resume_settings: config`."
)


def live_names(groups: Sequence[Group], live: Live) -> list[list[str]]:
    """For each saved group, the name that each of its `params` has here."""
    ours = {canonical_name(info.name): info.name for info in live.params}

    ours |= _numbered(groups, live)

    def translate(names: Sequence[str]) -> list[str]:
        return [ours.get(canonical_name(name), name) for name in names]

    named = all("param_names" in group for group in (*groups, *live.groups))
    listed = [translate(group["param_names"]) for group in groups] if named else None
    keys = [key for group in groups for key in group["params"]]
    if not any(isinstance(key, str) for key in keys):
        return listed or _by_position(groups, live)

    # DCP's form: its own names for the live parameters, in their order, beside the saved settings.
    if all(canonical_name(key) in ours for key in keys):
        found = [translate(group["params"]) for group in groups]
    else:
        found = _by_group(groups, live)
    moved = listed and any(set(now) - set(was) for now, was in zip(found, listed, strict=True))
    if moved and live.options.resume_settings == "checkpoint":
        raise CheckpointError(REGROUPED)
    return found


def _numbered(groups: Sequence[Group], live: Live) -> dict[str, str]:
    """The first release named an added parameter `#4` if it was frozen or left out at the build."""
    saved = {canonical_name(name) for group in groups for name in group.get("param_names", ())}
    numbers = sorted((name for name in saved if re.fullmatch(r"#\d+", name)), key=_number)
    order = {key: place for place, key in enumerate(live.given_order)}
    others = [p for p in live.params if p.name in numbers or canonical_name(p.name) not in saved]
    if len(numbers) != len(others) or {info.name for info in others} == set(numbers):
        return {}
    others.sort(key=lambda info: order.get(id(info.param), 0))
    return {number: info.name for number, info in zip(numbers, others, strict=True)}


def _number(name: str) -> int:
    return int(name[1:])


def _by_position(groups: Sequence[Group], live: Live) -> list[list[str]]:
    """One group is taken to be `model.parameters()`; several, to be groups like ours."""
    if live.model is not None and len(groups) == 1:
        params = named_parameters(live.model)
        for names in (list(params), [name for name, p in params.items() if p.requires_grad]):
            if len(names) == len(groups[0]["params"]):
                return [names]
    return _by_group(groups, live)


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
