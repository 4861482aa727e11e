"""The `LRScheduler` contract, on torch's optimizers and under trainers' wrappers."""

import copy
import gc
import io
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.optim.lr_scheduler import LRScheduler

from optim_factory import (
    AdamWConfig,
    CosineSchedulerConfig,
    SchedulerConfig,
    TrainHyperParams,
    build_optimizer,
    build_scheduler,
    load_config,
)
from optim_factory.registry import SCHEDULERS
from tests.config.helpers import close, isolate, run, sgd

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:scheduler.min_lr")

HALVING = {"scheduler_type": "step", "step_size": 1, "gamma": 0.5}


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def group(**keys):
    return {"params": [torch.zeros(2, requires_grad=True)], **keys}


def test_one_multiplier_keeps_the_ratios_between_groups_down_to_the_floor():
    optimizer, config = sgd(1.0, 4.0, 0.0), CosineSchedulerConfig(min_lr=0.25, warmup_ratio=0.2)
    scheduler = build_scheduler(optimizer, config, num_training_steps=10)
    run(scheduler, 10)
    assert isinstance(scheduler, LRScheduler)
    assert rates(optimizer) == scheduler.get_last_lr() == [0.25, 1.0, 0.0]
    assert scheduler.base_lrs == [1.0, 4.0, 0.0]
    assert config == CosineSchedulerConfig(min_lr=0.25, warmup_ratio=0.2)


@pytest.mark.parametrize(("section", "floor"), [({}, 0.25), ({"learning_rate": 0.5}, 0.5)])
def test_min_lr_refers_to_the_configs_rate_or_else_to_the_optimizers(section, floor):
    optimizer = torch.optim.SGD([group(lr=8.0)], lr=1.0)
    config = {"optimizer": section, "scheduler": {"min_lr": 0.25, "num_training_steps": 1}}
    assert run(build_scheduler(optimizer, config), 2) == [8.0, 8.0 * floor]


@pytest.mark.parametrize("key", ["min_lr", "lr_start"])
def test_a_config_rate_that_is_not_the_optimizers_is_reported_where_it_matters(key):
    def build(rate, **keys):
        config = {"optimizer": {"learning_rate": rate}, "scheduler": {"warmup_ratio": 0.5, **keys}}
        build_scheduler(sgd(1.0, 3.0), config, num_training_steps=4)

    with pytest.warns(UserWarning, match=rf"{key} = 0.001 .* comes out as 0.1\."):
        build(0.01, **{key: 0.001})
    build(0.01, min_lr_ratio=0.1)
    build(3.0, **{key: 0.001})


def test_a_tensor_lr_is_written_in_place_and_never_shared():
    shared = torch.tensor(1.0)
    optimizer = torch.optim.SGD([group(), group()], lr=shared)
    scheduler = build_scheduler(optimizer, HALVING)
    optimizer.param_groups[1]["initial_lr"] = 4.0
    run(scheduler, 1)
    optimizer.add_param_group(group())
    optimizer.add_param_group(group())
    run(scheduler, 1)
    assert optimizer.param_groups[0]["lr"] is shared
    assert rates(optimizer) == [0.25, 1.0, 0.25, 0.25]
    assert len({id(each["lr"]) for each in optimizer.param_groups}) == 4


def test_an_added_group_is_scheduled_from_its_first_update():
    optimizer = sgd(1.0)
    scheduler = build_scheduler(optimizer, HALVING)
    run(scheduler, 2)
    optimizer.add_param_group(late := group(lr=8.0))
    (weight,) = late["params"]
    weight.grad = torch.ones(2)
    run(scheduler, 1)
    assert weight.tolist() == [-2.0, -2.0]
    assert scheduler.get_last_lr() == [0.125, 1.0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ["cosine", "reduce_on_plateau"])
def test_a_copy_goes_on_alike_and_alone(clone, name):
    section = {"scheduler_type": name, "num_warmup_steps": 5, "num_training_steps": 9}
    scheduler = build_scheduler(sgd(1.0), section)
    run(scheduler, 2)
    twin = clone(scheduler)
    expected = run(twin, 8)
    assert scheduler.last_epoch == 2
    assert run(scheduler, 8) == expected


@pytest.mark.parametrize("name", ["cosine", "reduce_on_plateau"])
def test_a_pickle_names_only_the_scheduler_and_its_config(name):
    section = {"scheduler_type": name, "num_training_steps": 9, "hold_on_skip": True}
    scheduler = build_scheduler(sgd(1.0), {**section, "ramps": {"momentum": [[0, 0.1]]}})
    run(scheduler, 2)
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(scheduler))).load()
    ours = {name for module, name in named if module.startswith("optim_factory.schedules")}
    assert ours == {type(scheduler).__name__, type(scheduler.config).__name__}


@pytest.mark.parametrize("stepped", [0, 1])
def test_of_two_schedulers_the_one_that_is_stepped_starts_the_groups(stepped):
    model = torch.nn.Linear(1, 1)
    config = {"lr_groups": [{"name": "late", "include": ["bias"], "start_step": 2}]}
    optimizer = build_optimizer(model, config)
    schedulers = [build_scheduler(optimizer, HALVING) for _ in range(2)]
    model(torch.ones(1)).sum().backward()
    schedulers[stepped].step(2)
    optimizer.step()
    assert optimizer.state[model.bias]["step"] == 1


def test_a_dropped_scheduler_lets_go_of_the_rates():
    optimizer = sgd(1.0)
    run(build_scheduler(optimizer, HALVING), 2)
    gc.collect()
    optimizer.load_state_dict(sgd(3.0).state_dict())
    assert rates(optimizer) == [3.0]


def test_step_takes_an_update_index_but_no_metric():
    scheduler = build_scheduler(sgd(1.0), HALVING)
    scheduler.step(3)
    with pytest.raises(TypeError, match="reduce_on_plateau"):
        scheduler.step(0.3)
    assert scheduler.get_last_lr() == [0.125]


@pytest.fixture
def register_own(monkeypatch):
    """Takes the builder of the type `own`, which has a key named like the optimizer's rate."""
    isolate(monkeypatch, SCHEDULERS)

    @SCHEDULERS.register_config("own")
    class Own(SchedulerConfig):
        learning_rate: float = 0.5

    return SCHEDULERS.register_builder("own")


def test_a_schedules_own_learning_rate_key_survives_a_resume(register_own):
    register_own(lambda config: lambda t: config.learning_rate**t)
    first, second = (build_scheduler(sgd(1.0), {"scheduler_type": "own"}) for _ in range(2))
    run(first, 1)
    second.load_state_dict(first.state_dict())
    assert run(second, 2) == [0.5, 0.25]


def test_a_builder_that_returns_no_function_fails_before_the_warm_up(register_own):
    register_own(lambda config: 1.0)
    with pytest.raises(TypeError, match="must return a function"):
        build_scheduler(sgd(1.0), {"scheduler_type": "own", "num_warmup_steps": 100})


def test_swapped_arguments():
    with pytest.raises(TypeError, match="optimizer first"):
        build_scheduler(HALVING, sgd(1.0))


def test_a_schedule_that_is_not_stepped_says_so_once_unless_it_is_flat():
    moving, flat = (build_scheduler(sgd(1.0), {**HALVING, "gamma": g}) for g in (0.5, 1))
    for optimizer in 2 * [moving.optimizer] + 8 * [flat.optimizer]:
        optimizer.step()
    with pytest.warns(UserWarning, match="interval"):
        moving.optimizer.step()
    moving.step()
    for _ in range(4):
        moving.optimizer.step()


@pytest.fixture
def prepare(monkeypatch):
    """Wraps a scheduler as Accelerate does, in a process that is told it is one of four."""
    module = pytest.importorskip("accelerate.scheduler")
    monkeypatch.setattr(module, "AcceleratorState", lambda: SimpleNamespace(num_processes=4))
    return lambda inner: module.AcceleratedScheduler(inner, SimpleNamespace(step_was_skipped=False))


def test_under_accelerate_four_processes_give_the_one_process_curve(prepare):
    optimizer = sgd(1.0)
    prepared, seen = prepare(build_scheduler(optimizer, HALVING)), []
    for _ in range(4):
        seen += rates(optimizer)
        optimizer.step()
        prepared.step()
    assert seen == close(0.5**t for t in range(4))


def test_under_accelerate_a_metric_counts_once(prepare):
    optimizer = sgd(1.0)
    section = {"scheduler_type": "reduce_on_plateau", "patience": 0, "factor": 0.5}
    prepared = prepare(build_scheduler(optimizer, section))
    for _ in range(3):
        optimizer.step()
        prepared.step(1.0)
    assert rates(optimizer) == [0.25]


def edited(config):
    config.optimizer.learning_rate = 1e-4
    return config


@pytest.mark.parametrize(
    ("make", "floor"),
    [
        (lambda s: TrainHyperParams(optimizer=AdamWConfig(learning_rate=1e-4), scheduler=s), 0.1),
        (lambda s: TrainHyperParams(optimizer=AdamWConfig("adamw", 1e-4), scheduler=s), 0.1),
        (lambda s: TrainHyperParams(optimizer={"learning_rate": 1e-4}, scheduler=s), 0.1),
        (lambda s: edited(TrainHyperParams(scheduler=s)), 0.1),
        (lambda s: edited(load_config({"scheduler": s})), 0.1),
        (lambda s: TrainHyperParams(optimizer=AdamWConfig(eps=0.1), scheduler=s), 1e-5),
        (lambda s: TrainHyperParams(optimizer=replace(AdamWConfig(), eps=0.1), scheduler=s), 1e-5),
        (
            lambda s: TrainHyperParams(
                optimizer=replace(AdamWConfig(learning_rate=1e-4), eps=0.1), scheduler=s
            ),
            0.1,
        ),
        (lambda s: load_config({"scheduler": s}), 1e-5),
    ],
)
def test_a_rate_that_is_given_counts_as_set_even_at_its_default(make, floor):
    config = copy.deepcopy(make({"min_lr": 1e-5, "num_training_steps": 4}))
    assert build_scheduler(sgd(1.0), config).multiplier(4) == pytest.approx(floor)
