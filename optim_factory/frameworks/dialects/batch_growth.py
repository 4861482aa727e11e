"""Megatron's two ways to grow the batch during a run that is counted in samples."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from optim_factory.config.values import is_none
from optim_factory.frameworks.base import Table, key

_MAX_SIZES = 2000
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_AMOUNT = r"(\d{1,18}(?:\.\d+)?)([KMBT]?)"


class Growth(NamedTuple):
    sizes: list[list[int]]
    """Pairs of an update and the batch size from then on. The last has the final size."""
    updates: int


@dataclass
class BatchGrowth(Table):
    sections: ClassVar[tuple[str, ...]] = ("MODEL_ARGS", "gpt_args")
    incidental: ClassVar[frozenset[str]] = frozenset({"seq_length", "global_batch_size"})

    rampup_batch_size: Any = key(None)
    step_batch_size_schedule: Any = key(None)
    seq_length: Any = key(None)
    global_batch_size: int | None = key(None, gt=0)

    def over(self, total: int) -> Growth | None:
        """The batch sizes of a run of `total` samples, or None where they do not change."""
        with self.blamed():
            if self.step_batch_size_schedule and not is_none(self.step_batch_size_schedule):
                return _growth(self._steps(), total, 0)
            if is_none(self.rampup_batch_size):
                return None
            stages = self._ramp()
        # A last, partial batch is dropped, unless the run ends within the ramp.
        if total < stages[-1][0]:
            return _growth(stages, total + 1, 0)
        return _growth(stages, total, stages[-1][1] - 1)

    def _ramp(self) -> list[tuple[int, int]]:
        name, final = "rampup_batch_size", self.needed("global_batch_size")
        numbers = re.fullmatch(r"\W*" + r"(\d{1,18})\b\W*" * 3, str(self.rampup_batch_size))
        if not (numbers and final):
            fix = "Give the first size, the increment and the samples, and --global-batch-size."
            raise self.refusal(name, "is incomplete", fix)
        first, step, length = map(int, numbers.groups())
        if not (0 < first < final <= first + step * _MAX_SIZES) or (final - first) % step:
            problem = f"does not reach {final} in up to {_MAX_SIZES} whole increments"
            raise self.refusal(name, problem, "Change the first size or the increment.")
        count = (final - first) // step
        return [(-(-index * length // count), first + index * step) for index in range(count + 1)]

    def _steps(self) -> list[tuple[int, int]]:
        name, tokens = "step_batch_size_schedule", str(self.needed("seq_length"))
        if not re.fullmatch(r"[1-9]\d{0,17}", tokens):
            raise self.refusal(name, "counts tokens", "Add --seq-length.")
        words = str(self.step_batch_size_schedule).upper().replace(",", " ").split()
        pairs = [pair for word in words if (pair := re.fullmatch(f"{_AMOUNT}:{_AMOUNT}", word))]
        stages = sorted(
            (_amount(*p.group(1, 2)) // int(tokens), _amount(*p.group(3, 4))) for p in pairs
        )
        is_whole = 0 < len(stages) == len(words) <= _MAX_SIZES
        if not (is_whole and stages[0][0] == 0 and all(size for _, size in stages)):
            fix = 'Write one such as "0:768 250B:1536".'
            raise self.refusal(name, "expected pairs of tokens and a size, from 0 on", fix)
        return stages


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
