"""An edit of a group's learning rate lasts, and another scheduler's write is no edit."""

import copy
import gc

import pytest
import torch
from torch.optim.lr_scheduler import ChainedScheduler, ConstantLR, ReduceLROnPlateau

from optim_factory import build_optimizer, build_scheduler
from tests.config.helpers import close, run, sgd
from tests.schedules.training import ORDERS, Run

pytestmark = pytest.mark.filterwarnings("ignore:step.. found no gradient")

LINEAR = {"scheduler_type": "linear", "num_warmup_steps": 3, "num_training_steps": 13}
CURVE = [0.25, 0.5, 0.75, *(k / 10 for k in range(10, 0, -1))]
OPTIMIZERS = {
    "torch": lambda: sgd(1.0),
    "tensor lr": lambda: torch.optim.SGD([torch.zeros(1)], torch.tensor(1.0, dtype=torch.float64)),
    "ours": lambda: build_optimizer(torch.nn.Linear(1, 1), {"learning_rate": 1.0}),
    "by name": lambda: build_optimizer(
        torch.nn.Linear(1, 1), {"optimizer_type": "torch.optim.SGD", "learning_rate": 1.0}
    ),
}


def used(scheduler, updates, group=0):
    """The learning rate that each update was taken at."""
    rates = []
    for _ in range(updates):
        scheduler.optimizer.step()
        rates.append(float(scheduler.optimizer.param_groups[group]["lr"]))
        scheduler.step()
    return rates


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("at", "peak"), [(0, 0.2), (2, 0.2), (3, 0.2), (8, 0.4)])
def test_it_sets_the_peak_in_the_warm_up_and_later_rescales_the_rest(kind, at, peak):
    used(scheduler := build_scheduler(OPTIMIZERS[kind](), LINEAR), at)
    scheduler.optimizer.param_groups[0]["lr"] = 0.2
    assert used(scheduler, 13 - at) == close(peak * factor for factor in CURVE[at:])


def test_an_edit_counts_between_the_two_steps_and_inside_a_closure():
    used(scheduler := build_scheduler(OPTIMIZERS["ours"](), LINEAR), 4)
    group = scheduler.optimizer.param_groups[0]
    scheduler.optimizer.step(lambda: group.update(lr=group["lr"] / 2))
    group["lr"] /= 2
    scheduler.step()
    assert used(scheduler, 2) == close([0.8 / 4, 0.7 / 4])


def test_only_that_group_moves_and_it_can_be_paused():
    used(scheduler := build_scheduler(sgd(1.0, 1.0), LINEAR), 4)
    scheduler.optimizer.param_groups[1]["lr"] = 0.0
    assert used(scheduler, 2, group=1) == [0, 0]
    scheduler.optimizer.param_groups[1]["lr"] = 0.07
    assert used(scheduler, 1, group=1) == close([0.07])
    assert scheduler.get_last_lr() == close([0.6, 0.06])


def test_where_the_schedule_is_at_zero_it_sets_the_peak():
    groups = [{"name": "late", "include": ["head"], "start_step": 3}]
    training = Run(
        {"optimizer": {"lr_groups": groups}, "scheduler": {"scheduler_type": "constant"}}
    )
    training.train(range(2))
    training.optimizer.param_groups[1]["lr"] = 0.5
    assert [rates[1] for rates in training.train(range(2))] == [0, 0.5]


def test_a_hand_written_warm_up_may_read_initial_lr():
    scheduler, rates = build_scheduler(sgd(1.0), {"scheduler_type": "constant"}), []
    group = scheduler.optimizer.param_groups[0]
    for update in range(5):
        group["lr"] = group["initial_lr"] * update / 4
        rates += used(scheduler, 1)
    assert [*rates, *used(scheduler, 2)] == [0, 0.25, 0.5, 0.75, 1, 1, 1]


def test_a_copy_follows_an_edit_too():
    used(scheduler := build_scheduler(sgd(1.0), LINEAR), 8)
    scheduler = copy.deepcopy(scheduler)
    scheduler.optimizer.param_groups[0]["lr"] = 0.05
    assert used(scheduler, 2) == close([0.05, 0.04])


@pytest.mark.parametrize("order", ORDERS)
def test_a_new_learning_rate_in_the_config_ends_an_edit(order):
    training = Run({"optimizer": {"learning_rate": 1.0}, "scheduler": LINEAR})
    training.optimizer.param_groups[0]["lr"] = 0.05
    training.train(range(8))
    twin = training.resumed(order, config={"optimizer": {"learning_rate": 2}, "scheduler": LINEAR})
    assert used(twin.scheduler, 2) == close([1.0, 0.8])


def test_an_edited_initial_lr_wins():
    used(scheduler := build_scheduler(sgd(1.0), LINEAR), 8)
    scheduler.optimizer.param_groups[0].update(lr=7.0, initial_lr=2.0)
    assert used(scheduler, 2) == close([1.0, 0.8])


@pytest.mark.parametrize("order", ORDERS)
def test_an_edit_just_before_a_checkpoint_is_in_it(order):
    training = Run({"optimizer": {"learning_rate": 1.0}, "scheduler": LINEAR})
    training.train(range(8))
    training.optimizer.param_groups[0]["lr"] = 0.05
    copied = copy.deepcopy(training.scheduler)
    assert used(training.resumed(order).scheduler, 2) == used(copied, 2) == close([0.05, 0.04])


@pytest.mark.parametrize(("ours_first", "is_frozen"), [(True, False), (False, False), (True, True)])
def test_a_chained_schedulers_write_is_no_edit(ours_first, is_frozen, request):
    ours = build_scheduler(optimizer := sgd(1.0), LINEAR)
    theirs = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    chain = ChainedScheduler([ours, theirs] if ours_first else [theirs, ours])
    if is_frozen:
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    factor = 0.5 if ours_first else 1
    assert used(chain, 8) == close([CURVE[0], *(factor * each for each in CURVE[1:8])])


def test_neither_is_its_first_write_nor_that_of_a_second_scheduler_of_ours():
    first = build_scheduler(optimizer := sgd(1.0), LINEAR)
    theirs = ConstantLR(optimizer, 0.5)
    assert used(theirs, 1) == [0.125]
    assert used(build_scheduler(optimizer, {"scheduler_type": "constant"}), 2) == [1, 1]
    assert first.get_lr() == [0.25]


def test_a_cut_by_torchs_plateau_scheduler_lasts():
    run(scheduler := build_scheduler(sgd(1.0), LINEAR), 8)
    plateau = ReduceLROnPlateau(scheduler.optimizer, patience=0)
    plateau.step(1.0)
    plateau.step(1.0)
    assert used(scheduler, 2) == close([0.05, 0.04])


def test_an_optimizers_own_write_is_no_edit():
    class Halving(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] /= 2
            super().step()

    sgd(1.0)  # With that, torch runs the hooks around both steps.
    scheduler = build_scheduler(Halving([torch.zeros(1)], lr=1.0), LINEAR)
    assert used(scheduler, 6) == close(factor / 2 for factor in CURVE[:6])
