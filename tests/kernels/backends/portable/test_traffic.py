"""What a step on torch's operators moves and allocates, counted by operator."""

import math
from unittest import mock

import pytest
import torch

from optim_kernels.backends.npu.backend import NpuBackend
from optim_kernels.backends.portable import adam as torch_adam
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.operands import Noise, ParamShard, StepDecision
from optim_kernels.ops.updates import MatrixJob
from tests.kernels.backends import test_updates
from tests.kernels.backends.portable.traffic import Traffic
from tests.kernels.backends.test_steps import Run
from tests.kernels.backends.test_updates import PRECISIONS, RULES, make_shard, tensors_of
from tests.kernels.devices.checks import bits
from tests.kernels.devices.targets import on
from tests.kernels.ops.test_precision import (
    assert_draws_the_released_bits,
    assert_keeps_nan_inf_and_zero,
)

CPU, META = torch.device("cpu"), torch.device("meta")
ADAMW = RULES["adamw"][0]

# AdamW's bytes over those of one fused pass.
COLUMNS = "float32 native", "bfloat16 native", "bfloat16 master", "bfloat16 stochastic"
RATIOS = {
    "cuda": (1.29, 1.43, 4.92, 5.86),
    "mps": (1.29, 5.0, 4.77, 5.86),
    "mps, small": (3.43, 6.29, 6.46, 7.43),
    "npu": (1.29, 1.29, 4.77, 5.86),
    "npu, small": (3.43, 3.43, 6.46, 7.43),
}


def portable(kind, device=META):
    """The portable back end with a device's operator. On the CPU that one obeys a skip too."""
    backend = Backend(device)
    backend.adam_operator = torch_adam.OPERATORS.get(kind, torch_adam.Operator())
    return backend


def blank(device, shape, precision, moments=2):
    dtype, precision = getattr(torch, precision.split()[0]), precision.split()[1]
    weight = torch.zeros(shape, dtype=dtype, device=device)
    master, wide = None, dtype
    if precision == "master":
        kept = torch.int16 if dtype == torch.bfloat16 else torch.float32
        master, wide = torch.zeros_like(weight, dtype=kept), torch.float32
    state = tuple(torch.zeros_like(weight, dtype=wide) for _ in range(moments))
    step, noise = torch.tensor(1).to(device), Noise(1) if precision == "stochastic" else None
    return ParamShard(weight, torch.zeros_like(weight), step, state, master, noise)


def clipped(device):
    return StepDecision(torch.tensor(0.5).to(device), torch.tensor(False).to(device))


def counted(step, *arguments):
    """The second call: the first in a process also builds the tables of noise."""
    for _ in range(2):
        with Traffic() as traffic:
            step(*arguments)
    return traffic


def one_pass(shard):
    return 2 * sum(t.nbytes for t in tensors_of(shard)) - shard.grad.nbytes


def assert_moves(backend, row):
    """One chunk stands for a large tensor, and for a small one where the threshold is left."""
    found, is_small = [], row.endswith("small")
    for precision in COLUMNS:
        shard, decision = blank(backend.device, (1024, 4096), precision), clipped(backend.device)
        threshold = torch_adam.WAIT_ELEMENTS if is_small else shard.weight.numel()
        with mock.patch.object(torch_adam, "WAIT_ELEMENTS", threshold):
            traffic = counted(backend.update, ADAMW, [shard], decision)
        found.append(traffic.moved / one_pass(shard))
        assert traffic.waits == (row in ("mps", "npu"))
    assert found == pytest.approx(RATIOS[row], rel=0.005), found


@pytest.mark.parametrize("row", ["cuda", "mps", "mps, small"])
def test_the_bytes_of_portable_adamw(row):
    assert_moves(portable(row), row)


@on("stand_in")
@pytest.mark.parametrize("row", ["npu", "npu, small"])
def test_the_bytes_of_adamw_on_the_npu(device, row):
    assert_moves(NpuBackend(device), row)


# Likewise on Ascend, in bfloat16 `native` and `stochastic`, without a wait.
OTHER_RATIOS = {
    "muon": (4.25, 5.75),
    "lion": (8.6, 11.0),
    "sgd": (9.0, 11.4),
    "adam": (11.7, 12.9),
    "adagrad": (11.0, 13.4),
    "cautious adamw": (13.6, 14.7),
}


@pytest.mark.parametrize("name", OTHER_RATIOS)
def test_the_bytes_of_the_other_rules(name):
    """Muon's fused passes also write a float32 direction and read a float16 update."""
    (rule, _, moments), backend, decision = RULES[name], NpuBackend(META), clipped(META)
    direction = torch.empty(1024, 4096, device=META)
    update, found = direction.half(), []

    def step(shard):
        if name != "muon":
            return backend.update(rule, [shard], decision)
        backend.muon_direction([job := MatrixJob(shard, rule, 1.0)], [direction], decision)
        return backend.muon_descend([job], [update], decision)

    for precision in ("bfloat16 native", "bfloat16 stochastic"):
        traffic = counted(step, shard := blank(META, direction.shape, precision, len(moments)))
        extra = direction.nbytes + update.nbytes if name == "muon" else 0
        found.append(traffic.moved / (one_pass(shard) + extra))
        assert not traffic.waits
    assert found == pytest.approx(OTHER_RATIOS[name], rel=0.005), found


BACKENDS = {
    "cuda": lambda: portable("cuda"),
    "mps": lambda: portable("mps"),
    "npu": lambda: NpuBackend(META),
    "foreach": lambda: Backend(META, "foreach"),
}


@pytest.mark.parametrize("precision", [*COLUMNS, "float16 master"])
@pytest.mark.parametrize("kind", BACKENDS)
def test_adamw_and_the_norm_need_bounded_scratch(kind, precision):
    """Each row is too long too. Whole, one float32 copy would pass the limit."""
    backend, decision = BACKENDS[kind](), clipped(META)
    shard = blank(META, (2, 4096, 8200), precision)
    with Traffic() as traffic:
        backend.norm([shard.grad, shard.grad.mT])
        backend.update(ADAMW, [shard], decision)
    assert 0 < traffic.scratch <= 256 << 20


@pytest.mark.parametrize("precision", ["float32 native", "bfloat16 master", "bfloat16 stochastic"])
@pytest.mark.parametrize("name", ["cautious adamw", "ema_adamw", "cautious muon"])
def test_the_formulas_and_muons_passes_need_bounded_scratch(name, precision):
    (rule, _, moments), backend, decision = RULES[name], portable("cuda"), clipped(META)
    shard = blank(META, (2, 4096, 8200), precision, len(moments))
    direction = torch.empty_like(shard.grad, dtype=torch.float32)
    with Traffic() as traffic:
        if "muon" in name:
            backend.muon_direction([job := MatrixJob(shard, rule, 1.0)], [direction], decision)
            backend.muon_descend([job], [direction], decision)
        else:
            backend.update(rule, [shard], decision)
    assert 0 < traffic.scratch <= 256 << 20


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("name", ["adamw", "adam", "ema_adamw", "cautious adamw", "muon"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_chunks_follow_float64_with_the_bits_of_the_whole_and_can_be_skipped(kind, name, precision):
    def stepped(chunk_elements):
        backend = portable(kind, CPU)
        backend.chunk_elements = chunk_elements
        shards = [make_shard(CPU, name, shape, precision) for shape in [(2, 9, 64), (3, 192), ()]]
        shards[1] = shards[1]._replace(grad=shards[1].grad.mT.contiguous().mT)
        test_updates.assert_follows_the_oracle(backend, name, shards)
        after = [bits(tensors_of(shard)) for shard in shards]
        test_updates.update(backend, RULES[name][0], shards, math.nan, skip=True)
        assert [bits(tensors_of(shard)) for shard in shards] == after
        return after

    assert stepped(64) == stepped(1 << 20)


@on("stand_in", "hardware")
@pytest.mark.parametrize("precision", ["native", "master", "stochastic"])
def test_a_large_group_that_waits_for_the_decision_ends_with_the_same_bits(device, precision):
    def trained(threshold):
        run = Run(device, "adamw", torch.bfloat16, precision=precision)
        with mock.patch.object(torch_adam, "WAIT_ELEMENTS", threshold):
            for factor in (math.nan, 1.0, math.inf, 1.0):
                run.set_gradients(factor)
                run.optimizer.step()
        run.assert_follows_the_oracle()
        return run.bits()

    assert trained(1) == trained(math.inf)


@on("stand_in", "hardware")
def test_a_device_draws_the_released_random_bits(device):
    assert_draws_the_released_bits(device)


@on("stand_in", "hardware")
def test_a_device_rounds_nan_inf_and_zero_to_themselves(device):
    assert_keeps_nan_inf_and_zero(device)
