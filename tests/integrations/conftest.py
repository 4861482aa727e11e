import sys

import pytest
from torch.optim import SGD

from optim_factory import OptimizerConfig
from optim_factory.registry import OPTIMIZERS


@pytest.fixture(autouse=True)
def on_the_cpu_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)
    yield
    if state := sys.modules.get("accelerate.state"):  # It keeps its settings in a singleton.
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def torch_sgd(monkeypatch):
    """The name of torch's own SGD, registered for one test."""
    monkeypatch.setitem(OPTIMIZERS.classes, "torch_sgd", OptimizerConfig)
    monkeypatch.setitem(OPTIMIZERS._builders, "torch_sgd", lambda g, _: SGD(g, momentum=0.5))
    return "torch_sgd"
