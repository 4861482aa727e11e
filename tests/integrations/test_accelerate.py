import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from optim_factory import build_optimizer, build_scheduler
from tests.integrations.support import SGD, UPDATES, assert_equals_torch_sgd, config, toy, watch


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
