"""The model, the data and the command line that the trainer examples share."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from optim_factory import load_config


class Regressor(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(16, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
        )
        self.head = nn.Linear(width, 1)

    def forward(self, inputs, labels):
        return {"loss": F.mse_loss(self.head(self.hidden(inputs)), labels)}


def samples():
    inputs = torch.randn(128, 16, generator=torch.Generator().manual_seed(0))
    labels = inputs[:, :4].sum(1, keepdim=True).abs() * 2
    return [{"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def parse_args(description):
    """The config, the folder for checkpoints, and the checkpoint to resume from."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("overrides", nargs="*", help="such as optimizer.learning_rate=1e-2")
    parser.add_argument("--out", type=Path, default=Path("out", Path(parser.prog).stem))
    parser.add_argument("--resume", type=Path, help="a checkpoint under --out")
    args = parser.parse_intermixed_args()
    cfg = load_config(Path(__file__).with_name("toy.yaml"), overrides=args.overrides)
    return cfg, args.out, args.resume
