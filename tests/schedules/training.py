"""A tiny model and its training loop, for the tests of recipes."""

import math

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optim_factory import build_optimizer, build_scheduler
from tests.optimizer.support import through_disk

ORDERS = ["build optimizer scheduler", "build scheduler optimizer", "optimizer build scheduler"]


def network():
    torch.manual_seed(0)
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in ("vision", "trunk", "head")})


def backward(model, batch, factor=1.0):
    model.zero_grad()
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(batch))
    for layer in model.values():
        x = layer(x).tanh()
    (x.square().mean() * factor).backward()


def assert_same_weights(model, other, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


class Run:
    def __init__(self, config, make=build_optimizer, *, with_scheduler=True):
        self.config, self.model = config, network()
        self.optimizer = make(self.model, config)
        self.scheduler = build_scheduler(self.optimizer, config) if with_scheduler else None

    def train(self, batches, *, bad=(), key="lr"):
        """Returns the groups' values of `key` that each optimizer.step() used."""
        used = []
        for batch in batches:
            backward(self.model, batch, math.nan if batch in bad else 1.0)
            self.optimizer.step()
            used.append([group[key] for group in self.optimizer.param_groups])
            self.scheduler.step()
        return used

    def resumed(self, order=ORDERS[0], *, config=None, make=build_optimizer, folder=None):
        """A new run from this one's checkpoint: through DCP where a folder is given."""
        twin = Run(config or self.config, make, with_scheduler=False)
        twin.model.load_state_dict(self.model.state_dict())
        saved = self._state(through_dcp=bool(folder))
        if folder:
            dcp.save(saved, checkpoint_id=folder)
        for action in order.split():
            if action == "build":
                twin.scheduler = build_scheduler(twin.optimizer, twin.config)
            elif not folder:
                getattr(twin, action).load_state_dict(through_disk(saved[action]))
            elif action == "scheduler":
                dcp.load(holder := {action: twin.scheduler.state_dict()}, checkpoint_id=folder)
                twin.scheduler.load_state_dict(holder[action])
            else:
                holder = {action: get_optimizer_state_dict(twin.model, twin.optimizer)}
                dcp.load(holder, checkpoint_id=folder)
                set_optimizer_state_dict(twin.model, twin.optimizer, holder[action])
        return twin

    def _state(self, through_dcp):
        self.model.zero_grad()
        if through_dcp:
            optimizer = get_optimizer_state_dict(self.model, self.optimizer)
        else:
            optimizer = self.optimizer.state_dict()
        return {"optimizer": optimizer, "scheduler": self.scheduler.state_dict()}
