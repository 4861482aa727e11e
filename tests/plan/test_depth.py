"""`layer_decay` on hand-made models."""

import pytest
from torch import nn

from optim_factory import LRGroupConfig, LRScaleConfig
from optim_factory.errors import ConfigError
from tests.plan.toys import Block, Tiny, adamw_plan, bag, bare, depths, linears, stack, where


def test_the_rate_shrinks_with_each_block_from_the_head_down():
    assert depths(Tiny(), "embed", "blocks.0", "blocks.1", "norm", "head") == [3, 2, 1, 0, 0]


def test_a_tied_head_stays_with_its_embedding():
    assert depths(Tiny(tied=True), "embed") == [3]


def test_frozen_blocks_still_count():
    model = Tiny(depth=3)
    model.blocks[1:].requires_grad_(False)
    assert depths(model, "embed", "blocks.0") == [4, 3]


def test_it_multiplies_with_groups_and_scales():
    plan = adamw_plan(
        Tiny(),
        layer_decay=0.5,
        lr_groups=[LRGroupConfig("a", 8.0, ["qkv"])],
        lr_scaling_plan=[LRScaleConfig("blocks", 3.0)],
    )
    assert plan.params["blocks.0.qkv.weight"].lr == 8 * 3 * 0.25


def test_roles_and_names_count_before_the_order_of_registration():
    model = bag(
        temperature=bare(),
        cls_token=bare(8),
        head=nn.Sequential(*linears(8, 8, 3)),
        final_norm=nn.LayerNorm(8),
        blocks=stack(2),
        tokens=nn.Embedding(11, 8),
        embedding_norm=nn.LayerNorm(8),
    )
    assert depths(model, "temperature", "head", "final_norm") == [0, 0, 0]
    assert depths(model, "cls_token", "tokens", "embedding_norm") == [3, 3, 3]


def test_stages_open_into_their_blocks_but_sublayers_do_not():
    stages = nn.ModuleList([bag(blocks=stack(2, 4)), bag(blocks=stack(1, 8))])
    assert depths(stages, "0.blocks.0", "0.blocks.1", "1") == [3, 2, 1]
    assert depths(nn.ModuleList([stack(2), stack(2)]), "0.0", "0.1", "1.1") == [4, 3, 1]
    sublayers = [nn.ModuleList([bag(f=Block()), bag(f=nn.Linear(8, 8))]) for _ in range(2)]
    assert depths(nn.ModuleList(sublayers), "0", "1") == [2, 1]


@pytest.mark.parametrize("make", [Block, lambda: nn.Linear(8, 8)])
def test_lists_that_hold_one_part_of_each_block_run_in_step(make):
    parts = {"norms": lambda: nn.LayerNorm(8), "mixers": make, "mlps": make}
    model = bag(**{name: nn.ModuleList(part() for _ in range(3)) for name, part in parts.items()})
    for name in parts:
        assert depths(model, f"{name}.0", f"{name}.1", f"{name}.2") == [3, 2, 1]


@pytest.mark.parametrize(("name", "outputs"), [("heads", 8), ("boxes", 1)])
def test_a_list_of_heads_is_no_stack_of_blocks(name, outputs):
    mlps = nn.ModuleList(bag(mlp=nn.Sequential(*linears(8, 8, outputs))) for _ in range(3))
    assert depths(bag(h=stack(2), **{name: mlps}), "h.0", "h.1", name) == [2, 1, 0]


def test_the_query_of_a_pooling_module_stays_with_that_module():
    model = bag(h=stack(2), pool=bag(query=bare(1, 1, 8), attention=Block()))
    assert depths(model, "pool") == [0]


def test_a_place_that_rests_on_a_name_or_on_the_order_alone_is_a_guess():
    model = bag(
        final_norm=nn.RMSNorm(8),
        stem=nn.Linear(8, 8, bias=False),
        h=stack(2),
        embedding_norm=nn.RMSNorm(8),
        project=nn.Linear(8, 8, bias=False),
        norm=nn.RMSNorm(8),
    )
    guessed = where(adamw_plan(model, layer_decay=0.5), guessed=True)
    assert guessed == {"final_norm.weight", "embedding_norm.weight", "project.weight"}


@pytest.mark.parametrize(
    ("model", "prefixes", "expected"),
    [
        (nn.Sequential(*linears(5, 8, 8, 3)), "0 1 2", [2, 1, 0]),
        (nn.Sequential(nn.Embedding(9, 8), *stack(2), nn.Linear(8, 9)), "0 1 2 3", [3, 2, 1, 0]),
        (nn.Sequential(bag(a=nn.LayerNorm(8), b=Tiny()), nn.Linear(11, 2)), "0.b.embed 1", [3, 0]),
        (bag(t=nn.ModuleDict({"h": stack(2), "end": Block()})), "t.h.0 t.h.1 t.end", [2, 1, 0]),
        (bag(h=nn.ModuleDict({"0": Block(), "1": Block()})), "h.0 h.1", [2, 1]),
        (bag(stem=nn.Linear(3, 8), first=Block(), second=Block()), "stem first second", [3, 2, 1]),
        (bag(fc1=nn.Linear(5, 8), fc2=nn.Linear(8, 3)), "fc1 fc2", [1, 0]),
        (
            nn.Transformer(8, 2, 2, 1, 8, batch_first=True),
            "encoder.layers.0 encoder.layers.1 decoder.layers.0 decoder.norm",
            [3, 2, 1, 0],
        ),
    ],
)
def test_other_ways_to_hold_blocks(model, prefixes, expected):
    assert depths(model, *prefixes.split()) == expected


def test_a_classifier_with_as_many_classes_as_blocks_is_no_router():
    model = bag(stem=bag(a=Block(), b=Block()), h=stack(3), fc=nn.Linear(8, 3))
    assert depths(model, "stem", "h.0", "h.2", "fc") == [4, 3, 1, 0]


def test_towers_count_from_their_own_tops_and_say_that_they_guess():
    towers = {name: bag(embed=nn.Embedding(5, 8), h=stack(n)) for name, n in (("a", 3), ("b", 1))}
    model = bag(**towers)
    assert depths(model, "a.embed", "a.h.2", "b.embed", "b.h.0") == [4, 1, 2, 1]
    plan = adamw_plan(model, layer_decay=0.5)
    assert not where(plan, guessed=True)
    assert str(plan).count("guess") == 1
    assert "guess: the stacks run as a.h, beside b.h (see stack_order)" in str(plan)


def test_a_model_without_layers_is_refused():
    with pytest.raises(ConfigError, match=r"layer_decay = 0\.5: the model has no blocks"):
        adamw_plan(nn.Linear(4, 4), layer_decay=0.5)
