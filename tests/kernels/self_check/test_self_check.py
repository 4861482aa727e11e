"""A wrong or unbuildable kernel is found before it touches a weight."""

import contextlib
import functools
import os
import warnings
from unittest import mock

import pytest
import torch

from optim_kernels import BackendUnavailable, selection
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz import iteration, products
from optim_kernels.ops.operands import StepDecision
from optim_kernels.self_check import cases as check_cases
from optim_kernels.self_check import comparison as self_check
from tests.kernels.backends.test_steps import Run
from tests.kernels.devices import ascend
from tests.kernels.devices.checks import backend_name, bits
from tests.kernels.devices.interpreter import accelerators_dtype
from tests.kernels.devices.targets import on
from tests.kernels.newton_schulz.test_float16_range import Flushing

CPU = torch.device("cpu")
TRITON = ["norm", "adam", "sgd", "adagrad", "lion", "lamb", "adafactor"]
TRITON += ["muon_direction", "muon_descend", "normalize_outputs", "symmetric", "orthogonalize"]
UNCACHED_STEPS = iteration._scaled_steps.__wrapped__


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


@on("stand_in")
def test_a_device_whose_own_operators_are_wrong_is_refused(device):
    operator = torch.ops.aten.sub_.Tensor
    wrong = {operator: lambda x, y, alpha=1: operator(x, y, alpha=2 * alpha)}
    with as_in_a_new_process(), mock.patch.dict(ascend.QUIRKS, wrong):
        run = Run(device, "sgd")
        run.set_gradients()
        before = bits(run.model.parameters())
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"wrong results on npu.*OPTIM_KERNEL=portable"):
                run.optimizer.step()
        assert bits(run.model.parameters()) == before
        with mock.patch.dict(os.environ, OPTIM_KERNEL="portable"):
            assert selection.select(device).name == "portable"


@on("stand_in")
def test_a_device_that_lacks_an_operator_still_trains_what_does_not_need_it(device):
    lacking = {torch.ops.aten.sign_.default: mock.Mock(side_effect=NotImplementedError("sign"))}
    lacking[torch.ops.aten.sign.default] = lacking[torch.ops.aten.sign_.default]
    with as_in_a_new_process(), mock.patch.dict(ascend.QUIRKS, lacking):
        with pytest.warns(UserWarning, match="did not run.*portable kernels run instead"):
            (run := Run(device, "adamw")).step()
        run.assert_follows_the_oracle()


def test_the_check_runs_once_and_leaves_no_trace():
    calls, state = [], torch.get_rng_state()
    kind = faulty("norm", lambda norm, tensors: calls.append(tensors) or norm(tensors))
    with torch.autocast("cpu"), torch.device("meta"):
        assert not self_check.checked(kind, CPU).ran
    calls.clear()
    assert type(self_check.checked(kind, CPU)) is kind
    assert not calls
    assert torch.equal(torch.get_rng_state(), state)


def test_rounding_each_term_as_cann_does_leaves_a_margin():
    class Cann(Flushing):
        def _multiply(self, a, b, alpha, addend):
            return (a.float() @ b.float()).half() * alpha + addend.half()

    with mock.patch.object(Cann, "ns_dtype", return_value=torch.float16):
        for case in check_cases.cases():
            if "float16" in case.kernels:
                actual, expected = case.run(Cann()), case.run(Backend(CPU))
                half = case.tolerance / 2
                assert all(self_check.agree(actual[k], expected[k], half) for k in expected)


class FlushingDevice(Backend):
    name, ns_dtype = "flushing", accelerators_dtype

    def product(self, a, b, beta=0.0):
        return (Flushing() if a.itemsize == 2 else super()).product(a, b, beta)

    def symmetric(self, a, b, alpha=1.0, beta=0.0):
        return (Flushing() if a.itemsize == 2 else super()).symmetric(a, b, alpha, beta)


def test_an_iteration_that_needs_subnormals_gets_float32_where_they_are_flushed():
    with as_in_a_new_process():
        assert not self_check.checked(FlushingDevice, CPU).failed
        with (
            mock.patch.object(products, "_FLOAT16_ROOT", 0.0),  # Every storage scale is then 1.
            mock.patch.object(iteration, "_scaled_steps", UNCACHED_STEPS),
        ):
            backend = self_check.checked(FlushingDevice, CPU)
    assert backend.name == "flushing without float16"
    assert "subnormals" in backend.failed["float16"]
    assert backend.ns_dtype(iteration.NewtonSchulz(()), 1024, 4096) == torch.float32


@contextlib.contextmanager
def as_in_a_new_process(failures=self_check._failures.__wrapped__):
    with (
        mock.patch.object(self_check, "_failures", failures),
        mock.patch.object(selection, "_reported", set()),
    ):
        yield


def assert_only_these_fall_back(device, reason, failed):
    """Under `auto` with one warning; a back end that is asked for by name raises."""
    family, check = backend_name(device), self_check._failures.__wrapped__
    with as_in_a_new_process(functools.cache(check)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runs = [Run(device, rule) for rule in ("muon", "sgd")]
            for run in runs:
                run.step()
        (warning,) = caught
        assert reason in str(warning.message), warning.message
        assert f"failed: {', '.join(failed)}." in str(warning.message), warning.message
        name = f"{family} without {', '.join(sorted(failed))}"
        assert selection.select(device).name == name
        own = TRITON if family == "triton" else ["norm", "adam", "orthogonalize"]
        ran = runs[0].optimizer.kernels | runs[1].optimizer.kernels
        for operation in ran.keys() & {*own} - {"symmetric"}:
            (kernel,) = ran[operation]
            assert kernel.startswith("portable") if operation in failed else kernel == name, ran
        for run in runs:
            run.assert_follows_the_oracle()
        with pytest.raises(BackendUnavailable, match=reason):
            Run(device, "muon", ns_kernel=family).step()


@on("interpreter")
def test_a_triton_kernel_that_misreads_its_input(device):
    from optim_kernels.backends.triton import formats

    with mock.patch.dict(formats.NEAREST, {torch.float16: formats.NEAREST[torch.bfloat16]}):
        failed = [kernel for kernel in TRITON if kernel not in ("symmetric", "orthogonalize")]
        assert_only_these_fall_back(device, "the norm disagrees", failed)


@on("interpreter")
def test_one_of_muons_triton_kernels_that_does_nothing(device):
    from optim_kernels.backends.triton import elementwise

    with mock.patch.object(elementwise, "muon_descend"):
        assert_only_these_fall_back(device, "Muon disagrees", ["muon_descend"])


@on("compiler")
def test_a_triton_kernel_that_cannot_be_built(device):
    from triton.runtime import JITFunction

    with mock.patch.object(JITFunction, "run", side_effect=RuntimeError("no C compiler")):
        assert_only_these_fall_back(device, "no C compiler", TRITON)


@on("stand_in")
def test_an_ascend_operator_that_counts_steps_differently(device):
    operator = torch.ops.aten._fused_adamw_.default
    right = ascend.QUIRKS[operator]

    def wrong(*operands, **settings):
        right(*operands[:-1], [step + 1 for step in operands[-1]], **settings)

    with mock.patch.dict(ascend.QUIRKS, {operator: wrong}):
        assert_only_these_fall_back(device, "AdamW disagrees", ["adam"])
