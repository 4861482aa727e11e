"""What `lr_scaling_plan` and `width` multiply a parameter's learning rate by."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optim_factory.config import OptimizerConfig
from optim_factory.plan.matching import Candidates, by_regex, report
from optim_factory.plan.structure.tree import Param


def assign_scales(config: OptimizerConfig, pool: Candidates) -> dict[Param, float]:
    """The factor from `lr_scaling_plan` of each parameter that has one."""
    scales: dict[Param, float] = {}
    for index, rule in enumerate(config.lr_scaling_plan or ()):
        fresh = [param for param in by_regex(pool.trainable, rule.match) if param not in scales]
        scales.update(dict.fromkeys(fresh, rule.scale))
        if pool.strict and not fresh:
            key = f"optimizer.lr_scaling_plan[{index}].match"
            by, fix = (
                "parameters that earlier rules took",
                "The first match wins, so move this entry up.",
            )
            error = pool.dead_regex(key, rule.match, by, fix, can_be_empty=rule.fail_on_empty)
            report(error, fatal=rule.fail_on_empty)
    return scales


def width_factors(
    config: OptimizerConfig, settings: Mapping[str, Any], n: float, *, is_orthogonalized: bool
) -> tuple[float, float]:
    """The factors on a hidden matrix's learning rate and weight decay in a model n times as wide.

    Their product is 1/n (arXiv 2512.05620).
    """

    def value(key: str) -> Any:
        return settings.get(key, getattr(config, key, None))

    rule = config.optimizer_type.rpartition(".")[2].lower()
    # The learning rate falls as the update's spectral norm grows.
    if is_orthogonalized:
        power = 0.5 if value("update_scale") == "match_adamw" else 0.0
    elif rule == "sgd":
        power = 0.0
    elif rule == "lamb" or (rule == "adafactor" and value("scale_parameter") is not False):
        power = 0.5  # The update is as large as the weight, whose entries shrink as 1/√n.
    else:
        power = 1.0
    return n**-power, n ** (power - 1)
