"""Trains from Hydra's config groups. Try: optimizer=adamw scheduler=constant"""

from pathlib import Path

import hydra
import torch
from hydra.utils import instantiate
from torch.utils.data import DataLoader
from toy import samples

from optim_factory import build_optimizer, build_scheduler


def train(cfg):
    torch.manual_seed(cfg.seed)
    model = instantiate(cfg.model)
    loader = DataLoader(samples(), cfg.batch_size)
    optimizer = build_optimizer(model, cfg.optimizer)
    updates = cfg.epochs * len(loader)
    scheduler = build_scheduler(optimizer, cfg.scheduler, num_training_steps=updates)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if cfg.resume:
        for name, state in torch.load(cfg.resume).items():
            parts[name].load_state_dict(state)

    Path(cfg.out).mkdir(parents=True, exist_ok=True)
    for epoch in range(scheduler.last_epoch // len(loader), cfg.epochs):
        for batch in loader:
            loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss:.3f}")
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save(states, Path(cfg.out, f"epoch-{epoch}.pt"))
    return model


if __name__ == "__main__":
    hydra.main(config_path="conf", config_name="config", version_base=None)(train)()
