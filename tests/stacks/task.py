"""One small training run, which every stack must repeat: clipped, scheduled, with an overflow."""

import functools
import gc
import os

import torch
import torch.distributed as dist
from torch import nn

from optim_factory import build_optimizer, build_scheduler
from optim_factory.plan import canonical_name
from tests.optimizer.support import RULES

STEPS, HALFWAY, OVERFLOW, BATCH, LIMIT = 6, 3, 1, 12, 0.9
MATRIX_UPDATES = 3 * (STEPS - 1)
FACTORED = ["adafactor", "normuon"]
"""The rules whose state is not shaped like the parameter."""
FLAT_RULES = [rule for rule in RULES if rule not in FACTORED]


class Tripwire(nn.Module):
    """Adds nothing to the loss, and can make one element's gradient infinite."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.ones(3))

    def forward(self, trips):
        return self.bias[0] * (torch.inf if trips.any() else 0.0)


class Model(nn.Module):
    """Its sizes divide by neither two nor three ranks, so that shards cut through rows."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.layers = nn.Sequential(
            nn.Linear(7, 19), nn.Tanh(), nn.Linear(19, 13), nn.Tanh(), nn.Linear(13, 7, bias=False)
        )
        self.norm = nn.LayerNorm(7)
        self.head = nn.Linear(7, 11, bias=False)
        self.tripwire = Tripwire()

    def forward(self, tokens, labels, trips):
        x = self.embed(tokens)
        logits = self.head(self.norm(x + self.layers(x))).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss + self.tripwire(trips)}


def model():
    torch.manual_seed(0)
    return Model()


def config(rule, **keys):
    """Under it groups, decay, clipping, momentum and the schedule all show."""
    rates = {"learning_rate": 0.02, "weight_decay": 0.1, "max_grad_norm": LIMIT}
    groups = {"lr_groups": [{"name": "slow", "include": ["layers.2"], "lr": 0.005}]}
    own = {"sgd": {"momentum": 0.9, "learning_rate": 0.3}}.get(rule, {})
    if rule == "dmuon":
        rates, groups = {"max_grad_norm": LIMIT}, {}
    return {
        "optimizer": {"optimizer_type": rule, **rates, **groups, **own, **keys},
        "scheduler": {"scheduler_type": "cosine", "num_training_steps": STEPS},
    }


def batch(step):
    """All ranks' samples. At the step OVERFLOW the first of them trips the wire."""
    tokens = torch.randint(11, (BATCH, 4), generator=torch.Generator().manual_seed(step))
    trips = (torch.arange(BATCH) == 0) & (step == OVERFLOW)
    return {"tokens": tokens, "labels": (tokens * 3 + step % 2) % 11, "trips": trips}


def own_batch(step, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    return {key: value.chunk(size)[rank] for key, value in batch(step).items()}


def samples():
    """The batches, for a loader that deals samples out in order."""
    batches = map(batch, range(STEPS))
    return [{key: each[key][i] for key in each} for each in batches for i in range(BATCH)]


def build(net, rule, **keys):
    cfg = config(rule, **keys)
    optimizer = build_optimizer(net, cfg)
    return optimizer, build_scheduler(optimizer, cfg)


def train(net, optimizer, scheduler, steps, batches=own_batch, holds_schedule=False):
    for step in steps:
        optimizer.zero_grad()
        net(**batches(step))["loss"].backward()
        optimizer.step()
        if not (holds_schedule and step == OVERFLOW):
            scheduler.step()


@functools.cache
def one_process(rule, holds_schedule=False):
    """The final weights. Some stacks leave the schedule where it is when they skip a step."""
    net = model()
    optimizer, scheduler = build(net, rule)
    norms = []
    for step in range(STEPS):
        train(net, optimizer, scheduler, [step], batch, holds_schedule)
        norms.append(optimizer.grad_norm)
    assert optimizer.skipped_steps == 1
    assert sum(norm > LIMIT for norm in norms) > 1, "The clip must act."
    return net.state_dict()


def assert_close(weights, expected, tolerance=1e-4):
    weights = {canonical_name(name): weight.float() for name, weight in weights.items()}
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=tolerance)


def assert_same_bits(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def orthogonalized(optimizer):
    return sum(optimizer.kernels.get("orthogonalize", {}).values())


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test")


def import_deepspeed():
    as_under_torchrun()
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Spares a compilation.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it.
    deepspeed.init_distributed("gloo")
    gc.freeze()  # DeepSpeed collects garbage all the time.
    return deepspeed


def zero(stage, **keys):
    """DeepSpeed's settings for a stage."""
    small = {"reduce_bucket_size": 200, "allgather_bucket_size": 200}
    if stage == 3:  # Several partitions to a group, and no weight kept whole.
        small |= {"sub_group_size": 100, "stage3_param_persistence_threshold": 0}
        small |= {"stage3_prefetch_bucket_size": 200}
    return {"zero_optimization": {"stage": stage, **small, **keys}}


def gathered_from_zero(net):
    with import_deepspeed().zero.GatheredParameters(list(net.parameters())):
        return {name: param.detach().clone() for name, param in net.named_parameters()}
