"""A schedule-free optimizer on two ranks, under DDP and FSDP. The control is one process."""

import copy

import pytest
import torch.distributed as dist
from transformers import TrainerCallback

from optim_factory import build_optimizer
from optim_factory.integrations.transformers import ConfiguredTrainer
from tests.distributed import world, zoo
from tests.stacks import task, test_fsdp1, trainers
from tests.stacks.test_trainer import STACKS

pytestmark = pytest.mark.stacks
pytest.importorskip("schedulefree")

OPTIMIZER = {"optimizer_type": "schedulefree.AdamWScheduleFree", "learning_rate": 0.02}
CONFIG = {"optimizer": OPTIMIZER | {"weight_decay": 0.0, "max_grad_norm": task.LIMIT}}


def one_process():
    """The weights that are meant for evaluation, and their loss, halfway and at the end."""
    net = task.model()
    optimizer = build_optimizer(net, CONFIG)
    for step in range(task.STEPS):
        optimizer.train()
        optimizer.zero_grad()
        net(**task.batch(step))["loss"].backward()
        optimizer.step()
        if (step + 1) % task.HALFWAY == 0:
            optimizer.eval()
            yield copy.deepcopy(zoo.weights(net)), net(**task.batch(0))["loss"].item()


class PredictsAfterEachStep(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, *_, **__):
        self.trainer.predict(self.trainer.eval_dataset)


def train(stack, folder, checkpoint=None, predicts=False, config=CONFIG, **keys):
    """The final weights, and the loss at each evaluation."""
    keys |= {"eval_strategy": "steps", "eval_steps": task.HALFWAY}
    keys |= {"per_device_eval_batch_size": task.BATCH // 2, **copy.deepcopy(STACKS.get(stack, {}))}
    data = {"train_dataset": task.samples(), "eval_dataset": task.samples()[: task.BATCH]}
    if stack.startswith("zero"):
        task.import_deepspeed()
    with trainers.as_on_an_accelerator():
        args = trainers.arguments(folder, **keys)
        trainer = ConfiguredTrainer(task.model(), args, **data, optim_config=config)
        if predicts:
            trainer.add_callback(PredictsAfterEachStep(trainer))
        trainer.train(checkpoint)
        dist.barrier()
        read = test_fsdp1.weights if stack.startswith("fsdp1") else zoo.weights
        log = trainer.state.log_history
        return read(trainer.model), [entry["eval_loss"] for entry in log if "eval_loss" in entry]


def evaluates_saves_and_resumes(stack, folder):
    (halfway, high), (final, low) = one_process()
    weights, losses = train(stack, folder / "whole", predicts=True)
    assert losses == pytest.approx([high, low], rel=1e-4)
    task.assert_close(weights, final)

    checkpoint = str(folder / "whole" / f"checkpoint-{task.HALFWAY}")
    task.assert_close(train(stack, folder / "resumed", checkpoint)[0], final)

    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    assert high > low
    task.assert_close(
        train(stack, folder / "best", load_best_model_at_end=True, **worst)[0], halfway
    )


@pytest.mark.parametrize("stack", ["ddp", "fsdp2 sharded", "fsdp2 full", "fsdp1 sharded", "zero0"])
def test_it_evaluates_saves_and_resumes_as_on_one_process(stack, tmp_path):
    world.run(2, evaluates_saves_and_resumes, stack, tmp_path)


def resumes_with_its_moments(folder):
    config = {"optimizer": OPTIMIZER | {"optimizer_type": "torch.optim.AdamW"}}
    whole, _ = train("fsdp1 sharded", folder / "whole", config=config)
    checkpoint = str(folder / "whole" / f"checkpoint-{task.HALFWAY}")
    resumed, _ = train("fsdp1 sharded", folder / "resumed", checkpoint, config=config)
    task.assert_same_bits(resumed, whole)


def test_torchs_adamw_too_resumes_from_the_shards_of_fsdp1(tmp_path):
    world.run(2, resumes_with_its_moments, tmp_path)
