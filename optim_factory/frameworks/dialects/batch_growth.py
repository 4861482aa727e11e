"""Megatron's two ways to grow the batch during a run that is counted in samples."""

from __future__ import annotations

import re
from typing import NamedTuple

from optim_factory.errors import ConfigError

_MAX_SIZES = 2000
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_AMOUNT = r"(\d{1,18}(?:\.\d+)?)([KMBT]?)"


class Growth(NamedTuple):
    sizes: list[list[int]]
    """Pairs of an update and the batch size from then on. The last has the final size."""
    updates: int


def ramped(value: object, final: int | None, total: int) -> Growth:
    """A run of `total` samples under `--rampup-batch-size`, up to the batch size `final`."""
    numbers = re.fullmatch(r"\W*" + r"(\d{1,18})\b\W*" * 3, str(value))
    if not (numbers and final):
        fix = "Give the first size, the increment and the samples, and --global-batch-size."
        raise ConfigError("is incomplete", fix=fix, key="rampup_batch_size", value=value)
    first, step, length = map(int, numbers.groups())
    if not (0 < first < final <= first + step * _MAX_SIZES) or (final - first) % step:
        problem = f"does not reach {final} in up to {_MAX_SIZES} whole increments"
        fix = "Change the first size or the increment."
        raise ConfigError(problem, fix=fix, key="rampup_batch_size", value=value)
    count = (final - first) // step
    stages = [(-(-index * length // count), first + index * step) for index in range(count + 1)]
    # A last, partial batch is dropped, unless the run ends within the ramp.
    return _growth(stages, total + 1, 0) if total < length else _growth(stages, total, final - 1)


def stepped(value: object, seq_length: object, total: int) -> Growth:
    """A run of `total` samples under `--step-batch-size-schedule`, which counts tokens."""
    name, tokens = "step_batch_size_schedule", str(seq_length)
    if not re.fullmatch(r"[1-9]\d{0,17}", tokens):
        raise ConfigError("counts tokens", fix="Add --seq-length.", key=name, value=value)
    words = str(value).upper().replace(",", " ").split()
    pairs = [pair for word in words if (pair := re.fullmatch(f"{_AMOUNT}:{_AMOUNT}", word))]
    stages = sorted((_amount(p[1], p[2]) // int(tokens), _amount(p[3], p[4])) for p in pairs)
    is_whole = 0 < len(stages) == len(words) <= _MAX_SIZES
    if not (is_whole and stages[0][0] == 0 and all(size for _, size in stages)):
        problem = "expected pairs of tokens and a size, from 0 on"
        fix = 'Write one such as "0:768 250B:1536".'
        raise ConfigError(problem, fix=fix, key=name, value=value)
    return _growth(stages, total, 0)


def _amount(number: str, unit: str) -> int:
    return int(float(number) * _UNITS[unit])


def _growth(stages: list[tuple[int, int]], total: int, spare: int) -> Growth:
    """Runs until at most `spare` samples are left. A stage is a count of samples and a size."""
    sizes: list[list[int]] = []
    update = seen = 0
    for (_, size), (end, _) in zip(stages, [*stages[1:], (total - spare, 0)], strict=True):
        if (count := -((seen - min(end, total)) // size)) > 0:
            sizes.append([update, size])
            update, seen = update + count, seen + count * size
    if not sizes or sizes[-1][1] != stages[-1][1]:
        sizes.append([update, stages[-1][1]])
    return Growth(sizes, update)
