"""The class `Muon` routes as `build_optimizer` does, from a module, from names or from shapes."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from optim_factory import Muon, build_optimizer, explain
from tests import oracles
from tests.optimizer.support import assert_same_bits, train, weights
from tests.plan.architectures import ARCHITECTURES
from tests.plan.toys import bag, bare, linears

VOCABULARY = 10_001


def as_trainers_group(items, tensor=lambda item: item[1]):
    items = list(items)
    return [
        {"params": [item for item in items if tensor(item).ndim > 1], "weight_decay": 0.1},
        {"params": [item for item in items if tensor(item).ndim < 2], "weight_decay": 0.0},
    ]


FORMS = {
    "module": lambda model: model,
    "named": lambda model: model.named_parameters(),
    "named_groups": lambda model: as_trainers_group(
        (name, param) for name, param in model.named_parameters() if param.requires_grad
    ),
    "param_names": lambda model: [
        {"params": model.parameters(), "param_names": list(dict(model.named_parameters()))}
    ],
}
UNNAMED = {
    "list": lambda model: model.parameters(),
    "groups": lambda model: as_trainers_group(model.parameters(), lambda param: param),
}


def under_muon(model, optimizer):
    taken = {id(p) for g in optimizer.param_groups if g["algorithm"] == "muon" for p in g["params"]}
    return {name for name, p in model.named_parameters() if id(p) in taken and p.requires_grad}


def planned(model):
    return {n for n, p in explain(model, {"optimizer_type": "muon"}).params.items() if p.matrix}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_real_models_are_routed_as_by_the_factory(name, form):
    model = ARCHITECTURES[name].build()
    assert under_muon(model, Muon(FORMS[form](model))) == planned(model)


@pytest.mark.parametrize("form", ["module", "named"])
@pytest.mark.parametrize("name", ["gpt2", "qwen_moe", "whisper"])
def test_they_take_the_factorys_steps(name, form):
    """`original` tells a matrix from its transpose."""
    model, twin = (ARCHITECTURES[name].build() for _ in "ab")
    keys = {"weight_decay": 0.1, "update_scale": "original", "max_grad_norm": 0}
    train(model, Muon(FORMS[form](model), lr=0.1, **keys), range(2))
    section = {"optimizer_type": "muon", "learning_rate": 0.1, **keys}
    train(twin, build_optimizer(twin, section), range(2))
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "keys",
    [
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_adapters_go_where_their_layers_go(keys, form):
    model = get_peft_model(ARCHITECTURES["llama"].build(), LoraConfig(r=4, **keys))
    found = under_muon(model, Muon(FORMS[form](model)))
    assert found == planned(model) == {name for name in found if "q_proj.lora" in name}
    assert len(found) == 4


def language_model():
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, 4), *linears(4, 6, 4), nn.Linear(4, VOCABULARY, bias=False)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("form", [*UNNAMED, "named"])
def test_a_vocabulary_takes_adamws_step(form):
    model = language_model()
    before = weights(model)
    train(model, Muon((UNNAMED | FORMS)[form](model), lr=0.1, weight_decay=0.1), [0])
    for index in range(4):
        weight = model[index].weight
        now = before[f"{index}.weight"].double(), weight.grad.double(), {}
        if index in (0, 3):
            expected = oracles.adamw(*now, lr=0.1, weight_decay=0.1, betas=(0.9, 0.95), eps=1e-8)
        else:
            expected = oracles.muon(*now, lr=0.1, weight_decay=0.1)
        torch.testing.assert_close(weight.double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("shapes", "count"),
    [
        ([(VOCABULARY, 4), (4, VOCABULARY), (4, 4), (4,)], 1),
        ([(VOCABULARY, 4)] * 2 + [(4, VOCABULARY), (4,)], 3),  # A gated MLP.
        ([(VOCABULARY, 4), (4, VOCABULARY)], 2),  # Chosen by the user.
        ([(VOCABULARY - 1, 4), (4,)], 1),
    ],
)
def test_what_counts_as_a_vocabulary(shapes, count):
    groups = Muon([{"params": [bare(*shape)]} for shape in shapes]).param_groups
    assert [group["algorithm"] for group in groups].count("muon") == count


def test_names_tell_a_wide_mlp_from_a_vocabulary():
    model = bag(up=nn.Linear(4, VOCABULARY, bias=False), down=nn.Linear(VOCABULARY, 4))
    assert under_muon(model, Muon(model.named_parameters())) == {"up.weight", "down.weight"}


@pytest.mark.parametrize("form", ["list", "named"])
def test_a_stated_algorithm_holds(form):
    model = language_model()
    items = list((UNNAMED | FORMS)[form](model))
    groups = [
        {"params": items[:1], "algorithm": "muon"},
        {"params": items[1:3], "algorithm": "adamw"},
        {"params": items[3:]},
    ]
    assert under_muon(model, Muon(groups)) == {"0.weight", "2.weight"}


@pytest.mark.parametrize("form", ["list", "named"])
def test_an_added_group_is_routed_beside_the_others(form):
    model, twin = language_model(), language_model()
    embedding, *rest = (UNNAMED | FORMS)[form](model)
    optimizer = Muon(rest)
    optimizer.add_param_group({"params": [embedding]})
    train(model, optimizer, [0])
    train(twin, Muon(twin.parameters()), [0])
    assert_same_bits(weights(model), weights(twin))


def test_any_names_will_do():
    names = ["type", "training.weight", "a", "a.b", "..", "0.1", "lora_A.x"]
    params = [(name, torch.zeros(3, 3, requires_grad=True)) for name in names]
    assert [group["param_names"] for group in Muon(params).param_groups] == [names]
