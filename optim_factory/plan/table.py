"""A plan, and its text: one row for each set of parameters that differ only in a layer's number."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass

from optim_factory.errors import listed
from optim_factory.plan.records import ParamPlan, RankLoad

_MOST_ROWS = 120
_MOST_RANK_ROWS = 16
_PREFIXES = ("", "k", "M", "G", "T", "P")
_NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class Plan:
    """What each parameter gets, and why. Print it for a table.

    Attributes:
        params: Every trainable parameter by canonical name, in the model's order.
        frozen: The names of the others: frozen already, or by `train_action_expert_only`.
        ranks: Each rank's share of the matrix work. Empty on one process, or without any.
        recipe: Lines on what changes during the run: schedules, ramps and waiting groups.
        notes: What is worth a look: guesses about the whole model, and weights that a rule missed.
    """

    params: Mapping[str, ParamPlan]
    frozen: tuple[str, ...] = ()
    ranks: tuple[RankLoad, ...] = ()
    recipe: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        params = list(self.params.values())
        sections = [_parameters(params), [*_summary(params, self.frozen), *self.notes]]
        if self.recipe:
            sections.append(list(self.recipe))
        if self.ranks:
            sections.append(_ranks(self.ranks))
        return "\n\n".join("\n".join(lines) for lines in sections)


def _parameters(params: list[ParamPlan]) -> list[str]:
    alike: dict[object, list[ParamPlan]] = defaultdict(list)
    for p in params:
        # Learning rates that differ by layer_decay alone share a row, which shows their range.
        lr = p.lr if p.depth is None else None
        settings = (p.shape, p.group, p.algorithm, lr, p.weight_decay, p.reason)
        alike[_NUMBER.sub("#", p.name), settings].append(p)
    rows = list(alike.values())
    header = ("parameter", "count", "shape", "group", "algorithm", "lr", "weight decay", "reason")
    lines = _align([header, *map(_row, rows[:_MOST_ROWS])])
    if hidden := sum(map(len, rows[_MOST_ROWS:])):
        lines.append(f"... and {hidden:,} more tensors: see plan.params")
    return lines


def _row(params: list[ParamPlan]) -> tuple[str, ...]:
    first = params[0]
    low, high = min(p.lr for p in params), max(p.lr for p in params)
    return (
        _fold([p.name for p in params]),
        f"{len(params):,}",
        "x".join(map(str, first.shape)) or "scalar",
        first.group,
        first.algorithm,
        _range(f"{low:.3g}", f"{high:.3g}"),
        "-" if first.weight_decay is None else f"{first.weight_decay:.3g}",
        first.reason,
    )


def _fold(names: list[str]) -> str:
    """`h.0.w`, `h.1.w` and `h.2.w` as `h.{0..2}.w`."""
    columns = zip(*map(_NUMBER.findall, names), strict=True)
    return _NUMBER.sub(lambda _: _numbers(next(columns)), names[0])


def _numbers(texts: Sequence[str]) -> str:
    numbers = sorted(set(texts), key=int)
    if len(numbers) == 1:
        return numbers[0]
    if len(numbers) > 2 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    shown = numbers if len(numbers) <= 4 else [*numbers[:3], "...", numbers[-1]]
    return f"{{{','.join(shown)}}}"


def _summary(params: list[ParamPlan], frozen: Sequence[str]) -> list[str]:
    tensors = Counter(p.algorithm for p in params)
    weights: Counter[str] = Counter()
    for p in params:
        weights[p.algorithm] += math.prod(p.shape)
    lines = [f"{name}: {_tensors(n)}, {weights[name]:,} weights" for name, n in tensors.items()]
    for group, settings in {p.group: p.settings for p in params if p.settings}.items():
        lines.append(f"group {group}: {', '.join(f'{key} {value}' for key, value in settings)}")
    if frozen:
        lines.append(f"frozen: {_tensors(len(frozen))} ({examples(frozen)})")
    if guessed := [p.name for p in params if p.guessed]:
        lines.append(f"guessed, so worth a check: {_tensors(len(guessed))} ({examples(guessed)})")
    return lines


def _tensors(count: int) -> str:
    return f"{count:,} tensor{'s' * (count != 1)}"


def examples(names: Iterable[str]) -> str:
    """A few of these names, with those of repeated layers folded."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in names:
        alike[_NUMBER.sub("#", name)].append(name)
    return listed(map(_fold, alike.values()), 3)


def _ranks(ranks: Sequence[RankLoad]) -> list[str]:
    """One row for each rank, or for each run of ranks with the range of its values."""
    rows = []
    run = math.ceil(len(ranks) / _MOST_RANK_ROWS)
    for start in range(0, len(ranks), run):
        loads = ranks[start : start + run]
        columns = zip(*map(astuple, loads), strict=True)
        numbers = _range(str(start), str(start + len(loads) - 1))
        rows.append((numbers, *(_range(_short(min(c)), _short(max(c))) for c in columns)))
    lines = _align([("rank", "matrices", "multiply-adds", "bytes sent", "bytes received"), *rows])
    work = [load.multiply_adds for load in ranks]
    if most := max(work):
        share = most * len(work) / sum(work)
        lines.append(f"busiest: rank {work.index(most)}, with {share:.2f} times the mean work")
    if idle := work.count(0):
        lines.append(f"without a matrix: {idle:,} of {len(work):,} ranks")
    return lines


def _range(low: str, high: str) -> str:
    return low if low == high else f"{low}..{high}"


def _short(number: int) -> str:
    """1,234,567 as 1.23M."""
    rounded = float(f"{number:.3g}")
    power = min(int(math.log10(max(rounded, 1))) // 3, len(_PREFIXES) - 1)
    return f"{rounded / 1000**power:g}{_PREFIXES[power]}"


def _align(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
