"""Ranks that disagree reach the same result or all raise the same error. None hangs."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, distribute_module
from torch.nn.parallel import DistributedDataParallel

from optim_factory import build_optimizer, freeze
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, config, kernels_of, net


def odd_one():
    return dist.get_rank() == 1


def error_of_step(model, optimizer, step=9, **keys):
    before = [param.detach().clone() for param in model.parameters()]
    with pytest.raises(RuntimeError) as error:
        zoo.train(model, optimizer, [step], **keys)
    for param, was in zip(model.parameters(), before, strict=True):
        assert torch.equal(*(getattr(t, "_local_tensor", t) for t in (param, was)))
    return str(error.value)


def another_config(layout, keys):
    return error_of_step(*zoo.start(layout, **(keys if odd_one() else {})))


def another_model(edit):
    model = zoo.zoo()
    if odd_one():
        edit(model)
    return error_of_step(model, build_optimizer(model, zoo.section("dmuon")))


def widen(model):
    model.wide = nn.Linear(12, 8, bias=False)


def shorten(model):
    del model.wide


def reinitialize(model):
    nn.init.normal_(model.wide.weight)


def unaveraged_gradients():
    return error_of_step(*zoo.start(None, "dmuon"), step=dist.get_rank())


def after_an_overflow():
    model, optimizer = zoo.start(None, "dmuon")
    zoo.set_gradients(model, 0)
    model.up.bias.grad[0] = torch.inf
    optimizer.step()
    return error_of_step(model, optimizer, step=dist.get_rank())


def added_later():
    model = zoo.zoo()
    model.wide.requires_grad_(False)
    optimizer = build_optimizer(model, zoo.section("dmuon"))
    zoo.train(model, optimizer, [0], without=["wide.weight"])
    if odd_one():
        reinitialize(model)
    optimizer.add_param_group({"params": model.wide.requires_grad_().parameters()})
    return error_of_step(model, optimizer)


def beside_ddp():
    wrapped = DistributedDataParallel(net())
    torch.manual_seed(dist.get_rank())
    model = nn.ModuleDict({"own": nn.Linear(6, 6), "shared": wrapped})
    return error_of_step(model, build_optimizer(model, config("muon")))


def uneven_inputs():
    model, optimizer = zoo.start("ddp", "adamw")
    with pytest.raises(RuntimeError) as error, model.join():
        zoo.train(model, optimizer, [0])
    return str(error.value)


def missing_partial_sum():
    model = distribute_module(nn.LayerNorm(4), mesh := zoo.line())
    optimizer = build_optimizer(model, config("adamw"))
    for param in model.parameters():
        param.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    optimizer.step()
    if odd_one():
        model.bias.grad = None
    with pytest.raises(RuntimeError) as error:
        optimizer.step()
    return str(error.value)


def missing_gradient(layout, rule, steps_before):
    model, optimizer = zoo.start(layout, rule)
    zoo.train(model, optimizer, range(steps_before))
    message = error_of_step(model, optimizer, without=["qkv.weight"] if odd_one() else [])
    zoo.train(model, optimizer, range(steps_before, 2))  # Nothing is lost.
    twin, undisturbed = zoo.start(layout, rule)
    zoo.train(twin, undisturbed, range(2))
    assert_same_bits(zoo.weights(model), zoo.weights(twin))
    return message


def edited_rate(kind):
    model, optimizer = zoo.start("ddp")
    zoo.train(model, optimizer, [0])
    optimizer.param_groups[0]["lr"] = kind(0.5 if odd_one() else 0.25)
    return error_of_step(model, optimizer)


def resumed_on_one_rank():
    model, optimizer = zoo.start("ddp")
    zoo.train(model, optimizer, [0])
    resumed = build_optimizer(model, zoo.section("muon"))
    if not odd_one():
        resumed.load_state_dict(optimizer.state_dict())
    return error_of_step(model, resumed)


def built_too_early(wrap):
    model, optimizer = zoo.start(None)
    return error_of_step(zoo.LAYOUTS[wrap](model), optimizer)


CASES = [
    (another_config, ("fsdp2", {"learning_rate": 0.5}), "lr: 0.01 on rank 0, 0.5 on rank 1"),
    (another_config, ("ddp", {"rule": "adamw"}), "the algorithm: 'muon' on rank 0"),
    (another_config, ("ddp", {"max_grad_norm": 0, "skip_nonfinite": False}), "max_grad_norm"),
    (another_config, ("fsdp2", {"splits": []}), "the matrices of qkv.weight"),
    (another_config, ("ddp", {"ns_steps": 3}), "ns_steps"),
    (another_model, (widen,), r"wide.weight: \(\(7, 12\).* on rank 0, \(\(8, 12\)"),
    (another_model, (shorten,), "wide.weight: .* absent on rank 1"),
    (another_model, (reinitialize,), "taken for replicas: the weights of wide.weight. .*DDP"),
    (unaveraged_gradients, (), "taken for replicas: the gradients of"),
    (missing_gradient, ("ddp", "muon", 0), r"no gradient: \[\] on rank 0, \['qkv.weight'\]"),
    (missing_gradient, ("fsdp2", "muon", 1), "no gradient"),
    (missing_gradient, ("fsdp2", "lamb", 1), "no gradient"),
    (missing_partial_sum, (), r"no gradient: \[\] on rank 0, \['bias'\]"),
    (after_an_overflow, (), "taken for replicas: the gradients of"),
    (added_later, (), "taken for replicas: the weights of wide.weight"),
    (beside_ddp, (), "taken for replicas: the weights of own.weight"),
    (uneven_inputs, (), "throw_on_early_termination"),
    (edited_rate, (float,), "lr: 0.25 on rank 0, 0.5 on rank 1"),
    (edited_rate, (torch.tensor,), "lr: 0.25 on rank 0, 0.5 on rank 1"),
    (resumed_on_one_rank, (), "resumed from: 1 on rank 0, 0 on rank 1"),
    (built_too_early, ("fsdp2",), "after the model is final"),
    (built_too_early, ("tp",), "after the model is final"),
]


def all_cases():
    return [function(*args) for function, args, _ in CASES]


@pytest.fixture(scope="module")
def messages():
    return list(zip(*world.run(3, all_cases), strict=True))


@pytest.mark.parametrize("case", range(len(CASES)))
def test_all_ranks_raise_the_same_error_and_change_nothing(messages, case):
    (message,) = set(messages[case])
    assert re.search(CASES[case][2], message), message


def built_before_ddp():
    model = net()
    optimizer = build_optimizer(model, config("muon"))
    wrapped = DistributedDataParallel(model)
    wrapped(torch.arange(5) + dist.get_rank()).square().sum().backward()
    optimizer.step()
    return zoo.weights(model)


def test_an_optimizer_built_before_ddp_keeps_the_replicas_equal():
    assert_same_bits(*world.run(2, built_before_ddp))


def other_kernels():
    os.environ["OPTIM_KERNEL"] = "portable" if odd_one() else "cpu"
    model, optimizer = zoo.start("ddp", "muon", torch.bfloat16, precision="stochastic")
    zoo.train(model, optimizer, range(3))
    assert kernels_of(optimizer) <= {"portable", "portable/fused"}
    return zoo.weights(model)


def test_ranks_with_different_back_ends_keep_their_replicas_equal():
    assert_same_bits(*world.run(2, other_kernels))


def other_hardware():
    """`ns_dtype: auto` would choose bfloat16 on one rank and float32 on the other."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    optimizer = build_optimizer(model, config("muon"), process_group=dist.group.WORLD)
    with mock.patch("optim_kernels._compat.has_amx", odd_one):
        for step in range(2):
            zoo.set_gradients(model, step)
            optimizer.step()
    return zoo.weights(model)


def test_ranks_that_would_choose_different_dtypes_agree_before_their_first_exchange():
    assert_same_bits(*world.run(2, other_hardware))


def fsdp1_steps(wrap, use_orig_params=True):
    model = net()
    if wrap:
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(model, device_id=cpu, use_orig_params=use_orig_params)
        for rule in () if use_orig_params else ("muon", "dmuon", "lamb"):
            with pytest.raises(ValueError, match=r"flattened.*use_orig_params=True"):
                build_optimizer(model, config(rule))
    optimizer = build_optimizer(model, config("adamw", max_grad_norm=0.1))
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(11)).square().mean().backward()
        optimizer.step()
    return model(torch.arange(11)).detach(), optimizer.grad_norm


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_needs_original_parameters_for_whole_tensors_and_clips_adamw_as_one(use_orig_params):
    for outcome in world.run(2, fsdp1_steps, True, use_orig_params):
        torch.testing.assert_close(outcome, fsdp1_steps(False), rtol=1e-5, atol=1e-5)


def freeze_late_and_in_time():
    groups = [{"name": "up", "include": ["up"]}]
    section = config("adamw", lr_groups=groups, train_action_expert_only=True)
    with pytest.raises(ValueError, match="freeze"):
        build_optimizer(DistributedDataParallel(net()), section)
    freeze(model := net(), section)
    wrapped = DistributedDataParallel(model)
    optimizer = build_optimizer(wrapped, section)
    for _ in range(2):
        wrapped(torch.arange(11)).sum().backward()
        optimizer.step()
    return [name for name, param in model.named_parameters() if param.grad is not None]


def test_freezing_under_ddp_names_the_call_to_make_first():
    assert world.run(2, freeze_late_and_in_time) == [["up.weight", "up.bias"]] * 2
