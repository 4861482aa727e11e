"""AdamW that keeps a running average of the weights, in the same pass over memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from optim_factory.config import AdamWConfig, setting
from optim_factory.distributed.layouts import local
from optim_factory.distributed.wrapping import reshard
from optim_factory.optimizers import adamw
from optim_factory.optimizers.roster import Group, Roster
from optim_factory.registry import register_optimizer, register_optimizer_config
from optim_kernels import rules


@register_optimizer_config("ema_adamw", "fused_ema_adamw")
@dataclass
class EmaAdamWConfig(AdamWConfig):
    """AdamW, plus a running average of the weights to evaluate and export."""

    optimizer_type: str = setting("ema_adamw", "The registered update rule.")
    ema_decay: float = setting(0.9999, "The share of the average that an update keeps.", ge=0, le=1)


class EmaAdamW(adamw.AdamW):
    """After update k, s ← d·s + (1−d)·w with d = min(ema_decay, (1+k)/(10+k)); s starts as w."""

    algorithm = "ema_adamw"
    config_class = EmaAdamWConfig
    _averaged = False

    def moments(self, group: Group) -> tuple[str, ...]:
        return (*adamw.MOMENTS, "ema")

    def rule(self, group: Group, lr: rules.Scalar) -> rules.Adam:
        return super().rule(group, lr)._replace(ema_decay=group["ema_decay"])

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Inside, the model holds the average. The live weights come back whatever happens."""
        members = [member for member in self._bind().members if "ema" in self.state[member.param]]
        live = [local(member.param).detach().clone() for member in members]
        outer, self._averaged = self._averaged, True
        try:
            with self._editing_weights():
                for member in members:
                    weight, state = local(member.param), self.state[member.param]
                    weight.copy_(torch.where(state["step"] > 0, local(state["ema"]), weight))
            yield
        finally:
            self._averaged = outer
            with self._editing_weights():
                for member, weight in zip(members, live, strict=True):
                    local(member.param).copy_(weight)

    @contextmanager
    def _editing_weights(self) -> Iterator[None]:
        if (model := self._watch.model) is not None:
            reshard(model)
        with torch.no_grad():
            yield

    def _gradients(self, roster: Roster) -> list[torch.Tensor | None]:
        if self._averaged:
            raise RuntimeError("step() inside ema_weights() would be undone. Leave it first.")
        return super()._gradients(roster)


@register_optimizer("ema_adamw", "fused_ema_adamw")
def build(groups: list[Group], config: EmaAdamWConfig) -> adamw.AdamW:
    decay = {"ema_decay": config.ema_decay}
    optimizer = adamw.build([{**decay, **group} for group in groups], config, EmaAdamW)
    optimizer.defaults.update(decay)
    return optimizer
