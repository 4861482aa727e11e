"""`width`: how a hidden matrix's rate and decay follow the model's width (arXiv 2512.05620)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optim_factory.config import OptimizerConfig


def widening(config: OptimizerConfig) -> float | None:
    """How many times as wide the model is as the one that was tuned. None without the key."""
    return config.width.model / config.width.base if config.width else None


def width_factors(
    config: OptimizerConfig, settings: Mapping[str, Any], n: float, *, is_orthogonalized: bool
) -> tuple[float, float]:
    """The factors on the rate and on the decay. Their product is 1/n."""

    def value(key: str) -> Any:
        return settings.get(key, getattr(config, key, None))

    rule = config.optimizer_type.rpartition(".")[2].lower()
    # The rate falls as the update's spectral norm grows.
    if is_orthogonalized:
        power = 0.5 if value("update_scale") == "match_adamw" else 0.0
    elif rule == "sgd":
        power = 0.0
    elif rule == "lamb" or (rule == "adafactor" and value("scale_parameter") is not False):
        power = 0.5  # The update is as large as the weight, whose entries shrink as 1/√n.
    else:
        power = 1.0
    return n**-power, n ** (power - 1)
