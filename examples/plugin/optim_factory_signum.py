"""Signum (Bernstein et al., arXiv 1802.04434). Installing this adds `optimizer_type: signum`."""

from optim_factory import (
    OptimizerConfig,
    Rule,
    StateSpec,
    register_optimizer_config,
    register_rule,
    setting,
)


@register_optimizer_config("signum")
class SignumConfig(OptimizerConfig):
    """Steps along the sign of the momentum."""

    momentum: float = setting(0.9, "The decay rate of the momentum.", ge=0, lt=1)
    weight_decay: float = setting(0.0, "Decoupled weight decay, scaled by the learning rate.", ge=0)


@register_rule("signum")
class Signum(Rule):
    def state(self, shape):
        return {"exp_avg": StateSpec()}

    def direction(self, p):
        return p.state["exp_avg"].lerp_(p.grad, 1 - self.config.momentum).sign()
