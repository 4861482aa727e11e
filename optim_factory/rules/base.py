"""What a rule states: its state and its formula. The optimizer does all the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from optim_factory.registry import OPTIMIZERS, register_optimizer
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.precision import Fp32View
from optim_kernels.ops.updates import Fused
from optim_kernels.selection import select

Axes = tuple[str, ...]
AXES = ("out", "in")
T = TypeVar("T")


@dataclass(frozen=True)
class StateSpec:
    """One state tensor of a parameter. It starts at zero.

    A parameter is read as a stack of out × in matrices. Under a `MatrixRule` the plan says how.
    Under any other rule they are its last two dimensions, and a vector has only `out`.

    Attributes:
        axes: None for a tensor shaped like the parameter. Otherwise the axes that it keeps, such
            as `("out",)` for one value for each output; along the others it has size 1.
        dtype: The narrowest dtype to store it in. None leaves that to `precision` and
            `state_dtype`. State along `axes` is never narrower than float32.
    """

    axes: Axes | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check_axes(self.axes)
        if self.dtype is not None and not self.dtype.is_floating_point:
            raise ValueError(f"State is floating-point, not {self.dtype}.")


def check_axes(axes: Axes | None) -> None:
    if axes is not None and not (isinstance(axes, tuple) and set(axes) < set(AXES)):
        raise ValueError(f"The axes are ('out',), ('in',), () or None, not {axes!r}.")


class ParamView:
    """A part of one parameter: this rank's shard, or some rows of it.

    Its tensors are float32, or float64 for a float64 parameter. `lr` and `step` are floats on a
    CPU. On an accelerator they may be scalar tensors, so that nothing waits for the device.

    Attributes:
        state: The tensors that the rule declared. Change them in place, or assign to them.
        shape: The whole parameter's shape.
        lr: The group's learning rate at this step.
        sums: What the earlier passes of this step added up.
    """

    __slots__ = ("_add", "_view", "lr", "shape", "state", "stored", "sums")

    def __init__(
        self,
        view: Fp32View,
        state: Mapping[str, Tensor],
        shape: tuple[int, ...],
        lr: float | Tensor,
        sums: Mapping[str, Tensor],
        add: Callable[[str, Tensor, Axes | None], None] | None = None,
    ) -> None:
        self._view, self.stored, self._add = view, state, add
        self.state, self.shape, self.lr, self.sums = dict(state), shape, lr, sums

    @property
    def grad(self) -> Tensor:
        """The gradient, unscaled and clipped. Do not change it: it may be the model's own."""
        return self._view.grad

    @property
    def weight(self) -> Tensor:
        """The weight, or its float32 master. Do not change it: the optimizer does."""
        return self._view.weight

    @property
    def step(self) -> float | Tensor:
        """The number of this parameter's updates, from 1."""
        return self._view.step

    def add_up(self, name: str, terms: Tensor, axes: Axes | None = None) -> None:
        """Asks for a sum over the whole parameter, on all ranks. Call it in one of `Rule.passes`.

        Args:
            name: Where the later passes and `direction` find the sum in `sums`.
            terms: One for each element of this part.
            axes: None for a scalar. Otherwise the axes that the sum keeps, as in `StateSpec`.
        """
        check_axes(axes)
        if self._add is None:
            raise RuntimeError("`direction` comes too late to call add_up. Move it to passes.")
        self._add(name, terms, axes)


def keep_assignments(p: ParamView, result: T) -> T:
    """Copies into the stored state what a rule has assigned with `p.state[name] = ...`.

    Returns the rule's `result`. That, or an assigned value, may be the old state, as after a swap.
    """
    for name in p.state.keys() - p.stored.keys():
        raise RuntimeError(f"The rule sets the state {name!r}. Declare it in `state`.")
    assigned = {name: value for name, value in p.state.items() if value is not p.stored[name]}
    overwritten = [p.stored[name].untyped_storage() for name in assigned]

    def kept(value: Any) -> Any:
        if overwritten and isinstance(value, Tensor) and value.untyped_storage() in overwritten:
            return value.clone()
        return value

    result, *values = map(kept, (result, *assigned.values()))
    for name, value in zip(assigned, values, strict=True):
        p.stored[name].copy_(value)
    return result


class Rule:
    """An update rule: w ← w(1 − lr·weight_decay) − lr·direction. See `register_rule`.

    The optimizer does the clipping, skipping, weight decay, master weights, sharding and saving. A
    rule sees a part of a parameter at a time, so its arithmetic is elementwise: anything that spans
    the parameter, such as a norm, goes through `passes`.

    Attributes:
        config: The rule's config, with the values of the group that is being stepped. The
            group's learning rate is `p.lr`.
        decoupled_decay: Set it to False in a rule that applies `weight_decay` by itself.
        added_keys: Keys that were added after the rule's first release. An older checkpoint loads
            with their defaults, through DCP too. They hold for the whole optimizer.
    """

    name: ClassVar[str]
    decoupled_decay: ClassVar[bool] = True
    added_keys: ClassVar[tuple[str, ...]] = ()

    # These four are for built-in rules.
    average_key: ClassVar[str | None] = None
    """The config key with the decay of a weight average that the rule always keeps."""
    has_amsgrad: ClassVar[bool] = False
    uses_amsgrad = False
    """Whether the group that is being stepped asks for AMSGrad."""
    allows_average = True
    """False where the group that is being stepped has `weight_average: false`."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def state(self, shape: tuple[int, ...]) -> Mapping[str, StateSpec]:
        """The state of a parameter, by name. The optimizer adds `step`.

        Args:
            shape: The whole parameter's shape.
        """
        return {}

    def passes(self) -> Sequence[Callable[[ParamView], None]]:
        """Functions that run in turn before `direction`, each over all parts of all parameters.

        They may change the state, and call `ParamView.add_up`. A pass costs at most one all-reduce.
        """
        return ()

    def direction(self, p: ParamView) -> Tensor:
        """Advances the state, and returns the update. The weight moves by −lr times it.

        Args:
            p: A part of a parameter that has a gradient.
        """
        raise NotImplementedError

    def fused_update(self) -> Fused | None:
        """For built-in rules: the kernel that equals this class's formula. It is not inherited."""
        return None

    def select_backend(self, device: torch.device) -> Backend:
        """For built-in rules: the kernels to step with.

        Args:
            device: Where the parameters are.
        """
        return select(device)


class MatrixRule(Rule):
    """A rule for hidden matrices: w ← w(1 − lr·weight_decay) − lr·s·transform(direction).

    Its config derives from `MuonConfig`, whose keys say which parameters are matrices, how they are
    orthogonalized, and what the scale s is. State that is shaped like the parameter belongs to
    `direction`, and state along axes to `transform`.

    Attributes:
        fallback: The registered rule for all other parameters. It reads the same config.
    """

    fallback: ClassVar[str] = "adamw"

    def transform(
        self, x: Tensor, state: Mapping[str, Tensor], orthogonalize: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The updates of whole matrices. Each matrix comes here once, on one rank.

        Args:
            x: A batch of directions, (count, out, in). Treat each matrix by itself.
            state: The state along axes, batched alike: `("out",)` is (count, out, 1).
            orthogonalize: Newton-Schulz on a batch, as the config's `ns_*` keys say.
        """
        return orthogonalize(x)

    def select_backend(self, device: torch.device) -> Backend:
        return select(device, self.config.ns_kernel)


RuleClass = TypeVar("RuleClass", bound=type[Rule])


def register_rule(*names: str) -> Callable[[RuleClass], RuleClass]:
    """Decorates a `Rule`, in place of a builder. Its keys come from `register_optimizer_config`.

    Args:
        names: The type names that it serves. Checkpoints record the first.
    """
    register = register_optimizer(*names)

    def decorate(rule: RuleClass) -> RuleClass:
        if not (isinstance(rule, type) and issubclass(rule, Rule)):
            raise TypeError(f"{rule!r} cannot be registered: it is not a subclass of Rule.")
        if rule.direction is Rule.direction:
            raise TypeError(f"{rule.__name__} has no formula. Give it a `direction` method.")
        if issubclass(rule, MatrixRule) and rule.passes is not Rule.passes:
            raise TypeError(f"{rule.__name__} sees whole matrices in `transform`: drop `passes`.")
        OPTIMIZERS.rules.add(register(rule))
        if "name" not in vars(rule):
            rule.name = names[0]
        return rule

    return decorate


def fused_kernel(rule: Rule) -> Fused | None:
    """The kernel for this rule, or None where its `direction` has to run."""
    return (
        rule.fused_update()
        if "fused_update" in vars(type(rule)) and not rule.uses_amsgrad
        else None
    )


def make_rule(cls: type[Rule], config: Any, amsgrad: bool) -> Rule:
    """The rule of one group. `amsgrad` is that group's key."""
    rule = cls(config)
    if amsgrad and rule.has_amsgrad:
        rule.uses_amsgrad = True
    return rule


def own_average_decay(rule: Rule) -> float | None:
    """The decay of the weight average that a rule keeps even without `weight_average`."""
    return getattr(rule.config, rule.average_key) if rule.average_key else None
