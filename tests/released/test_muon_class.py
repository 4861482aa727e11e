"""The released class `Muon` orthogonalized every matrix. Its runs go on as they began."""

import pytest
import torch
from torch import nn

from optim_factory import CheckpointError, Muon
from tests.optimizer.support import assert_same_bits, through_dcp, through_disk, train, weights
from tests.plan.toys import bag, linears

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def network():
    torch.manual_seed(0)
    first, second = linears(4, 4, 4)
    experts = bag(up=nn.Parameter(torch.randn(3, 4, 5)))
    head = nn.Linear(4, 10_001, bias=False)
    return bag(embed=nn.Embedding(10_001, 4), a=first, b=second, experts=experts, head=head)


def by_dimensions(model, is_named, *extra):
    params = list(model.named_parameters())
    sides = ([(n, p) for n, p in params if (p.ndim > 1) == side] for side in (True, False))
    groups = [{"params": side if is_named else [p for _, p in side]} for side in sides]
    return [group | keys for group, keys in zip(groups, extra or ({}, {}), strict=True)]


def as_released(model, is_named):
    """`matrices` keeps it from reading the experts as a stack."""
    keys = {"algorithm": "muon", "matrices": ()}, {"algorithm": "adamw"}
    return Muon(by_dimensions(model, is_named, *keys), lr=0.01)


FORMS = {
    "module": lambda model, is_named: model,
    "list": lambda model, is_named: model.named_parameters() if is_named else model.parameters(),
    "groups": by_dimensions,
}


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("form", "by"), [*((form, "torch") for form in FORMS), ("list", "dcp"), ("groups", "dcp")]
)
def test_the_embedding_stays_under_muon(form, by, is_named, tmp_path):
    model, twin = network(), network()
    train(model, optimizer := as_released(model, is_named), range(2))
    twin.load_state_dict(model.state_dict())
    resumed = Muon(FORMS[form](twin, is_named), lr=0.01)
    with pytest.warns(UserWarning, match="another algorithm"):  # noqa: PT031
        if by == "dcp":
            model.zero_grad()
            through_dcp(tmp_path, (model, optimizer), (twin, resumed))
        else:
            resumed.load_state_dict(through_disk(optimizer.state_dict()))
    train(model, optimizer, range(2, 4))
    train(twin, resumed, range(2, 4))
    assert_same_bits(weights(twin), weights(model))


def test_a_lambda_lr_that_a_trainer_built_before_the_load_goes_on():
    model, twin = network(), network()
    optimizers = as_released(model, False), Muon(by_dimensions(twin, False), lr=0.01)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, lambda t: 0.5**t) for o in optimizers]
    train(model, optimizers[0], range(2), schedulers[0])
    twin.load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="another algorithm"):
        optimizers[1].load_state_dict(optimizers[0].state_dict())
    schedulers[1].load_state_dict(schedulers[0].state_dict())
    for each, optimizer, scheduler in zip((model, twin), optimizers, schedulers, strict=True):
        train(each, optimizer, range(2, 4), scheduler)
    assert_same_bits(weights(twin), weights(model))


def test_groups_that_differ_in_another_way_are_not_paired_by_shape():
    model = network()
    groups = [{"params": part.parameters()} for part in model.children()]
    with pytest.raises(CheckpointError, match="pair up by position"):
        Muon(groups).load_state_dict(as_released(model, False).state_dict())
