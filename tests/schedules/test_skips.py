"""`hold_on_skip`: a run with skipped updates equals one that never saw those batches."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch

from optim_factory import build_optimizer
from optim_kernels.backends.portable.backend import Backend
from tests.schedules.training import ORDERS, Run, assert_same_weights, backward

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is", "ignore:TypedStorage"
)

BAD = (0, 1, 4, 7)
GOOD = [batch for batch in range(10) if batch not in BAD]
SECTION = {"scheduler_type": "linear", "num_warmup_steps": 2, "num_training_steps": 6}
LATE = {"lr_groups": [{"name": "vision", "include": ["vision"], "start_step": 3}]}


def recipe(section=SECTION, **keys):
    section = {"hold_on_skip": True, "ramps": {"betas.0": [[0, 0.5], [5, 0.9]]}, **section}
    return {"optimizer": {"learning_rate": 0.1, **keys}, "scheduler": section}


def assert_as_without_the_bad_batches(run, make=build_optimizer):
    section = {**run.config["scheduler"], "hold_on_skip": False}
    clean = Run({**run.config, "scheduler": section}, make)
    clean.train(GOOD)
    assert_same_weights(run.model, clean.model, 1e-6)
    assert run.scheduler.state_dict()["step"] == len(GOOD)


@pytest.fixture(params=["at once", "late"])
def waits(request, monkeypatch):
    """As on an accelerator, an outcome may reach the host only when someone waits for it."""
    waits = []

    def fetch(self, outcome):
        def read(wait):
            waits.extend([True] * wait)
            return outcome.tolist() if wait else None

        return read

    if request.param == "late":
        monkeypatch.setattr(Backend, "fetch", fetch)
    return waits


@pytest.mark.parametrize(
    "config",
    [
        recipe(**LATE),
        recipe(optimizer_type="muon", **LATE),
        recipe(optimizer_type="torch.optim.AdamW", **LATE),
        recipe({"scheduler_type": "reduce_on_plateau", "num_warmup_steps": 5}, **LATE),
    ],
)
def test_a_skipped_update_moves_neither_rate_nor_ramp_nor_start(config, waits):
    run = Run(config)
    run.train(range(10), bad=BAD)
    assert_as_without_the_bad_batches(run)


def test_without_the_key_the_schedule_moves_on():
    run = Run(recipe({**SECTION, "hold_on_skip": False}))
    run.train(range(3), bad=BAD)
    assert run.scheduler.last_epoch == 3


def test_a_spike_holds_too():
    run = Run(recipe({**SECTION, "num_training_steps": 20}, skip_spikes={"window": 8, "sigma": 50}))
    for batch in range(8):
        backward(run.model, batch, 1e6 if batch == 6 else 1.0)
        run.optimizer.step()
        run.scheduler.step()
    assert (run.optimizer.skipped_steps, run.scheduler.last_epoch) == (1, 7)


def test_only_the_next_step_or_the_end_of_the_run_waits_for_an_outcome(waits):
    run, batch = Run(recipe()), 0
    while not run.scheduler.should_stop:
        backward(run.model, batch, math.nan if batch in BAD else 1.0)
        run.optimizer.step()
        waits.clear()
        run.scheduler.step()
        run.scheduler.get_last_lr()
        assert not waits
        batch += 1
    assert batch == 10


@pytest.mark.parametrize(
    ("keys", "make"),
    [
        ({}, build_optimizer),
        ({"max_grad_norm": 0}, build_optimizer),
        ({"optimizer_type": "torch.optim.AdamW"}, build_optimizer),
        ({}, lambda model, _: torch.optim.AdamW(model.parameters(), 0.1)),
        ({}, lambda model, _: torch.optim.AdamW(model.parameters(), 0.1, fused=True)),
    ],
)
@pytest.mark.parametrize("loop_holds_too", [False, True])
def test_it_holds_once_under_a_grad_scaler(keys, make, loop_holds_too, waits):
    run, scaler = Run(recipe(**keys), make), torch.amp.GradScaler("cpu", 1024.0)
    for batch in range(10):
        scale = scaler.scale(torch.tensor(1.0))
        backward(run.model, batch, scale * (math.inf if batch in BAD else 1.0))
        scaler.step(run.optimizer)
        scaler.update()
        if not (loop_holds_too and scaler.get_scale() < scale):
            run.scheduler.step()
    assert_as_without_the_bad_batches(run, make)


def test_it_holds_once_under_accelerate_on_four_processes(monkeypatch, waits):
    module = pytest.importorskip("accelerate.scheduler")
    monkeypatch.setattr(module, "AcceleratorState", lambda: SimpleNamespace(num_processes=4))
    run = Run(recipe())
    prepared = module.AcceleratedScheduler(run.scheduler, SimpleNamespace(step_was_skipped=False))
    for batch in range(10):
        backward(run.model, batch, math.nan if batch in BAD else 1.0)
        run.optimizer.step()
        prepared.step()
    assert_as_without_the_bad_batches(run)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("through_dcp", [False, True])
@pytest.mark.parametrize("last", [3, 4])
@pytest.mark.parametrize("is_between_the_steps", [False, True])
def test_it_resumes_exactly(tmp_path, order, through_dcp, last, is_between_the_steps, waits):
    run = Run(recipe(**LATE))
    run.train(range(last), bad=BAD)
    backward(run.model, last, math.nan if last in BAD else 1.0)
    run.optimizer.step()
    if not is_between_the_steps:
        run.scheduler.step()
    twin = run.resumed(order, folder=through_dcp and tmp_path)
    for each in (run, twin):
        if is_between_the_steps:
            each.scheduler.step()
        each.train(range(last + 1, 10), bad=BAD)
    assert_same_weights(run.model, twin.model)
    assert_as_without_the_bad_batches(twin)


def test_winding_forward_without_updates_is_reported():
    scheduler = Run(recipe()).scheduler
    for _ in range(19):
        scheduler.step()
    with pytest.warns(UserWarning, match=r"call step\(update\)"):
        scheduler.step()
    scheduler.step(3)
    assert scheduler.last_epoch == 3


@pytest.mark.parametrize("kind", ["adamw", "torch.optim.AdamW"])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_it_holds_with_a_closure_also_after_one_that_raised(kind, by_keyword, waits):
    run = Run(recipe(optimizer_type=kind, **LATE))
    for batch in range(10):
        with pytest.raises(ZeroDivisionError):
            run.optimizer.step(lambda: 1 / 0)
        closure = functools.partial(backward, run.model, batch, math.nan if batch in BAD else 1.0)
        run.optimizer.step(closure=closure) if by_keyword else run.optimizer.step(closure)
        run.scheduler.step()
    assert_as_without_the_bad_batches(run)
