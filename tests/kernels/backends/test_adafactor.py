"""Adafactor's kernels against float64, on the shapes at which they change their method."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

from optim_factory import build_optimizer
from optim_factory.rules.adafactor import Adafactor
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.precision import join_master
from tests import oracles
from tests.kernels.devices.checks import backend_name, bits
from tests.kernels.devices.targets import on

SMALL = [(), (37,), (1, 1), (1, 70), (70, 1), (5, 16), (33, 17), (9, 4, 3, 3), (50, 3, 1, 1)]
# Many small matrices; several bands of one matrix, and of each in a stack; rows beyond one chunk.
LARGE = [(70001,), (3000, 5, 3, 3), (1100, 190), (2, 530, 260), (3, 70001)]
SETTINGS = {"lr": 0.7, "weight_decay": 0.1, "beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0}
SETTINGS |= {"scale_parameter": True, "relative_step": True}
OTHERS = [
    {"beta2_decay": 0.0, "d": 1.2, "relative_step": False},
    {"eps": (0.5, 2.0), "cautious_weight_decay": True},
    {"eps": (1e-30, 1e-3), "scale_parameter": False, "weight_average": {"decay": 0.1}},
]
LIMIT = 50.0


def train(shapes, device="cpu", dtype=torch.float32, layout=torch.clone, **keys):
    """Three clipped steps. Returns the optimizer, and the weights that float64 gives."""
    sample = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    settings = {key: keys.pop(key, value) for key, value in SETTINGS.items()}
    starts = [sample(shape).to(dtype) for shape in shapes]
    params = nn.ParameterList(layout(start).to(device) for start in starts)
    config = {"optimizer_type": "adafactor", "max_grad_norm": LIMIT, **settings, **keys}
    config["learning_rate"] = config.pop("lr")
    optimizer = build_optimizer(params, config)
    oracle = oracles.adafactor
    oracle = oracles.cautious(oracle) if keys.get("cautious_weight_decay") else oracle
    exact, states = [start.double() for start in starts], [{} for _ in shapes]
    for size in (1.0, 1e-3, 3.0):
        grads = [(size * sample(shape) * sample(shape[-1:]).exp()).to(dtype) for shape in shapes]
        scale = min(1, LIMIT / math.hypot(*(grad.double().norm() for grad in grads)))
        for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = layout(grad).to(device)
            exact[i] = oracle(exact[i], scale * grad.double(), states[i], **settings)
        optimizer.step()
    return optimizer, list(zip(params, exact, strict=True))


def assert_follows_float64(run, kernel, tolerance=2e-6):
    optimizer, pairs = run
    for param, exact in pairs:
        state, weight = optimizer.state[param], param.detach().cpu()
        if (master := state.get("remainder", state.get("master"))) is not None:
            weight = join_master(weight, master.cpu())
        assert (weight - exact).abs().max() <= tolerance * max(1, exact.abs().max()), param.shape
    for stage in ("factors", "measure", "descend"):
        assert optimizer.kernels[f"adafactor_{stage}"].keys() == {kernel}


def all_bits(run):
    optimizer, pairs = run
    return bits(t for param, _ in pairs for t in (param, *optimizer.state[param].values()))


def test_every_shape(kernel):
    assert_follows_float64(train(SMALL + LARGE), kernel)


@pytest.mark.parametrize("keys", OTHERS, ids=str)
def test_every_setting(kernel, keys):
    assert_follows_float64(train(SMALL, **keys), kernel)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (torch.bfloat16, "master", 2e-6),
        (torch.float16, "master", 2e-6),
        (torch.float16, "native", 2e-3),
        (torch.bfloat16, "native", 2e-2),
        (torch.bfloat16, "stochastic", 3e-2),
    ],
)
def test_every_precision(kernel, dtype, precision, tolerance):
    run = train([*SMALL, (300, 250)], dtype=dtype, precision=precision)
    assert_follows_float64(run, kernel, tolerance)


def test_float64_takes_the_portable_kernels():
    assert_follows_float64(train(SMALL, dtype=torch.float64), "portable", 1e-6)


def test_the_portable_kernels_cut_along_any_dimension(monkeypatch):
    monkeypatch.setenv("OPTIM_KERNEL", "portable")
    monkeypatch.setattr("optim_kernels.backends.portable.backend.CPU_BATCH_BYTES", 32 * 20)
    assert Backend(torch.device("cpu")).chunk_elements == 20
    assert_follows_float64(train(SMALL), "portable")


@on("interpreter", "hardware")
def test_on_an_accelerator(device):
    kernel = "portable" if device.type == "npu" else backend_name(device)
    assert_follows_float64(train([*SMALL, (2, 520, 33), (1900, 3, 3)], device), kernel)
    keys = {"dtype": torch.bfloat16, "precision": "master", **OTHERS[0], **OTHERS[1]}
    assert_follows_float64(train([(37,), (33, 17)], device, **keys), kernel)


def test_the_kernels_equal_the_rule_as_written(kernel, monkeypatch):
    fused, pairs = train(SMALL, **OTHERS[2])
    monkeypatch.delattr(Adafactor, "fused_update")
    written, twins = train(SMALL, **OTHERS[2])
    assert "adafactor_measure" not in written.kernels
    for (param, _), (twin, _) in zip(pairs, twins, strict=True):
        torch.testing.assert_close((param, fused.state[param]), (twin, written.state[twin]))


def test_no_bit_depends_on_the_thread_count(kernel, set_threads):
    results = []
    for threads in (1, 3):
        set_threads(threads)
        optimizer, pairs = train(LARGE)
        results.append([(param, optimizer.state[param]) for param, _ in pairs])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_no_bit_depends_on_the_memory_layout():
    def reversed_in_memory(tensor):
        order = tuple(reversed(range(tensor.ndim)))
        return tensor.permute(order).contiguous().permute(order).clone()

    keys = {"dtype": torch.bfloat16, "precision": "stochastic"}
    assert all_bits(train(SMALL, layout=reversed_in_memory, **keys)) == all_bits(
        train(SMALL, **keys)
    )


def test_more_matrices_than_one_round_of_the_native_kernel_takes():
    optimizer, _ = run = train([(2, 3)] * 1100 + [(2, 200_000)] * 2)
    (kernel,) = optimizer.kernels["norm"]
    assert_follows_float64(run, kernel)


def test_the_room_for_the_means_follows_the_gradients_and_outlives_inference_mode():
    params = nn.ParameterList([torch.ones(4, 3), torch.ones(2, 4, 3)])
    twins = copy.deepcopy(params)
    config = {"optimizer_type": "adafactor", "learning_rate": 0.1, "max_grad_norm": 0}
    ours, torchs = build_optimizer(params, config), torch.optim.Adafactor(twins, lr=0.1)
    for step, chosen in enumerate([0, 0, 1]):
        for each in (params, twins):
            each.zero_grad()
            each[chosen].grad = torch.arange(1.0, 4).expand_as(each[chosen]).to(each[chosen]) + step
        with torch.inference_mode(step == 0):
            ours.step()
        torchs.step()
    torch.testing.assert_close(list(params), list(twins))


def test_state_of_another_size_is_never_given_to_a_kernel():
    optimizer, ((param, _),) = train([(6, 4)])
    optimizer.state[param]["col_var"], before = torch.zeros(1, 3), param.clone()
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()
    assert torch.equal(param, before)
