"""The settings that save memory: what each would free, and which of them make a model fit."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal
from torch import nn

from optim_factory.cli.memory import Memory, estimate
from optim_factory.cli.reporting import CommandError
from optim_factory.config import OptimizerConfig
from optim_factory.config.normalize import normalize
from optim_factory.errors import ConfigError
from optim_factory.plan import Plan
from optim_factory.rules.adafactor import AdafactorConfig
from optim_factory.rules.lion import LionConfig

_UNITS = {"B": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("KMGT", start=1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}
_MOST_RANKS = 4096


class Change(NamedTuple):
    """A value for one key of the optimizer, and what it costs."""

    key: str
    value: str | bool
    cost: str
    dtype: torch.dtype | None = None
    """What the weights have to be cast to first."""

    def __str__(self) -> str:
        cast = "  # with the model in bfloat16" if self.dtype else ""
        return f"{self.key}: {str(self.value).lower()}{cast}"


_INT8 = Change(
    "state_dtype",
    "int8",
    "Each update is off by a few percent, and by more under Muon. The step is slower on a CPU.",
)
_STOCHASTIC = Change(
    "precision",
    "stochastic",
    "The weights keep 8 significant bits, and updates are right only on average. No cost in time.",
)
_IN_BACKWARD = Change(
    "step_in_backward",
    True,
    "Each gradient is clipped by its own norm, not the global one. It rules out gradient "
    "accumulation, a loss scaler, DDP and DeepSpeed. Little cost in time.",
)
_OFFLOAD = Change(
    "offload_state",
    True,
    "The result is unchanged, but the optimizer's step is many times slower, since it copies the "
    "state from host memory and back. It has not been tried on a real accelerator.",
)


@dataclasses.dataclass(frozen=True)
class Fit:
    """The least drastic changes that fit into `limit`, or else those that come nearest."""

    limit: int
    changes: Sequence[Change]
    memory: Memory
    alternatives: Sequence[str]

    @property
    def fits(self) -> bool:
        return self.memory.total <= self.limit

    def as_json(self) -> dict[str, Any]:
        changes = [{**each._asdict(), "dtype": each.dtype and "bfloat16"} for each in self.changes]
        return vars(self) | {"fits": self.fits, "changes": changes}

    def __str__(self) -> str:
        limit = f"{decimal(self.limit)} ({self.limit / 2**30:.3g} GiB)"
        spare = self.limit - self.memory.total
        if not self.fits:
            lines = [f"No settings fit this model into {limit} under this optimizer type."]
            lines[0] += " These come nearest:" if self.changes else ""
        elif self.changes:
            lines = [f"To fit into {limit}, set these keys of the optimizer:"]
        else:
            lines = [f"This config fits into {limit} as it is."]
        for change in self.changes:
            lines += [f"  {change}", f"      {change.cost}"]
        lines += [str(self.memory)] * bool(self.changes)
        if self.fits:
            lines.append(f"That leaves {decimal(spare)} for activations and temporary buffers.")
        else:
            lines.append(f"That is {decimal(-spare)} too much, before activations are counted.")
        return "\n".join([*lines, *self.alternatives])


@dataclasses.dataclass(frozen=True)
class Budget:
    """The memory of a model under a config, as it is and with changes."""

    model: nn.Module
    plan: Plan
    config: OptimizerConfig
    ranks: int
    accumulates: bool
    """Whether gradients add up over several backward passes."""

    def memory(self, changes: Sequence[Change] = (), ranks: int | None = None) -> Memory:
        keys: dict[str, Any] = {change.key: change.value for change in changes}
        dtype = next((change.dtype for change in changes if change.dtype), None)
        config = dataclasses.replace(self.config, **keys) if keys else self.config
        return estimate(self.model, self.plan, config, ranks or self.ranks, dtype)

    def savings(self) -> dict[str, int]:
        """The bytes that each change would free on a rank, if it were the only one."""
        if not normalize(self.config).rule:
            return {}
        now, twice = self.memory().total, 2 * self.ranks
        totals = {str(change): self.memory([change]).total for change in self._changes()}
        totals["optimizer_type: adafactor"] = self._with_rule(AdafactorConfig).memory().total
        totals[f"FSDP2 on {twice} ranks"] = self.memory(ranks=twice).total
        totals["FSDP2's CPU offload"] = 0
        return {change: now - after for change, after in totals.items() if after < now}

    def fit(self, limit: int) -> Fit:
        """A change is made only if the milder ones together are not enough."""
        if self.memory().state is None:
            raise CommandError(
                f"--fit needs the size of the optimizer state, and {self.config.optimizer_type} "
                "cannot take a step on the meta device to show it. Use a built-in optimizer type."
            )
        chosen, memory = self.mildest(limit)
        is_enough = not chosen and memory.total <= limit
        alternatives = [] if is_enough else [*self._alternatives(limit, chosen, memory)]
        return Fit(limit, chosen, memory, alternatives)

    def mildest(self, limit: int) -> tuple[list[Change], Memory]:
        changes, tried = list(self._changes()), []
        for bits in range(2 ** len(changes)):
            chosen = [change for index, change in enumerate(changes) if bits >> index & 1]
            tried.append((chosen, self.memory(chosen)))
            if tried[-1][1].total <= limit:
                break
        return min(tried, key=lambda each: each[1].total)

    def _changes(self) -> Iterator[Change]:
        """Those that this config allows, from the mildest to the most drastic."""
        if not normalize(self.config).rule:
            return
        floats = (param for param in self.model.parameters() if param.is_floating_point())
        dtype = None if all(param.dtype == torch.bfloat16 for param in floats) else torch.bfloat16
        for change in (_INT8, _STOCHASTIC._replace(dtype=dtype), _IN_BACKWARD, _OFFLOAD):
            try:
                dataclasses.replace(self.config, **{change.key: change.value})  # type: ignore[arg-type]
            except ConfigError:
                continue
            if not (change is _IN_BACKWARD and self.accumulates):
                yield change

    def _alternatives(self, limit: int, chosen: Sequence[Change], memory: Memory) -> Iterator[str]:
        changes = list(self._changes())
        if not changes:
            yield "The keys that save memory need a built-in optimizer type, such as adamw."
        elif _IN_BACKWARD not in changes:
            keys = (
                "gradient_accumulation_steps" if self.accumulates else "clip_scope or skip_spikes"
            )
            yield f"This config's {keys} rules out step_in_backward."
        can_offload = _OFFLOAD in changes and _OFFLOAD not in chosen
        if can_offload and self.memory([_OFFLOAD]).total <= limit:
            yield f"{_OFFLOAD} alone fits too. It leaves the result unchanged, but is slower."
        if changes and (memory.total > limit or _OFFLOAD in chosen):
            for rule in (LionConfig, AdafactorConfig):
                other = self._with_rule(rule)
                needed, left = other.mildest(limit)
                if left.total <= limit and _OFFLOAD not in needed:
                    name = other.config.optimizer_type
                    yield f"With optimizer_type: {name}, it fits without offload_state."
        ranks = 2 * self.ranks
        while ranks <= _MOST_RANKS and self.memory(ranks=ranks).total > limit:
            ranks *= 2
        if ranks <= _MOST_RANKS:
            yield f"Under FSDP2 on {ranks} ranks, the config fits as it is."

    def _with_rule(self, rule: type[OptimizerConfig]) -> Budget:
        kept = ("precision", "weight_average", "step_in_backward", "offload_state")
        config = rule(**{key: getattr(self.config, key) for key in kept})
        params = {}
        for name, param in self.plan.params.items():
            settings = tuple(item for item in param.settings if item[0] in kept)
            params[name] = dataclasses.replace(param, matrix=None, settings=settings)
        return dataclasses.replace(self, plan=Plan(params), config=config)


def describe_savings(freed: dict[str, int]) -> list[str]:
    return [f"  {decimal(size)} less with {change}" for change, size in freed.items()]


def parse_size(text: str) -> int:
    """The bytes in a size such as `24GiB` or `1.5 GB`."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([A-Z]+)", text.strip().upper())
    if not found or found[2] not in _UNITS or not float(found[1]):
        raise CommandError(
            f"--fit {text} is not a size. Write a number above zero with a unit, such as 24GiB, "
            "80GB or 512MiB."
        )
    return int(float(found[1]) * _UNITS[found[2]])
