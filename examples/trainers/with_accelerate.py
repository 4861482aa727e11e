"""Trains under Accelerate. Start it with python, torchrun or `accelerate launch`."""

import math

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from toy import Regressor, parse_args, samples

from optim_factory import build_optimizer, build_scheduler


def train(cfg, out, resume=None):
    torch.manual_seed(cfg.seed)
    accelerator = Accelerator(
        gradient_accumulation_steps=cfg.gradient_accumulation_steps,
        cpu=not torch.accelerator.is_available(),
    )
    # The model first: the optimizer then sees DDP, and the ranks share Muon's work.
    model, loader = accelerator.prepare(Regressor(), DataLoader(samples(), cfg.batch_size_per_gpu))
    per_epoch = math.ceil(len(loader) / cfg.gradient_accumulation_steps)
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, num_training_steps=cfg.num_epoch * per_epoch)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    if resume:
        accelerator.load_state(resume)

    for epoch in range(scheduler.scheduler.last_epoch // per_epoch, cfg.num_epoch):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                accelerator.backward(loss)
                optimizer.step()  # It clips: call no clip_grad_norm_.
                scheduler.step()
                optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss:.3f}")
        accelerator.save_state(out / f"epoch-{epoch}")
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    train(*parse_args(__doc__))
