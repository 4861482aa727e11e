"""A small transformer that predicts the next byte, its text, and a loop that trains it."""

from __future__ import annotations

import sysconfig
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from optim_factory import TrainHyperParams, build_optimizer, build_scheduler, load_config

CONFIGS = Path(__file__).parent / "configs"
OPTIMIZERS = ("adamw", "muon")
CONTEXT = 64
WIDTH = 128
HEAD_SIZE = 32
STEPS_BETWEEN_EVALUATIONS = 25


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class ByteTransformer(nn.Module):
    """At any width, a head's size and the spread of the tables and of the output layer are alike.

    Hidden matrices start with a variance of 1/(3 inputs), and the logits are scaled by 1/width.
    That is the model's part in keeping the best learning rate the same under `optimizer.width`.
    """

    def __init__(self, width: int = WIDTH, depth: int = 3) -> None:
        super().__init__()
        if width < 1 or width % HEAD_SIZE:
            raise ValueError(f"The width must be a positive multiple of {HEAD_SIZE}, not {width}.")
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, 256, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.output_scale = WIDTH / width
        with torch.no_grad():
            self.head.weight /= self.output_scale**0.5  # Undoes nn.Linear's 1/√width.

    def forward(self, windows: Tensor) -> Tensor:
        """The loss, in nats per byte, of predicting each window's bytes from those before them."""
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
        x = self.blocks(self.tokens(inputs) + self.positions.weight)
        logits = self.head(self.norm(x) * self.output_scale)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Text:
    """Windows of a file, or of the standard library's source. The last tenth is held out."""

    def __init__(self, path: Path | None = None, held_out_windows: int = 128) -> None:
        files = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        data = bytearray().join(file.read_bytes() for file in files)
        window = CONTEXT + 1
        if len(data) < 10 * window:
            raise ValueError(
                f"{path or 'The standard library'} has {len(data)} bytes of text. "
                f"Give --text a file of at least {10 * window}."
            )
        tokens = torch.frombuffer(data, dtype=torch.uint8)
        parts = tokens.tensor_split([len(data) - len(data) // 10])
        self.training, held_out = (part.unfold(0, window, 1) for part in parts)
        self.held_out = held_out[:: max(1, len(held_out) // held_out_windows)][:held_out_windows]


@dataclass
class History:
    """One entry for each evaluation, but one learning rate for each step."""

    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """Time spent training, without the evaluations."""
    losses: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)


def compose(optimizer: str, overrides: Sequence[str] = ()) -> TrainHyperParams:
    return load_config(CONFIGS / "base.yaml", CONFIGS / f"{optimizer}.yaml", overrides=overrides)


class Run:
    """A new model in training. One seed gives every optimizer the same weights and batches."""

    def __init__(self, cfg: TrainHyperParams, text: Text, width: int = WIDTH) -> None:
        torch.manual_seed(cfg.seed)
        self.cfg, self.text = cfg, text
        self.model = ByteTransformer(width)
        self.optimizer = build_optimizer(self.model, cfg)
        self.scheduler = build_scheduler(self.optimizer, cfg)
        self.batches = torch.Generator().manual_seed(cfg.seed)

    def step(self) -> None:
        shape = (self.cfg.gradient_accumulation_steps, self.cfg.batch_size_per_gpu)
        starts = torch.randint(len(self.text.training), shape, generator=self.batches)
        for batch in self.text.training[starts]:
            (self.model(batch) / len(starts)).backward()
        self.optimizer.step()  # Clips the gradients too.
        self.optimizer.zero_grad()
        self.scheduler.step()

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """Of the averaged weights, where the config keeps an average."""
        with self.optimizer.ema_weights() if self.cfg.optimizer.weight_average else nullcontext():
            return self.model(self.text.held_out).item()


def train(cfg: TrainHyperParams, text: Text, label: str) -> History:
    run, history, seconds = Run(cfg, text), History(), 0.0

    def evaluate(step: int) -> None:
        history.steps.append(step)
        history.seconds.append(seconds)
        history.losses.append(run.held_out_loss())

    evaluate(0)
    total_steps = cfg.scheduler.horizon()
    progress = tqdm(range(1, total_steps + 1), desc=label, unit="step", mininterval=0.5)
    for step in progress:
        history.rates.append(run.scheduler.get_last_lr()[0])
        start = time.perf_counter()
        run.step()
        seconds += time.perf_counter() - start
        if step % STEPS_BETWEEN_EVALUATIONS == 0 or step == total_steps:
            evaluate(step)
            progress.set_postfix_str(f"held-out loss {history.losses[-1]:.3f}", refresh=False)
    return history
