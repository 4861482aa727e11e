"""Group keys of torch's optimizers that no config has: each is honoured, or refused."""

from __future__ import annotations

from collections.abc import Collection

from optim_factory.optimizer.params.table import Group
from optim_factory.rules.base import MatrixRule, Rule

SWITCHES = ("amsgrad", "maximize")
"""A group has these keys only where they were given: DCP would miss them in older checkpoints."""
_KEYS = frozenset(
    {*SWITCHES, "adjust_lr_fn", "dampening", "decoupled_weight_decay", "differentiable"}
    | {"initial_accumulator_value", "lr_decay"}
)
_SCALES: dict[str | None, Group] = {
    None: {"update_scale": "original"},
    "original": {"update_scale": "original"},
    "spectral_unclamped": {"update_scale": "spectral_unclamped"},
    "match_rms_adamw": {"update_scale": "match_adamw", "matched_adamw_rms": 0.2},
}


def refuse_unknown(group: Group, rule: Rule, own_keys: Collection[str]) -> None:
    for key in _KEYS.intersection(group).difference(own_keys):
        if not _is_honoured(key, group, rule):
            raise ValueError(
                f"A group has {key}={group[key]!r}, which {rule.name} would ignore. Remove it, or "
                "use torch's own class, as in `optimizer_type: torch.optim.SGD`."
            )


def _is_honoured(key: str, group: Group, rule: Rule) -> bool:
    if key == "decoupled_weight_decay":
        return bool(group[key]) == rule.decoupled_decay or not group.get("weight_decay")
    if key == "adjust_lr_fn":  # None is a choice too.
        return not isinstance(rule, MatrixRule)
    if key == "maximize" and not isinstance(rule, MatrixRule):
        return True
    return not group[key] or (key == "amsgrad" and rule.has_amsgrad)


def translate_muon(keys: Group) -> Group:
    """The keys of `torch.optim.Muon` in our spelling. Ours pass unchanged."""
    keys = dict(keys)
    if "adjust_lr_fn" in keys:
        if (name := keys.pop("adjust_lr_fn")) not in _SCALES:
            raise ValueError(f"adjust_lr_fn is one of {tuple(_SCALES)}, not {name!r}.")
        keys |= _SCALES[name]
    rows = keys.get("ns_coefficients")
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], int | float):
        keys["ns_coefficients"] = [tuple(rows)]
    return keys
