"""Loss scalers: torch's, FSDP1's, and a stand-in for torch-npu's. The control is torch's AdamW."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

from optim_factory import AdamW, build_optimizer
from tests.distributed import world
from tests.kernels.devices import ascend

SCALERS = [torch.amp.GradScaler, ascend.GradScaler]
FACTORS = [1.0, math.inf, 1.0, 1.0]
KEYS = {"betas": (0.9, 0.99), "eps": 0.1, "weight_decay": 0.0}
"""With so large an `eps`, a step shows the scale of its gradients."""


def layer(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(3, 2).to(dtype)


def adamw(kind, model, **groups):
    if kind in ("torch", "fused"):
        return torch.optim.AdamW(model.parameters(), lr=0.1, fused=kind == "fused", **KEYS)
    rule = "adamw" if kind == "ours" else kind
    section = {"optimizer_type": rule, "learning_rate": 0.1, "max_grad_norm": 100.0, **KEYS}
    return build_optimizer(model, section, **groups)


def train(scaler, models, optimizers, factors=FACTORS, unscales=False):
    for factor in factors:
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            outputs = model(torch.ones(3, dtype=next(model.parameters()).dtype))
            scaler.scale(outputs.float().square().sum() * factor).backward()
        for optimizer in optimizers:
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()


def assert_as_with_torchs(scaler, models, tolerance=1e-6):
    control, torchs = layer(), torch.amp.GradScaler("cpu", 1024.0)
    train(torchs, [control], [adamw("torch", control)])
    assert scaler.get_scale() == torchs.get_scale() == 512
    for model in models:
        found = [param.float() for param in model.parameters()]
        torch.testing.assert_close(found, list(control.parameters()), rtol=0, atol=tolerance)


def shared_under_ddp():
    pairs = itertools.product([*SCALERS, ShardedGradScaler], ["torch", "fused", "ours"])
    for (cls, other), order, unscales in itertools.product(pairs, [1, -1], [False, True]):
        is_broken = cls is ascend.GradScaler or (cls is ShardedGradScaler and unscales)
        if other == "fused" and is_broken:  # torch's fused AdamW fails there by itself.
            continue
        models = [DistributedDataParallel(layer()) for _ in range(2)]
        optimizers = list(map(adamw, [other, "ours"][::order], models))
        train(scaler := cls("cpu", 1024.0), models, optimizers, unscales=unscales)
        assert_as_with_torchs(scaler, models)


def test_one_scaler_serves_two_optimizers_in_either_order():
    world.run(2, shared_under_ddp)


def stages():
    """Only the first stage overflows."""
    factors = [1.0] * len(FACTORS) if dist.get_rank() else FACTORS
    kinds = ["ours", "torch.optim.AdamW"]
    for cls, kind, unscales in itertools.product(SCALERS, kinds, [False, True]):
        optimizer = adamw(kind, model := layer(), norm_group=dist.group.WORLD)
        train(scaler := cls("cpu", 1024.0), [model], [optimizer], factors, unscales)
        assert_as_with_torchs(scaler, [model])


def test_the_stages_of_a_norm_group_keep_one_loss_scale():
    world.run(2, stages)


@pytest.mark.parametrize("cls", SCALERS)
def test_float16_weights_train(cls):
    optimizer = adamw("ours", model := layer(torch.float16))
    train(scaler := cls("cpu", 1024.0), [model], [optimizer])
    assert_as_with_torchs(scaler, [model], 1e-3)


@pytest.mark.parametrize("cls", SCALERS)
@pytest.mark.parametrize("limit", [1, 4])
def test_each_step_that_the_scaler_leaves_out_counts_once(cls, limit):
    optimizer = AdamW((model := layer()).parameters(), max_consecutive_skips=limit)
    run = cls("cpu"), [model], [optimizer]
    train(*run, [1.0] + [math.inf] * limit)
    with pytest.raises(RuntimeError, match=f"last {limit} steps"):
        train(*run, [math.inf])
