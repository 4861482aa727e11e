"""Finds the schedulers that drive an optimizer, which has no reference to them."""

from __future__ import annotations

import gc
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from optim_factory._compat import has_stepped


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's and Lightning's wrappers, which run no hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    """Only the garbage collector can list them, which takes about 0.1 s."""
    found = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    return [
        each
        for each in found
        if has_stepped(each) and innermost(each.optimizer) is innermost(optimizer)
    ]


def rebase_schedulers(optimizer: Optimizer) -> None:
    """Refreshes the `base_lrs` and `lr_lambdas` of torch's schedulers after a load."""
    rates: list[Any] = [group.get("initial_lr") for group in optimizer.param_groups]
    for each in schedulers_of(optimizer) if None not in rates else ():
        if "base_lrs" in vars(each):
            each.base_lrs = list(rates)
        if isinstance(each, LambdaLR) and len(set(map(id, each.lr_lambdas))) == 1:
            each.lr_lambdas = each.lr_lambdas[:1] * len(rates)
