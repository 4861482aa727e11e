"""Small instances of transformers' models, each with the plan that its source code calls for."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import transformers

from optim_factory.plan import MatrixView
from tests.versions import is_before

ROWS, COLUMNS = MatrixView(0), MatrixView(1)
STACK, TRANSPOSED_STACK = MatrixView(1, stacked=True), MatrixView(2, stacked=True)

ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**ENCODER, "vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 1}
MOE = {**DECODER, "num_experts_per_tok": 2}
VISION = {**ENCODER, "image_size": 8, "patch_size": 4}


def tokens():
    ids = torch.randint(3, 40, (4, 6))
    return {"input_ids": ids, "labels": ids}


def labelled_tokens():
    return {**tokens(), "labels": torch.tensor([0, 1, 1, 0])}


def images(size=8):
    return {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.tensor([0, 1, 1, 0])}


def speech():
    return {"input_features": torch.randn(4, 5, 16), "labels": tokens()["labels"]}


def captions():
    pixels = images()["pixel_values"]
    return {"input_ids": tokens()["input_ids"], "pixel_values": pixels, "return_loss": True}


def model_class(name):
    if is_before("transformers", "5") and not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    return getattr(transformers, name)


@dataclass
class Architecture:
    class_name: str
    config: dict
    batch: Callable[[], dict]
    muon: dict[str, MatrixView]
    """Regexes for the ends of names. What none of them matches goes to AdamW."""
    depths: dict[str, int]
    """The first regex that is found in a name gives its depth."""
    guesses: set[str] = field(default_factory=set)
    """Regexes for the names whose routing is a guess."""

    def build(self, **config):
        torch.manual_seed(0)
        cls = model_class(self.class_name)
        return cls(cls.config_class(**self.config, **config)).eval()


PROJECTIONS = {r"_proj\.weight": ROWS}
LLAMA_DEPTHS = {"embed_tokens": 3, r"layers\.0": 2, r"layers\.1": 1, "model.norm|lm_head": 0}
BERT_MATRICES = {r"(query|key|value|dense)\.weight": ROWS}
BERT_DEPTHS = {"embeddings": 3, r"layer\.0": 2, r"layer\.1": 1, "^cls|pooler|classifier": 0}


def encoder_decoder_depths(blocks):
    return {
        rf"encoder\.{blocks}\.0": 4,
        rf"encoder\.{blocks}\.1": 3,
        rf"decoder\.{blocks}\.0": 2,
        rf"decoder\.{blocks}\.1": 1,
        r"shared|encoder\.(conv|embed)": 5,
        r"decoder\.embed": 3,
        r"encoder\..*norm": 2,
        r"decoder\..*norm|lm_head|proj_out": 0,
    }


ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": 40},
        tokens,
        {r"c_(attn|proj|fc)\.weight": COLUMNS},
        {"wte|wpe": 3, r"h\.0": 2, r"h\.1": 1, "ln_f|lm_head": 0},
    ),
    "llama": Architecture("LlamaForCausalLM", DECODER, tokens, PROJECTIONS, LLAMA_DEPTHS),
    "qwen_moe": Architecture(
        "Qwen2MoeForCausalLM",
        {**MOE, "num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 4},
        tokens,
        {**PROJECTIONS, r"experts\.(gate_up|down)_proj": STACK},
        LLAMA_DEPTHS,
    ),
    "bert": Architecture("BertForMaskedLM", TEXT, tokens, BERT_MATRICES, BERT_DEPTHS),
    "bert_classifier": Architecture(
        "BertForSequenceClassification",
        TEXT,
        labelled_tokens,
        BERT_MATRICES,
        BERT_DEPTHS,
        {"classifier.weight"},
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 40}
        | {"decoder_start_token_id": 0},
        tokens,
        {r"\.([qkvo]|wi|wo)\.weight": ROWS},
        encoder_decoder_depths("block"),
    ),
    "vit": Architecture(
        "ViTForImageClassification",
        VISION,
        images,
        {r"(_proj|fc\d|projection|query|key|value|dense)\.weight": ROWS},
        {"embeddings": 3, r"layers?\.0": 2, r"layers?\.1": 1, "vit.layernorm|classifier": 0},
        {"classifier.weight"},
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        {"d_model": 16, "vocab_size": 40, "num_mel_bins": 5, "max_source_positions": 8}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        | {
            f"{half}_{key}": value
            for half in ("encoder", "decoder")
            for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
        },
        speech,
        {r"(_proj|fc\d|conv\d)\.weight": ROWS},
        encoder_decoder_depths("layers"),
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]},
        lambda: images(16),
        {r"convolution\.weight": ROWS},
        {"embedder": 4, r"0\.layers\.0": 3, r"0\.layers\.1": 2, r"stages\.1": 1, "classifier": 0},
        {"classifier.1.weight"},
    ),
    "gpt_oss": Architecture(
        "GptOssForCausalLM",
        {**MOE, "num_local_experts": 4, "head_dim": 8},
        tokens,
        {**PROJECTIONS, r"experts\.(gate_up|down)_proj": TRANSPOSED_STACK},
        LLAMA_DEPTHS,
        {"_proj_bias"},
    ),
    "mamba": Architecture(
        "MambaForCausalLM",
        {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 2, "vocab_size": 40},
        tokens,
        PROJECTIONS,
        {"embeddings": 3, r"layers\.0": 2, r"layers\.1": 1, "norm_f|lm_head": 0},
        {"A_log"},
    ),
    "convnext": Architecture(
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 1]},
        lambda: images(16),
        {r"(patch_embeddings|pwconv\d|downsampling_layer\.1)\.weight": ROWS},
        {"embeddings": 4, r"0\.layers\.0": 3, r"0\.layers\.1|downsampling": 2, "stages": 1, "": 0},
        {"classifier.weight"},
    ),
    "clip": Architecture(
        "CLIPModel",
        {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8},
        captions,
        {r"(_proj|fc\d|patch_embedding)\.weight": ROWS},
        {"embeddings|pre_layrnorm": 3, r"layers\.0": 2, r"layers\.1": 1, "": 0},
        {"_projection"},
    ),
}
