"""Short runs through public names alone, so that any release can take them.

Their inputs are small integers over a power of two, which every processor draws alike.
"""

import dataclasses
import zlib

import torch
from torch import nn

import optim_factory
from optim_factory import build_optimizer, build_scheduler, load_config

RULES = ["adagrad", "adam", "adamw", "dmuon", "ema_adamw", "jitlamb", "lamb", "muon", "sgd"]
PRECISIONS = [
    "float32 native",
    "float64 native",
    "bfloat16 native",
    "float16 native",
    "bfloat16 master",
    "float16 master",
    "bfloat16 stochastic",
]
SAVED_AT, STEPS = 3, 5


def sample(label, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
    return torch.randint(-127, 128, shape, generator=generator) / 128


def config_of(rule, precision="native"):
    keys = {"optimizer_type": rule, "precision": precision, "no_decay_1d": True}
    keys |= {"max_grad_norm": 8.0}
    if rule == "dmuon":
        keys |= {"muon_weight_decay": 0.1}
    else:
        keys |= {"learning_rate": 0.01, "weight_decay": 0.1}
    if rule == "sgd":
        keys |= {"momentum": 0.9, "nesterov": True}
    if "muon" in rule:
        keys |= {"splits": [{"match": "1.weight", "sizes": [4, 9]}]}
    schedule = {"scheduler_type": "linear", "num_warmup_steps": 1, "num_training_steps": 8}
    return load_config({"optimizer": keys, "scheduler": schedule})


def model_of(dtype=torch.float32):
    layers = nn.Embedding(5, 6), nn.Linear(6, 13), nn.Linear(13, 6, bias=False), nn.Linear(6, 5)
    model = nn.Sequential(*layers).to(dtype)
    model.load_state_dict({name: sample(name, p.shape) for name, p in model.named_parameters()})
    return model


class Run:
    def __init__(self, rule, precision, wrap=lambda model: model):
        dtype, precision = precision.split()
        self.model = wrap(model_of(getattr(torch, dtype)))
        self.config = config_of(rule, precision)
        self.optimizer = build_optimizer(self.model, self.config)
        self.scheduler = build_scheduler(self.optimizer, self.config)

    def until(self, stop):
        """The second step overflows, and the odd ones are clipped."""
        for step in range(self.scheduler.last_epoch, stop):
            scale = torch.inf if step == 1 else 4.0 if step % 2 else 0.5
            for name, param in self.model.named_parameters():
                param.grad = placed_like(param, sample(f"{name} {step}", param.shape) * scale)
            self.optimizer.step()
            self.scheduler.step()
        return self

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def result(self):
        """The weights, then all the state, as one vector of bytes."""
        params = list(self.model.parameters())
        states = [self.optimizer.state[param] for param in params]
        tensors = [*params, *(state[key] for state in states for key in sorted(state))]
        return torch.cat([tensor.detach().reshape(-1).view(torch.uint8) for tensor in tensors])

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()


def placed_like(param, grad):
    grad = grad.to(param.dtype)
    if not hasattr(param, "device_mesh"):
        return grad
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(grad, param.device_mesh, param.placements)


def defaults_of_types():
    """Type name → its config, as an empty section gives it."""
    names = {
        "optimizer": optim_factory.registered_optimizers(),
        "scheduler": optim_factory.registered_schedulers(),
    }
    return {
        f"{kind} {name}": dataclasses.asdict(
            getattr(load_config({kind: {f"{kind}_type": name}}), kind)
        )
        for kind in names
        for name in names[kind]
    }
