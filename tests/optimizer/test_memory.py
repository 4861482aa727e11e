"""What happens to memory: it is freed, shared, or taken away."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from optim_factory import AdamW, Muon, build_optimizer, build_scheduler
from optim_factory.optimizer.params import parameters, planner
from tests.optimizer.support import RULES, assert_same_bits, build, config, net, train, weights


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("rule", [*RULES, "torch.optim.RMSprop"])
def test_del_frees_the_state_the_gradients_and_the_model(rule):
    def use():
        model, optimizer = build(rule)
        scheduler = build_scheduler(optimizer, {"scheduler_type": "constant"})
        train(model, optimizer, range(2), scheduler)
        optimizer.load_state_dict(optimizer.state_dict())
        weight = model.up.weight
        held = [model, optimizer, weight, weight.grad, *optimizer.state[weight].values()]
        return list(map(weakref.ref, held))

    use()  # torch's first optimizer imports the compiler, which keeps the frames of that call.
    assert [alive() for alive in use() if alive() is not None] == []


@pytest.mark.parametrize("make", [AdamW, Muon])
def test_parameters_on_one_storage_step_in_turn_on_any_number_of_threads(make, kernel):
    def run(threads, together):
        generator, before = torch.Generator().manual_seed(0), torch.get_num_threads()
        storage = torch.randn(9, 96, 192, generator=generator)
        params = [nn.Parameter(storage[index // 2]) for index in range(8)]
        params += [nn.Parameter(storage.view(-1, 192)[top : top + 96]) for top in (400, 410)]
        optimizers = [make(params, 0.1)] if together else [make([p], 0.1) for p in params]
        torch.set_num_threads(threads)
        for _ in range(5):
            for param in params:
                param.grad = torch.randn(param.shape, generator=generator)
            for optimizer in optimizers:
                optimizer.step()
        torch.set_num_threads(before)
        return storage

    threads = 1 if kernel == "portable" else 3  # torch's own products vary with the threads.
    assert_same_bits(run(threads, together=True), run(1, together=False))


@pytest.mark.parametrize("rule", ["adamw", "muon", "lamb", "torch.optim.SGD"])
@pytest.mark.parametrize(("offset", "left"), [(0, 0), (0, 40), (50, 0), (50, 500)])
def test_a_gradient_whose_storage_is_gone_is_an_error(rule, kernel, offset, left):
    model, optimizer = build(rule)
    train(model, optimizer, [0])
    before, bucket = weights(model), torch.ones(200)
    model.up.weight.grad = bucket[offset : offset + 114].view(19, 6)
    bucket.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=r"gradient of 'up.weight' .* freed or shrunk"):
        optimizer.step()
    assert_same_bits(weights(model), before)


def test_a_weight_or_state_whose_storage_is_gone_is_an_error():
    model, optimizer = build("adamw")
    train(model, optimizer, [0])
    optimizer.state[model.down.weight]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"state of .* was freed"):
        optimizer.step()
    model.up.weight.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match=r"weight of 'up.weight' .* freed or shrunk"):
        optimizer.step()


def test_adding_groups_one_by_one_plans_the_model_once_and_binds_it_once():
    model = nn.ModuleList([net(), *(nn.Linear(3, 3).requires_grad_(False) for _ in range(20))])
    optimizer = build_optimizer(model, config("muon", no_decay_1d=True))
    train(model, optimizer, [0])
    with (
        mock.patch.object(planner, "make_plan", side_effect=planner.make_plan) as plans,
        mock.patch.object(parameters, "make_table", side_effect=parameters.make_table) as tables,
    ):
        for layer in model[1:]:
            optimizer.add_param_group({"params": layer.requires_grad_().parameters()})
        assert len(optimizer.state) == 7 + 40
    assert (plans.call_count, tables.call_count) == (1, 1)
    assert [group["param_names"] for group in optimizer.param_groups[-2:]] == [
        ["20.weight"],
        ["20.bias"],
    ]
