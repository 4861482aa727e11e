"""The private names of torch that the kernels use. tests/test_compat.py fails when one moves."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sqrt_ = torch._foreach_sqrt_
foreach_sub_ = torch._foreach_sub_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_

TORCH_EXTENSION = torch._C.__file__
"""The shared library that links torch to its OpenMP runtime."""


def has_amx() -> bool:
    """Whether the CPU has Intel's AMX matrix units, and the system lets this process use them."""
    return bool(torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx())


IS_NEG_SYMBOL = "_ZN2at6native6is_negERKNS_6TensorE"
"""`at::native::is_neg`, which torch's stable C interface lacks."""


def tensor_offset() -> int | None:
    """Where a tensor's Python object holds its `at::Tensor`, in bytes. It differs by release."""
    sample, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    offsets = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, word)
    words = {ctypes.c_void_p.from_address(id(sample) + at).value: at for at in offsets}
    return words.get(sample._cdata)


def compile_for_any_length(
    function: Callable[..., list[Tensor]], examples: Sequence[Tensor], varies: Sequence[bool]
) -> Callable[..., Sequence[Tensor]]:
    """Compiles once, with `torch.compile`'s back end and without Dynamo's guards and recompiles.

    Args:
        function: Takes contiguous tensors, and may change them in place.
        examples: They give the dtypes, devices and shapes of its arguments.
        varies: For each, whether its first dimension has the length that differs between calls.
    """
    from torch import _guards, _inductor
    from torch._dynamo.utils import get_metrics_context
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental import symbolic_shapes as shapes
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = FakeTensorMode(shape_env=shapes.ShapeEnv())
    # The kernel is tuned for this length, whichever tensor came first.
    length = (1 << 18) // max(math.prod(each.shape[1:]) for each in examples)

    def stand_in(example: Tensor, is_long: bool) -> Any:
        shape, kinds = list(example.shape), [shapes.DimDynamic.STATIC] * example.ndim
        if is_long:
            shape[0], kinds[0] = length, shapes.DimDynamic.DUCK
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=kinds)
        return mode.from_tensor(example.new_empty(shape), symbolic_context=context)

    first = varies.index(True)
    with torch.inference_mode(False), torch.no_grad():
        inputs = list(map(stand_in, examples, varies))
        # Inductor expects what Dynamo gives it: each symbolic size as an argument of its own,
        # without which torch 2.14 fails, and a metrics context, which the cache of 2.6 writes to.
        inputs.insert(0, inputs[first].shape[0])
        with _guards.tracing(_guards.TracingContext(mode)), get_metrics_context():
            graph = make_fx(lambda _, *each: function(*each), tracing_mode="symbolic")(*inputs)
            options = {"cpp.dynamic_threads": True, "compile_threads": 1, "size_asserts": False}
            kernel: Callable[..., Sequence[Tensor]] = _inductor.compile(graph, inputs, options)
    return lambda *tensors: kernel(tensors[first].shape[0], *tensors)
