"""Every layout gives one process's updates, with clipping and weight decay on."""

import copy
import functools
import math
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from optim_factory import AdamW, build_optimizer, explain
from optim_factory._compat import local
from tests.distributed import world, zoo
from tests.optimizer import test_foreign  # noqa: F401  (registers "users_sgd")
from tests.optimizer.support import RULES, assert_same_bits, config, gradient, net
from tests.plan.toys import bag, muon_plan
from tests.versions import GLOO_AVERAGES

MATRICES = 2 + 3 + 1 + 2 + 3 + 5  # up and down, qkv, wide, the convolutions, thin, experts


def outcome(layout, rule="muon", dtype=torch.float32, **keys):
    model, optimizer = zoo.start(layout, rule, dtype, **keys)
    zoo.train(model, optimizer, range(2))
    zoo.train(model, optimizer, [2], without=["up.weight", "norm.bias"])
    return zoo.weights(model), optimizer.grad_norm, optimizer.kernels


def assert_equal_to_one_process(ranks, alone, atol=2e-6, rtol=0):
    for weights, norm, _ in ranks:
        assert_same_bits(weights, ranks[0][0])
        assert norm == ranks[0][1] == pytest.approx(alone[1], rel=1e-6)
    torch.testing.assert_close(ranks[0][0], alone[0], rtol=rtol, atol=atol)


def each(calls):
    return [call() for call in calls]


def compare(size, layout, cases, **tolerance):
    calls = [functools.partial(outcome, layout, **case) for case in cases]
    by_case = list(zip(*world.run(size, each, calls), strict=True))
    for case, ranks in zip(cases, by_case, strict=True):
        assert_equal_to_one_process(ranks, outcome(None, **case), **tolerance)
    return by_case


@pytest.mark.parametrize(
    ("layout", "size"),
    [*((layout, 4) for layout in zoo.LAYOUTS), ("ddp", 2), ("fsdp2", 2), ("ddp", 3), ("fsdp2", 3)],
)
def test_each_layout_equals_one_process_and_orthogonalizes_each_matrix_once(layout, size):
    cases = [{"rule": "muon"}, {"rule": "dmuon", "update_scale": "original"}]
    for ranks in compare(size, layout, [*cases, {"rule": "adamw"}, {"rule": "lamb"}])[:2]:
        counts = [sum(kernels.get("orthogonalize", {}).values()) for _, _, kernels in ranks]
        assert sum(counts) == 3 * MATRICES - 1
        assert min(counts) > 0


@pytest.mark.parametrize(("layout", "size"), [*((layout, 4) for layout in zoo.LAYOUTS), ("tp", 3)])
def test_rules_with_sums_or_small_state_equal_one_process_in_each_layout(layout, size):
    cases = [{"rule": rule} for rule in ("lion", "adafactor", "normuon")]
    compare(size, layout, [*cases, {"rule": "normuon", "cautious_weight_decay": True}])


def even_outcome(is_cut):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12))
    if is_cut:
        zoo.rows_cut_twice(model[0])
    optimizer = build_optimizer(model, config("muon", muon_include=["0.weight"]))
    zoo.train(model, optimizer, range(3))
    return zoo.weights(model), optimizer.grad_norm, None


def test_even_rows_that_are_cut_twice_equal_one_process():
    """Before torch 2.8, the zoo's uneven rows cannot be."""
    assert_equal_to_one_process(world.run(4, even_outcome, True), even_outcome(False))


def all_reduces(rule):
    model, optimizer = zoo.start("fsdp2", rule)
    zoo.train(model, optimizer, [0])
    sizes = []
    for without in ([], ["up.weight"]):
        with mock.patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as spy:
            zoo.train(model, optimizer, [1], without=without)
        sizes.append([call.args[0].numel() for call in spy.call_args_list])
    return sizes


def test_a_pass_costs_one_all_reduce_of_the_same_size_whichever_gradients_exist():
    counts = {"lion": 0, "lamb": 1, "adafactor": 2, "normuon": 2}
    results = world.run(2, each, [functools.partial(all_reduces, rule) for rule in counts])[0]
    for (complete, partial), count in zip(results, counts.values(), strict=True):
        assert (len(complete), partial) == (count, complete)


def test_every_rule_equals_one_process_under_fsdp2(kernel):
    for ranks in compare(3, "fsdp2", [{"rule": rule} for rule in RULES]):
        assert {name for _, _, kernels in ranks for name in kernels["norm"]} == {kernel}


@pytest.mark.parametrize("layout", ["ddp", "hsdp"])
def test_every_precision_equals_one_process(layout):
    precisions = [(torch.bfloat16, name) for name in ("native", "master", "stochastic")]
    # A matrix that is cut across its rows, as `deconv` is, draws other noise than when whole.
    cases = [
        {**rule, "dtype": dtype, "precision": precision}
        for rule in ({"rule": "adamw"}, {"rule": "muon", "muon_exclude": ["deconv"]})
        for dtype, precision in (*precisions, (torch.float16, "master"), (torch.float64, "native"))
    ]
    for case, ranks in zip(cases, compare(4, layout, cases, atol=1e-3, rtol=2**-7), strict=True):
        ours, alone = ranks[0][0], outcome(None, **case)[0]
        # A last bit of float32 may round a few 16-bit weights the other way.
        assert sum(((ours[name] - alone[name]).abs() > 1e-5).sum() for name in ours) <= 4, case


def test_newton_schulz_dtypes_travel():
    compare(2, "fsdp2", [{"ns_dtype": name} for name in ("bfloat16", "float16", "float64")])


def backward_steps(layout, rule):
    """Data-parallel ranks take a share of the batch each."""
    model = zoo.LAYOUTS[layout](net()) if layout else net()
    shares = {None: 1, "tp": 1, "fsdp2 over tp": 2}.get(layout, 4)
    share = dist.get_rank() * shares // 4 if layout else 0
    # On these low-rank gradients float32's own error, which varies with the BLAS, would dominate.
    cfg = config(rule, max_grad_norm=0.1, eps=1e-4, ns_dtype="float64")
    optimizer = build_optimizer(model, cfg)
    tokens = (torch.arange(24) % 11).chunk(shares)[share]
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % 11).backward()
        optimizer.step()
    return zoo.weights(model), optimizer.grad_norm, None


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "hsdp", "tp", "fsdp2 over tp"])
def test_training_through_the_wrapper_equals_one_process(layout):
    if "sdp" in layout and not GLOO_AVERAGES:
        pytest.skip("FSDP2 averages gradients, which this torch's gloo cannot")
    ranks = world.run(4, backward_steps, layout, "muon")
    assert_equal_to_one_process(ranks, backward_steps(None, "muon"))


def users_outcome(layout):
    model = zoo.LAYOUTS[layout](zoo.zoo()) if layout else zoo.zoo()
    optimizer = build_optimizer(model, {"optimizer_type": "users_sgd", "learning_rate": 1.0})
    zoo.train(model, optimizer, range(2))
    return zoo.weights(model), optimizer.grad_norm, None


def test_a_users_optimizer_is_clipped_by_the_norm_over_all_meshes():
    assert_equal_to_one_process(world.run(4, users_outcome, "mixed"), users_outcome(None))


def two_jobs(wrap):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    job, model = dist.get_rank() % 2, zoo.zoo()
    if wrap:
        model = DistributedDataParallel(model, process_group=groups[job])
    group = None if wrap else groups[job]
    optimizer = build_optimizer(model, zoo.section("dmuon"), process_group=group)
    model, optimizer = copy.deepcopy((model.module if wrap else model, optimizer))
    zoo.train(model, optimizer, [job])
    return zoo.weights(model)


@pytest.mark.parametrize("wrap", [False, True])
def test_groups_within_the_world_step_apart_also_as_copies(wrap):
    for rank, weights in enumerate(world.run(4, two_jobs, wrap)):
        model, optimizer = zoo.start(None, "dmuon")
        zoo.train(model, optimizer, [rank % 2])
        torch.testing.assert_close(weights, zoo.weights(model), rtol=0, atol=2e-6)


def experts_that_ddp_ignores():
    model, rank = zoo.zoo(), dist.get_rank()
    mine = slice(0, 3) if rank == 0 else slice(3, 5)
    model.experts["weight"] = nn.Parameter(model.experts["weight"].detach()[mine])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["experts.weight"])
    optimizer = build_optimizer(DistributedDataParallel(model), zoo.section("muon"))
    zoo.set_gradients(model, 0)
    model.experts["weight"].grad = gradient("experts.weight", (5, 7, 6), 0)[mine]
    optimizer.step()
    return zoo.weights(model)


def test_parameters_that_ddp_ignores_are_each_ranks_own():
    model, optimizer = zoo.start(None)
    zoo.train(model, optimizer, [0])
    first, second = world.run(2, experts_that_ddp_ignores)
    first["experts.weight"] = torch.cat([first["experts.weight"], second["experts.weight"]])
    torch.testing.assert_close(first, zoo.weights(model), rtol=0, atol=2e-6)


def on_a_sub_mesh(keys):
    mesh = zoo.square()["inner"]
    model, section = zoo.fsdp2(zoo.zoo(), mesh), zoo.section("muon", **keys)
    if keys:
        zoo.train(model, build_optimizer(model, section), [0])
        return zoo.weights(model)
    message = r"span only ranks \[., .\] of 4.*norm_group.*process_group"
    with pytest.raises(ValueError, match=message):
        build_optimizer(model, section)
    with pytest.raises(ValueError, match=message):
        zoo.train(model, AdamW(model.parameters(), max_grad_norm=1), [0])
    zoo.train(model, build_optimizer(model, section, norm_group=mesh.get_group()), [0])
    return zoo.weights(model)


@pytest.mark.parametrize("keys", [{}, {"max_grad_norm": 0}])
def test_a_mesh_smaller_than_the_world_clips_only_where_told_which_ranks_count(keys):
    model, optimizer = zoo.start(None, **keys)
    zoo.train(model, optimizer, [0])
    for weights in world.run(4, on_a_sub_mesh, keys):
        torch.testing.assert_close(weights, zoo.weights(model), rtol=0, atol=2e-6)


def heads_counted_by_rank():
    attention = bag(num_heads=2, head_dim=4, q=nn.Linear(8, 16), o=nn.Linear(16, 8))
    parallelize_module(attention, zoo.line(), {"q": ColwiseParallel()})
    plan = muon_plan(attention, splits=[{"match": "q", "per_head": True}])
    return plan.params["q.weight"].matrix.splits


def test_under_tensor_parallelism_a_module_may_count_only_its_ranks_heads():
    assert world.run(2, heads_counted_by_rank) == [(4,) * 4] * 2


def plain_tensors():
    return outcome(None, "dmuon"), outcome(None, "muon")


def test_given_plain_tensors_dmuon_shares_the_work_and_muon_works_locally():
    shared, local_only = zip(*world.run(2, plain_tensors), strict=True)
    assert_equal_to_one_process(shared, outcome(None, "dmuon"))
    for ranks, copies in ((shared, 1), (local_only, 2)):
        total = sum(sum(kernels["orthogonalize"].values()) for _, _, kernels in ranks)
        assert total == copies * (3 * MATRICES - 1)


def partial_sums():
    model, mesh = zoo.zoo(), zoo.line()
    distribute_module(model.norm, mesh)
    optimizer = build_optimizer(model, zoo.section("muon"))
    zoo.set_gradients(model, 0)
    for param in model.norm.parameters():
        assert param.placements == (Replicate(),)
        share = local(param.grad) * (0.25, 0.75)[dist.get_rank()]
        param.grad = DTensor.from_local(share, mesh, [Partial()])
    optimizer.step()
    return zoo.weights(model), optimizer.grad_norm, None


def test_the_partial_gradients_of_sequence_parallelism_are_summed():
    model, optimizer = zoo.start(None)
    zoo.train(model, optimizer, [0])
    alone = zoo.weights(model), optimizer.grad_norm
    assert_equal_to_one_process(world.run(2, partial_sums), alone)


def overflow_on_one_rank(layout, rule):
    model, optimizer = zoo.start(layout, rule)
    zoo.train(model, optimizer, [0])
    zoo.set_gradients(model, 99)
    if dist.get_rank() == 2:
        local(next(model.parameters()).grad)[0] = math.inf
    optimizer.step()
    zoo.train(model, optimizer, [1])
    zoo.train(model, optimizer, [2], without=["up.weight", "norm.bias"])
    assert optimizer.skipped_steps == 1
    return zoo.weights(model), optimizer.grad_norm, None


@pytest.mark.parametrize(("layout", "rule"), [("ddp", "adamw"), ("hsdp", "muon")])
def test_an_overflow_on_one_rank_is_skipped_by_all(layout, rule):
    ranks = world.run(4, overflow_on_one_rank, layout, rule)
    assert_equal_to_one_process(ranks, outcome(None, rule))


def traffic(mesh, layers, cap):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(10, 9) for _ in range(layers)))
    if mesh:
        fully_shard(model, mesh=mesh())
    section = config("muon", muon_include=[".*weight"])
    calls, rank = [], dist.get_rank() if mesh else 0

    def spy(name):
        def call(*args, **keys):
            calls.append((name, args, keys))
            return real(*args, **keys)

        real = getattr(dist, name)
        return mock.patch.object(dist, name, call)

    with mock.patch("optim_kernels.backends.portable.backend.CPU_BATCH_BYTES", cap):
        optimizer = build_optimizer(model, section)
        zoo.train(model, optimizer, [0])
        planned = explain(model, section).ranks
    zoo.set_gradients(model, 1)
    with spy("all_to_all_single"), spy("all_gather"), spy("all_reduce"), spy("all_gather_object"):
        optimizer.step()
    buckets = [(args, keys) for name, args, keys in calls if name == "all_to_all_single"]
    assert all(keys["async_op"] and args[1].dtype == torch.float32 for args, keys in buckets)
    if mesh:
        sent = sum(4 * (sum(args[3]) - args[3][rank]) for args, _ in buckets)
        received = sum(4 * (sum(args[2]) - args[2][rank]) for args, _ in buckets)
        assert (planned[rank].bytes_sent, planned[rank].bytes_received) == (sent, received)
        assert 2 * planned[rank].matrices == sum(optimizer.kernels["orthogonalize"].values())
    largest = max((tensor.nbytes for args, _ in buckets for tensor in args[:2]), default=0)
    return zoo.weights(model), Counter(name for name, _, _ in calls), largest


@pytest.mark.parametrize("mesh", [zoo.line, zoo.square])
def test_collectives_follow_the_buckets_whose_bytes_are_capped_and_explained(mesh):
    cases = [(8, 1 << 20), (40, 1 << 20), (40, 1500)]
    few, many, capped = world.run(4, each, [functools.partial(traffic, mesh, *c) for c in cases])[0]
    assert few[1] == many[1] == {"all_gather": 1, "all_to_all_single": 2}
    assert capped[1]["all_to_all_single"] > 4
    assert capped[2] <= 1500 < many[2]
    for weights in (many[0], traffic(None, 40, 1500)[0]):
        torch.testing.assert_close(capped[0], weights, rtol=0, atol=2e-6)
