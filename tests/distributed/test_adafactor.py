"""Adafactor's kernels on shards. `test_layouts` has float32 in every layout."""

import math

import pytest
import torch

from optim_kernels.selection import select
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, kernels_of


def outcome(layout):
    keys = {"precision": "master", "weight_average": {"decay": 0.5}}
    model, optimizer = zoo.start(layout, "adafactor", torch.bfloat16, **keys)

    def state():
        return {
            (name, key): zoo.whole(optimizer.state[param][key])
            for name, param in model.named_parameters()
            for key in ("row_var", "col_var", "variance", "ema")
            if key in optimizer.state[param]
        }

    zoo.train(model, optimizer, range(2))
    before = state()
    zoo.set_gradients(model, 2)
    model.down.weight.grad.mul_(math.inf)
    optimizer.step()
    assert_same_bits(state(), before)
    zoo.train(model, optimizer, [3], without=["up.weight"])
    return state(), kernels_of(optimizer)


@pytest.mark.parametrize("layout", ["fsdp2 over tp", "experts by rows too"])
def test_the_state_and_the_average_equal_those_of_one_process(layout):
    ranks, (alone, _) = world.run(4, outcome, layout), outcome(None)
    for state, kernels in ranks:
        assert kernels == {select(torch.device("cpu")).name}
        assert_same_bits(state, ranks[0][0])
    torch.testing.assert_close(ranks[0][0], alone, rtol=1e-5, atol=1e-6)
