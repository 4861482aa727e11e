"""`use_average` on two ranks, under DDP, FSDP and DeepSpeed. The control is one process."""

import copy

import pytest
import torch.distributed as dist

from optim_factory import ConfigError
from optim_factory.integrations.transformers import ConfiguredTrainer
from tests.distributed import world, zoo
from tests.stacks import task, test_fsdp1, trainers
from tests.stacks.test_trainer import STACKS

pytestmark = pytest.mark.stacks

AVERAGE = {"weight_average": {"decay": 0.9}}
WORST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}


def one_process():
    """The average and its loss, at each of the two evaluations."""
    net = task.model()
    optimizer, scheduler = task.build(net, "muon", **AVERAGE)
    for start in (0, task.HALFWAY):
        task.train(net, optimizer, scheduler, range(start, start + task.HALFWAY), task.batch)
        with optimizer.ema_weights():
            result = copy.deepcopy(zoo.weights(net)), net(**task.batch(0))["loss"].item()
        yield result


def averaging(stack, folder, cfg, when=WORST):
    if stack.startswith("zero"):
        task.import_deepspeed()
    evaluating = {"eval_strategy": "steps", "eval_steps": task.HALFWAY, **when}
    keys = {"per_device_eval_batch_size": task.BATCH // 2, **copy.deepcopy(STACKS.get(stack, {}))}
    data = {"train_dataset": task.samples(), "eval_dataset": task.samples()[: task.BATCH]}
    args = trainers.arguments(folder, **evaluating, **keys)
    return ConfiguredTrainer(task.model(), args, **data, optim_config=cfg, use_average=True)


def evaluates_and_ends_on_the_average(stack, folder):
    (best, high), (_, low) = one_process()
    with trainers.as_on_an_accelerator():
        trainer = averaging(stack, folder, trainers.config("muon", **AVERAGE))
        trainer.train()
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert losses == pytest.approx([high, low], rel=1e-4)
        assert high > low
        dist.barrier()
        read = test_fsdp1.weights if stack.startswith("fsdp1") else zoo.weights
        task.assert_close(read(trainer.model), best)


@pytest.mark.parametrize("stack", ["ddp", "fsdp2 sharded", "fsdp2 full", "fsdp1 sharded", "zero0"])
def test_the_average_is_that_of_one_process(stack, tmp_path):
    world.run(2, evaluates_and_ends_on_the_average, stack, tmp_path)


def leaves_the_run_alone(folder):
    with trainers.as_on_an_accelerator():
        cfg = trainers.config("muon", **AVERAGE)
        trainer = averaging("fsdp1 sharded", folder, cfg, {"eval_steps": 1, "save_strategy": "no"})
        trainer.train()
        task.assert_close(test_fsdp1.weights(trainer.model), task.one_process("muon"))
        first, second = (trainer.evaluate()["eval_loss"] for _ in range(2))
        assert first == second == pytest.approx(list(one_process())[-1][1], rel=1e-4)
        task.assert_close(test_fsdp1.weights(trainer.model), task.one_process("muon"))


def test_evaluations_under_fsdp1_leave_the_live_weights_as_they_were(tmp_path):
    world.run(2, leaves_the_run_alone, tmp_path)


def under_zero(folder):
    with trainers.as_on_an_accelerator(), pytest.raises(ConfigError, match=r"use_average.*ZeRO"):
        averaging("zero2", folder, task.config("ema_adamw")).train()


def test_zero_is_refused(tmp_path):
    world.run(2, under_zero, tmp_path)
