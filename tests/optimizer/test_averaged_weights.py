"""`averaged_weights`, groups without an average and the ramp of its decay, beside float64."""

import copy
import pickle
import tempfile

import pytest
import torch
from accelerate import Accelerator
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.func import functional_call

from optim_factory import (
    AdamW,
    ConfigError,
    Muon,
    averaged_weights,
    build_optimizer,
    build_scheduler,
)
from tests.optimizer.support import (
    RULES,
    assert_same_bits,
    build,
    config,
    kernels_of,
    net,
    set_gradients,
    through_dcp,
    through_disk,
    train,
    weights,
)

KINDS = ["adamw", "muon", "torch.optim.AdamW"]
AVERAGE = {"decay": 0.75, "warmup": False}
WITHOUT = {"name": "without", "include": ["up.", "embed"], "weight_average": False}
LEFT_OUT = {"up.weight", "up.bias", "embed.weight"}
RAMP = {"scheduler_type": "constant", "ramps": {"weight_average.decay": [[0, 0.5], [4, 0.9]]}}
TOKENS = torch.arange(11)


def ramped(step):
    return min(0.9, 0.5 + 0.1 * step)


def start(rule, scheduler=RAMP, dtype=torch.float32, **keys):
    section = config(rule, **{"weight_average": AVERAGE, "lr_groups": [WITHOUT], **keys})
    model, cfg = net(dtype), {"optimizer": section, "scheduler": scheduler}
    optimizer = build_optimizer(model, cfg)
    return model, optimizer, build_scheduler(optimizer, cfg)


def expected_after(run, steps, decay, left_out=LEFT_OUT):
    """Trains, and averages the weights in float64 from where they are now."""
    model, optimizer, scheduler = run
    average = {name: w.double() for name, w in weights(model).items() if name not in left_out}
    for step in steps:
        train(model, optimizer, [step], scheduler)
        for name, weight in weights(model).items():
            if name in average:
                average[name].lerp_(weight.double(), 1 - decay(step, name))
    return average


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("rule", [*RULES, "torch.optim.AdamW", "torch.optim.Adagrad"])
def test_the_average_follows_its_ramp_in_the_groups_that_keep_one(rule, kernel):
    model, optimizer, _ = run = start(rule)
    held = averaged_weights(optimizer)
    assert_same_bits(held, {n: w for n, w in weights(model).items() if n not in LEFT_OUT})
    expected = expected_after(run, range(6), lambda step, _: ramped(step))
    assert_close(averaged_weights(optimizer), expected)
    assert_close(held, expected)  # They are the optimizer's own tensors.
    assert "ema" not in optimizer.state[model.up.weight]
    if rule in ("adamw", "lamb", "muon"):
        assert kernel in kernels_of(optimizer)

    plain, control = build(rule, lr_groups=[{**WITHOUT, "weight_average": None}])
    train(plain, control, range(6))
    assert_close(live := weights(model), weights(plain))
    with optimizer.ema_weights():
        assert_close(weights(model), live | expected)
    assert_same_bits(weights(model), live)


@pytest.mark.parametrize("rule", KINDS)
def test_a_groups_own_ramp_wins_and_the_warm_up_still_caps_the_decay(rule):
    own = {"scheduler_type": "constant", "ramps": {"weight_average.decay": [[0, 0.1]]}}
    groups = [{"name": "top", "include": ["head"], "scheduler": own}]
    run = start(rule, lr_groups=groups, weight_average={})

    def decay(step, name):
        return min(0.1 if name == "head.weight" else ramped(step), (2 + step) / (11 + step))

    expected = expected_after(run, range(4), decay, left_out=())
    assert_close(averaged_weights(run[1]), expected)


@pytest.mark.parametrize("rule", KINDS)
def test_a_teachers_pass_between_forward_and_backward(rule):
    (model, optimizer, _), (twin, control, _), teacher = start(rule), start(rule), net()
    for _ in range(3):
        student = model(TOKENS)
        with torch.no_grad():
            target = functional_call(model, averaged_weights(optimizer), TOKENS)
        (student - target.roll(1, 0)).square().mean().backward()

        with control.ema_weights():
            teacher.load_state_dict(twin.state_dict())
        assert_same_bits(target, teacher(TOKENS).detach())
        (twin(TOKENS) - target.roll(1, 0)).square().mean().backward()
        for each in (optimizer, control):
            each.step()
            each.zero_grad()
    assert_same_bits(weights(model), weights(twin))
    assert not torch.equal(target, student)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_under_step_in_backward_the_average_and_its_ramp_are_the_same(rule):
    runs = [start(rule, clip_scope="parameter", step_in_backward=on) for on in (False, True)]
    for model, optimizer, scheduler in runs * 4:
        student = model(TOKENS)
        with torch.no_grad():
            target = functional_call(model, averaged_weights(optimizer), TOKENS)
        (student - target.roll(1, 0)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_same_bits(*(averaged_weights(optimizer) for _, optimizer, _ in runs))


@pytest.mark.parametrize("rule", KINDS)
def test_a_graph_may_hold_an_average_that_has_not_begun(rule):
    model, optimizer, _ = start(rule)
    with torch.inference_mode():
        averaged_weights(optimizer)
    outputs = [functional_call(model, averaged_weights(optimizer), TOKENS) for _ in range(2)]
    sum(outputs).sum().backward()
    optimizer.step()
    assert model.up.weight.grad.any()
    assert model.down.weight.grad is None


@pytest.mark.parametrize("rule", KINDS)
def test_an_average_that_was_read_early_starts_at_weights_that_are_loaded_later(rule, kernel):
    model, optimizer, _ = run = start(rule)
    averaged_weights(optimizer)
    model.load_state_dict({name: weight + 1 for name, weight in weights(model).items()})
    set_gradients(model, 0, scale=torch.inf)
    optimizer.step()
    expected = expected_after(run, range(2), lambda step, _: ramped(step))
    assert_close(averaged_weights(optimizer), expected)


@pytest.mark.parametrize("rule", KINDS)
def test_a_checkpoint_gives_the_average_in_each_of_its_forms(rule):
    late = {"name": "late", "include": ["norm"], "start_step": 5}
    model, optimizer, scheduler = start(rule, lr_groups=[WITHOUT, late])
    train(model, optimizer, range(3), scheduler)
    expected = averaged_weights(optimizer)
    assert_same_bits(expected.pop("norm.bias"), model.norm.bias.detach())
    del expected["norm.weight"]
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    for saved in (
        through_disk(optimizer.state_dict()),
        get_optimizer_state_dict(model, optimizer),
        get_optimizer_state_dict(model, optimizer, options=flat),
    ):
        assert_same_bits(averaged_weights(saved), expected)
    assert not net().load_state_dict(averaged_weights(saved), strict=False).unexpected_keys


def test_wrappers_and_the_classes_with_torchs_constructors():
    for make in (AdamW, Muon):
        named = list((model := net()).named_parameters())
        groups = [{"params": named[:3], "weight_average": False}, {"params": named[3:]}]
        optimizer = make(groups, lr=0.01, weight_average=AVERAGE)
        run = model, optimizer, build_scheduler(optimizer, RAMP)
        expected = expected_after(run, range(3), lambda step, _: ramped(step))
        assert_close(averaged_weights(Accelerator(cpu=True).prepare(optimizer)), expected)


def test_ema_adamw_needs_no_further_key():
    run = start("ema_adamw", {"scheduler_type": "constant"}, weight_average=None, ema_decay=0.1)
    expected = expected_after(run, range(3), lambda *_: 0.1)
    assert_close(averaged_weights(run[1]), expected)


def resume(how, folder, source, target):
    target[0].load_state_dict(source[0].state_dict())
    if how == "plain":
        target[1].load_state_dict(through_disk(source[1].state_dict()))
    else:
        through_dcp(folder, source[:2], target[:2], flat=how == "flat")
    target[2].load_state_dict(through_disk(source[2].state_dict()))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["plain", "dcp", "flat"])
@pytest.mark.parametrize("rule", KINDS)
def test_a_resumed_run_has_the_bits_of_one_that_went_on(rule, how, tmp_path):
    keys = {"dtype": torch.bfloat16, "precision": "native"}
    source, target = start(rule, **keys), start(rule, **keys)
    train(*source[:2], range(2), source[2])
    resume(how, tmp_path, source, target)
    for model, optimizer, scheduler in (source, target):
        train(model, optimizer, range(2, 6), scheduler)
    assert_same_bits(averaged_weights(target[1]), averaged_weights(source[1]))
    assert averaged_weights(target[1])["head.weight"].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["plain", "dcp"])
@pytest.mark.parametrize("rule", KINDS)
@pytest.mark.parametrize("now", [False, None])
def test_a_resume_takes_a_groups_new_choice(rule, how, now, tmp_path):
    before = None if now is False else False
    source, target = (
        start(rule, lr_groups=[WITHOUT | {"weight_average": v}]) for v in (before, now)
    )
    train(*source[:2], range(2), source[2])
    resume(how, tmp_path, source, target)
    expected = expected_after(target, range(2, 4), lambda step, _: ramped(step), left_out=())
    train(*source[:2], range(2, 4), source[2])
    expected |= averaged_weights(source[1])
    if now is False:
        expected = {name: value for name, value in expected.items() if name not in LEFT_OUT}
    assert_close(averaged_weights(target[1]), expected)
    assert_close(averaged_weights(target[1].state_dict()), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["plain", "flat"])
@pytest.mark.parametrize("rule", KINDS)
def test_a_ramp_may_come_and_go_at_a_resume_since_it_adds_no_group_key(rule, how, tmp_path):
    without = {"scheduler_type": "constant", "ramps": None}
    for index, (before, now, decay) in enumerate([(without, RAMP, 0.7), (RAMP, without, 0.75)]):
        source, target = start(rule, before), start(rule, now)
        train(*source[:2], range(2), source[2])
        resume(how, tmp_path / str(index), source, target)
        train(*target[:2], [2], target[2])
        expected = averaged_weights(source[1])["head.weight"].lerp(target[0].head.weight, 1 - decay)
        assert_close(averaged_weights(target[1])["head.weight"], expected)


@pytest.mark.parametrize("rule", KINDS)
def test_a_pickle_keeps_the_ramped_decay(rule):
    model, optimizer, scheduler = start(rule)
    train(model, optimizer, range(2), scheduler)
    twin, copied = pickle.loads(pickle.dumps((model, optimizer)))
    train(model, optimizer, [2])
    train(twin, copied, [2])
    assert_same_bits(averaged_weights(copied), averaged_weights(optimizer))


@pytest.mark.parametrize("rule", KINDS)
def test_a_running_group_can_be_switched_off_and_on(rule):
    model, optimizer, _ = run = start(rule, lr_groups=None)
    for step, value in enumerate((None, False)):
        for group in optimizer.param_groups:
            group["weight_average"] = value
        train(model, optimizer, [step], run[2])
    assert averaged_weights(optimizer) == {}
    assert not any("ema" in state for state in optimizer.state.values())
    for group in optimizer.param_groups:
        group["weight_average"] = True
    expected = expected_after(run, range(2, 4), lambda step, _: ramped(step), left_out=())
    assert_close(averaged_weights(optimizer), expected)


@pytest.mark.parametrize("rule", KINDS)
def test_a_group_that_is_added_later_follows_the_config(rule):
    (model := net()).embed.requires_grad_(False)
    optimizer = build_optimizer(model, config(rule, weight_average=AVERAGE, lr_groups=[WITHOUT]))
    optimizer.add_param_group({"params": model.embed.requires_grad_().parameters()})
    train(model, optimizer, range(2))
    assert averaged_weights(optimizer).keys() == weights(model).keys() - LEFT_OUT


@pytest.mark.parametrize("rule", KINDS)
def test_inside_ema_weights_the_state_is_whole_and_an_edit_does_not_last(rule):
    model, optimizer, _ = start(rule, lr_groups=None, dtype=torch.bfloat16, precision="native")
    train(model, optimizer, range(3))
    live, average = weights(model), copy.deepcopy(averaged_weights(optimizer))
    with optimizer.ema_weights():
        assert_same_bits(averaged_weights(optimizer.state_dict()), average)
        model.head.weight.data.zero_()
    assert_same_bits((weights(model), averaged_weights(optimizer)), (live, average))


def test_ema_weights_works_without_a_temporary_folder(monkeypatch, tmp_path, caplog):
    model, optimizer, _ = start("adamw")
    train(model, optimizer, range(2))
    live = weights(model)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with optimizer.ema_weights():
        assert_same_bits(weights(model), live | averaged_weights(optimizer))
    assert_same_bits(weights(model), live)
    assert "The live weights stay in memory" in caplog.text


@pytest.mark.parametrize("rule", KINDS)
@pytest.mark.parametrize(
    ("keys", "ramps", "message"),
    [
        ({"weight_average": None}, RAMP["ramps"], "built without weight_average"),
        ({}, {"weight_average.decay": [[0, 1.5]]}, r"ramps.weight_average.decay = 1.5"),
        ({}, {"weight_average": [[0, 0.5]]}, "Did you mean 'weight_average.decay'"),
        ({}, {"weight_average": {"decay": [[0, 0.5]]}}, "ramps={weight_average.decay: "),
        ({}, {"weight_average.warmup": [[0, 0.5]]}, "not a key"),
        ({"lr_groups": [WITHOUT | {"include": ["."]}]}, RAMP["ramps"], "moves nothing"),
        (
            {"weight_average": None, "lr_groups": [WITHOUT | {"weight_average": True}]},
            None,
            r"lr_groups\[0\].weight_average = True: the optimizer keeps no average",
        ),
        ({"lr_groups": [WITHOUT | {"weight_average": AVERAGE}]}, None, "true or false"),
    ],
)
def test_a_config_that_cannot_work_is_refused(rule, keys, ramps, message):
    with pytest.raises(ConfigError, match=message):
        start(rule, RAMP | {"ramps": ramps}, **keys)


def test_what_has_no_average_by_name_is_refused():
    model, plain = build("adamw")
    train(model, plain, [0])
    unnamed = AdamW(model.parameters(), weight_average=AVERAGE)
    unnamed.step()
    for given, message in (
        (plain, "Set `optimizer.weight_average`"),
        (build("torch.optim.AdamW")[1], "Set `optimizer.weight_average`"),
        (torch.optim.AdamW(model.parameters()), "not from build_optimizer"),
        (plain.state_dict(), "had no `weight_average`"),
        (start("adamw")[1].state_dict(), "had taken no step"),
        ({"optimizer": plain.state_dict()}, "this has optimizer"),
        (unnamed, "have no names"),
        (unnamed.state_dict(), "have no names"),
    ):
        with pytest.raises(ValueError, match=message):
            averaged_weights(given)
    with pytest.raises(TypeError, match="not Net"):
        averaged_weights(model)
