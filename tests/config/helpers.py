"""Shared by the config and schedule tests."""

import math
import re
import warnings

import pytest
import torch

from optim_factory import ConfigError, build_scheduler, load_config


def refusal(*sources, **options):
    """The error that loading these sources raises."""
    with pytest.raises(ConfigError) as caught:
        load_config(*sources, **options)
    return caught.value


def ignored(name, words, *sources, **options):
    """The config with `name` ignored, once it is an error without that, and says these words."""
    message = str(refusal(*sources, **options))
    assert re.search(words, message), message
    assert f"ignore=[{name!r}]" in message
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return load_config(*sources, ignore=[name], **options)


def write(folder, text, name="run.yaml"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def sgd(*rates):
    """A torch optimizer with one group for each rate."""
    groups = [{"params": [torch.zeros(2, requires_grad=True)], "lr": rate} for rate in rates]
    return torch.optim.SGD(groups, lr=rates[0], momentum=0.5)


def run(scheduler, updates):
    """The first group's rate at each of the next updates."""
    rates = []
    for _ in range(updates):
        rates.append(float(scheduler.optimizer.param_groups[0]["lr"]))
        scheduler.optimizer.step()
        scheduler.step()
    return rates


def evaluate(scheduler, metrics):
    """The first group's rate after each metric, with one update before each."""
    rates = []
    for metric in metrics:
        scheduler.optimizer.step()
        scheduler.step(metric)
        rates.append(scheduler.optimizer.param_groups[0]["lr"])
    return rates


def wave(progress):
    return (1 + math.cos(math.pi * progress)) / 2


def rates_of(config, updates, **options):
    """The rate at each update under a loaded config."""
    return run(build_scheduler(sgd(config.optimizer.learning_rate), config, **options), updates)


def close(expected):
    return pytest.approx(list(expected), rel=1e-12, abs=1e-15)


def isolate(monkeypatch, registry):
    """Lets a test register types without leaving them behind."""
    monkeypatch.setattr(registry, "classes", dict(registry.classes))
    monkeypatch.setattr(registry, "_builders", dict(registry._builders))
