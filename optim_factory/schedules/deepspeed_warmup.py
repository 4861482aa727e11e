"""DeepSpeed's `WarmupLR`, `WarmupDecayLR` and `WarmupCosineLR`, as its engine steps them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from optim_factory.config import setting
from optim_factory.registry import register_scheduler, register_scheduler_config
from optim_factory.schedules.curves import Curve, OwnWarmupKeys, above_floor, half_cosine


@register_scheduler_config("deepspeed_warmup")
@dataclass
class DeepSpeedWarmupSchedulerConfig(OwnWarmupKeys):
    """DeepSpeed's schedules: a warm-up that is logarithmic by default and runs one update late."""

    scheduler_type: str = setting("deepspeed_warmup", "The registered schedule.")
    warmup_shape: str = setting("log", "The shape of the warm-up.", choices=("log", "linear"))
    decay_shape: str = setting(
        "cosine", "What follows the warm-up.", choices=("constant", "linear", "cosine")
    )


@register_scheduler("deepspeed_warmup")
def deepspeed_warmup(config: DeepSpeedWarmupSchedulerConfig) -> Curve:
    """ln t/ln W or (t − 1)/W up to t = W, where W is at least 2. Then the decay."""
    warmup, start, shape = max(2, config.num_warmup_steps), config.lr_start or 0, config.decay_shape
    end = 0 if shape == "constant" else config.horizon()
    length = max(1, end - warmup)

    def curve(t: int) -> float:
        if t == 0:
            return 0.0 if shape == "cosine" else start
        if t <= warmup:
            height = math.log(t, warmup) if config.warmup_shape == "log" else (t - 1) / warmup
            return start + (1 - start) * height
        if shape == "cosine":
            return above_floor(config, half_cosine(min(1.0, (t - warmup) / length)))
        return above_floor(config, max(0, end + 1 - t) / length) if shape == "linear" else 1.0

    return curve
