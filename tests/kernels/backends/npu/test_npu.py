"""What only the npu back end has. The stand-in checks calls, and says nothing of the numerics."""

import datetime
import math
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from optim_factory import build_optimizer
from optim_factory._compat import local
from optim_kernels import BackendUnavailable, orthogonalize
from optim_kernels.selection import select
from optim_kernels.self_check import comparison as self_check
from tests.kernels.backends.test_steps import KEYS, Run
from tests.kernels.devices import ascend, targets
from tests.kernels.devices.checks import bits, no_host_sync
from tests.kernels.devices.targets import on
from tests.optimizer import support


@on("stand_in")
def test_the_stand_in_refuses_what_ascend_would(device):
    x, step = torch.ones(4, device=device), torch.ones((), device=device)
    settings = {"beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    settings |= {"amsgrad": False, "maximize": False}
    for fault, call in [
        ("waits", lambda: bool(step)),
        ("waits", x.cpu),
        ("waits", lambda: torch.ones(4).to(device)),
        ("both the CPU and the NPU", lambda: x + torch.ones(4)),
        ("float64", x.double),
        ("int64", lambda: torch._foreach_add_([x.long()], 1)),
        ("AI CPU", lambda: x.int() >> 1),
        ("AI CPU", lambda: x.int() // 2),
        ("AI CPU", lambda: torch.where(x > 0, x.short(), x.short())),
        ("not known", x.lgamma),
        ("not known", lambda: torch._fused_adamw_(*[[x]] * 4, [], [step], lr=step, **settings)),
    ]:
        with no_host_sync(device), pytest.raises((RuntimeError, AssertionError), match=fault):
            call()


@on("stand_in")
@pytest.mark.parametrize(
    ("dtype", "precision", "operands"),
    [
        (torch.float32, "native", torch.float32),
        (torch.bfloat16, "native", torch.bfloat16),
        (torch.float16, "native", torch.float32),
        (torch.bfloat16, "master", torch.float32),
        (torch.bfloat16, "stochastic", torch.float32),
    ],
)
def test_adamw_is_one_call_of_the_fused_operator(device, dtype, precision, operands):
    run = Run(device, "adamw", dtype, precision=precision)
    run.step()
    torch.npu.calls.clear()
    run.step()
    fused = {key: count for key, count in torch.npu.calls.items() if "fused" in key[0]}
    assert fused == {("_fused_adamw_.default", operands): 1}


@on("stand_in")
def test_without_a_possible_skip_adamw_copies_no_state(device):
    run = Run(device, "adamw", skip_nonfinite=False)
    run.step()
    torch.npu.calls.clear()
    run.step()
    assert not {name.partition(".")[0] for name, _ in torch.npu.calls} & {"clone", "where"}


@on("stand_in")
def test_products_are_float16_batches_of_whole_blocks(device):
    select(device, "npu")
    with (
        mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm,
        mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as baddbmm,
    ):
        orthogonalize(torch.ones(3, 100, 40, device=device))
    operands = [x for call in bmm.call_args_list + baddbmm.call_args_list for x in call.args]
    assert {x.dtype for x in operands} == {torch.float16}
    assert {tuple(x.shape) for x in operands} == {(3, 48, 48), (3, 48, 112), (3, 112, 48)}


@on("stand_in")
def test_the_outcome_of_a_step_is_waited_for_only_when_it_is_read(device):
    run = Run(device, "adamw")
    for factor in (1.0, math.inf, math.nan, 1.0):
        run.step(factor)
    with no_host_sync(device), pytest.raises(RuntimeError, match="waits"):
        _ = run.optimizer.skipped_steps
    assert run.optimizer.skipped_steps == 2


@on("stand_in")
def test_torch_npu_is_imported_only_for_its_device(device):
    with mock.patch.dict(sys.modules, torch_npu=None):
        assert select(torch.device("cpu")).name != "npu"
        with pytest.raises(BackendUnavailable, match="needs torch-npu"):
            select(device, "npu")


def shard_the_rows(run):
    """Of the weights and the gradients, as FSDP2 does."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "npu")

    def shard(whole):
        part = whole.detach().chunk(2)[mesh.get_rank()].to(run.device)
        return DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    for name, twin in run.twin.named_parameters():
        module, _, key = name.rpartition(".")
        run.model.get_submodule(module).register_parameter(key, torch.nn.Parameter(shard(twin)))
    run.place = shard


def train_on_a_rank(device, rank, store, rule, sharded, broken):
    """Returns the weights, the kernels, and the collectives that the checked steps made."""
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("cpu:gloo,npu:gloo", store, timeout, world_size=2, rank=rank)
    try:
        run = Run(device, rule)
        if sharded:
            shard_the_rows(run)
        config = support.config(rule, **KEYS)
        run.optimizer = build_optimizer(run.model, config, process_group=dist.group.WORLD)
        failures = (lambda *_: {"symmetric": "It is broken."}) if broken else self_check._failures
        with mock.patch.object(self_check, "_failures", failures), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run.step()
        torch.npu.calls.clear()
        for factor in (math.inf, 1.0):
            _ = run.optimizer.grad_norm  # A step among ranks waits for the outcome of the last.
            run.step(factor)
        called = {name.partition(".")[0] for name, _ in torch.npu.calls}
        weights = {name: local(w).detach().cpu() for name, w in run.model.named_parameters()}
        if sharded:
            shards = [None, None]
            dist.all_gather_object(shards, weights)
            weights = {name: torch.cat([each[name] for each in shards]) for name in weights}
        run.assert_follows_the_oracle(weights)
        return bits(weights.values()), support.kernels_of(run.optimizer), called
    finally:
        dist.destroy_process_group()


@pytest.mark.npu
@pytest.mark.parametrize(
    ("rule", "sharded", "broken"),
    [("muon", False, None), ("muon", True, None), ("lamb", True, None), ("muon", False, 1)],
)
def test_two_ranks_exchange_what_hccl_takes_and_stay_equal(tmp_path, rule, sharded, broken):
    """`broken` is a rank on which one kernel fails the self-check."""
    shared = {"store": (tmp_path / "store").as_uri(), "rule": rule, "sharded": sharded}
    ranks = ({"rank": rank, "broken": rank == broken, **shared} for rank in range(2))
    first, second = targets.run("stand_in", train_on_a_rank, *ranks)
    assert first[0] == second[0]
    for _, kernels, called in (first, second):
        assert ("npu" in kernels) == (broken is None)
        assert {"allgather_", "alltoall_base_" if rule == "muon" else "allreduce_"} <= called


def train_offloaded(device, rank, store, rule):
    """FSDP2 with its CPU offload: the mesh is the accelerator's, and the shards are on the host."""
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("cpu:gloo,npu:gloo", store, timeout, world_size=2, rank=rank)
    try:
        mesh, twin = DeviceMesh.from_group(dist.group.WORLD, "npu"), support.net()
        config = support.config(rule, max_grad_norm=1.0)
        model = support.net().to("meta")
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(False)).to_empty(device="cpu")
        for param, whole in zip(model.parameters(), twin.parameters(), strict=True):
            local(param).data.copy_(whole.chunk(2)[rank])
        oracle, optimizer = support.Oracle(twin, config), build_optimizer(model, config)
        for step in range(3):
            support.set_gradients(twin, step, math.inf if step == 1 else 1.0)
            for param, whole in zip(model.parameters(), twin.parameters(), strict=True):
                param.grad = torch.zeros_like(param)
                local(param.grad).copy_(whole.grad.chunk(2)[rank])
            oracle.step(twin)
            optimizer.step()
            saved, optimizer = optimizer, build_optimizer(model, config)
            optimizer.load_state_dict(saved.state_dict())
        for name, param in model.named_parameters():
            expected = oracle.weights[name].chunk(2)[rank].float()
            torch.testing.assert_close(local(param), expected, rtol=0, atol=5e-5)
        held = {local(t).device.type for state in saved.state.values() for t in state.values()}
        return held, support.kernels_of(saved)
    finally:
        dist.destroy_process_group()


@pytest.mark.npu
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_offloaded_shards_step_on_the_cpu_kernels(tmp_path, rule):
    shared = {"store": (tmp_path / "store").as_uri(), "rule": rule}
    ranks = ({"rank": rank, **shared} for rank in range(2))
    for held, kernels in targets.run("stand_in", train_offloaded, *ranks):
        assert held == {"cpu"}
        assert any(kernel.startswith("cpu/") for kernel in kernels)
        assert "npu" not in kernels


@on("hardware")
def test_the_installed_torch_npu_has_the_kernels_that_the_stand_in_assumes(device):
    if device.type != "npu":
        pytest.skip("needs an NPU")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert [name for name in ascend.KERNELS if not has_kernel(f"aten::{name}", "PrivateUse1")] == []
