"""Each look up the call stack, under the real caller."""

import dataclasses
import importlib
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from optim_factory import ConfigError, OptimFactoryWarning, build_optimizer, call_stack
from tests.distributed import world
from tests.test_layout import SOURCES


def test_no_other_module_looks():
    looks = re.compile(r"_getframe|currentframe|f_back|inspect\.stack|walk_stack|extract_stack")
    assert [p.name for p in SOURCES if looks.search(p.read_text("utf-8"))] == ["call_stack.py"]


def test_a_gradient_scaler():
    weight, seen = nn.Parameter(torch.ones(1)), []
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu")
    optimizer.register_step_pre_hook(lambda *_: seen.append(call_stack.calling_scaler()))
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    optimizer.step()
    assert seen == [scaler, None]


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    seen = []

    class Local(torch.optim.SGD):
        def __init__(self, params):
            seen.append(call_stack.calling_zero())
            super().__init__(params)

    zero = ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), Local)
    assert [*seen, call_stack.calling_zero()] == [zero, None]


def test_zero_redundancy_optimizer():
    world.run(2, zero_redundancy)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_planner(tmp_path):
    seen = []

    class Watching(dict):
        def items(self):
            seen.append(call_stack.planned_dcp_load())
            return super().items()

    state = {"outer": Watching(x=torch.ones(2))}
    dcp.save(state, checkpoint_id=tmp_path)
    assert not any(seen)
    dcp.load(state, checkpoint_id=tmp_path)
    root, stored = next(filter(None, seen))
    assert (root["outer"] is state["outer"], list(stored)) == (True, ["outer.x"])


def test_dcps_dummy_step():
    model, seen = nn.Linear(2, 2), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append(call_stack.in_dcps_dummy_step()))
    get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    assert seen == [True, False]


def test_dataclasses_replace():
    seen = []

    @dataclasses.dataclass
    class Point:
        x: int

        def __new__(cls, x):
            seen.append(call_stack.replaced_object())
            return super().__new__(cls)

    dataclasses.replace(original := Point(1), x=2)
    assert seen == [None, original]


def test_a_warning_points_at_the_users_line():
    with pytest.warns(OptimFactoryWarning) as caught:
        build_optimizer(nn.Linear(2, 2).bfloat16(), {"optimizer_type": "torch.optim.SGD"})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning(package):
    pl, seen = importlib.import_module(package), []

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            seen.append(call_stack.lightning_monitors_groups())
            return build_optimizer(self, {"optimizer_type": "sgd", "step_in_backward": True})

    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    for callbacks in ([], [pl.callbacks.LearningRateMonitor()]):
        logger = pl.loggers.logger.DummyLogger()
        pl.Trainer(max_steps=1, callbacks=callbacks, logger=logger, **quiet).fit(Task(), [0])
    assert [*seen, call_stack.lightning_monitors_groups()] == [False, True, False]
    scaling = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    for cause, keys in {
        "gradient_clip_val": {"gradient_clip_val": 1},
        "accumulate_grad_batches": {"accumulate_grad_batches": 2},
        "loss scaler": {"plugins": scaling},
    }.items():
        with pytest.raises(ConfigError, match=f"step_in_backward.*{cause}"):
            pl.Trainer(max_steps=1, logger=False, **keys, **quiet).fit(Task(), [0])
