"""Adam on torch's own operators, with as few passes over memory as each device allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_kernels import _compat
from optim_kernels.ops.chunks import batches
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.ops.precision import Fp32View
from optim_kernels.ops.updates import Adam, Update, debias

WAIT_ELEMENTS = 1 << 24
"""From this size, a sync to read `skip` is faster than the 1 GB of copies that undo a step."""


class Operator(NamedTuple):
    """What a device's `torch._fused_adamw_` supports, beyond contiguous float32 tensors."""

    skips: bool = False
    """Whether it obeys `found_inf` and `grad_scale`. On MPS and Ascend it ignores both."""
    narrow: tuple[torch.dtype, ...] = ()
    """The 16-bit dtypes that it updates in float32 arithmetic."""
    strided: bool = False

    def takes(self, shard: ParamShard) -> bool:
        shape = shard.weight.shape
        return all(
            t.dtype != torch.float64 and t.shape == shape and (self.strided or t.is_contiguous())
            for t in (shard.weight, *shard.moments)
        )

    def dtype_in_place(self, shard: ParamShard) -> torch.dtype | None:
        """The shard's dtype if the operator can update it in place, or None if it needs a copy."""
        dtype = shard.weight.dtype
        plain = shard.master is None and shard.noise is None
        alike = all(tensor.dtype == dtype for tensor in (shard.grad, *shard.moments))
        return dtype if plain and alike and dtype in (torch.float32, *self.narrow) else None


OPERATORS = dict.fromkeys(("cuda", "xpu"), Operator(True, (torch.bfloat16, torch.float16)))


def fused(
    operator: Operator,
    update: Update,
    shards: Sequence[ParamShard],
    decision: StepDecision,
    limit: int,
) -> None:
    """Update shards that the operator takes, with float32 copies of `limit` elements at a time."""
    undoes = decision.skip is not None and not operator.skips
    if undoes and sum(shard.weight.numel() for shard in shards) >= WAIT_ELEMENTS:
        if decision.skip:
            return
        decision, undoes = decision._replace(skip=None), False
    by_dtype = defaultdict(list)
    for shard in shards:
        by_dtype[None if update.averages else operator.dtype_in_place(shard)].append(shard)
    for dtype, alike in by_dtype.items():
        # If only the gradient is copied, a larger batch fits in the same scratch memory.
        for batch in batches(alike, 8 * limit if dtype and not undoes else limit):
            (_in_place if dtype else _on_copies)(operator, update, batch, decision)
    # The kernel does not tell autograd that graphs which saved these weights are stale.
    torch.autograd.graph.increment_version([shard.weight for shard in shards])


def _in_place(
    operator: Operator, update: Update, shards: Sequence[ParamShard], decision: StepDecision
) -> None:
    scale, skip = decision
    grads, options = [shard.grad for shard in shards], _skipping(operator, skip)
    if scale is not None and operator.skips and grads[0].itemsize == 2:
        # `grad * scale` would round to 16 bits. The operator scales in float32, but it writes the
        # scaled gradient back, so it gets a copy.
        grads = [grad.clone() for grad in grads]
        options["grad_scale"] = scale.reciprocal()
    elif scale is not None:
        grads = [grad * scale for grad in grads]
    changed = [(shard.weight, *shard.moments) for shard in shards]
    if skip is None or operator.skips:
        _launch(update, shards, grads, changed, options)
        return
    before = [(tensor, tensor.clone()) for each in changed for tensor in each]
    _launch(update, shards, grads, changed, options)
    for tensor, old in before:
        torch.where(skip, old, tensor, out=tensor)


def _on_copies(
    operator: Operator, update: Update, shards: Sequence[ParamShard], decision: StepDecision
) -> None:
    # An operator that skips protects three tensors: the weight and both moments, not the average.
    views = [Fp32View(shard, decision, self_skipping=3 * operator.skips) for shard in shards]
    changed = [(p.weight, *p.moments[:2]) for p in views]
    with update.averaging(views):
        grads = [p.grad for p in views]
        _launch(update, shards, grads, changed, _skipping(operator, decision.skip))
    for p in views:
        p.store(update.jitters)


def _skipping(operator: Operator, skip: Tensor | None) -> dict[str, Any]:
    return {"found_inf": skip.float()} if operator.skips and skip is not None else {}


def _launch(
    update: Update,
    shards: Sequence[ParamShard],
    grads: Sequence[Tensor],
    changed: Sequence[Sequence[Tensor]],
    options: dict[str, Any],
) -> None:
    adam = update.fused
    assert isinstance(adam, Adam)
    weights, firsts, seconds = map(list, zip(*changed, strict=True))
    steps = torch.stack([shard.step for shard in shards]).to(weights[0].device, torch.float32)
    (_compat.fused_adam_ if adam.l2 else _compat.fused_adamw_)(
        weights,
        [grad.contiguous() for grad in grads],
        firsts,
        seconds,
        [],
        steps.unbind(),
        lr=update.lr,
        beta1=adam.beta1,
        beta2=adam.beta2,
        weight_decay=adam.l2 or update.weight_decay,
        eps=adam.eps,
        amsgrad=False,
        maximize=False,
        **options,
    )


def foreach(
    update: Update, shards: Sequence[ParamShard], decision: StepDecision, limit: int
) -> None:
    """Adam on torch's `_foreach` operators."""
    for batch in batches(shards, limit):
        views = [Fp32View(shard, decision) for shard in batch]
        with update.averaging(views):
            _foreach(update, views)
        for p in views:
            p.store(update.jitters)


def _foreach(update: Update, views: Sequence[Fp32View]) -> None:
    adam = update.fused
    assert isinstance(adam, Adam)
    w, g = [p.weight for p in views], [p.grad for p in views]
    m, v = [p.moments[0] for p in views], [p.moments[1] for p in views]
    if adam.l2:
        g = list(_compat.foreach_add(g, w, alpha=adam.l2))
    else:
        _compat.foreach_mul_(w, 1 - update.lr * update.weight_decay)
    _compat.foreach_lerp_(m, g, 1 - adam.beta1)
    _compat.foreach_mul_(v, adam.beta2)
    _compat.foreach_addcmul_(v, g, g, 1 - adam.beta2)
    second: list = [debias(adam.beta2, p.step) for p in views]  # type: ignore[type-arg]
    root = _compat.foreach_div(v, second)
    _compat.foreach_sqrt_(root)
    _compat.foreach_add_(root, adam.eps)
    moves = _compat.foreach_div(m, root)
    lrs: list = [update.lr / debias(adam.beta1, p.step) for p in views]  # type: ignore[type-arg]
    _compat.foreach_mul_(moves, lrs)
    _compat.foreach_sub_(w, moves)
