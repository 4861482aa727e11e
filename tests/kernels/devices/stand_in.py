"""An `npu:0` whose tensors wrap CPU ones. It checks calls; the numerics are the CPU's.

Under `torch.npu.set_sync_debug_mode("error")` it refuses what would wait for the device, and all
that `ascend` says torch-npu would not take. A copy to the host arrives only once it is waited for.
"""

import os
import sys
import types
from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.kernels.devices import ascend

aten = torch.ops.aten
_CPU = torch.device("cpu")


class Module(backend_registration._DummyBackendModule):
    """`torch.npu`."""

    def __init__(self):
        self.matmul = types.SimpleNamespace(allow_hf32=False)
        self.strict = False
        self.calls = Counter()
        """(operator, dtype of its first tensor) → how often it ran while strict."""
        self.copies_under_way = []

    def set_sync_debug_mode(self, mode):
        self.strict = mode == "error"

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def wait(self, cause):
        if self.strict:
            raise RuntimeError(f"{cause} waits for the device")


class Event:
    def __init__(self, device):
        self._copies = []

    def record(self, stream):
        self._copies, torch.npu.copies_under_way = torch.npu.copies_under_way, []

    def query(self):
        return not self._copies

    def synchronize(self):
        torch.npu.wait("Event.synchronize")
        while self._copies:
            torch.Tensor.copy_(*self._copies.pop())


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="npu:0"
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"npu:{self.held}"

    def tolist(self):
        return self.cpu().tolist()

    def to(self, *arguments, **keys):
        if arguments == (self.dtype,):  # torch-npu's `_to_copy` overlooks `copy=True` here.
            return self
        return super().to(*arguments, **keys)

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keys=None):
        keys = keys or {}
        tensors = [x for x in tree_leaves((arguments, keys)) if isinstance(x, torch.Tensor)]
        if any(type(tensor).__name__ == "DTensor" for tensor in tensors):
            return NotImplemented
        from_host = [tensor for tensor in tensors if not isinstance(tensor, cls)]
        if operator is aten.copy_.default and from_host:
            if not (arguments[2:] and arguments[2]):
                torch.npu.wait("A blocking copy")
        elif any(tensor.ndim for tensor in from_host):
            raise RuntimeError(f"{operator} got tensors on both the CPU and the NPU")
        if operator is aten._to_copy.default and keys.get("device") == _CPU:
            return _to_host(arguments[0], keys)
        if torch.Tag.data_dependent_output in operator.tags:
            torch.npu.wait(operator)
        held, held_keys = tree_map_only(cls, lambda tensor: tensor.held, (arguments, keys))
        if keys.get("device") == _CPU:  # Such as `zeros_like`, for a tensor on the host.
            return operator(*held, **held_keys)
        result = _run(operator, held, held_keys)
        if operator.namespace == "c10d":
            return result
        return return_and_correct_aliasing(operator, arguments, keys, result)


def _to_host(tensor, keys):
    copy = aten._to_copy(tensor.held, **{**keys, "pin_memory": False})
    if not keys.get("non_blocking"):
        torch.npu.wait("A blocking copy")
        return copy
    early = torch.full_like(copy, 77)
    torch.npu.copies_under_way.append((early, copy))
    return early


def _run(operator, arguments, keys):
    if "device" in keys:
        keys = {**keys, "device": _CPU}
    result = ascend.QUIRKS.get(operator, operator)(*arguments, **keys)
    if torch.npu.strict:
        tensors = [x for x in tree_leaves((arguments, keys, result)) if isinstance(x, torch.Tensor)]
        ascend.check(operator, arguments, tensors)
        torch.npu.calls[operator.__name__, tensors[0].dtype] += 1
    return tree_map_only(torch.Tensor, NpuTensor, result)


_libraries = []


def set_up():
    os.environ.pop("OPTIM_KERNEL", None)
    backend_registration._setup_privateuseone_for_python_backend("npu", Module())
    sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    torch.Event, torch.accelerator.current_stream = Event, lambda device: None
    _libraries.append(torch.library.Library("aten", "IMPL", "PrivateUse1"))
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
        _libraries[0].impl(factory, lambda *args, op=factory, **keys: _run(op, args, keys))
    return torch.device("npu:0")
