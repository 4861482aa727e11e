"""What only the triton back end has: addresses, offsets, routing, and builds for real GPUs."""

import contextlib
import math
import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optim_factory import build_optimizer
from optim_kernels.ops.operands import ParamShard, StepDecision
from optim_kernels.selection import select
from optim_kernels.self_check import cases as check_cases
from optim_kernels.self_check import comparison
from tests.kernels.backends.test_updates import RULES, make_shard, update
from tests.kernels.devices import compiler
from tests.kernels.devices.targets import on
from tests.kernels.updates import sgd

# The product's instruction, and the shared memory that one program may have.
GPUS = {
    80: (r"mma\.sync\S*f32\.f16\.f16\.f32", 99 << 10),  # sm86 and sm89 have the least.
    90: (r"wgmma\.mma_async\S*f32\.f16\.f16", 113 << 10),  # So that two fit on a processor.
    100: (r"tcgen05\.mma\S*kind::f16", 113 << 10),
}


def self_check_builds(device, capability):
    from optim_kernels.backends.triton.backend import TritonBackend

    def check():
        for case in check_cases.cases():
            for backend in TritonBackend(device).variants(case.kernels[0]):
                case.run(backend)

    return compiler.builds(capability, check)


@on("compiler")
@pytest.mark.parametrize("capability", GPUS)
def test_every_kernel_compiles_and_the_product_uses_tensor_cores(device, capability):
    from optim_kernels.backends.triton import adafactor, elementwise

    instruction, shared_memory = GPUS[capability]
    builds = list(self_check_builds(device, capability).values())
    members = (vars(elementwise) | vars(adafactor)).items()
    built_once = ["totals", "sum_factors", "join_factors"]
    kernels = {n for n, f in members if getattr(f, "do_not_specialize", None)} - {*built_once}
    takes_int8 = ["adam", "lion", "muon_direction"]
    expected = [*kernels, *takes_int8] * 2 + built_once + ["_lower_triangle"] * 3
    expected += ["advance_variances", "scale_outputs"] * 2
    assert sorted(b.name for b in builds) == sorted(expected)
    for build in builds:
        ptx = build.asm["ptx"]
        assert build.asm["cubin"]
        assert build.metadata.shared <= shared_memory
        if build.name == "_lower_triangle":
            assert re.search(instruction, ptx)
            assert "cp.async.cg" in ptx, "its loads are not pipelined"
        else:
            assert not re.search(r"\b(div\.(full|approx)|sqrt\.approx)", ptx), build.name
    assert {b.name for b in builds if "ld.global.v4" in b.asm["ptx"]} >= kernels


@on("compiler")
def test_no_step_needs_a_build_that_the_self_check_has_not_run(device):
    from optim_kernels.backends.triton.backend import TritonBackend

    def train():
        rules = "muon normuon ema_adamw adam sgd adagrad lion lamb adafactor"
        for rule in rules.split():
            for dtype, precision in ((torch.float32, "native"), (torch.bfloat16, "master")):
                sides = [(256, 512), (512, 256), (256, 256), (1, 17), (3, 1), (16, 16)]
                model = torch.nn.ModuleList(torch.nn.Linear(*pair) for pair in sides).to(dtype)
                for param in model.parameters():
                    param.grad = torch.ones_like(param)
                config = {"optimizer_type": rule, "precision": precision, "learning_rate": 1}
                for state_dtype in ("auto", "int8"):
                    keys = {"skip_nonfinite": False, "state_dtype": state_dtype}
                    build_optimizer(model, config | keys).step()

    with (
        mock.patch.object(comparison, "_failures", return_value={}),
        mock.patch.object(TritonBackend, "product", lambda self, a, b, beta=0: b),
    ):
        needed = compiler.builds(90, train)
    checked = self_check_builds(device, 90)
    assert {build.name for build in needed.values()} == {build.name for build in checked.values()}
    assert [build.name for key, build in needed.items() if key not in checked] == []


@contextlib.contextmanager
def only_the_last_program():
    """The interpreter would take hours over a whole grid. Untouched memory is never mapped."""
    from triton.runtime import interpreter

    run, builder = interpreter.InterpretedFunction.run, interpreter.interpreter_builder

    def run_the_last(kernel, *arguments, grid, **options):
        def place(x, y, z):
            builder.grid_idx = grid[0] - 1, y, z

        with mock.patch.object(builder, "set_grid_idx", place):
            return run(kernel, *arguments, grid=(1,), **options)

    with mock.patch.object(interpreter.InterpretedFunction, "run", run_the_last):
        yield


def huge(device, *shape):
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free memory")
    allocate = torch.empty if device.type == "cpu" else torch.zeros
    return allocate(shape, dtype=torch.float16, device=device)


def at_least_the_last_program(device):
    return only_the_last_program() if device.type == "cpu" else contextlib.nullcontext()


@on("interpreter", "cuda")
def test_elementwise_offsets_hold_past_2_to_the_31(device):
    backend, (weight, grad) = select(device, "triton"), (huge(device, 2**31 + 12) for _ in "wg")
    weight[-12:], grad[-12:] = 3.0, torch.arange(12.0)
    shard = ParamShard(weight, grad, torch.tensor(1, device=device), ())
    with at_least_the_last_program(device):
        backend.update(sgd(0.5, 0.0, False, 0.0), [shard], StepDecision())
    assert weight[-12:].tolist() == [3 - index / 2 for index in range(12)]


@on("interpreter", "cuda")
@pytest.mark.parametrize("shape", [(2**15 + 1, 256, 256), (1, 2**16, 16)], ids=["many", "large"])
def test_product_offsets_hold_past_2_to_the_31(device, shape):
    backend, x = select(device, "triton"), huge(device, *shape)
    corner = x[-1, -128:].copy_(torch.randint(-2, 3, (128, shape[2]))).cpu().float()
    with at_least_the_last_program(device):
        product = backend.symmetric(x, x.mT)
    assert torch.equal(product[-1, -128:, -128:].cpu().float(), corner @ corner.T)


@on("interpreter")
def test_the_vendor_gets_the_products_that_the_kernel_would_lose(device):
    from optim_kernels.backends.triton.symmetric import suits

    def takes(n, k, dtype=torch.float16, start=0):
        x = torch.empty(start + n * k, dtype=dtype)[start:].view(1, n, k)
        return suits(x, x.mT, 0.0)

    assert all(takes(*sides) for sides in [(256, 256), (1024, 4096), (4096, 14336), (2048, 65536)])
    assert not any(takes(*sides) for sides in [(128, 4096), (256, 65536), (260, 512), (512, 520)])
    assert not takes(512, 512, torch.float32)
    assert not takes(512, 512, start=1)


@on("interpreter")
def test_tensors_without_a_plain_address_go_to_the_portable_kernels(device):
    from torch.testing._internal.two_tensor import TwoTensor

    backend, plain = select(device, "triton"), make_shard(device, "adamw", 8)
    wrapped = plain.view(lambda tensor: TwoTensor(tensor.clone(), tensor.clone()))
    double = plain.view(torch.Tensor.double)
    backend.adam_style = "loop"
    update(backend, RULES["adamw"][0], [plain, wrapped, double])
    assert backend.ran == {("adam", "triton"): 1, ("adam", "portable"): 2}
    torch.testing.assert_close(wrapped.weight.a, plain.weight)
    torch.testing.assert_close(double.weight.float(), plain.weight)


@on("interpreter")
def test_the_norm_is_finite_wherever_the_gradients_are(device):
    for value in (1e-30, 3e38):
        norm = select(device, "triton").norm([torch.full((100,), value)])
        assert math.isclose(norm, 10 * value, rel_tol=1e-6)


@on("interpreter")
def test_the_launching_code_reads_no_tensor(device):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keys=None):
            assert torch.Tag.data_dependent_output not in operator.tags, operator
            return operator(*arguments, **keys or {})

    backend = select(device, "triton")
    for name, (rule, _, _) in RULES.items():
        shard = make_shard(device, name, 8)
        with NoReads():
            update(backend, rule, [shard])
            backend.norm([shard.grad])
        assert shard.weight._version == 1, "autograd must learn that the weight has changed"


@on("interpreter")
def test_a_cuda_graph_is_refused(device):
    backend, capturing = select(device, "triton"), "is_current_stream_capturing"
    with mock.patch.object(torch.cuda, capturing), pytest.raises(RuntimeError, match="CUDA graph"):
        backend.norm([torch.ones(4)])
