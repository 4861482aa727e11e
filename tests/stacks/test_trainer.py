"""`ConfiguredTrainer` on two ranks, under FSDP and DeepSpeed."""

import copy

import pytest
import torch.distributed as dist

from optim_factory import ConfigError
from tests.distributed import world, zoo
from tests.stacks import task, test_fsdp1, trainers

pytestmark = pytest.mark.stacks

AUTO = dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)
STACKS = {
    "fsdp2 sharded": trainers.fsdp(2),
    "fsdp2 full": trainers.fsdp(2, "FULL_STATE_DICT"),
    "fsdp1 sharded": trainers.fsdp(1),
    "fsdp1 full": trainers.fsdp(1, "FULL_STATE_DICT"),
    **{f"zero{stage}": {"deepspeed": task.zero(stage) | AUTO} for stage in range(4)},
}


def train(stack, rule, folder, checkpoint=None):
    with trainers.as_on_an_accelerator():
        if stack.startswith("zero"):
            task.import_deepspeed()
        trainer = trainers.trainer(rule, folder, **copy.deepcopy(STACKS[stack]))
        trainer.train(resume_from_checkpoint=checkpoint)
        dist.barrier()
        assert trainer.state.log_history[-2]["grad_norm"] > 0
        if stack.startswith("zero"):
            assert trainer.model_wrapped.zero_optimization_stage() == int(stack[-1])
            return task.gathered_from_zero(trainer.model)
        if stack.startswith("fsdp1"):
            return test_fsdp1.weights(trainer.model_wrapped)
        return zoo.weights(trainer.model)


def whole_and_resumed(stack, folder):
    for rule in ("sgd", "adamw", "muon"):
        whole = train(stack, rule, folder / rule)
        task.assert_close(whole, task.one_process(rule, stack in ("zero1", "zero2", "zero3")))
        halfway = str(folder / rule / f"checkpoint-{task.HALFWAY}")
        task.assert_same_bits(train(stack, rule, folder / "resumed", halfway), whole)


@pytest.mark.parametrize("stack", STACKS)
def test_it_equals_one_process_and_resumes(stack, tmp_path):
    world.run(2, whole_and_resumed, stack, tmp_path)


def with_the_arguments_settings(folder):
    cfg = trainers.config("sgd")
    keys = "learning_rate", "weight_decay", "max_grad_norm"
    moved = {key: cfg["optimizer"].pop(key) for key in keys}
    with trainers.as_on_an_accelerator():
        task.import_deepspeed()
        trainer = trainers.trainer("sgd", folder, **moved, **copy.deepcopy(STACKS["zero2"]))
        trainer.optim_config = cfg
        trainer.train()
        task.assert_close(task.gathered_from_zero(trainer.model), task.one_process("sgd", True))
        assert trainer.args.max_grad_norm == task.LIMIT


def test_the_arguments_clip_reaches_deepspeed_through_auto(tmp_path):
    world.run(2, with_the_arguments_settings, tmp_path)


def with_adapters():
    from peft import LoraConfig, get_peft_model  # Slow, and each test's ranks import this file.

    adapters = LoraConfig(r=3, target_modules=["0", "2"], modules_to_save=["head"])
    return get_peft_model(task.model(), adapters)


def lora_whole_and_resumed(folder):
    alone = with_adapters()  # The tripwire is frozen, so no step overflows.
    task.train(alone, *task.build(alone, "muon"), range(task.STEPS), task.batch)
    for stack in ("zero2", "zero3"):
        finals = []
        for checkpoint in (None, str(folder / stack / f"checkpoint-{task.HALFWAY}")):
            with trainers.as_on_an_accelerator():
                task.import_deepspeed()
                keys = copy.deepcopy(STACKS[stack])
                trainer = trainers.trainer("muon", folder / stack, with_adapters(), **keys)
                trainer.train(resume_from_checkpoint=checkpoint)
                dist.barrier()
                finals.append(task.gathered_from_zero(trainer.model))
        task.assert_close(finals[0], alone.state_dict())
        task.assert_same_bits(*finals)


def test_peft_under_deepspeed_equals_one_process_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    world.run(2, lora_whole_and_resumed, tmp_path)


def with_two_optimizers(folder):
    task.import_deepspeed()
    settings = task.zero(2) | AUTO | {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    with pytest.raises(ConfigError, match=r"DeepSpeed's config.*optim_config sets the optimizer"):
        trainers.trainer("muon", folder, deepspeed=settings)


def test_an_optimizer_in_deepspeeds_config_is_refused(tmp_path):
    world.run(2, with_two_optimizers, tmp_path)
