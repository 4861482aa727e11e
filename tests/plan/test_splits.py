"""`splits: auto` and `per_head` cut where the models' own code does."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from optim_factory import ConfigError, build_optimizer, load_config, save_config
from tests import oracles
from tests.plan.architectures import ARCHITECTURES, DECODER, TEXT, model_class
from tests.plan.toys import Tiny, bag, linears, muon_plan
from tests.versions import needs


def built(class_name, **config):
    cls = model_class(class_name)
    return cls(cls.config_class(**config))


def phi3():
    return built("Phi3ForCausalLM", **DECODER | {"num_attention_heads": 4})


def qwen_tower():
    config = model_class("Qwen2_5_VLConfig")(
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
        | {"out_hidden_size": 8, "patch_size": 2, "fullatt_block_indexes": [0]}
    )
    module = transformers.models.qwen2_5_vl.modeling_qwen2_5_vl
    return module.Qwen2_5_VisionTransformerPretrainedModel(config.vision_config)


def timm_vit():
    """With the attributes of timm's `Attention` and `Mlp`."""
    attention = bag(num_heads=2, head_dim=8, qkv=nn.Linear(16, 48), proj=nn.Linear(16, 16))
    mlp = bag(fc1=nn.Linear(16, 32), fc2=nn.Linear(32, 16))
    return bag(blocks=nn.Sequential(bag(attn=attention, mlp=mlp)), head=nn.Linear(16, 5))


def falcon(**keys):
    return lambda: built("FalconForCausalLM", **TEXT | {"num_attention_heads": 4}, **keys)


HEADS = [{"match": ".*", "per_head": True}, "auto"]
# The model; then for the end of each name, the cuts under `auto` and under HEADS.
MODELS = {
    "phi3": (phi3, {"qkv_proj": ([16, 4, 4], [4] * 6), "gate_up_proj": ([24, 24],) * 2}),
    "gpt2": (ARCHITECTURES["gpt2"].build, {"c_attn": ([16] * 3, [8] * 6)}),
    "neox": (lambda: built("GPTNeoXForCausalLM", **TEXT), {"query_key_value": ([8] * 6,) * 2}),
    "qwen_tower": (qwen_tower, {"qkv": ([16] * 3, [8] * 6)}),
    "timm_vit": (timm_vit, {"qkv": ([16] * 3, [8] * 6)}),
    "falcon_mqa": (falcon(), {"query_key_value": ([16, 4, 4], [4] * 6)}),
    "falcon_gqa": (
        falcon(new_decoder_architecture=True, num_kv_heads=2),
        {"query_key_value": ([4] * 8,) * 2},
    ),
    "torch": (
        lambda: nn.TransformerEncoderLayer(16, 2, 32),
        {"in_proj_weight": ([16] * 3, [8] * 6)},
    ),
}


def cuts(plan):
    return {
        n: list(p.matrix.splits) for n, p in plan.params.items() if p.matrix and p.matrix.splits
    }


@pytest.mark.filterwarnings("error::optim_factory.errors.OptimFactoryWarning")
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_part_moves_as_a_matrix_of_its_own(name, per_head):
    make, ends = MODELS[name]
    model, splits = make(), HEADS if per_head else "auto"
    weights = dict(model.named_parameters())
    expected = {
        key: sizes[per_head]
        for end, sizes in ends.items()
        for key in weights
        if key.endswith((f"{end}.weight", end))
    }
    assert cuts(muon_plan(model, splits=splits)) == expected != {}

    def parts(key, tensor):
        return (tensor.T if name == "gpt2" else tensor).detach().double().split(expected[key])

    config = {"optimizer_type": "muon", "learning_rate": 0.1, "max_grad_norm": 0, "splits": splits}
    optimizer = build_optimizer(model, config)
    apart = {key: [(w, {}) for w in parts(key, weights[key])] for key in expected}
    for _ in range(2):
        for key, held in apart.items():
            weights[key].grad = torch.randn_like(weights[key])
            for (w, state), g in zip(held, parts(key, weights[key].grad), strict=True):
                w.copy_(oracles.muon(w, g, state, lr=0.1, weight_decay=0))
        optimizer.step()
    for key, held in apart.items():
        for actual, (w, _) in zip(parts(key, weights[key]), held, strict=True):
            assert oracles.relative_error(actual, w) < 1e-3


def test_the_plan_shows_each_cut_and_hints_at_those_not_made():
    assert "split in 3 (q, k, v: 16 + 4 + 4)" in str(muon_plan(phi3(), splits="auto"))
    assert "each head, interleaved: 6 x 8" in str(muon_plan(MODELS["neox"][0](), splits="auto"))
    assert not muon_plan(phi3(), splits="auto").notes
    (hint,) = muon_plan(phi3()).notes
    assert hint.startswith("looks fused, and `splits: auto` would cut it: model.layers.{0,1}")
    assert not muon_plan(ARCHITECTURES["llama"].build()).notes


def test_the_first_entry_that_matches_wins():
    first = {"match": r".*layers\.0.*qkv", "parts": 2}
    found = cuts(muon_plan(phi3(), splits=[first, "auto"]))
    assert [found[f"model.layers.{i}.self_attn.qkv_proj.weight"] for i in (0, 1)] == [
        [12, 12],
        [16, 4, 4],
    ]
    with pytest.raises(ConfigError, match="an earlier split took"):
        muon_plan(phi3(), splits=["auto", first])


def test_a_layout_that_no_library_vouches_for_is_a_guess():
    glu = nn.Sequential(nn.Linear(8, 32), nn.GLU(), nn.Linear(16, 8))
    plan = muon_plan(bag(lm=Tiny(depth=1), mlp=glu), splits="auto")
    assert cuts(plan) == {"lm.blocks.0.qkv.weight": [8, 8, 8], "mlp.0.weight": [16, 16]}
    assert all(plan.params[name].guessed for name in cuts(plan))


@needs("transformers", "5", "stacked experts")
def test_experts_are_cut_unless_their_rows_alternate():
    found = cuts(muon_plan(ARCHITECTURES["qwen_moe"].build(), splits="auto"))
    assert found == {f"model.layers.{i}.mlp.experts.gate_up_proj": [8, 8] for i in (0, 1)}
    with pytest.raises(ConfigError, match=r"cannot cut any.*alternate row by row\. Remove it"):
        muon_plan(ARCHITECTURES["gpt_oss"].build(), splits="auto")


@pytest.mark.filterwarnings("error::optim_factory.errors.OptimFactoryWarning")
def test_auto_has_nothing_to_do_without_a_fused_weight():
    model = ARCHITECTURES["llama"].build()
    assert muon_plan(model, splits="auto") == muon_plan(model)


def by_head(model):
    plan = muon_plan(model, splits=HEADS[:1])
    return {name.split(".")[-2]: sizes for name, sizes in cuts(plan).items()}


@pytest.mark.parametrize("rank", [1536, 128 * 64, None])
def test_latent_attention_is_cut_at_its_own_heads(rank):
    """The second rank is the number of heads times the rotary `head_dim`."""
    with torch.device("meta"):
        model = built("DeepseekV3ForCausalLM", num_hidden_layers=1, q_lora_rank=rank)
    queries = "q_b_proj" if rank else "q_proj"
    assert by_head(model) == {queries: [128 + 64] * 128, "kv_b_proj": [128 + 128] * 128}
    for keys in ({}, {"parts": 1}):
        with pytest.raises(ConfigError, match=r"no attention heads in .*kv_a_proj"):
            muon_plan(model, splits=[{"match": ".*kv_a_proj", "per_head": True, **keys}])


@pytest.mark.parametrize(
    ("class_name", "prefix", "expected"),
    [
        # Its attention is half as wide as its inputs.
        ("SamModel", "final_attn", dict.fromkeys(["q_proj", "k_proj", "v_proj"], [16] * 8)),
        ("T5Model", "SelfAttention", dict.fromkeys("qkv", [64] * 8)),
        # Each head's gate lies beside its queries.
        ("Qwen3NextModel", "self_attn", {"q_proj": [256] * 32, "k_proj": [256] * 2}),
    ],
)
def test_the_heads_of_other_real_models(class_name, prefix, expected):
    with torch.device("meta"):
        model = built(class_name)
    plan = muon_plan(model, splits=[{"match": f".*{prefix}", "per_head": True}])
    found = {name.split(".")[-2]: sizes for name, sizes in cuts(plan).items()}
    assert found.items() >= expected.items()


def test_a_cut_that_the_number_of_heads_does_not_confirm_is_not_made():
    layers = {key: nn.Linear(16, width) for key, width in {"q": 16, "k": 8, "o": 16}.items()}
    plan = muon_plan(bag(a=bag(num_heads=4, head_dim=4, **layers)), splits=HEADS[:1])
    assert cuts(plan) == {"a.q.weight": [4] * 4}
    assert plan.notes == ("stays whole, as the number of heads confirms no cut: a.k.weight",)
    with pytest.raises(ConfigError, match="no attention heads"):
        by_head(bag(a=bag(head_dim=4, **layers)))
    fused = bag(num_heads=2, head_dim=4, qkv=nn.Linear(16, 48), o=nn.Linear(16, 16))
    assert by_head(bag(a=fused)) == {"qkv": [8] * 6}


def test_a_config_that_refuses_a_per_layer_value_is_passed_over():
    class Config:
        def __getattr__(self, name):
            raise RuntimeError(f"{name} may vary across layers")

    attention = bag(config=Config(), num_heads=2, q=nn.Linear(8, 8), o=nn.Linear(8, 8))
    assert by_head(bag(a=attention)) == {"q": [4, 4]}


def test_a_split_of_only_the_inputs_of_adapters_is_refused():
    model = get_peft_model(phi3(), LoraConfig(r=3, target_modules=["qkv_proj"]))
    with pytest.raises(ConfigError, match=r"input matrices of adapters.*Match the adapted layer"):
        muon_plan(model, splits=[{"match": ".*lora_A", "parts": 3}])


def test_per_head_cuts_separate_projections_and_passes_over_the_others():
    plan = muon_plan(ARCHITECTURES["llama"].build(), splits=[{"match": r".*0\.", "per_head": True}])
    found = {name.split(".")[-2]: sizes for name, sizes in cuts(plan).items()}
    assert found == {"q_proj": [8, 8], "k_proj": [8], "v_proj": [8]}


@pytest.mark.parametrize(
    "entry", ["auto", {"match": ".*qkv_proj", "sizes": [16, 4, 4]}, {"match": ".*qkv", "parts": 3}]
)
@pytest.mark.parametrize("rank", [3, 24])
def test_only_the_half_of_an_adapter_that_has_the_outputs_is_cut(entry, rank):
    model = get_peft_model(phi3(), LoraConfig(r=rank, target_modules=["qkv_proj"]))
    sizes = [8, 8, 8] if "parts" in entry else [16, 4, 4]
    expected = {name: sizes for name, _ in model.named_parameters() if "lora_B" in name}
    assert cuts(muon_plan(model, splits=[entry])) == expected
    model.requires_grad_(True)
    found = cuts(muon_plan(model, splits=[entry]))
    assert found["base_model.model.model.layers.0.self_attn.qkv_proj.base_layer.weight"] == sizes


@pytest.mark.parametrize(
    ("model", "splits", "message"),
    [
        (Tiny, "atuo", "Did you mean 'auto'"),
        (Tiny, ["atuo"], r"splits\[0\] = 'atuo'.*Did you mean 'auto'"),
        (Tiny, [{"match": ".*qkv", "per_head": True}], "no attention heads.*as `parts`"),
        (timm_vit, [{"match": ".*qkv", "parts": 4, "per_head": True}], "size 8 do not fill"),
    ],
)
def test_splits_that_cannot_be_made(model, splits, message):
    with pytest.raises(ConfigError, match=message):
        muon_plan(model(), splits=splits)


def test_a_weight_whose_heads_do_not_fit_is_left_whole():
    others = bag(gate_up=nn.Linear(8, 8), down=linears(4, 8)[0])
    plan = muon_plan(bag(a=bag(qkv=nn.Linear(8, 20)), b=others), splits="auto")
    assert plan.notes == (
        "looks fused, and its module does not give heads that fit it: a.qkv.weight",
    )


@pytest.mark.parametrize("splits", ["auto", HEADS])
def test_they_survive_a_file(splits, tmp_path):
    config = load_config({"optimizer_type": "muon", "splits": splits})
    save_config(config, tmp_path / "a.yaml")
    assert load_config(tmp_path / "a.yaml") == config
