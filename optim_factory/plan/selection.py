"""Which of the config's named groups each parameter is in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from optim_factory.config import LRGroupConfig
from optim_factory.config.normalize import ACTION_GROUP, ACTION_KEYWORDS, NormalizedConfig
from optim_factory.errors import ConfigError, listed, warn
from optim_factory.plan.matching import Candidates, by_regex, by_substring
from optim_factory.plan.structure.roles import TIED, Role
from optim_factory.plan.structure.tree import Param

RoleOf = Callable[[Param], Role]


class _Selector(NamedTuple):
    """Reads the `include`, `match` and `roles` of one group."""

    key: str
    group: LRGroupConfig
    role_of: RoleOf

    def key_of(self, selector: str) -> str:
        return self.key if self.group.name == ACTION_GROUP else f"{self.key}.{selector}"

    def first(self) -> tuple[str, list[str]]:
        """The key and the value that an error about the whole group shows."""
        given = (key for key in ("include", "match", "roles") if getattr(self.group, key))
        selector = next(given, "include")
        return self.key_of(selector), getattr(self.group, selector)

    def named(self, params: list[Param]) -> list[Param]:
        """What the group selects without `include_1d`."""
        include, match, roles = self.group.include, self.group.match, self.group.roles
        if include:
            params = [p for part in include for p in by_substring(params, part)]
        if match:
            params = [p for pattern in match for p in by_regex(params, pattern)]
        if roles:
            params = self.with_roles(params, roles)
        return list(params) if include or match or roles else []

    def with_roles(self, params: Iterable[Param], roles: list[str]) -> list[Param]:
        return [
            p for p in params if ("vector" if len(p.shape) < 2 else self.role_of(p).kind) in roles
        ]


def assign_groups(
    groups: Mapping[str, LRGroupConfig], pool: Candidates, role_of: RoleOf
) -> dict[Param, LRGroupConfig]:
    """The group of each parameter that is in one."""
    selectors = [_Selector(key, group, role_of) for key, group in groups.items()]
    found = [selector.named(pool.trainable) for selector in selectors]
    named = set().union(*found)
    assigned: dict[Param, LRGroupConfig] = {}
    for selector, members in zip(selectors, found, strict=True):
        group = selector.group
        if group.include_1d:
            members += [p for p in pool.trainable if len(p.shape) == 1 and p not in named]
        for param in members:
            if (first := assigned.setdefault(param, group)) is not group:
                name, (key, value) = " = ".join(param.names), selector.first()
                problem = f"{name} is in two groups, {first.name!r} and {group.name!r}"
                fix = "Narrow one of them, or use lr_scaling_plan, where the first match wins."
                raise ConfigError(problem, fix=fix, key=key, value=value)
        if pool.strict and group.fail_on_empty:
            _check_names(selector, bool(members), pool)
            _check_roles(selector, members, pool)
    return assigned


def _check_names(selector: _Selector, is_used: bool, pool: Candidates) -> None:
    """Refuses an empty group, and a substring or regex that matches no parameter at all."""
    group, key = selector.group, selector.key_of("include")
    dead = [part for part in group.include if not by_substring(pool.trainable, part)]
    has_others, can_be_empty = group.match or group.roles, group.name != ACTION_GROUP
    if not is_used and len(dead) == len(group.include) and (dead or not has_others):
        frozen = [param for part in dead for param in by_substring(pool.frozen, part)]
        text = next(iter(dead), "")
        raise pool.dead_rule(key, group.include, frozen, text, can_be_empty=can_be_empty)
    # wall-x's own keywords cover several of its architectures, so no model has them all.
    excused = ACTION_KEYWORDS if group.name == ACTION_GROUP else ()
    for part in dead:
        if part not in excused and not by_substring(pool.frozen, part):
            pool.refuse_unused(pool.dead_rule(key, part, [], part, can_be_empty=can_be_empty))
    dead = [pattern for pattern in group.match if not by_regex(pool.trainable, pattern)]
    for pattern in dead:
        error = pool.dead_regex(selector.key_of("match"), pattern, can_be_empty=True)
        if len(dead) == len(group.match):
            raise error
        if not by_regex(pool.frozen, pattern):
            pool.refuse_unused(error)
    if not is_used and not group.roles:
        raise ConfigError(
            "matches none of the parameters that `include` selects",
            fix="A parameter must satisfy include, match and roles. Widen one, or set "
            "fail_on_empty: false.",
            key=selector.key_of("match"),
            value=group.match,
        )


def _check_roles(selector: _Selector, members: list[Param], pool: Candidates) -> None:
    group = selector.group

    def tied(params: list[Param]) -> list[str]:
        return [param.name for param in params if selector.role_of(param).what == TIED]

    for role in group.roles:
        if selector.with_roles(members, [role]) or (role == "head" and tied(members)):
            continue
        problem, fix = "no parameter has this role", "Remove it, or set fail_on_empty: false."
        if others := selector.with_roles(pool.trainable, [role]):
            names = listed((param.name for param in others), 3)
            problem = f"the group's other selectors leave out all that have this role ({names})"
        elif frozen := selector.with_roles(pool.frozen, [role]):
            problem = f"only frozen parameters have this role ({listed(p.name for p in frozen)})"
        elif role == "head" and (shared := tied(pool.trainable)):
            problem = f"the head is tied to {shared[0]}, which counts as an embedding"
            fix = "Use the role `embedding`."
        raise ConfigError(problem, fix=fix, key=selector.key_of("roles"), value=role)


def check_algorithms(
    config: NormalizedConfig, key: str, used: Collection[str], pool: Candidates
) -> None:
    """Under a matrix rule, checks a group's keys against the algorithms that are `used` in it."""
    group = config.groups[key]
    main, fallback = config.algorithms
    if len(used) > 1 and group.lr is not None and group.adamw_lr is None and main.lr != fallback.lr:
        warn(
            f"{key}.lr = {group.lr} applies to both the {main.name} and the {fallback.name} "
            f"parameters of the group {group.name!r}, which elsewhere have {main.lr} and "
            f"{fallback.lr}. Use lr_scale to keep their ratio, or give the group an adamw_lr."
        )
    main, fallback = config.algorithms_in(group)
    is_rescaled = set(used) == {fallback.name} and main.lr not in (0, fallback.lr)
    for name in ("min_lr", "lr_start") if is_rescaled else ():
        if value := getattr(group.scheduler, name, None):
            problem = (
                f"is relative to {main.name}'s learning rate, {main.lr:.6g}, but {fallback.name} "
                f"takes the whole group at {fallback.lr:.6g}, so it comes out as "
                f"{value * fallback.lr / main.lr:.6g}"
            )
            fix = f"Give the group its learning rate as `lr: {fallback.lr:.6g}`."
            pool.refuse_unused(
                ConfigError(problem, fix=fix, key=f"{key}.scheduler.{name}", value=value)
            )
    given = [*group.settings, *["adamw_lr"] * (group.adamw_lr is not None)]
    for name in given if len(used) == 1 and group.fail_on_empty else ():
        if (reader := config.only_reader(name)) and reader not in used:
            problem = f"has no effect, as {reader} takes no parameter of the group {group.name!r}"
            fix = "Remove it, or set fail_on_empty: false."
            pool.refuse_unused(ConfigError(problem, fix=fix, key=f"{key}.{name}"))
