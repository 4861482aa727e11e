"""What the tests and `make gpu-check` both measure."""

import contextlib
from typing import NamedTuple

import torch

from optim_kernels import orthogonalize
from tests import oracles


def backend_name(device):
    return "npu" if device.type == "npu" else "triton"


@contextlib.contextmanager
def no_host_sync(device):
    """Whatever waits for the device raises."""
    module = torch.get_device_module(device)
    set_mode = getattr(module, "set_sync_debug_mode", lambda mode: None)
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def bits(tensors):
    return [t.detach().cpu().clone().reshape(-1).view(torch.uint8).tolist() for t in tensors]


class Accuracy(NamedTuple):
    error: float
    limit: float
    top_singular_value: float

    @property
    def holds(self):
        return self.error <= self.limit and self.top_singular_value <= 1.3


def accuracy(x, device, dtype=torch.float16):
    """The accuracy contract. The references run on a GPU, and otherwise on the CPU."""
    judge = device if device.type == "cuda" else torch.device("cpu")
    result = orthogonalize(x.to(device), dtype=dtype).to(judge)
    exact, limit = oracles.newton_schulz(x.to(judge)), 1e-2
    if dtype != torch.float32:
        yardstick = oracles.newton_schulz(x.to(judge), dtype=torch.bfloat16)
        limit = 1.25 * oracles.relative_error(yardstick, exact)
    top = torch.linalg.matrix_norm(result.cpu(), 2) if result.isfinite().all() else torch.inf
    return Accuracy(oracles.relative_error(result, exact), limit, float(top))


def real_gradient(rows, cols):
    """That of a hidden layer in a model that predicts the next byte of this file."""
    with open(__file__, "rb") as file:
        text = torch.tensor(list(file.read(2048)))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        embed, head = torch.nn.Embedding(256, cols), torch.nn.Linear(rows, 256)
        hidden = torch.nn.Linear(cols, rows)
    context = embed(text[1:-1]) + 0.5 * embed(text[:-2])
    torch.nn.functional.cross_entropy(head(hidden(context).relu()), text[2:]).backward()
    return hidden.weight.grad


def hard_matrices(rows, cols):
    matrices = {name: oracles.matrix_with_spectrum(name, rows, cols) for name in oracles.SPECTRA}
    return {**matrices, "real gradient": real_gradient(rows, cols)}
