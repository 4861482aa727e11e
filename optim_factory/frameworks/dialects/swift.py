"""ms-swift: `swift sft` on transformers' Trainer, and `megatron sft` on Megatron."""

from __future__ import annotations

from typing import Any

from optim_factory.errors import folded
from optim_factory.frameworks.base import JORDAN_MUON, Keys, Table, adamw, key, refused
from optim_factory.frameworks.dialects.deepspeed import TrainerWithDeepSpeed
from optim_factory.frameworks.dialects.hf import lora_plus
from optim_factory.frameworks.dialects.mindspeed import MindSpeed
from optim_factory.frameworks.source import Source

_ACTIONS = "sft", "pt", "rlhf"
_PLUGINS = "default", "lorap", "multimodal", "muon"
_PLUGIN_OF = {"lorap_lr_ratio": "lorap", "vit_lr": "multimodal", "aligner_lr": "multimodal"}
_MARKS = {"tuner_type", "train_type", "sft_type", "rlhf_type", "split_dataset_ratio"}
_WEAK_MARKS = {"torch_dtype", "attn_impl", "lora_rank", "dataset_num_proc", "vit_lr", "freeze_vit"}

# ms-swift has a list of modules for each architecture. These are the names that recur in them.
_ALIGNERS = (
    r"(.*\.)?(aligner|connector|mlp1|merger|deepstack_merger_list|resampler\w*|\w*projector\w*"
    r"|embed_vision|embed_audio|vision_proj\w*|vision_adapter|audio_tower\.proj\d?)\."
)
_TOWERS = (
    r"(.*\.)?(visual\w*|vision|vision_tower\w*|vision_model|vision_backbone|vit|vpm|apm|sam_model"
    r"|audio|audio_tower|audio_encoder|speech_encoder)\."
)


class _Common(Table):
    """The keys and the defaults that ms-swift has under both of its commands."""

    tuner_type: str | None = key(None)
    train_type: str | None = key(None)
    weight_decay: float = key(0.1, ge=0)
    adam_beta2: float = key(0.95, ge=0, lt=1)
    vit_lr: float | None = key(None, ge=0)
    aligner_lr: float | None = key(None, ge=0)
    freeze_vit: bool = key(True)
    freeze_aligner: bool = key(True)

    def default_lr(self, tuner: str) -> float:
        return 1e-5 if (self.tuner_type or self.train_type or tuner) == "full" else 1e-4

    def tower_groups(self) -> list[Keys]:
        """An empty group is an error unless its part is frozen: its `lr` would go unused."""
        parts = [
            ("vit", self.vit_lr, f"(?!{_ALIGNERS}){_TOWERS}", self.freeze_vit),
            ("aligner", self.aligner_lr, _ALIGNERS, self.freeze_aligner),
        ]
        return [
            {"name": name, "lr": rate, "match": [match], "fail_on_empty": not is_frozen}
            for name, rate, match, is_frozen in parts
            if rate is not None
        ]


class Swift(_Common, TrainerWithDeepSpeed):
    stock_files = r"zero\d(_offload)?"

    sft_type: str | None = key(None)
    learning_rate: float = key(1e-4, ge=0)
    lr_scheduler_type: str = key("cosine")
    optimizer: str | None = key(None)
    lorap_lr_ratio: float | None = key(None, ge=0)
    per_device_train_batch_size: int = key(1, "batch_size_per_gpu", gt=0)
    use_galore: Any = refused(False)

    @classmethod
    def claims(cls, source: Source) -> bool:
        return _runs(source, "swift") or _runs(source, "swift", "cli") or _is_marked(source)

    def rule(self) -> Keys:
        if folded(self.optimizer) == "muon":
            return adamw(self.betas, self.adam_epsilon) | JORDAN_MUON
        return super().rule()

    def optimizer_keys(self) -> Keys:
        """ms-swift uses one optimizer plug-in, so LoRA+ excludes `vit_lr` and `aligner_lr`."""
        plugin = self.optimizer and self.one_of("optimizer", _PLUGINS)
        plugin = plugin or ("lorap" if self.lorap_lr_ratio else "multimodal")
        for name, reader in _PLUGIN_OF.items():
            if getattr(self, name) is not None and plugin != reader:
                problem = f"has no effect in ms-swift, since the optimizer is {plugin!r}"
                self.decline(name, problem, "Remove it, or use a group in optimizer.lr_groups.")
        keys, groups = super().optimizer_keys(), self.tower_groups()
        if self.lorap_lr_ratio:
            groups = lora_plus(self.learning_rate * self.lorap_lr_ratio, 1e-6, "lora_embedding_")
        return keys | {"lr_groups": groups} if groups else keys

    def translate(self) -> Keys:
        self.set_default("learning_rate", self.default_lr(self.sft_type or "lora"))
        return super().translate()


class SwiftMegatron(_Common, MindSpeed):
    dashes = False
    variant_of = ("swift", "mindspeed")

    ray_tuner_type: str | None = key(None, at="train.tuner_type")
    lr_decay_style: str = key("cosine")
    bf16: bool | None = key(True)
    muon_lr: float | None = key(None, ge=0)
    muon_min_lr: float | None = key(None, ge=0)
    global_batch_size: int | None = key(16, minor=True, gt=0)
    max_epochs: int | None = key(None, "num_epoch", gt=0)
    num_train_epochs: int | None = key(None, "num_epoch", gt=0)
    seed: int = key(42, "seed", ge=0)

    @classmethod
    def claims(cls, source: Source) -> bool:
        keys = source.keys()
        is_megatron = keys & {"lr", "micro_batch_size"} and "learning_rate" not in keys
        is_run = _runs(source, "megatron") or _runs(source, "_megatron")
        return is_run or bool(is_megatron and _is_marked(source))

    def optimizer_keys(self) -> Keys:
        keys = super().optimizer_keys()
        groups = [*keys.get("lr_groups", ()), *self.tower_groups()]
        if self.muon_lr is not None or self.muon_min_lr is not None:
            rate = self.lr if self.muon_lr is None else self.muon_lr
            own = self.curve(rate, self.min_lr if self.muon_min_lr is None else self.muon_min_lr)
            groups.append({"name": "muon", "roles": ["matrix"], "lr": rate, "scheduler": own})
        return keys | {"lr_groups": groups} if groups else keys

    def translate(self) -> Keys:
        self.set_default("lr", self.default_lr(self.ray_tuner_type or "full"))
        return super().translate()


def _runs(source: Source, *command: str) -> bool:
    return any(source.runs(*command, action) for action in _ACTIONS)


def _is_marked(source: Source) -> bool:
    keys = source.keys()
    if "model_name_or_path" in keys or not keys & {"model", "dataset", "tuner_type", "train_type"}:
        return False
    is_bare_argv = source.is_command and not source.program
    has_pair = {"model", "dataset"} <= keys and (is_bare_argv or keys & _WEAK_MARKS)
    return bool(keys & _MARKS or has_pair)
