"""Seeded shards in each precision, and ways to compare them."""

import torch

from optim_kernels.ops.operands import Noise, ParamShard

# The weight's dtype, the moments' and the master's.
PRECISIONS = {
    "float32": (torch.float32, torch.float32, None),
    "bfloat16": (torch.bfloat16, torch.bfloat16, None),
    "float16": (torch.float16, torch.float16, None),
    "stochastic": (torch.bfloat16, torch.bfloat16, None),
    "bfloat16 master": (torch.bfloat16, torch.float32, torch.int16),
    "float16 master": (torch.float16, torch.float32, torch.float32),
}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_shard(shape, moments, precision="float32", seed=0):
    dtype, moment_dtype, master_dtype = PRECISIONS[precision]
    weight, grad, *state = random(2 + moments, *shape, seed=seed)
    master = None
    if master_dtype == torch.int16:
        master = (5000 * random(*shape, seed=seed + 1)).to(master_dtype)
    elif master_dtype:
        master = weight.clone()
    dtypes = [moment_dtype, moment_dtype, torch.float32]  # The third is an average.
    state = tuple(moment.abs().to(each) for moment, each in zip(state, dtypes, strict=False))
    noise = Noise(0xF00DCAFE, 2**32 - 20, as_fused=True) if precision == "stochastic" else None
    return ParamShard(
        weight.to(dtype, copy=True),
        grad.to(dtype, copy=True),
        torch.tensor(3),
        state,
        master,
        noise,
    )


def tensors(shard):
    return [t for t in (shard.weight, shard.grad, *shard.moments, shard.master) if t is not None]


def assert_same_bits(actual, expected):
    for a, b in zip(tensors(actual), tensors(expected), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def kernels(backend):
    return {kernel for _, kernel in backend.ran}
