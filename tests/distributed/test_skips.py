"""A run of overflows on one rank stops every rank at the same step."""

import math

import torch.distributed as dist

from tests.distributed import world, zoo


def steps_until_the_error(layout):
    model, optimizer = zoo.start(layout, "muon", max_consecutive_skips=3)
    for step in range(9):
        zoo.set_gradients(model, step)
        if step >= 2 and dist.get_rank() == 1:
            next(model.parameters()).grad.mul_(math.nan)
        try:
            optimizer.step()
        except RuntimeError as error:
            return step, "max_consecutive_skips" in str(error)
    return None


def in_turn():
    return [steps_until_the_error(layout) for layout in ("ddp", "fsdp2")]


def test_all_ranks_raise_at_the_same_step():
    assert world.run(2, in_turn) == [[(4, True)] * 2] * 2
