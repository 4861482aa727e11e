"""A run moves between a plain Trainer and ours. The control is the plain Trainer, resumed."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from optim_factory import CheckpointError
from optim_factory.integrations.transformers import ConfiguredTrainer

pytestmark = pytest.mark.filterwarnings("error:(Settings differ|At update|This state is)")

TOKENS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
COSINE = {"lr_scheduler_type": "cosine", "warmup_steps": 2}
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 1, "threshold": 0.9, "factor": 0.5},
    "eval_strategy": "steps",
    "eval_steps": 1,
    "metric_for_best_model": "loss",
}
RUNS = {  # Whether it trains LoRA, and its arguments.
    "default": (False, {}),
    "decay": (False, {"weight_decay": 0.5, **COSINE}),
    "lora": (True, {}),
    "lora with decay": (True, {"weight_decay": 0.5, **COSINE}),
    "plateau": (False, PLATEAU),
}


def make(lora=False, changes=(), cfg=None, out="out", dtype=torch.float32, width=8):
    """A plain Trainer, or ours with `cfg` on top of the arguments."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)).to(dtype)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    loop = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "learning_rate": 0.02}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    args = TrainingArguments(out, **loop | dict(changes), **quiet)
    data = {"train_dataset": DATA, "eval_dataset": DATA[:2]}
    if cfg is None:
        return Trainer(model, args, **data)
    return ConfiguredTrainer(model, args, **data, optim_config=cfg)


def finish(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint)
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor(rates, dtype=torch.float64), trainer.model.state_dict()


@pytest.mark.parametrize("run", RUNS)
def test_a_plain_trainers_run_goes_on_under_ours(run):
    finish(make(*RUNS[run], out="plain"))
    control = finish(make(*RUNS[run]), "plain/checkpoint-4")
    torch.testing.assert_close(finish(make(*RUNS[run], {}), "plain/checkpoint-4"), control)


@pytest.mark.parametrize("run", RUNS)
def test_our_run_goes_on_under_a_plain_trainer(run):
    finish(make(*RUNS[run], out="plain"))
    control = finish(make(*RUNS[run]), "plain/checkpoint-4")
    finish(make(*RUNS[run], {}, out="ours"))
    make(*RUNS[run], {}).export_checkpoint("ours/checkpoint-4", "exported")
    torch.testing.assert_close(finish(make(*RUNS[run]), "exported"), control)
    torch.testing.assert_close(finish(make(*RUNS[run], {}), "exported"), control)


def test_the_warnings_of_our_own_schedules_load_get_through():
    finish(make(changes=COSINE, cfg={}, out="ours"))
    keeping = {"optimizer": {"resume_settings": "checkpoint"}}
    with pytest.warns(UserWarning, match="num_warmup_steps: 2 in the checkpoint, 3 here"):
        finish(make(changes=COSINE | {"warmup_steps": 3}, cfg=keeping), "ours/checkpoint-4")


def test_a_schedule_that_leaves_the_plain_trainers_is_reported():
    finish(make(out="plain"))
    with pytest.warns(UserWarning, match="the learning rate jumps from 0.01 to 0.02"):
        finish(make(cfg={"scheduler": {"scheduler_type": "constant"}}), "plain/checkpoint-4")


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"optimizer_type": "muon"}, "its rule is muon"),
        ({"cautious_weight_decay": True}, "no cautious_weight_decay"),
        ({"layer_decay": 0.5}, "would differ in initial_lr"),
        ({"optimizer_type": "torch_sgd"}, "no built-in rule"),
        ({"state_dtype": "int8"}, "8-bit state"),
    ],
)
def test_a_run_that_torchs_adamw_cannot_continue_is_not_exported(keys, problem, torch_sgd):
    ours = make(changes={"max_steps": 1}, cfg={"optimizer": keys}, width=128)
    ours.train()
    with pytest.raises(CheckpointError, match=problem):
        ours.export_checkpoint("out/checkpoint-1", "exported", allow_loss=True)
    assert not Path("exported").exists()


def group(**keys):
    return {"optimizer": {"lr_groups": [{"name": "all", "match": ".*", **keys}]}}


@pytest.mark.parametrize(
    ("cfg", "dtype", "lost"),
    [
        ({"optimizer": {"optimizer_type": "ema_adamw"}}, torch.float32, "the average"),
        ({"optimizer": {"weight_average": {"decay": 0.9}}}, torch.float32, "the average"),
        ({"optimizer": {"precision": "master"}}, torch.bfloat16, "the float32 master"),
        ({}, torch.float16, "the float32 master"),
        ({}, torch.bfloat16, "stochastic rounding"),
        ({"optimizer": {"skip_spikes": {"sigma": 4}}}, torch.float32, "skip_spikes"),
        ({"scheduler": {"ramps": {"eps": [[0, 1e-8], [4, 1e-6]]}}}, torch.float32, "the ramp of"),
        (group(stop_step=2), torch.float32, "the stop_step of the group all"),
        (group(scheduler={"scheduler_type": "constant"}), torch.float32, "the schedule of"),
    ],
)
def test_an_export_drops_nothing_unasked(cfg, dtype, lost):
    ours = make(changes={"max_steps": 2, "save_steps": 1}, cfg=cfg, dtype=dtype)
    ours.train()
    with pytest.raises(CheckpointError, match=f"without {lost}.*allow_loss=True"):
        ours.export_checkpoint("out/checkpoint-1", "exported")
    ours.export_checkpoint("out/checkpoint-1", "exported", allow_loss=True)
    rates, _ = finish(make(changes={"max_steps": 2}), "exported")
    assert len(rates) == 2


def test_native_16_bit_weights_lose_nothing():
    ours = make(
        False, {"max_steps": 1}, {"optimizer": {"precision": "native"}}, dtype=torch.bfloat16
    )
    ours.train()
    ours.export_checkpoint("out/checkpoint-1", "exported")


def test_an_export_needs_a_checkpoint_of_this_model_and_a_new_folder():
    ours = make(changes={"max_steps": 1}, cfg={})
    ours.train()
    with pytest.raises(CheckpointError, match=r"out lacks optimizer\.pt"):
        ours.export_checkpoint("out", "exported")
    with pytest.raises(FileExistsError):
        ours.export_checkpoint("out/checkpoint-1", "out/checkpoint-1")
    ours.model.lm_head.requires_grad_(False)
    with pytest.raises(CheckpointError, match=r"trains lm_head\.weight"):
        ours.export_checkpoint("out/checkpoint-1", "exported")
