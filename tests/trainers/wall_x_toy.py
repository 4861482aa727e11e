"""A toy model for wall-x's registries. Importing this also points wall-x's trainer at the CPU."""

import dataclasses
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from wall_x.config.data_config import DataConfig
from wall_x.config.model_config import ModelConfig
from wall_x.config.registry import register_data_config, register_model_config
from wall_x.data import register
from wall_x.trainer.adapters import ADAPTER_REGISTRY, ModelAdapter
from wall_x.trainer.fsdp_trainer import base_trainer, distribution_strategy, train_fsdp

from tests.trainers import support

MODELS = []


class TorchOnCpu:
    cuda = mock.Mock()
    amp = SimpleNamespace(
        GradScaler=lambda _: torch.amp.GradScaler("cpu"),
        autocast=lambda _, dtype: torch.autocast("cpu", dtype, enabled=False),
    )
    distributed = SimpleNamespace(
        init_process_group=lambda *_, **__: dist.is_initialized() or dist.init_process_group("gloo")
    )

    def device(self, _):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


train_fsdp.torch = base_trainer.torch = TorchOnCpu()
distribution_strategy.init_device_mesh = lambda _, *a, **k: init_device_mesh("cpu", *a, **k)
distribution_strategy.DDP = lambda model, device_ids, output_device, **keys: (
    DistributedDataParallel(model, **keys)
)


class Policy(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.dtype = dtype
        self.embed_tokens = nn.Embedding(11, 16)
        self.action_preprocessor = nn.Linear(16, 16)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 16))
            for _ in range(2)
        )
        self.lm_head = nn.Linear(16, 11)

    def forward(self, tokens, overflows=False):
        hidden = self.action_preprocessor(self.embed_tokens(tokens))
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        loss = nn.functional.cross_entropy(self.lm_head(hidden).float(), (tokens * 3 + 1) % 11)
        return support.with_overflow(loss, self.lm_head.bias) if overflows else loss

    def convert_to_mix_precision(self):
        self.to(self.dtype)

    def convert_to_fsdp(self, *, mp_policy, offload_policy, use_dmuon, **keys):
        assert not use_dmuon
        policy = dataclasses.replace(mp_policy, param_dtype=self.dtype, reduce_dtype=self.dtype)
        for module in (*self.layers, self):
            fully_shard(module, mp_policy=policy, **keys)
        return self


def tokens_of(step, rank, part):
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + part)
    return torch.randint(11, (8,), generator=generator)


@register_model_config("toy")
@dataclasses.dataclass
class ToyConfig(ModelConfig):
    dtype: str = "float32"
    expert: list[str] | None = None
    overflow_step: int | None = None


class Adapter(ModelAdapter):
    @property
    def default_action_lr_keywords(self):
        return self.cfg.model.expert or super().default_action_lr_keywords

    def load_processor(self, _):
        tokenizers = "train_action_tokenizer", "val_action_tokenizer"
        return dict.fromkeys(("processor", "action_mapper", *tokenizers))

    def create_model(self, *_):
        MODELS.append(Policy(getattr(torch, self.cfg.model.dtype)))
        return MODELS[-1]

    def load_dataset(self, *_, **__):
        parts = self.cfg.hyperparams.gradient_accumulation_steps
        batches = [{"part": torch.tensor(index % parts)} for index in range(100)]
        data = SimpleNamespace(
            get_train_dataloader=lambda: batches, get_val_dataloader=lambda: batches[:1]
        )
        return data, batches, len(batches)

    def forward(self, model, batch, global_step):
        tokens = tokens_of(global_step, dist.get_rank(), int(batch["part"]))
        return {"loss": model(tokens, global_step == self.cfg.model.overflow_step)}

    def extract_loss(self, outputs):
        return outputs["loss"]

    def nothing(*_, **__):
        pass

    build_model_config = load_weights = get_transformer_layer_cls = nothing
    log_attention_implementation = nothing


ADAPTER_REGISTRY["toy"] = Adapter
register_data_config("toy")(DataConfig)
register("toy", Adapter.load_dataset)


def theirs(file):
    with mock.patch.object(sys, "argv", ["train_fsdp.py", "--config", file]):
        return _run(train_fsdp.main)


def ours(file, *words):
    return _run(lambda: support.command("wall-x", "--config", file, *words))


def _run(start):
    with mock.patch.object(train_fsdp, "cleanup_distributed"):  # The next run needs the ranks too.
        return support.run(start, MODELS)
