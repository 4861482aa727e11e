"""A schedule for each group, and staged training."""

import copy
import pickle
import warnings

import pytest
import torch

from optim_factory import ConfigError, build_optimizer, build_scheduler, load_config
from optim_factory.schedules import describe_schedule, ramped_names
from tests.config.helpers import close, sgd, wave
from tests.optimizer.support import reported
from tests.schedules.training import ORDERS, Run, assert_same_weights, backward, network

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is", "ignore:TypedStorage"
)

LINEAR = {"scheduler_type": "linear", "num_warmup_steps": 1, "num_training_steps": 10}
COSINE = {"scheduler_type": "cosine", "num_warmup_steps": 2, "min_lr": 0.002}
VISION = {"name": "vision", "include": ["vision"], "lr_scale": 0.1, "start_step": 3}
HEAD = {"name": "head", "include": ["head"], "stop_step": 7}
TYPES = {
    "adamw": {},
    "muon": {"optimizer_type": "muon"},
    "class": {"optimizer_type": "torch.optim.AdamW"},
}


def recipe(*groups, top=LINEAR, **keys):
    optimizer = {"learning_rate": 0.1, "weight_decay": 0.1, "lr_groups": list(groups), **keys}
    return {"optimizer": optimizer, "scheduler": top}


def staged(**keys):
    return recipe({**VISION, "scheduler": COSINE}, HEAD, **keys)


def curve_of(run, name, batches):
    names = [group["name"] for group in run.optimizer.param_groups]
    return [used[names.index(name)] for used in run.train(batches)]


@pytest.mark.parametrize("kind", ["adamw", "class"])
def test_staged_training_equals_a_loop_that_freezes_and_unfreezes_by_hand(kind):
    betas = {"betas": [0.9, 0.999]} if kind == "adamw" else {}
    run, model = Run(staged(max_grad_norm=0.05, **TYPES[kind], **betas)), network()
    run.train(range(10))
    groups = [{"params": layer.parameters()} for layer in model.values()]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1)
    vision, trunk, head = optimizer.param_groups
    for t in range(10):
        model.vision.requires_grad_(t >= 3)
        model.head.requires_grad_(t < 7)
        trunk["lr"] = head["lr"] = 0.05 if t < 1 else 0.1 * (10 - t) / 9
        vision["lr"] = 0.01 * (t - 2) / 3 if t < 5 else 0.002 + 0.008 * wave((t - 5) / 5)
        backward(model, t)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    assert_same_weights(run.model, model, 2e-6)


def test_a_late_group_without_a_section_has_the_runs_curve_from_its_start_to_the_horizon():
    run = Run(recipe(VISION, HEAD))
    assert run.scheduler.get_last_lr() == [0.05, 0.0, 0.05]
    expected = [0, 0, 0, 0.005, *(0.01 * (10 - t) / 6 for t in range(4, 11))]
    assert curve_of(run, "vision", range(11)) == close(expected)
    assert curve_of(Run(recipe(HEAD)), "head", range(9))[6:] == close([0.4 / 9, 0, 0])


@pytest.mark.parametrize(
    "keys", [{"decay_end_step": 8}, {"num_stable_steps": 6}, {"decay_ratio": None}]
)
def test_a_late_group_shares_the_updates_that_the_runs_section_fixes(keys):
    top = {"scheduler_type": "warmup_stable_decay", "num_decay_steps": 2, **keys}
    used = Run(recipe(VISION, top={**top, "num_training_steps": 10})).train(range(10))[3:]
    assert [vision for _, vision in used] == close(base / 10 for base, _ in used)


def test_a_groups_own_horizon_counts_from_its_start():
    own = {"scheduler_type": "linear", "num_training_steps": 2}
    run = Run(recipe({**VISION, "scheduler": own}))
    assert curve_of(run, "vision", range(7))[3:] == close([0.01, 0.005, 0, 0])


def test_a_group_that_is_added_later_joins_its_curve():
    def without_the_vision_bias(model, config):
        model.vision.bias.requires_grad_(False)
        return build_optimizer(model, config)

    run = Run(staged(), without_the_vision_bias)
    run.train(range(2))
    run.optimizer.add_param_group({"params": [run.model.vision.bias.requires_grad_()]})
    used = run.train(range(2, 8))
    assert [rates[-1] for rates in used] == [rates[1] for rates in used]
    assert used[0][-1] == 0 < used[1][-1]


def test_the_scheduler_section_alone_keeps_the_optimizers_group_schedules():
    whole, parts = Run(staged()), Run(staged(), with_scheduler=False)
    parts.scheduler = build_scheduler(parts.optimizer, LINEAR)
    assert parts.train(range(10)) == whole.train(range(10))


def test_a_plateaus_cuts_spare_a_group_with_its_own_section():
    top = {"scheduler_type": "reduce_on_plateau", "patience": 0, "factor": 0.5}
    own = {"name": "head", "include": ["head"], "scheduler": {"scheduler_type": "constant"}}
    run = Run(recipe(VISION, own, top=top))
    run.train(range(3))
    for _ in range(2):
        run.scheduler.step(1.0)
    assert run.scheduler.get_last_lr() == close([0.05, 0.005, 0.1])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("through_dcp", [False, True])
@pytest.mark.parametrize("updates", [2, 3, 8])
@pytest.mark.parametrize("kind", TYPES)
def test_it_resumes_before_at_and_after_the_unfreezing(tmp_path, order, through_dcp, updates, kind):
    run = Run(staged(**TYPES[kind]))
    run.train(range(updates))
    twin = run.resumed(order, folder=through_dcp and tmp_path)
    assert twin.train(range(updates, 10)) == run.train(range(updates, 10))
    assert_same_weights(run.model, twin.model)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("whose", ["checkpoint", "config", "auto"])
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"start_step": 5}, "start_step of the group 'vision': 3 in the checkpoint, 5 here"),
        ({"scheduler": None}, "cosine in the checkpoint, the run's here"),
        ({"scheduler": {"scheduler_type": "step"}}, "cosine in the checkpoint, step here"),
        ({"scheduler": {**COSINE, "min_lr": 0.004}}, "min_lr of the group 'vision'"),
    ],
)
def test_edits_to_a_groups_schedule_follow_resume_settings(order, whose, edit, words, caplog):
    edited = recipe({**VISION, "scheduler": COSINE, **edit}, HEAD, resume_settings=whose)
    run, reference = Run(staged()), Run(staged() if whose == "checkpoint" else edited)
    run.train(range(2))
    reference.train(range(2))
    # The optimizer reports a moved stage too.
    warnings.filterwarnings("ignore", r"Settings differ.*\n  start_step and stop_step.*\nThe ")
    with reported(caplog, words, whose):
        twin = run.resumed(order, config=edited)
    assert twin.train(range(2, 10)) == reference.train(range(2, 10))
    assert_same_weights(twin.model, reference.model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(clone):
    run = Run(staged(top={**LINEAR, "hold_on_skip": True, "ramps": {"eps": [[0, 0.1], [9, 1]]}}))
    run.train(range(2), bad=[1])
    twin = clone(run)
    assert twin.train(range(2, 10)) == run.train(range(2, 10))
    assert_same_weights(run.model, twin.model)


def test_a_start_that_waits_for_a_scheduler_which_is_never_stepped_is_reported():
    run = Run(recipe(VISION, top={"scheduler_type": "constant"}))
    backward(run.model, 0)
    run.optimizer.step()
    run.optimizer.step()
    with pytest.warns(UserWarning, match="without scheduler.step"):
        run.optimizer.step()


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"start_step": 10}, "start_step", "would never train"),
        ({"scheduler": {"hold_on_skip": True}}, "scheduler.hold_on_skip", "Move it"),
        ({"scheduler": {"min_lr": 0.05}}, "scheduler.min_lr", "above the learning rate"),
        (
            {"scheduler": {"scheduler_type": "reduce_on_plateau"}},
            "scheduler.scheduler_type",
            "metric",
        ),
        (
            {"weight_decay": 0.5, "scheduler": {"ramps": {"weight_decay": [[0, 0.1]]}}},
            "scheduler.ramps.weight_decay",
            "moves nothing",
        ),
    ],
)
def test_a_group_that_cannot_mean_what_it_says_is_refused(keys, key, words):
    with pytest.raises(ConfigError, match=words) as caught:
        Run(recipe(HEAD, {**VISION, **keys}))
    assert caught.value.key == f"optimizer.lr_groups[1].{key}"


@pytest.mark.parametrize("group", [VISION, HEAD, {**HEAD, "stop_step": None, "scheduler": COSINE}])
def test_a_plain_torch_optimizer_is_refused(group):
    with pytest.raises(ConfigError, match="Build the optimizer with build_optimizer"):
        build_scheduler(sgd(0.1), recipe(group))


def test_the_summary_tells_the_whole_recipe_without_a_horizon():
    own = {**COSINE, "ramps": {"betas.0": [[0, 0.8], ["50%", 0.9]]}}
    top = {"ramps": {"weight_decay": [[0, 0.2], [1000, 0]]}}
    config = load_config(recipe({**VISION, "scheduler": own}, HEAD, top=top))
    assert ramped_names(config) == {"betas.0", "weight_decay"}
    assert describe_schedule(config) == (
        "Ramp of weight_decay: 0.2 at update 0, 0 at update 1,000.",
        "Group vision takes part from update 3 on.",
        "Group vision has its own cosine schedule from update 3: num_warmup_steps 2, min_lr 0.002.",
        "Group vision's ramp of betas.0: 0.8 at update 3, 0.9 at 50% of its schedule.",
        "Group head takes part from update 0 to 6.",
    )
    assert describe_schedule(load_config(recipe({**HEAD, "stop_step": None}))) == ()


def test_a_late_groups_shorter_warm_up_does_not_move_the_end_of_the_stable_part():
    top = {"scheduler_type": "warmup_stable_decay", "num_stable_steps": 12, "num_decay_steps": 4}
    top |= {"warmup_ratio": 0.2, "num_training_steps": 20}
    used = Run(recipe({**VISION, "start_step": 10}, top=top)).train(range(20))[12:]
    assert [vision for _, vision in used] == close(base / 10 for base, _ in used)


def test_a_group_cannot_start_after_the_decay_that_it_would_follow():
    top = {**LINEAR, "decay_end_step": 3}
    with pytest.raises(ConfigError, match=r"decay_end_step = 3: .*its own `scheduler`"):
        Run(recipe(VISION, top=top))
    assert curve_of(Run(recipe({**VISION, "scheduler": COSINE}, top=top)), "vision", range(6))[5]


def test_the_saved_state_grows_linearly_with_the_groups():
    def size(count):
        model = torch.nn.ModuleDict({f"m{i:03}": torch.nn.Linear(1, 1) for i in range(count)})
        groups = [{"name": n, "include": [n], "start_step": 1, "scheduler": COSINE} for n in model]
        config = recipe(*groups, top={**LINEAR, "ramps": {"eps": [[0, 0.1]]}})
        return len(build_scheduler(build_optimizer(model, config), config).state_dict()["details"])

    assert size(40) < 4 * size(10)
