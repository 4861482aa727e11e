"""A plug-in rule, with and without `compile`, beside our AdamW and a plain foreach optimizer.

    python -m benchmarks.plug_in                        # three moments, on two sets of shapes
    python -m benchmarks.plug_in --rule normalized --shapes lora ragged --formats float32

Every contender clips. Each figure is a time over AdamW's in the same format, as the median of turns
taken in one run. In bfloat16 the plain foreach optimizer rounds every intermediate result to
nearest. Its second form computes in float32 as we do, but it too does not round stochastically.
"""

import argparse
import statistics
import timeit

import torch
from torch import nn

from benchmarks.host_time import in_turns
from benchmarks.shapes import SETS
from optim_factory import (
    OptimizerConfig,
    Rule,
    StateSpec,
    build_optimizer,
    register_optimizer_config,
    register_rule,
    setting,
)

FORMATS = {
    "float32": (torch.float32, "auto"),
    "bfloat16": (torch.bfloat16, "auto"),
    "bfloat16+int8": (torch.bfloat16, "int8"),
}
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.1


class AdEMAMixConfig(OptimizerConfig):
    """Adam with a second, slow average of the gradients (Pagliardini et al., arXiv 2409.03137)."""

    betas: tuple[float, float, float] = setting((0.9, 0.999, 0.9999), "The moments' decay rates.")
    alpha: float = setting(5.0, "The weight of the slow average.")
    eps: float = setting(1e-8, "Added to the root of the second moment.")
    weight_decay: float = setting(0.0, "Decoupled weight decay, scaled by the learning rate.")


class AdEMAMix(Rule):
    def state(self, shape):
        return dict.fromkeys(("fast", "slow", "squares"), StateSpec())

    def direction(self, p):
        beta1, beta2, beta3 = self.config.betas
        fast = p.state["fast"].lerp_(p.grad, 1 - beta1)
        slow = p.state["slow"].lerp_(p.grad, 1 - beta3)
        squares = p.state["squares"].mul_(beta2).addcmul_(p.grad, p.grad, value=1 - beta2)
        root = (squares / (1 - beta2**p.step)).sqrt_().add_(self.config.eps)
        return (fast / (1 - beta1**p.step)).add_(slow, alpha=self.config.alpha).div_(root)


def foreach_ademamix(config, step, params, grads, fast, slow, squares):
    beta1, beta2, beta3 = config.betas
    torch._foreach_lerp_(fast, grads, 1 - beta1)
    torch._foreach_lerp_(slow, grads, 1 - beta3)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)
    roots = torch._foreach_div(squares, 1 - beta2**step)
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, config.eps)
    mixed = torch._foreach_div(fast, 1 - beta1**step)
    torch._foreach_add_(mixed, slow, alpha=config.alpha)
    torch._foreach_addcdiv_(params, mixed, roots, value=-LEARNING_RATE)


class Normalized(Rule):
    """The momentum over its norm. It has a sum, and little arithmetic."""

    def state(self, shape):
        return {"fast": StateSpec()}

    def passes(self):
        return [self.measure]

    def measure(self, p):
        p.add_up("squares", p.state["fast"].lerp_(p.grad, 1 - self.config.betas[0]).square())

    def direction(self, p):
        return p.state["fast"] / p.sums["squares"].sqrt().clamp_min(self.config.eps)


def foreach_normalized(config, step, params, grads, fast):
    torch._foreach_lerp_(fast, grads, 1 - config.betas[0])
    norms = torch._foreach_norm(fast)
    torch._foreach_clamp_min_(norms, config.eps)
    torch._foreach_add_(params, torch._foreach_div(fast, norms), alpha=-LEARNING_RATE)


class SoftSign(Rule):
    """The tanh of the momentum. The interpreter lacks tanh, so torch runs or compiles this rule."""

    def state(self, shape):
        return {"fast": StateSpec()}

    def direction(self, p):
        return (p.state["fast"].lerp_(p.grad, 1 - self.config.betas[0]) * self.config.alpha).tanh_()


def foreach_soft_sign(config, step, params, grads, fast):
    torch._foreach_lerp_(fast, grads, 1 - config.betas[0])
    signs = torch._foreach_mul(fast, config.alpha)
    torch._foreach_tanh_(signs)
    torch._foreach_add_(params, signs, alpha=-LEARNING_RATE)


RULES = {
    "ademamix": (AdEMAMix, foreach_ademamix),
    "normalized": (Normalized, foreach_normalized),
    "soft_sign": (SoftSign, foreach_soft_sign),
}
SHAPES = SETS | {"ragged": lambda: nn.ParameterList(torch.randn(n) for n in range(1, 1201))}


class Foreach:
    """The same formula, as people write it for speed."""

    def __init__(self, model, name, widens=False):
        (rule, self.formula), self.widens = RULES[name], widens
        self.params, self.config, self.count = list(model.parameters()), AdEMAMixConfig(), 0
        self.moments = [list(map(torch.zeros_like, self.params)) for _ in rule(None).state(())]

    @torch.no_grad()
    def step(self):
        nn.utils.clip_grad_norm_(self.params, 1.0, foreach=True)
        self.count += 1
        lists = stored = [[param.grad for param in self.params], self.params, *self.moments]
        if self.widens:
            lists = [[tensor.float() for tensor in tensors] for tensors in stored]
        grads, params, *moments = lists
        torch._foreach_mul_(params, 1 - LEARNING_RATE * WEIGHT_DECAY)
        self.formula(self.config, self.count, params, grads, *moments)
        for targets, values in zip(stored[1:], lists[1:], strict=True) if self.widens else ():
            torch._foreach_copy_(targets, values)


def register(name):
    register_optimizer_config(name)(AdEMAMixConfig)
    register_rule(name)(RULES[name][0])


def make_model(shapes, dtype):
    torch.manual_seed(0)
    model = SHAPES[shapes]().to(dtype)
    for param in model.parameters():
        param.grad = 1e-2 * torch.randn_like(param)
    return model


def ours(model, rule, **keys):
    section = {"learning_rate": LEARNING_RATE, "weight_decay": WEIGHT_DECAY, "max_grad_norm": 1.0}
    return build_optimizer(model, {"optimizer_type": rule, **section, **keys})


def contenders(rule, shapes, dtype, state_dtype):
    def model():
        return make_model(shapes, dtype)

    optimizers = {
        "our AdamW": ours(model(), "adamw", state_dtype=state_dtype),
        "plug-in, compile: true": ours(model(), rule, state_dtype=state_dtype, compile=True),
        "plug-in": ours(model(), rule, state_dtype=state_dtype),
    }
    if state_dtype == "auto":
        optimizers["plain foreach"] = Foreach(model(), rule)
    if state_dtype == "auto" and dtype != torch.float32:
        optimizers["foreach through float32"] = Foreach(model(), rule, widens=True)
    return optimizers


def race(rule, optimizers, rounds):
    for optimizer in optimizers.values():
        optimizer.step()
    assert "portable" not in optimizers["plug-in, compile: true"].kernels[rule]
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    for name, seconds, ratios in in_turns(steps, lambda f: timeit.timeit(f, number=2) / 2, rounds):
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        yield f"  {name:24} {1e3 * seconds:7.1f} ms {statistics.median(ratios):6.2f}× {spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rule", choices=RULES, default="ademamix")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["two_blocks", "tiny"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    register(rule := arguments.rule)
    for shapes in arguments.shapes:
        for name in arguments.formats:
            print(f"{shapes}, {name}, {torch.get_num_threads()} threads")
            optimizers = contenders(rule, shapes, *FORMATS[name])
            print(*race(rule, optimizers, arguments.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
