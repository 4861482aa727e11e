"""What torch-npu 2.13.0 takes, and where its operators differ from the CPU's.

The operators and their schemas are from `csrc/aten/npu_native_functions_by_codegen.yaml` in its
wheel. The behaviour is from its C++ sources, and from CANN's manual for aclnnApplyAdamWV2.
"""

import functools

import torch

aten = torch.ops.aten

# Those that a step uses. torch-npu runs an operator that it lacks on the CPU, which waits.
_KERNELS = """
_amp_foreach_non_finite_check_and_unscale_ _foreach_add_.Scalar
_foreach_addcmul_.Scalar _foreach_div.List _foreach_lerp_.Scalar _foreach_mul_.List
_foreach_mul_.Scalar _foreach_norm.Scalar _foreach_sqrt_ _foreach_sub_.List _fused_adamw_ _to_copy
abs add.Tensor add.out add_.Tensor addcmul_ amax amin any arange baddbmm bitwise_and.Scalar
bitwise_and.Tensor bitwise_not bitwise_or.Tensor bitwise_xor_.Tensor bmm cat clamp clamp_max
clamp_min clamp_min_ clone copy_ div.Tensor div_.Tensor empty.memory_format empty_strided eq.Scalar
eq.Tensor expm1 fill_.Scalar gt.Scalar isnan lerp_.Scalar lerp_.Tensor linalg_vector_norm maximum
mul.Tensor mul_.Tensor ne.Scalar ne.Tensor neg pow.Tensor_Scalar reciprocal rsub.Scalar sqrt sqrt_
stack sub.Tensor sub_.Tensor sum sum.dim_IntList tril_ where.self where.self_out zero_
ge.Scalar lerp.Scalar lerp.Tensor mean.dim ones_like pow_.Scalar reciprocal rsqrt_ sign_
bitwise_and_.Scalar floor_divide_.Tensor nan_to_num _foreach_copy_ index_copy_ index_select
bitwise_xor.Tensor mul.out
"""
KERNELS = set(_KERNELS.split())
# torch builds these from others on any device.
COMPOSITES = {"_foreach_add_.Tensor", "_foreach_div.Tensor", "_foreach_mul_.Tensor"}
COMPOSITES |= {"new_ones", "full_like", "new_empty", "new_full", "new_zeros", "zeros_like"}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# The dtypes that Atlas A2 and A3 compute on their AI Cores, from CANN's sources. The slow AI CPU
# takes the others, and every shift.
_NUMBERS = {*_FLOATS, torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_WORDS = {torch.bool, torch.int16, torch.int32, torch.int64}
AI_CORE = dict.fromkeys(("add", "mul", "where"), _NUMBERS)
AI_CORE |= dict.fromkeys(("bitwise_and", "bitwise_xor"), _WORDS)
AI_CORE |= {"floor_divide": _NUMBERS - {torch.int64}, "nan_to_num": set(_FLOATS)}
AI_CORE |= {"arange": {*_FLOATS, torch.int32, torch.int64}, "rshift": set(), "irshift": set()}


def check(operator, arguments, tensors):
    name = operator.__name__.removesuffix(".default")
    assert all(tensor.dtype != torch.float64 for tensor in tensors), f"{name} got float64"
    if name.startswith("_foreach") and name in KERNELS:
        assert all(tensor.dtype != torch.int64 for tensor in tensors), f"{name} got int64"
    if (family := name.partition(".")[0].strip("_")) in AI_CORE:
        dtypes = [tensor.dtype for tensor in tensors]
        if family == "floor_divide" and isinstance(arguments[1], int):
            dtypes.append(torch.int64)
        dtype = functools.reduce(torch.promote_types, dtypes)
        assert dtype in AI_CORE[family], f"{name} would run on the AI CPU in {dtype}"
    if operator.namespace == "c10d":
        _check_collective(name, arguments, tensors)
    elif not operator.is_view:
        assert name in KERNELS | COMPOSITES, (
            f"{name} is not known to run on Ascend. Look it up in torch-npu, then list it here."
        )


def _check_collective(name, arguments, tensors):
    """HCCL needs contiguous tensors. That it takes bfloat16 or an empty split is unconfirmed."""
    for tensor in tensors:
        assert tensor.is_contiguous(), f"{name} got a strided tensor"
        assert tensor.dtype in (torch.float32, torch.float16), f"{name} got {tensor.dtype}"
    if name == "alltoall_base_":
        received, sent = arguments[3:5]
        assert all(received + sent), f"an empty split in {received} or {sent}"


def _fused_adamw_(weights, grads, firsts, seconds, largest, steps, **settings):
    """One tensor at a time, in any layout. `grad_scale` and `found_inf` have no effect."""
    settings |= {"grad_scale": None, "found_inf": None}
    for *operands, step in zip(weights, grads, firsts, seconds, steps, strict=True):
        weight = operands[0]
        assert weight.dtype in _FLOATS
        assert 1 <= weight.ndim <= 8
        assert all((each.dtype, each.shape) == (weight.dtype, weight.shape) for each in operands)
        assert step.dtype in (torch.int64, torch.float32)
        dense = [each.clone(memory_format=torch.contiguous_format) for each in operands]
        aten._fused_adamw_(*([each] for each in dense), [], [step.float()], **settings)
        for index in (0, 2, 3):
            operands[index].copy_(dense[index])


def _foreach_norm(tensors, *arguments, **keys):
    """Its fast path, for dense tensors of one dtype, gives vectors of one element."""
    norms = aten._foreach_norm(tensors, *arguments, **keys)
    fast = all(t.is_contiguous() and t.dtype == tensors[0].dtype for t in tensors)
    return [norm.view(1) for norm in norms] if fast and arguments[:1] in ((), (2,)) else norms


def _baddbmm(addend, a, b, beta=1, alpha=1):
    """The product and beta·self are each rounded before they are added."""
    product = torch.bmm(a, b) * alpha
    return product + addend * beta if beta else product


QUIRKS = {aten._fused_adamw_.default: _fused_adamw_, aten._foreach_norm.Scalar: _foreach_norm}
QUIRKS[aten.baddbmm.default] = _baddbmm


class GradScaler(torch.amp.GradScaler):
    """Behaves as torch-npu's does on a chip that has inf and NaN, where it tells no other rank.

    It asks twice whether the optimizer unscales, and passes itself to `step`. It keeps one flag
    on the host for all optimizers, and `update` reads only that.
    """

    _has_overflow = False

    def _unscale_grads_(self, *args):
        found = super()._unscale_grads_(*args)
        self._has_overflow |= any(flag.item() for flag in found.values())
        return {device: flag + self._has_overflow for device, flag in found.items()}

    def step(self, optimizer):
        name = "_step_supports_amp_scaling"
        if hasattr(optimizer, name) and getattr(optimizer, name):
            return optimizer.step(grad_scaler=self)
        if self._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
            self.unscale_(optimizer)
        return None if self._has_overflow else optimizer.step()

    def update(self):
        super().update(self.get_scale() * (0.5 if self._has_overflow else 1.0))
        self._has_overflow = False
