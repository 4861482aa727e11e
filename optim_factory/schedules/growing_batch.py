"""Megatron's schedules while the batch size grows: they follow the samples, not the updates."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass

from optim_factory.config import setting
from optim_factory.config.scheduler import DecayKeys
from optim_factory.errors import ConfigError
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import RISES, Curve, OwnWarmupKeys, above_floor, progress_of
from optim_factory.schedules.warmup_stable_decay import FALLS


@register_scheduler_config("growing_batch")
@dataclass
class GrowingBatchSchedulerConfig(DecayKeys, OwnWarmupKeys):
    """A warm-up and a decay whose lengths count batches of the final size."""

    scheduler_type: str = setting("growing_batch", "The registered schedule.")
    batch_sizes: list[list[int]] | None = setting(
        None, "Pairs of [update, the batch size from then on], from update 0. Omitted: one size."
    )
    decay_shape: str = setting(
        "cosine", "What follows the warm-up.", choices=("constant", "linear", "cosine")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs = self.batch_sizes or [[0, 1]]
        starts = [pair[0] for pair in pairs if len(pair) == 2 and pair[1] > 0]
        if len(starts) < len(pairs) or starts[0] != 0 or starts != sorted(set(starts)):
            problem = "needs rising updates from 0 on, each with a positive size"
            fix = "Write pairs such as [[0, 16], [100, 32]]."
            raise ConfigError(problem, fix=fix, key="batch_sizes", value=pairs)


@register_scheduler("growing_batch")
def growing_batch(config: GrowingBatchSchedulerConfig) -> Curve:
    """The usual warm-up and decay, with t the samples so far over the final batch size."""
    starts, sizes = zip(*config.batch_sizes or [[0, 1]], strict=True)
    spans = (size * (end - at) for at, end, size in zip(starts, starts[1:], sizes, strict=False))
    samples = [0, *itertools.accumulate(spans)]
    warmup, start, rise = config.warmup_length(), config.lr_start, RISES[config.warmup_shape]
    progress = None if config.decay_shape == "constant" else progress_of(config)

    def curve(t: int) -> float:
        stage = bisect.bisect(starts, t) - 1
        batches = (samples[stage] + (t - starts[stage]) * sizes[stage]) / sizes[-1]
        if batches >= warmup:
            return (
                above_floor(config, FALLS[config.decay_shape](progress(batches)))
                if progress
                else 1.0
            )
        if start is None:
            return rise((batches + 1) / (warmup + 1))
        return start + (1 - start) * rise(batches / warmup)

    return curve
