"""What the Triton back end asks of the host, with every launch left out. It needs no GPU.

    python -m benchmarks.triton_host

It counts the launches and copies of a Muon step on Llama-3-8B's matrices, and times the host's part
of a step on 3,000 small tensors.
"""

import contextlib
import statistics
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import JITFunction

from benchmarks import host_time, shapes
from optim_factory import build_optimizer
from optim_kernels import selection
from optim_kernels.backends.portable import backend
from optim_kernels.backends.triton import symmetric
from optim_kernels.backends.triton.backend import TritonBackend
from optim_kernels.self_check import comparison

SHRINK = 16  # Divides each side. The batch limit shrinks too, so that the batches stay the same.
launches = Counter()


class CountOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keys=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or operator.namespace == "profiler"):
            launches[name] += 1
        return operator(*arguments, **keys or {})


def launch(kernel, *arguments, **options):
    launches[kernel.__name__] += 1


def product(self, a, b, beta=0.0):
    launches.update(["baddbmm", *["copy_"] * bool(beta)])
    return torch.empty_like(b)


@contextlib.contextmanager
def triton_on_the_cpu():
    replacements = [
        (JITFunction, "run", launch),
        (comparison, "checked", lambda kind, device: kind(device)),
        (TritonBackend, "product", product),
        (TritonBackend, "advance", lambda *_: launches.update(["advance"])),
        (TritonBackend, "ns_dtype", lambda *_: torch.float16),
        (TritonBackend, "_sum_squares", sum_squares),
        (symmetric, "suits", lambda *_: True),
        (selection, "_DEVICE_TYPES", {"triton": "cpu"}),
        (torch.cuda, "get_device_capability", lambda _: (9, 0)),
        (torch.cuda, "device", lambda _: contextlib.nullcontext()),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.Tensor, "pin_memory", torch.Tensor.clone),  # Counts as the upload.
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield


def sum_squares(self, table):
    """Counts as the kernel's one launch. Uninitialized sums could make the step be skipped."""
    return torch.ones(table.programs, dtype=torch.float64)


def count_on_llama():
    sides = (side // SHRINK for side in (4096, 1024, 14336))
    model = nn.ModuleList(map(shapes.llama, *([side] * 32 for side in sides)))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    with mock.patch.object(backend, "CPU_BATCH_BYTES", backend.DEVICE_BATCH_BYTES // SHRINK**2):
        optimizer = build_optimizer(model, {"optimizer_type": "muon"})
        optimizer.step()
    launches.clear()
    with CountOperators():
        optimizer.step()
    return launches.copy()


def main():
    with triton_on_the_cpu():
        counts = count_on_llama()
        print(f"Muon on Llama-3-8B: {counts.total()} launches and copies", *counts.most_common(6))
        for rule in ("adamw", "muon", "lamb"):
            step = host_time.ours(rule, host_time.make_model())
            step()
            seconds = statistics.median(host_time.turn(step) for _ in range(3))
            print(f"{rule}: {1e6 * seconds / 3000:.1f} µs a tensor")


if __name__ == "__main__":
    main()
