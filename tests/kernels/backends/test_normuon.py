"""NorMuon's normalization on every back end, against its formula in float64."""

import pytest
import torch

from optim_factory import build_optimizer
from optim_kernels.backends.normuon import OutputVariances
from optim_kernels.newton_schulz.iteration import NewtonSchulz
from optim_kernels.ops.operands import StepDecision
from optim_kernels.ops.updates import MatrixJob
from optim_kernels.selection import select
from tests import oracles
from tests.kernels.devices.targets import on
from tests.kernels.shards import assert_same_bits, kernels, make_shard, random
from tests.kernels.updates import muon
from tests.oracles import relative_error

# Off the vectors' width, and past the columns of a tile.
SHAPES = [(1, 1), (1, 37), (37, 1), (17, 17), (20, 1100), (1100, 20), (70, 131)]
GO = StepDecision()


def assert_follows_the_formula(backend, shape, inputs_first, dtype, stored=lambda x: x):
    by_output = (lambda x: x.mT) if inputs_first else (lambda x: x)
    batch = random(3, *shape).to(dtype)
    batch[2] = 0
    o = by_output(batch.double())
    old = torch.linspace(0, 2, 3 * o.shape[1]).view(3, -1, 1)
    v = 0.9 * old.double() + 0.1 * o.square().mean(-1, keepdim=True)
    p = o / (v.sqrt() + 1e-8)
    expected = p[:2] * (o.norm(dim=(1, 2)) / p.norm(dim=(1, 2)))[:2, None, None]

    state = stored(old.to(backend.device))
    variances = OutputVariances(state.split([1, 2]), 0.9, inputs_first)
    result = by_output(backend.normalize_outputs(batch.to(backend.device), variances, GO)).cpu()
    assert result.dtype == torch.float32
    assert relative_error(result[:2], expected) < 1e-6
    assert not result[2].any()
    assert relative_error(state.cpu(), v) < 1e-6
    assert kernels(backend) == {backend.name}


@pytest.mark.parametrize("inputs_first", [False, True])
def test_the_native_kernel_follows_the_formula(native, inputs_first):
    for shape in SHAPES:
        assert_follows_the_formula(native, shape, inputs_first, torch.float32)
    for stored in (torch.Tensor.double, lambda x: x.repeat(1, 1, 2)[..., :1]):
        assert_follows_the_formula(native, (9, 20), inputs_first, torch.bfloat16, stored)


@on("interpreter", "cuda")
@pytest.mark.parametrize("inputs_first", [False, True])
def test_so_does_the_triton_kernel(device, inputs_first):
    from optim_kernels.backends.triton.backend import TritonBackend

    for shape in ((1, 1), (3, 1100), (1100, 3), (70, 131)):
        assert_follows_the_formula(TritonBackend(device), shape, inputs_first, torch.float16)


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(19, 45), (1030, 9), (130, 130)])
def test_threads_batches_and_owners_change_no_bit(native, set_threads, shape, dtype, inputs_first):
    ns, rule = NewtonSchulz.of(5, "default", "gram", dtype), muon(0.1, 0.9, True, 0.2)
    states = [random(3, shape[inputs_first]).abs() for _ in range(2)]
    fused, owned = (make_shard([3, *shape], 1) for _ in range(2))
    set_threads(3)
    variances = OutputVariances([states[0]], 0.9, inputs_first)
    native.muon([MatrixJob(fused, rule, 1.5)], *shape, ns, GO, variances)
    set_threads(1)
    for index in range(3):
        jobs = [MatrixJob(owned.view(lambda t: t[index]), rule, 1.5)]  # noqa: B023
        native.muon_direction(jobs, batch := torch.empty(1, *shape), GO)
        variances = OutputVariances([states[1][index]], 0.9, inputs_first)
        update = native.normalize_outputs(native.orthogonalize(batch, ns), variances, GO)
        native.muon_descend(jobs, update, GO)
    assert_same_bits(fused, owned)
    assert torch.equal(*states)
    assert kernels(native) == {native.name}


def test_state_of_another_size_is_refused(native):
    variances = OutputVariances([torch.zeros(4)], 0.9, False)
    with pytest.raises(ValueError, match="4 variances, but its matrices have 5 outputs"):
        native.normalize_outputs(random(1, 5, 3), variances, GO)


def test_the_optimizer_runs_the_kernels_on_whole_and_split_weights(kernel):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(12, 30, bias=False) for _ in range(2)))
    keys = {"optimizer_type": "normuon", "learning_rate": 0.1, "max_grad_norm": 0}
    keys |= {"muon_include": [".*"], "splits": [{"match": "1", "parts": 3}]}
    optimizer = build_optimizer(model, keys)
    parts = [model[0].weight.detach(), *model[1].weight.detach().split(10)]
    expected, states = [part.double() for part in parts], [{} for _ in parts]
    for _ in range(3):
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        for i, grad in enumerate([model[0].weight.grad, *model[1].weight.grad.split(10)]):
            settings = {"lr": 0.1, "weight_decay": 0}
            expected[i] = oracles.normuon(expected[i], grad.double(), states[i], **settings)
        optimizer.step()
    assert all(relative_error(*pair) < 1e-3 for pair in zip(parts, expected, strict=True))
    name = select(torch.device("cpu")).name
    for operation in ("muon_direction", "orthogonalize", "normalize_outputs", "muon_descend"):
        assert optimizer.kernels[operation] == {name: 12}
