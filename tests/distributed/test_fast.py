"""Under `ns_backend: fast` a matrix's update does not depend on who owns it, or beside what."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from optim_factory import build_optimizer
from tests.distributed import world, zoo


def weights_after_a_step(sharded):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(257, rows, bias=False) for rows in (259, 259, 259, 257)))
    grads = [torch.randn_like(param) for param in model.parameters()]
    if sharded:
        fully_shard(model, mesh=zoo.line())
    for p, grad in zip(model.parameters(), grads, strict=True):
        p.grad = distribute_tensor(grad, p.device_mesh, p.placements) if sharded else grad
    keys = {"ns_backend": "fast", "muon_include": [".*"], "max_grad_norm": 0}
    build_optimizer(model, {"optimizer_type": "muon", **keys}).step()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def test_two_ranks_give_the_bits_of_one_process():
    expected = weights_after_a_step(False)
    for weights in world.run(2, weights_after_a_step, True):
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
