"""Muon's routing on hand-made models. Real architectures are in test_architectures.py."""

import pytest
from torch import nn

from optim_factory import SplitConfig
from optim_factory.errors import ConfigError
from optim_factory.plan import MatrixView
from tests.plan.toys import Block, Tiny, bag, bare, linears, muon_plan, where

MATRICES = {f"blocks.{i}.{name}.weight" for i in (0, 1) for name in ("qkv", "out")}
ROWS, COLUMNS = MatrixView(0), MatrixView(1)
STACK, TRANSPOSED_STACK = MatrixView(1, stacked=True), MatrixView(2, stacked=True)


def in_a_block(**parts):
    """The plans of these parts where no head can be, by their own names."""
    plan = muon_plan(bag(blocks=nn.ModuleList([bag(other=Block(), **parts)])))
    return {name.removeprefix("blocks.0."): param for name, param in plan.params.items()}


def test_hidden_matrices_go_to_muon_and_the_rest_to_adamw():
    plan = muon_plan(Tiny())
    assert where(plan, algorithm="muon") == where(plan, matrix=ROWS) == MATRICES
    assert where(plan, algorithm="adamw", matrix=None) == plan.params.keys() - MATRICES


def test_a_tied_head_registered_first_is_one_adamw_parameter():
    model = bag(out=nn.Linear(8, 8, bias=False), block=Block(), tokens=nn.Embedding(8, 8))
    model.tokens.weight = model.out.weight
    plan = muon_plan(model)
    tied = plan.params["tokens.weight"]
    assert tied is plan.params["out.weight"]
    assert (tied.algorithm, tied.aliases, tied.guessed) == ("adamw", ("tokens.weight",), False)
    assert len(plan.params) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("layer", "view"),
    [
        (nn.Conv2d(8, 256, 1), ROWS),
        (nn.Conv2d(1, 8, 3), ROWS),
        (nn.Conv2d(8, 8, 3, groups=2), ROWS),
        (nn.Conv1d(16, 4, 32), ROWS),
        (nn.ConvTranspose2d(4, 8, 3), COLUMNS),
        (nn.Bilinear(3, 4, 5), ROWS),
        (nn.Conv2d(8, 16, 3, groups=8), None),
        (nn.ConvTranspose1d(8, 8, 3, groups=8), None),
        (nn.EmbeddingBag(8, 8), None),
        (nn.LayerNorm((4, 8)), None),
        (nn.Linear(8, 1), None),
        (nn.Linear(1, 8), None),
    ],
    ids=str,
)
def test_torchs_layers_need_no_guess(layer, view):
    param = in_a_block(layer=layer)["layer.weight"]
    assert (param.matrix, param.guessed) == (view, False)


def test_attention_recurrent_and_reparametrized_weights_are_matrices():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 16, 3))
    params = in_a_block(
        mha=nn.MultiheadAttention(8, 2, add_bias_kv=True), rnn=nn.GRU(8, 8), c=normed
    )
    assert {name for name, p in params.items() if p.matrix == ROWS and "other" not in name} == {
        "mha.in_proj_weight",
        "mha.out_proj.weight",
        "rnn.weight_ih_l0",
        "rnn.weight_hh_l0",
        "c.parametrizations.weight.original1",
    }


@pytest.mark.parametrize(
    ("name", "shape", "view", "guessed"),
    [
        ("w", (4, 16, 32), STACK, True),
        ("w", (16, 32), ROWS, True),
        ("q", (32, 4, 8), ROWS, True),
        ("w", (1, 50, 8), None, False),
        ("w", (1, 1, 8), None, False),
        ("w", (8, 1, 4), None, False),
        ("w", (0, 8), None, False),
        ("w", (), None, False),
        ("pos_embedding", (50, 8), None, True),
        ("relative_bias", (50, 8), None, True),
        ("A_log", (16, 8), None, True),
    ],
)
def test_bare_tensors_go_by_shape_then_by_name(name, shape, view, guessed):
    param = in_a_block(**{name: bare(*shape)})[name]
    assert (param.matrix, param.guessed, "guess" in param.reason) == (view, guessed, guessed)


def test_a_router_is_found_by_its_shape_whatever_the_names():
    mlps = nn.ModuleList(nn.Sequential(*linears(8, 16, 8)) for _ in range(4))
    params = in_a_block(moe=bag(pick=nn.Linear(8, 4), mlps=mlps, shared=nn.Linear(8, 16)))
    assert (params["moe.pick.weight"].algorithm, params["moe.pick.weight"].guessed) == (
        "adamw",
        True,
    )
    assert params["moe.mlps.3.1.weight"].matrix == params["moe.shared.weight"].matrix == ROWS


def test_the_gate_of_a_gated_mlp_is_no_router():
    assert in_a_block(gate=nn.Linear(8, 16), up=nn.Linear(8, 16))["gate.weight"].matrix == ROWS


@pytest.mark.parametrize(("up", "view"), [((4, 16, 8), STACK), ((4, 8, 16), TRANSPOSED_STACK)])
def test_the_routers_width_tells_which_way_round_experts_are(up, view):
    down = (4, up[2], up[1])
    params = in_a_block(moe=bag(w1=bare(*up), w2=bare(*down), b1=bare(4, 16), gate=nn.Linear(8, 4)))
    assert params["moe.w1"].matrix == params["moe.w2"].matrix == view
    assert params["moe.gate.weight"].matrix is params["moe.b1"].matrix is None


def on_a_trunk(**parts):
    return bag(trunk=nn.ModuleList([Block(), Block()]), **parts)


def heads(model):
    plan = muon_plan(model)
    found = {name for name, param in plan.params.items() if "output head" in param.reason[:11]}
    assert found <= where(plan, guessed=True, algorithm="adamw")
    return {name.removesuffix(".weight") for name in found}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Sequential(*linears(20, 32, 32, 10)), {"2"}),
        (nn.Sequential(*linears(10, 32, 10)), {"1"}),
        (nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(4 * 36, 10)), {"2"}),
        (nn.Sequential(nn.Embedding(11, 8), Block(), Block(), nn.Linear(8, 11)), {"3"}),
        (bag(fc1=nn.Linear(20, 32), fc2=nn.Linear(32, 10)), {"fc2"}),
        (bag(out=nn.Linear(8, 11), tokens=nn.Embedding(11, 8), block=Block()), {"out"}),
        (bag(classifier=nn.Sequential(*linears(8, 8, 8)), block=Block()), {"classifier.1"}),
        (bag(block=Block(), heads=nn.ModuleList(linears(8, 8, 8))), {"heads.0", "heads.1"}),
        (bag(pre_classifier=nn.Linear(8, 8), classifier=nn.Linear(8, 2)), {"classifier"}),
        (on_a_trunk(a_head=nn.Linear(8, 8), b_head=nn.Linear(8, 8)), {"a_head", "b_head"}),
        (on_a_trunk(policy=nn.Linear(8, 3), value=nn.Linear(8, 2)), {"policy", "value"}),
        (on_a_trunk(squeeze=nn.Linear(8, 4), out=nn.Linear(4, 2)), {"out"}),
        (on_a_trunk(q=nn.Linear(8, 4), k=nn.Linear(8, 4), v=nn.Linear(8, 8)), set()),
        (on_a_trunk(head=nn.TransformerEncoderLayer(8, 2, 32)), set()),
        (on_a_trunk(classifier=bag(weight=bare(8, 8))), {"classifier"}),
        (nn.Linear(8, 4), set()),
        (nn.Sequential(*linears(8, 8, 8, 8)), set()),
        (nn.Sequential(Block(), Block()), set()),
        (bag(up=nn.Linear(8, 32), down=nn.Linear(32, 8)), set()),
        (bag(conv=nn.Conv2d(8, 256, 1), twin=nn.Linear(8, 256)), set()),
        (bag(q=nn.Linear(32, 32), k=nn.Linear(32, 16), v=nn.Linear(32, 16)), set()),
        (bag(at=nn.Embedding(32, 8), up=nn.Linear(8, 32), down=nn.Linear(32, 8)), set()),
    ],
)
def test_undeclared_heads_are_guessed(model, expected):
    assert heads(model) == expected


def test_a_last_layer_that_is_kept_on_muon_is_a_guess_too():
    plan = muon_plan(bag(up=nn.Linear(8, 32), down=nn.Linear(32, 8)))
    assert where(plan, guessed=True, algorithm="muon") == {"down.weight"}


def test_include_and_exclude_overrule_routing_and_exclusion_wins():
    plan = muon_plan(Tiny(), muon_include=[".*"], muon_exclude=[r"blocks\.0", "embed"])
    assert where(plan, algorithm="muon") == {
        "blocks.1.qkv.weight",
        "blocks.1.out.weight",
        "head.weight",
    }
    assert not where(plan, guessed=True)


def test_splits_cut_the_outputs_of_matrices_and_the_first_match_wins():
    splits = [SplitConfig(r"blocks\.0\.qkv", sizes=[16, 4, 4]), SplitConfig(".*qkv", parts=3)]
    plan = muon_plan(Tiny(), splits=splits)
    assert plan.params["blocks.0.qkv.weight"].matrix == MatrixView(splits=(16, 4, 4))
    assert plan.params["blocks.1.qkv.weight"].matrix == MatrixView(splits=(8, 8, 8))
    assert plan.params["blocks.1.qkv.bias"].matrix is None


def test_sizes_settle_the_layout_of_a_bare_tensor():
    plan = muon_plan(bag(w=bare(4, 8, 32)), splits=[SplitConfig("w", sizes=[16, 16])])
    assert plan.params["w"].matrix == MatrixView(2, stacked=True, splits=(16, 16))


@pytest.mark.parametrize(
    ("keys", "key", "message"),
    [
        (
            {"splits": [SplitConfig(".*qkv", sizes=[4, 4])]},
            "splits[0].sizes",
            "8, but .* 24 outputs",
        ),
        ({"splits": [SplitConfig(".*qkv", parts=5)]}, "splits[0].parts", "not divide the 24"),
        ({"splits": [SplitConfig("head", parts=11)]}, "splits[0].match", "muon_include"),
        ({"splits": [SplitConfig(".*qvk", parts=3)]}, "splits[0].match", "Nearest.*qkv"),
        ({"muon_include": ["norm"]}, "muon_include[0]", "only vectors"),
        ({"muon_exclude": ["blocks"]}, "optimizer_type", "no matrix to train"),
    ],
)
def test_bad_routing_rules(keys, key, message):
    with pytest.raises(ConfigError, match=message) as caught:
        muon_plan(Tiny(), **keys)
    assert caught.value.key == f"optimizer.{key}"
