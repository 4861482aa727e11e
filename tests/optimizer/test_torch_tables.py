"""`AdamW` and `Muon` on the inputs that torch tests its own classes with.

torch's class is the control of each check. `python -m tests.optimizer.test_torch_tables` prints
the pass counts of both. `DIFFERENCES` lists the cases that only torch's class passes.
"""

import copy
import functools
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing._internal import common_optimizers as tables

import optim_factory
from tests.optimizer.support import assert_same_bits, through_disk

INFOS = {info.name: info for info in tables.optim_db if info.name in ("AdamW", "Muon")}
# Our Muon has other defaults, so it is given torch's.
DEFAULTS = {
    "AdamW": {},
    "Muon": {
        "weight_decay": 0.1,
        "adjust_lr_fn": None,
        "ns_coefficients": (3.4445, -4.775, 2.0315),
    },
}
DIFFERENCES = {
    "differentiable": "autograd does not run through the step",
    "a param group cannot have duplicate": "an error, where torch warns and steps it twice",
    "with/without names": "allowed: a parameter without a name gets a number",
    "foreach & not capturable": "allowed",
    "capturable=False and foreach": "allowed",
    "both floats or both Tensors": "allowed",
    "only support 2D": "allowed: other shapes are read as matrices, or go to AdamW",
    "does not support complex": "a TypeError, where torch has a RuntimeError",
}
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((12, 5), (6, 14), (8, 8))]


def take_steps(optimizer, params, steps):
    for step in steps:
        torch.manual_seed(step + 1)
        for param in params:  # They shrink, so that amsgrad shows.
            param.grad = torch.randn_like(param) * 0.1**step
        optimizer.step()
    return [param.detach().clone() for param in params]


def assert_as_torchs(make, torchs, run):
    actual, expected = run(make), run(torchs)
    for ours, theirs, start in zip(actual, expected, parameters(actual[0].dtype), strict=True):
        # torch's Muon iterates in bfloat16.
        share = 0.04 if torchs.func.__name__ == "Muon" else 1e-3
        assert (ours - theirs).norm() <= share * (theirs - start).norm()


def stepping(prepare, dtype=torch.float32):
    def run(make):
        params = parameters(dtype)
        return take_steps(make(prepare(params)), params, range(4))

    return run


@check
def steps_as_torchs(make, torchs, info):
    for dtype in (torch.float32, torch.float64):
        assert_as_torchs(make, torchs, stepping(list, dtype))


@check
def steps_complex_parameters(make, torchs, info):
    if not info.supports_complex:
        pytest.skip("torch's class takes none")
    assert_as_torchs(make, torchs, stepping(list, torch.complex64))


@check
def takes_the_settings_in_a_group(make, torchs, info):
    def run(cls):
        params = parameters()
        groups = [{"params": params[:1], **cls.keywords}, {"params": params[1:], "lr": 0.05}]
        return take_steps(cls.func(groups, **DEFAULTS[info.name]), params, range(4))

    assert_as_torchs(make, torchs, run)


@check
def takes_names_and_an_empty_group(make, torchs, info):
    assert_as_torchs(make, torchs, stepping(lambda params: list(zip("abc", params, strict=True))))
    assert_as_torchs(make, torchs, stepping(lambda params: [{"params": params}, {"params": []}]))


@check
def follows_torchs_schedulers(make, torchs, info):
    def run(builders, cls):
        optimizer = cls(params := parameters())
        schedulers = [build(optimizer) for build in builders]
        for step in range(12):
            result = take_steps(optimizer, params, [step % 3])
            for each in schedulers:
                is_plateau = isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau)
                each.step(*[1.0] * is_plateau)
        return result

    for builders in info.scheduler_inputs:
        assert_as_torchs(make, torchs, functools.partial(run, builders))


@check
def moves_nothing_without_gradients(make, torchs, info):
    optimizer = make(params := parameters())
    optimizer.step()
    assert_same_bits(params, parameters())


@check
def runs_the_closure_between_the_hooks(make, torchs, info):
    optimizer, calls = make(params := parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        sum(param.square().sum() for param in params).backward()
        return 7

    assert (optimizer.step(closure), calls) == (7, ["pre", "closure", "post"])


def interrupted(first, second, carry):
    optimizer = first(params := parameters())
    take_steps(optimizer, params, range(2))
    resumed = second(params)
    resumed.load_state_dict(carry(optimizer.state_dict()))
    return take_steps(resumed, params, range(2, 4))


@check
def resumes_to_the_same_bits(make, torchs, info):
    for carry in (copy.deepcopy, through_disk):
        assert_same_bits(interrupted(make, make, carry), stepping(list)(make))


@check
def resumes_torchs_checkpoint(make, torchs, info):
    assert_as_torchs(make, torchs, lambda cls: interrupted(torchs, cls, through_disk))


@check
def runs_the_checkpoint_hooks(make, torchs, info):
    optimizer = make(parameters())
    optimizer.register_state_dict_pre_hook(lambda o: o.state.__setitem__("mark", 1))
    optimizer.register_state_dict_post_hook(lambda _, saved: {**saved, "extra": 2})
    saved = optimizer.state_dict()
    assert (saved["state"]["mark"], saved["extra"]) == (1, 2)

    def edit(_, given):
        given["param_groups"] = [{**group, "lr": 0.003} for group in given["param_groups"]]

    optimizer.register_load_state_dict_pre_hook(edit)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.003)


@check
def goes_on_as_a_copy(make, torchs, info):
    optimizer = make(params := parameters())
    take_steps(optimizer, params, range(2))
    twin, copies = copy.deepcopy((optimizer, params))
    assert_same_bits(take_steps(twin, copies, [2]), take_steps(optimizer, params, [2]))
    assert type(optimizer).__name__ in repr(optimizer)


class Maker(functools.partial):
    """A scheduler writes into a tensor lr, so each optimizer gets its own."""

    def __call__(self, params):
        return self.func(params, **copy.deepcopy(self.keywords))


def run_check(name, cls, keys, function):
    make, torchs = (Maker(each, **DEFAULTS[name] | keys) for each in (cls, INFOS[name].optim_cls))
    function(make, torchs, INFOS[name])


def run_error(name, cls, case):
    given = case.optimizer_error_input
    params = parameters() if given.params is None else given.params
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(case.error_type):
            cls(params, **given.kwargs).step()


def cases():
    """The class's name, a label, and a function of the class."""
    for name, info in INFOS.items():
        for each in tables._get_optim_inputs_including_global_cliquey_kwargs(
            "cpu", torch.float32, info
        ):
            for label, function in CHECKS.items():
                run = functools.partial(run_check, name, keys=each.kwargs, function=function)
                yield name, f"{label}: {each.desc}", run
        for each in info.optim_error_inputs_func("cpu", torch.float32):
            label = f"refuses: {each.optimizer_error_input.desc}"
            yield name, label, functools.partial(run_error, name, case=each)


def outcome(run, cls):
    """None for a pass, or else what was raised."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run(cls)
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        return error
    return None


CASES = list(cases())


@pytest.mark.parametrize(("name", "label", "run"), CASES, ids=[f"{c[0]} {c[1]}" for c in CASES])
def test_what_torchs_class_passes_ours_passes(name, label, run):
    if error := outcome(run, INFOS[name].optim_cls):
        pytest.skip(f"torch's own class does not pass: {error}")
    error = outcome(run, getattr(optim_factory, name))
    if any(part in label for part in DIFFERENCES):
        assert error, "This is no difference any more: take it off the list, and out of the docs."
    elif error:
        raise error


if __name__ == "__main__":
    for name, info in INFOS.items():
        counts = Counter()
        for label, run in ((label, run) for each, label, run in CASES if each == name):
            theirs, ours = outcome(run, info.optim_cls), outcome(run, getattr(optim_factory, name))
            if not isinstance(theirs, pytest.skip.Exception):
                counts.update({"cases": 1, "torch's passes": not theirs, "ours passes": not ours})
                if ours and not theirs:
                    counts[next((part for part in DIFFERENCES if part in label), label)] += 1
        print(name, *(f"\n  {key}: {int(count)}" for key, count in counts.items()))
