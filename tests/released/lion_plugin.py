"""Lion (Chen et al., arXiv 2302.06675) as a plug-in. Installing it adds `optimizer_type: lion`."""

from dataclasses import dataclass

import torch

from optim_factory import OptimizerConfig, register_optimizer, register_optimizer_config, setting


@register_optimizer_config("lion")
@dataclass
class LionConfig(OptimizerConfig):
    """Steps along the sign of the momentum."""

    betas: tuple[float, float] = setting(
        (0.9, 0.99), "The momentum's share in the direction, and its decay rate.", ge=0, lt=1
    )
    weight_decay: float = setting(0.0, "Each update shrinks a weight by lr times this.", ge=0)


class Lion(torch.optim.Optimizer):
    """w ← w(1 − lr·wd) − lr·sign(β₁m + (1 − β₁)g); m ← β₂m + (1 − β₂)g."""

    @torch.no_grad()
    def step(self, closure=None):
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for param in (p for p in group["params"] if p.grad is not None):
                state = self.state[param]
                if not state:
                    state["momentum"] = torch.zeros_like(param)
                direction = state["momentum"].lerp(param.grad, 1 - beta1).sign_()
                param.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
                state["momentum"].lerp_(param.grad, 1 - beta2)
        return loss


@register_optimizer("lion")
def build(groups, config):
    defaults = {"betas": config.betas, "weight_decay": config.weight_decay}
    return Lion(groups, {"lr": config.learning_rate, **defaults})
