"""MindSpeed-MM's Megatron trainer: flags beside `--mm-model`, or a `gpt_args:` section."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import ClassVar

from optim_factory.frameworks.base import Keys, key, muon_with_jordan_coefficients
from optim_factory.frameworks.mindspeed import MindSpeed
from optim_factory.frameworks.source import Source

_MARKS = {"gpt_args", "mm_model", "mm_data", "weight_decay_exclude_modules", "lr_scale_modules"}


@dataclass
class MindSpeedMMMegatron(MindSpeed):
    sections: ClassVar[tuple[str, ...]] = ("gpt_args",)
    variant_of: ClassVar[tuple[str, ...]] = ("mindspeed", "mindspeed_mm")
    formerly: ClassVar[str] = "mindspeed"

    weight_decay_exclude_modules: str | list[str] | None = key(None)
    lr_scale_modules: str | list[str] | None = key(None)
    lr_mult: float = key(1.0, ge=0)
    muon_momentum: float = key(0.95, ge=0, lt=1)
    matched_adamw_rms: float = key(0.2, gt=0)
    ns_steps: int = key(5, ge=1, le=100)

    @classmethod
    def claims(cls, source: Source) -> bool:
        return bool(source.keys() & _MARKS)

    def optimizer_keys(self) -> Keys:
        keys = super().optimizer_keys()
        if parts := _words(self.lr_scale_modules):
            match = f"(?i).*({'|'.join(map(re.escape, parts))})"
            rule = {"match": match, "scale": self.lr_mult, "fail_on_empty": False}
            keys["lr_scaling_plan"] = [rule]
        return keys

    def undecayed(self) -> Keys:
        """Its own rule takes the place of Megatron's, so vectors are decayed too."""
        parts = [part.lower() for part in _words(self.weight_decay_exclude_modules)]
        return {"no_decay_params": parts, "no_decay_fail_on_empty": False} if parts else {}

    def muon(self) -> Keys:
        return muon_with_jordan_coefficients(
            momentum=self.muon_momentum,
            ns_steps=self.ns_steps,
            matched_adamw_rms=self.matched_adamw_rms,
        )


def _words(value: str | list[str] | None) -> list[str]:
    return value.split() if isinstance(value, str) else value or []
