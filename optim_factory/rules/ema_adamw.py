"""AdamW that keeps a running average of the weights, in the same pass over memory."""

from __future__ import annotations

from dataclasses import dataclass

from optim_factory.config.settings import setting
from optim_factory.registry import register_optimizer_config
from optim_factory.rules.adamw import AdamW, AdamWConfig
from optim_factory.rules.base import register_rule
from optim_kernels.ops import updates


@register_optimizer_config("ema_adamw", "fused_ema_adamw")
@dataclass
class EmaAdamWConfig(AdamWConfig):
    """AdamW, plus a running average of the weights to evaluate and export."""

    optimizer_type: str = setting("ema_adamw", "The registered update rule.")
    ema_decay: float = setting(0.9999, "The decay rate of the weight average.", ge=0, le=1)


@register_rule("ema_adamw", "fused_ema_adamw")
class EmaAdamW(AdamW):
    """After update k, s ← d·s + (1−d)·w with d = min(ema_decay, (1+k)/(10+k)); s starts as w."""

    config: EmaAdamWConfig
    average_key = "ema_decay"

    def fused_update(self) -> updates.Adam:
        return super().fused_update()
