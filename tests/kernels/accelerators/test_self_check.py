"""A wrong or unbuildable kernel is found before it touches a weight."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from optim_kernels import BackendUnavailable, selection, self_check
from optim_kernels.backend import Backend
from optim_kernels.operands import StepDecision
from tests.engine import support
from tests.kernels.accelerators import ascend
from tests.kernels.accelerators.checks import backend_name
from tests.kernels.accelerators.targets import on
from tests.kernels.accelerators.test_steps import Run

CPU = torch.device("cpu")


def faulty(method, change):
    """The portable back end, but for one method, which becomes `change(original, *arguments)`."""

    def replacement(self, *arguments, **keys):
        return change(getattr(Backend, method).__get__(self), *arguments, **keys)

    return type("Faulty", (Backend,), {"name": "faulty", method: replacement})


def without(**fields):
    return lambda update, rule, shards, decision: update(
        rule, [shard._replace(**fields) for shard in shards], decision
    )


def without_average(job):
    return job._replace(update=job.update._replace(ema_decay=None))


def one_corner_off(symmetric, a, b, **keys):
    product = symmetric(a.float(), b.float(), **keys)
    product[:, 0, -1] *= 1.001
    return product


FAULTS = {
    "a tail left out": ("the norm", "norm", lambda norm, tensors: norm([t[:-1] for t in tensors])),
    "NaN hidden": ("the norm", "norm", lambda norm, ts: norm([t.nan_to_num(0, 0, 0) for t in ts])),
    "no clip": (
        "AdamW",
        "update",
        lambda f, rule, shards, g: f(rule, shards, StepDecision(None, g.skip)),
    ),
    "no skip": (
        "a skipped step",
        "update",
        lambda f, rule, shards, g: f(rule, shards, StepDecision(g.scale)),
    ),
    "no master": ("AdamW.*master", "update", without(master=None)),
    "no noise": ("AdamW.*stochastic", "update", without(noise=None)),
    "no scale": (
        "Muon",
        "muon_descend",
        lambda f, jobs, *rest: f([job._replace(scale=1.0) for job in jobs], *rest),
    ),
    "a warm-up that stays on": (
        "SGD with an average",
        "update",
        lambda f, rule, *rest: f(rule._replace(ema_warmup=True), *rest),
    ),
    "no average": (
        "Muon with an average",
        "muon_descend",
        lambda f, jobs, *rest: f([without_average(job) for job in jobs], *rest),
    ),
    "inexact mirror": ("the symmetric product.*mirror", "symmetric", one_corner_off),
    "no addend": ("Newton-Schulz", "product", lambda product, a, b, beta=0.0: product(a, b)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_fault_is_found_and_named(fault):
    named, method, change = FAULTS[fault]
    with pytest.raises(BackendUnavailable, match=f"faulty back end .* cpu: (?=.*disagrees){named}"):
        self_check.checked(faulty(method, change), CPU)


def test_the_check_runs_once_and_leaves_no_trace():
    calls, state = [], torch.get_rng_state()
    kind = faulty("norm", lambda norm, tensors: calls.append(tensors) or norm(tensors))
    with torch.autocast("cpu"), torch.device("meta"):
        assert not self_check.checked(kind, CPU).ran
    calls.clear()
    assert type(self_check.checked(kind, CPU)) is kind
    assert not calls
    assert torch.equal(torch.get_rng_state(), state)


@contextlib.contextmanager
def as_in_a_new_process():
    with (
        mock.patch.object(self_check, "_first_fault", self_check._first_fault.__wrapped__),
        mock.patch.object(selection, "_reported", set()),
    ):
        yield


def assert_falls_back_once_and_raises_by_name(device, reason):
    with as_in_a_new_process():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runs = [Run(device, rule) for rule in ("adamw", "sgd")]
            for run in runs:
                run.step()
        (warning,) = caught
        assert reason in str(warning.message), warning.message
        for run in runs:
            run.assert_follows_the_oracle()
            assert all(
                kernel.startswith("portable") for kernel in support.kernels_of(run.optimizer)
            )
        with pytest.raises(BackendUnavailable, match=reason):
            Run(device, "muon", ns_kernel=backend_name(device)).step()


@on("interpreter")
def test_a_triton_kernel_that_misreads_its_input(device):
    from optim_kernels.triton import formats

    with mock.patch.dict(formats.NEAREST, {torch.float16: formats.NEAREST[torch.bfloat16]}):
        assert_falls_back_once_and_raises_by_name(device, "the norm disagrees")


@on("compiler")
def test_a_triton_kernel_that_cannot_be_built(device):
    from triton.runtime import JITFunction

    with mock.patch.object(JITFunction, "run", side_effect=RuntimeError("no C compiler")):
        assert_falls_back_once_and_raises_by_name(device, "no C compiler")


@on("stand_in")
def test_an_ascend_operator_that_counts_steps_differently(device):
    operator = torch.ops.aten._fused_adamw_.default
    right = ascend.QUIRKS[operator]

    def wrong(*operands, **settings):
        right(*operands[:-1], [step + 1 for step in operands[-1]], **settings)

    with mock.patch.dict(ascend.QUIRKS, {operator: wrong}):
        assert_falls_back_once_and_raises_by_name(device, "AdamW disagrees")
