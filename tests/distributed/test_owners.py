"""The planner alone, at sizes that no test can start processes for."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import simulation
from optim_factory.distributed.boxes import tiles


@pytest.mark.parametrize(("size", "shards"), [(8, 8), (24, 1), (1024, 128)])
@pytest.mark.parametrize("name", ["8B", "235B MoE"])
def test_every_matrix_has_one_owner_and_the_load_is_balanced(name, size, shards):
    layer = simulation.MODELS[name].matrices
    model = simulation.Model(8, layer, embeddings=0)
    exchange = simulation.plan(model, size, shards)
    loads = exchange.loads(size)
    count = sum(shape[0] if len(shape) == 3 else 1 for shape in layer)
    assert sum(load.matrices for load in loads) == 8 * count
    # Each holder but the owner gets its part of an update in float16, and each one in the owner's
    # replica has first sent its part in float32.
    weights = 8 * sum(map(math.prod, layer))
    dense = 8 * sum(math.prod(shape) for shape in layer if len(shape) == 2)
    expected = 4 * dense * (shards - 1) / shards + 2 * (
        weights * (size // shards - 1) + dense * (shards - 1) / shards
    )
    assert sum(load.bytes_sent for load in loads) == expected
    assert sum(load.bytes_received for load in loads) == expected
    work = [load.multiply_adds for load in loads]
    costliest = max(task.cost for each in exchange.rounds for task in each.tasks)
    assert max(work) <= sum(work) / size + costliest
    assert loads == simulation.plan(model, size, shards).loads(size)


def test_experts_that_are_whole_on_one_rank_do_not_move():
    exchange = simulation.plan(simulation.Model(2, [(16, 64, 32)], embeddings=0), 8, 8)
    assert not exchange.rounds
    assert {(load.matrices, load.bytes_sent) for load in exchange.loads(8)} == {(4, 0)}


def test_the_simulated_time_is_the_arithmetic_where_the_links_are_free():
    free = dict.fromkeys(["within_node_bytes", "between_nodes_bytes"], float("inf"))
    rates = simulation.Settings(collective_seconds=0, gemm_flops=1, **free)
    exchange = simulation.plan(simulation.Model(8, [(100, 400)], embeddings=0), 4, 4)
    one_restart = 3 * 100**2 * 400 + 7 * 100**3
    assert simulation.muon_seconds(exchange, 4, rates) == 2 * (2 * one_restart)


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_range_of_elements_is_tiled_by_few_boxes_in_order(shape, data):
    numbers = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, numbers.numel())) for _ in range(2))
    found = tiles(start, stop, tuple(shape))
    parts = [numbers[tuple(slice(*span) for span in box)].flatten().tolist() for box in found]
    assert [number for part in parts for number in part] == list(range(start, stop))
    assert len(found) <= max(2 * len(shape) - 1, 1)
