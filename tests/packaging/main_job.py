"""Trains with Muon from an installed package, and prints what the environment used."""

import importlib.util
import json

import omegaconf
import torch
from torch import nn

import optim_factory

cfg = optim_factory.load_config("job.yaml", overrides=["scheduler.num_training_steps=40"])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
inputs = torch.randn(64, 8)
optimizer = optim_factory.build_optimizer(model, cfg)
scheduler = optim_factory.build_scheduler(optimizer, cfg)
losses = []
while not scheduler.should_stop:
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    losses.append(loss.item())

kernels = getattr(optimizer, "kernels", {}).values()
facts = {
    "gain": losses[0] / losses[-1],
    "back ends": sorted({name.partition("/")[0] for ran in kernels for name in ran}),
    "package": optim_factory.__file__,
    "torch": torch.__file__,
    "omegaconf": omegaconf.__version__,
    "extras": [name for name in ("transformers", "matplotlib") if importlib.util.find_spec(name)],
}
print(json.dumps(facts))
