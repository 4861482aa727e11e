"""A plug-in rule with three moments, beside our AdamW and beside a plain foreach optimizer.

    python -m benchmarks.plug_in                        # everything, on two sets of shapes
    python -m benchmarks.plug_in --shapes lora --formats float32

The rule is AdEMAMix (Pagliardini et al., arXiv 2409.03137). Every contender clips. Each figure is
a time over the time of the first line in its block, as the median of turns taken in one run.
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
MOMENTS = ("fast", "slow", "squares")
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.1


class AdEMAMixConfig(OptimizerConfig):
    """Adam with a second, slow average of the gradients."""

    betas: tuple[float, float, float] = setting((0.9, 0.999, 0.9999), "The moments' decay rates.")
    alpha: float = setting(5.0, "The weight of the slow average.")
    eps: float = setting(1e-8, "Added to the root of the second moment.")
    weight_decay: float = setting(0.0, "Each update shrinks a weight by lr times this.")


class AdEMAMix(Rule):
    def state(self, shape):
        return dict.fromkeys(MOMENTS, StateSpec())

    def direction(self, p):
        beta1, beta2, beta3 = self.config.betas
        fast = p.state["fast"].lerp_(p.grad, 1 - beta1)
        slow = p.state["slow"].lerp_(p.grad, 1 - beta3)
        squares = p.state["squares"].mul_(beta2).addcmul_(p.grad, p.grad, value=1 - beta2)
        root = (squares / (1 - beta2**p.step)).sqrt_().add_(self.config.eps)
        return (fast / (1 - beta1**p.step)).add_(slow, alpha=self.config.alpha).div_(root)


class ForeachAdEMAMix:
    """The same formula as people write it for speed. In bfloat16 it rounds to nearest."""

    def __init__(self, model):
        self.params, self.config, self.count = list(model.parameters()), AdEMAMixConfig(), 0
        self.moments = [[torch.zeros_like(param) for param in self.params] for _ in MOMENTS]

    @torch.no_grad()
    def step(self):
        nn.utils.clip_grad_norm_(self.params, 1.0, foreach=True)
        self.count += 1
        (beta1, beta2, beta3), (fast, slow, squares) = self.config.betas, self.moments
        grads = [param.grad for param in self.params]
        torch._foreach_lerp_(fast, grads, 1 - beta1)
        torch._foreach_lerp_(slow, grads, 1 - beta3)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)
        roots = torch._foreach_div(squares, 1 - beta2**self.count)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, self.config.eps)
        mixed = torch._foreach_div(fast, 1 - beta1**self.count)
        torch._foreach_add_(mixed, slow, alpha=self.config.alpha)
        torch._foreach_mul_(self.params, 1 - LEARNING_RATE * WEIGHT_DECAY)
        torch._foreach_addcdiv_(self.params, mixed, roots, value=-LEARNING_RATE)


def register():
    register_optimizer_config("ademamix")(AdEMAMixConfig)
    register_rule("ademamix")(AdEMAMix)


def make_model(shapes, dtype):
    torch.manual_seed(0)
    model = SETS[shapes]().to(dtype)
    for param in model.parameters():
        param.grad = 1e-2 * torch.randn_like(param)
    return model


def ours(model, rule, **keys):
    section = {"learning_rate": LEARNING_RATE, "weight_decay": WEIGHT_DECAY, "max_grad_norm": 1.0}
    return build_optimizer(model, {"optimizer_type": rule, **section, **keys})


def contenders(shapes, dtype, state_dtype):
    optimizers = {
        name: ours(make_model(shapes, dtype), rule, state_dtype=state_dtype, compile=compiles)
        for name, rule, compiles in (
            ("our AdamW", "adamw", False),
            ("plug-in, compile: true", "ademamix", True),
            ("plug-in", "ademamix", False),
        )
    }
    if state_dtype == "auto":
        optimizers["plain foreach"] = ForeachAdEMAMix(make_model(shapes, dtype))
    return optimizers


def race(optimizers, rounds):
    for optimizer in optimizers.values():
        optimizer.step()
    assert list(optimizers["plug-in, compile: true"].kernels["ademamix"]) == ["compiled"]
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    for name, seconds, ratios in in_turns(steps, lambda f: timeit.timeit(f, number=2) / 2, rounds):
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        yield f"  {name:24} {1e3 * seconds:7.1f} ms {statistics.median(ratios):6.2f}× {spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shapes", nargs="+", choices=SETS, default=["two_blocks", "tiny"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    register()
    for shapes in arguments.shapes:
        for name in arguments.formats:
            print(f"{shapes}, {name}, {torch.get_num_threads()} threads")
            print(*race(contenders(shapes, *FORMATS[name]), arguments.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
