"""The built-in rules as the optimizer hands them to a back end."""

import torch

from optim_factory import load_config
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.step.group_step import make_update
from optim_factory.registry import OPTIMIZERS


def update_of(name, lr, weight_decay, cautious=False, **keys):
    config = load_config({"optimizer_type": name, "weight_decay": weight_decay, **keys}).optimizer
    rule, group = OPTIMIZERS.rule(name)(config), {"lr": lr, "weight_decay": weight_decay}
    return make_update(rule, group, torch.device("cpu"), Options(cautious_weight_decay=cautious))


def adam(lr, beta1, beta2, eps, weight_decay, name="adamw", **keys):
    return update_of(name, lr, weight_decay, betas=(beta1, beta2), eps=eps, **keys)


def sgd(lr, momentum, nesterov, weight_decay):
    return update_of("sgd", lr, weight_decay, momentum=momentum, nesterov=nesterov)


def adagrad(lr, eps, weight_decay):
    return update_of("adagrad", lr, weight_decay, eps=eps)


def muon(lr, momentum, nesterov, weight_decay, **keys):
    return update_of("muon", lr, weight_decay, momentum=momentum, nesterov=nesterov, **keys)
