"""A `state_dict()` from before the first step is a snapshot, and a load drops nothing."""

import copy
import json
import pickle
import pickletools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from optim_factory import AdamW, Muon, build_optimizer, explain, load_config
from optim_factory.optimizer.state.blank import is_blank
from tests.optimizer.support import (
    RULES,
    assert_same_bits,
    build,
    config,
    net,
    snapshot,
    through_dcp,
    through_disk,
    train,
    weights,
    wide_net,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FORMATS = {
    "float32": (torch.float32, {}),
    "master": (torch.bfloat16, {"precision": "master", "weight_average": {"decay": 0.5}}),
    "int8": (torch.float32, {"state_dtype": "int8"}),
}
LOOKS = {
    "not at all": lambda model, optimizer: optimizer.state_dict(),
    "at the state": lambda model, optimizer: optimizer.state and optimizer.state_dict(),
    "at the snapshot": lambda model, optimizer: through_disk(s := optimizer.state_dict()) and s,
    "after an overflow": lambda *run: train(*run, range(1), scale=torch.inf) or run[1].state_dict(),
    "through views": lambda model, optimizer: optimizer.state and detached(optimizer.state_dict()),
    "through DCP": lambda *run: get_optimizer_state_dict(*run) and run[1].state_dict(),
}


def detached(checkpoint):
    states = checkpoint["state"].items()
    return checkpoint | {"state": {k: {n: t.detach() for n, t in s.items()} for k, s in states}}


def tensors_of(checkpoint):
    return [tensor for state in checkpoint["state"].values() for tensor in state.values()]


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("rule", ["adamw", "muon", "sgd", "adafactor"])
def test_loading_it_resets_the_optimizer_for_each_fold(rule, form, look):
    dtype, keys = FORMATS[form]
    model = wide_net(dtype)
    optimizer = build_optimizer(model, config(rule, **keys))
    start, fresh, folds = copy.deepcopy(model.state_dict()), LOOKS[look](model, optimizer), []
    for _ in range(3):
        train(model, optimizer, range(3))
        folds.append(snapshot(model, optimizer))
        model.load_state_dict(start)
        optimizer.load_state_dict(fresh)
    assert_same_bits(folds[1:], folds[:2])
    assert not any(tensor.any() for tensor in tensors_of(fresh))


@pytest.mark.parametrize("look", ["not at all", "at the state"])
def test_it_holds_no_memory_while_the_run_goes_on(look):
    model, optimizer = build("adamw")
    fresh = LOOKS[look](model, optimizer)
    train(model, optimizer, range(2))
    assert all(map(is_blank, tensors_of(fresh)))


@pytest.mark.parametrize("form", FORMATS)
def test_a_load_adopts_what_dcp_wrote_and_a_second_optimizer_copies_it(tmp_path, form):
    dtype, keys = FORMATS[form]
    models = [wide_net(dtype) for _ in range(3)]
    for model in models:
        model.conv.to(memory_format=torch.channels_last)
    source, first, second = (build_optimizer(model, config("adamw", **keys)) for model in models)
    train(models[0], source, range(2))
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(template := first.state_dict(), checkpoint_id=tmp_path)
    written = {tensor.data_ptr() for tensor in tensors_of(template)}

    for optimizer, model in zip((first, second), models[1:], strict=True):
        optimizer.load_state_dict(template)
        model.load_state_dict(models[0].state_dict())
        held = {t.data_ptr() for state in optimizer.state.values() for t in state.values()}
        assert held == written if optimizer is first else held.isdisjoint(written)
    for model, optimizer in zip(models, (source, first, second), strict=True):
        train(model, optimizer, range(2, 4))
    assert_same_bits([weights(model) for model in models[1:]], [weights(models[0])] * 2)


def test_dcp_loads_in_place_through_its_helper_and_spares_an_earlier_snapshot(tmp_path):
    source, (model, optimizer) = build("adamw"), build("adamw")
    train(*source, range(2))
    dcp.save(get_optimizer_state_dict(*source), checkpoint_id=tmp_path)
    fresh = get_optimizer_state_dict(model, optimizer)
    dcp.load(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    model.load_state_dict(source[0].state_dict())
    train(*source, range(2, 3))
    train(model, optimizer, range(2, 3))
    assert_same_bits(weights(model), weights(source[0]))
    assert not any(tensor.any() for tensor in tensors_of(fresh))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_load_keeps_state_that_the_rule_does_not_need_just_then(tmp_path, is_in_place):
    """SGD's buffer while its momentum is 0, and a Lookahead wrapper's entries."""
    (model, optimizer), (twin, control) = build("sgd"), build("sgd")
    for each, stepped in ((model, optimizer), (twin, control)):
        train(each, stepped, range(2))
        stepped.param_groups[0]["momentum"] = 0.0
        train(each, stepped, range(2, 3))
    optimizer.state[model.up.weight]["slow_weight"] = torch.ones(19, 6)
    if is_in_place:
        through_dcp(tmp_path, (model, optimizer), (model, optimizer))
    else:
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert torch.equal(optimizer.state[model.up.weight]["slow_weight"], torch.ones(19, 6))
    for each, stepped in ((model, optimizer), (twin, control)):
        stepped.param_groups[0]["momentum"] = 0.9
        train(each, stepped, range(3, 5))
    assert_same_bits(weights(model), weights(twin))


@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize(("before", "after"), [("auto", "int8"), ("int8", "auto")])
def test_a_groups_new_state_dtype_holds_from_the_next_step_whether_saved_or_not(
    before, after, is_undone
):
    def run(saves, resumes=False):
        optimizer = build_optimizer(model := wide_net(), config("adamw", state_dtype=before))
        train(model, optimizer, range(2))
        optimizer.param_groups[0]["state_dtype"] = after
        saved = saves and through_disk(optimizer.state_dict())
        if resumes:
            optimizer.load_state_dict(saved)
        if is_undone:
            optimizer.param_groups[0]["state_dtype"] = before
        train(model, optimizer, range(2, 4))
        is_int8 = optimizer.state[model.up.weight]["exp_avg"].dtype == torch.int8
        assert is_int8 == ((before if is_undone else after) == "int8")
        return weights(model)

    assert_same_bits(run(saves=True), run(saves=False))
    if not is_undone:
        assert_same_bits(run(saves=True, resumes=True), run(saves=False))


@pytest.mark.parametrize("rule", ["adamw", "torch.optim.AdamW"])
def test_the_record_grows_in_proportion_to_the_staged_groups(rule):
    def saved(count):
        model = nn.ParameterDict({f"p{i}_": nn.Parameter(torch.ones(2)) for i in range(count)})
        groups = [{"name": k, "include": [k], "start_step": int(k[1:-1]) + 1} for k in model]
        optimizer = build_optimizer(model, {"optimizer_type": rule, "lr_groups": groups})
        return [group["optim_factory"] for group in optimizer.state_dict()["param_groups"]]

    few, many = saved(20), saved(200)
    assert sum(map(len, many)) < 10.5 * sum(map(len, few))
    assert {"p199_": [200, None]} in [json.loads(record)["stages"] for record in many]


def classes_in(value):
    """The names from this package that a pickle of `value` needs."""
    operations = pickletools.genops(pickle.dumps(value, 2))
    return {name for op, name, _ in operations if op.name == "GLOBAL" and name.startswith("optim_")}


@pytest.mark.parametrize("rule", [*RULES, "torch.optim.AdamW"])
def test_a_pickle_names_one_function_beside_the_classes_of_its_config_and_plan(rule):
    groups = [{"name": "late", "include": ["up"], "start_step": 1}]
    cfg = load_config(config(rule, lr_groups=groups, skip_spikes={}, learning_rate=0.01))
    optimizer = build_optimizer(model := net(), cfg)
    train(model, optimizer, range(2))
    known = classes_in([cfg, explain(model, cfg), load_config(config("muon"))])
    assert classes_in(optimizer) - known == {"optim_factory unpickle_optimizer"}


@pytest.mark.parametrize("cls", [AdamW, Muon])
def test_a_subclass_is_copied_as_itself(cls):
    mine = type("Mine", (cls,), {})
    assert type(copy.deepcopy(mine(net().parameters()))) is mine
    assert type(pickle.loads(pickle.dumps(cls(net().parameters())))) is cls
