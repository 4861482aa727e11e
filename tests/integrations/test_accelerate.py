import math

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from optim_factory import build_optimizer, build_scheduler
from tests.integrations.support import SGD, UPDATES, assert_equals_torch_sgd, config, toy, watch

ADAMW = {"betas": (0.9, 0.98), "eps": 1e-4, "weight_decay": 0.1}
WARMING = {"scheduler_type": "constant", "num_warmup_steps": 4}


def prepare_at_once(cfg, scaler=None):
    """Accelerate's usual order: build everything, then prepare it in one call."""
    torch.manual_seed(cfg.seed)
    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
    accelerator.scaler = scaler  # mixed_precision="fp16" makes one only on an accelerator.
    model = toy.Regressor()
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, num_training_steps=UPDATES)
    loader = DataLoader(toy.samples() * cfg.num_epoch, cfg.batch_size_per_gpu)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return optimizer.optimizer


@pytest.mark.parametrize("scaled", [False, True])
def test_one_prepare_call_works_with_and_without_a_loss_scale(scaled):
    scaler = torch.amp.GradScaler("cpu") if scaled else None
    assert_equals_torch_sgd(watch(prepare_at_once, config(*SGD), scaler))


def test_overflows_are_skipped_until_the_scale_fits():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = prepare_at_once(config(*SGD), scaler)
    assert 0 < optimizer.skipped_steps < UPDATES
    assert scaler.get_scale() == 2.0 ** (127 - optimizer.skipped_steps)
    assert all(param.isfinite().all() for param in optimizer.state)


def three_overflows(make_optimizer, dtype=torch.float32):
    """Ten batches under a GradScaler, of which the first three overflow."""
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    model = toy.Regressor().to(dtype)
    optimizer = make_optimizer(model)
    scheduler = build_scheduler(optimizer, WARMING)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    trace = []
    for index, batch in enumerate(DataLoader(toy.samples()[:80], 8)):
        loss = model(**{key: tensor.to(dtype) for key, tensor in batch.items()})["loss"].float()
        accelerator.backward(loss * (math.inf if index < 3 else 1))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        trace.append((scheduler.get_last_lr()[0], accelerator.scaler.get_scale()))
    return trace, model.state_dict()


def unclipped(**keys):
    cfg = {"optimizer_type": "adamw", "learning_rate": 0.01, "max_grad_norm": 0, **ADAMW, **keys}
    return lambda model: build_optimizer(model, cfg)


def torch_adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, **ADAMW)


def test_without_clipping_overflows_spend_none_of_the_warm_up():
    control = three_overflows(torch_adamw)
    assert [rate for rate, _ in control[0][:4]] == pytest.approx([0.002] * 3 + [0.004])
    torch.testing.assert_close(three_overflows(unclipped()), control)


@pytest.mark.parametrize("limit", [0, 1e4])
@pytest.mark.parametrize("precision", ["native", "master"])
def test_float16_weights_train_under_a_scaler(precision, limit):
    """torch's scaler refuses float16 gradients, so the control has float32 weights."""
    make = unclipped(precision=precision, max_grad_norm=limit, eps=0.1)
    trace, weights = three_overflows(make, torch.float16)
    assert [scale for _, scale in trace] == [32, 16] + [8] * 8
    rates = iter(rate for rate, _ in trace[2:])

    class AtTheSameRates(torch.optim.AdamW):
        def step(self, closure=None):
            self.param_groups[0]["lr"] = next(rates)
            return super().step(closure)

    keys = ADAMW | {"eps": 0.1}
    _, control = three_overflows(lambda model: AtTheSameRates(model.parameters(), 0.01, **keys))
    torch.testing.assert_close(weights, control, check_dtype=False, rtol=0, atol=2e-3)
