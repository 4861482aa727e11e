"""Real architectures get the right plan with no hints, and learn under it."""

import re

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from optim_factory import SplitConfig, build_optimizer
from optim_factory.plan import MatrixView
from tests.plan.architectures import ARCHITECTURES, ROWS, model_class
from tests.plan.toys import adamw_plan, muon_plan, where
from tests.versions import needs

EACH = pytest.mark.parametrize("name", ARCHITECTURES)
ADAPTS_PARAMETERS = needs("peft", "0.17", "target_parameters")
WITH_HEADS = ["gpt2", "llama", "qwen_moe", "bert", "t5", "whisper", "mamba"]
CASES = [(name, tied) for name in WITH_HEADS for tied in (True, False)]
CASES += [(name, None) for name in ARCHITECTURES if name not in WITH_HEADS]


def tie(model, tied):
    head, table = model.get_output_embeddings(), model.get_input_embeddings().weight
    head.weight = table if tied else torch.nn.Parameter(torch.randn_like(table) * table.std())


def build(name, tied):
    model = ARCHITECTURES[name].build()
    if tied is not None:
        tie(model, tied)
    return model


def first_found(patterns, name, suffix=""):
    return next((value for key, value in patterns.items() if re.search(key + suffix, name)), None)


def trainable(model):
    return [name for name, param in model.named_parameters() if param.requires_grad]


def assert_learns(model, batch):
    config = {"optimizer_type": "muon", "learning_rate": 0.02, "layer_decay": 0.9}
    optimizer = build_optimizer(model, {"optimizer": config})
    losses = []
    for _ in range(15):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(("name", "tied"), CASES)
def test_every_parameters_route_and_depth(name, tied):
    expected, model = ARCHITECTURES[name], build(name, tied)
    names = trainable(model)
    plan = muon_plan(model)
    assert {n: p.matrix for n, p in plan.params.items()} == {
        n: first_found(expected.muon, n, "$") for n in names
    }
    assert where(plan, guessed=True) == {
        n for n in names if any(re.search(guess, n) for guess in expected.guesses)
    }
    assert {n: p.lr for n, p in adamw_plan(model, layer_decay=0.5).params.items()} == {
        n: 0.5 ** first_found(expected.depths, n) for n in names
    }
    assert muon_plan(torch.compile(model, backend="eager")) == plan


@EACH
def test_no_decay_reaches_every_norm_and_bias(name):
    model = ARCHITECTURES[name].build()
    norms = {n: m for n, m in model.named_modules() if "Norm" in type(m).__name__}
    classes = sorted({type(module).__name__ for module in norms.values()})
    in_norms = {n for n in trainable(model) if n.rpartition(".")[0] in norms}
    assert where(adamw_plan(model, no_decay_modules=classes), weight_decay=0) == in_norms
    biases = {n for n in trainable(model) if n.endswith(".bias")}
    undecayed = where(adamw_plan(model, no_decay_1d=True), weight_decay=0)
    assert in_norms | biases <= undecayed
    assert undecayed.isdisjoint(where(muon_plan(model), algorithm="muon"))


@pytest.mark.parametrize(("name", "tied"), CASES)
def test_a_small_instance_learns(name, tied):
    assert_learns(build(name, tied), ARCHITECTURES[name].batch())


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_a_compiled_model_learns(name):
    model = torch.compile(ARCHITECTURES[name].build(), backend="eager")
    assert_learns(model, ARCHITECTURES[name].batch())


def test_gpt2s_fused_weight_splits_along_its_columns():
    plan = muon_plan(ARCHITECTURES["gpt2"].build(), splits=[SplitConfig(".*c_attn", parts=3)])
    view = plan.params["transformer.h.0.attn.c_attn.weight"].matrix
    assert view == MatrixView(out_dim=1, splits=(16, 16, 16))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "hidden", "others", "options"),
    [
        ("llama", ["q_proj", "up_proj"], ["embed_tokens", "lm_head"], {"use_dora": True}),
        ("gpt2", ["c_attn", "c_fc"], [], {"fan_in_fan_out": True, "modules_to_save": ["lm_head"]}),
        pytest.param(
            "qwen_moe",
            ["q_proj", "v_proj", "o_proj"],
            [],
            {"target_parameters": ["mlp.gate.weight"]},
            marks=ADAPTS_PARAMETERS,
        ),
        ("bert_classifier", ["query", "value"], [], {"task_type": "SEQ_CLS"}),
        ("vit", ["projection"], ["classifier"], {}),
        ("t5", ["q", "v", "wo"], ["lm_head"], {}),
        ("whisper", ["v_proj", "fc2"], ["proj_out"], {}),
        ("resnet", ["convolution"], ["classifier.1"], {}),
    ],
)
def test_lora_follows_the_layer_that_it_adapts(name, hidden, others, options):
    expected = ARCHITECTURES[name]
    lora = LoraConfig(r=4, target_modules=hidden + others, **options)
    # Frozen weights of the usual size would leave the adapters no way to move the loss.
    base = expected.build(tie_word_embeddings=False, initializer_range=0.3, init_std=0.3)
    if name in WITH_HEADS:
        tie(base, False)
    model = get_peft_model(base, lora)
    plan = muon_plan(model, layer_decay=0.5)
    matrices = {rf"\.({'|'.join(hidden)})\.lora_[AB]\.": ROWS}
    assert {n: (p.matrix, p.depth) for n, p in plan.params.items()} == {
        n: (first_found(matrices, n), first_found(expected.depths, n)) for n in trainable(model)
    }
    assert_learns(model, expected.batch())


@pytest.mark.filterwarnings("ignore::UserWarning")
@ADAPTS_PARAMETERS
def test_lora_on_stacked_experts_is_a_guess():
    lora = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    plan = muon_plan(get_peft_model(ARCHITECTURES["qwen_moe"].build(), lora))
    on_experts = {name for name in plan.params if "experts" in name}
    assert len(on_experts) == 4
    assert where(plan, guessed=True, algorithm="muon") == on_experts


def test_a_trainable_copy_of_a_two_layer_head_keeps_its_roles():
    config = transformers.RobertaConfig(**ARCHITECTURES["bert"].config)
    model = transformers.RobertaForSequenceClassification(config)
    plan = muon_plan(get_peft_model(model, LoraConfig(r=4, task_type="SEQ_CLS")))
    copy = "base_model.model.classifier.modules_to_save.default"
    assert plan.params[f"{copy}.dense.weight"].algorithm == "muon"
    assert plan.params[f"{copy}.out_proj.weight"].algorithm == "adamw"


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [
        ("MixtralForCausalLM", {r"\.gate\.": ("adamw", 32), "down_proj|w2": ("muon", 32)}),
        ("DeepseekV3ForCausalLM", {r"mlp\.gate\.": ("adamw", 58), "kv_b_proj": ("muon", 61)}),
        ("JambaForCausalLM", {"router": ("adamw", 31), "conv1d.weight": ("adamw", 32)}),
        ("ModernBertForMaskedLM", {r"head\.dense\.weight": ("muon", 0)}),
        ("DistilBertForSequenceClassification", {"^pre_c": ("muon", 0), "^class": ("adamw", 0)}),
        ("XLMWithLMHeadModel", {r"ffns\.0": ("muon", 12), r"norm2\.0": ("adamw", 12)}),
        ("FunnelForMaskedLM", {r"blocks\.0\.0.*k_head": ("muon", 14)}),
        pytest.param(
            "SwinForImageClassification",
            {"bias_table": ("adamw", 12), "projection": ("muon", 13)},
            marks=needs("transformers", "5", "Swin on the meta device"),
        ),
        ("SiglipModel", {"probe": ("adamw", 0), r"head\.mlp\.fc2": ("muon", 0)}),
        ("RTDetrForObjectDetection", {r"decoder\.(class_e|bbox_embed.0.layers.2)": ("adamw", 0)}),
        ("SpeechT5ForTextToSpeech", {"feat_out": ("adamw", 0), "prob_out": ("adamw", 0)}),
        ("Wav2Vec2ForPreTraining", {"codevectors": ("adamw", 0)}),
    ],
)
def test_the_unusual_parts_of_other_architectures(class_name, expected):
    """At full size. Each regex gives the algorithm and depth of the first name that holds it."""
    cls = model_class(class_name)
    with torch.device("meta"):
        plan = muon_plan(cls(cls.config_class()), layer_decay=0.9)
    found = {key: next(p for n, p in plan.params.items() if re.search(key, n)) for key in expected}
    assert {key: (p.algorithm, p.depth) for key, p in found.items()} == expected
