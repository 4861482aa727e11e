"""`step_in_backward` under transformers' trainers, Accelerate and DeepSpeed."""

import copy

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import Trainer, TrainerCallback

from optim_factory import ConfigError, build_optimizer
from optim_factory.integrations.deepspeed import initialize
from optim_factory.integrations.transformers import ConfiguredTrainer
from optim_factory.optimizer.step import backward
from tests.distributed import world, zoo
from tests.optimizer.support import build
from tests.optimizer.test_step_in_backward import holds_gradient
from tests.stacks import task, trainers

pytestmark = pytest.mark.stacks

EARLY = {"step_in_backward": True}


class CountsGradients(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.counts.append(sum(map(holds_gradient, model.parameters())))


def trainer_of(folder, keys, accumulation=1, **stack):
    arguments = trainers.arguments(folder, **copy.deepcopy(stack))
    arguments.gradient_accumulation_steps = accumulation
    config, samples = trainers.config("muon", **keys), task.samples()
    return ConfiguredTrainer(task.model(), arguments, train_dataset=samples, optim_config=config)


def train(folder, keys, stack, checkpoint=None):
    with trainers.as_on_an_accelerator():
        trainer = trainer_of(folder, keys, **stack)
        trainer.add_callback(seen := CountsGradients())
        trainer.train(resume_from_checkpoint=checkpoint)
        dist.barrier()
        assert any(seen.counts) == (keys != EARLY)
        assert trainer.state.log_history[-2]["grad_norm"] > 0
        return zoo.weights(trainer.model)


def whole_and_resumed(folder, stack):
    backward.BUCKET_BYTES = 500
    ordinary = train(folder / "ordinary", {"clip_scope": "parameter"}, stack)
    task.assert_same_bits(train(folder / "early", EARLY, stack), ordinary)
    halfway = str(folder / "early" / f"checkpoint-{task.HALFWAY}")
    task.assert_same_bits(train(folder / "resumed", EARLY, stack, halfway), ordinary)


@pytest.mark.parametrize(("ranks", "stack"), [(1, {}), (2, trainers.fsdp(2))], ids=["one", "fsdp2"])
def test_the_trainer_holds_no_gradient_and_ends_with_the_same_bits(ranks, stack, tmp_path):
    world.run(ranks, whole_and_resumed, tmp_path, stack)


def other_loops(folder):
    backward.BUCKET_BYTES = 1
    optimizers = build_optimizer(model := task.model(), EARLY), None
    arguments = trainers.arguments(folder)
    arguments.gradient_accumulation_steps = 1
    with pytest.raises(RuntimeError, match=r"cannot be clipped.*ConfiguredTrainer"):
        Trainer(model, arguments, train_dataset=task.samples(), optimizers=optimizers).train()

    accelerator = Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu")  # As mixed_precision="fp16" does on a GPU.
    model, optimizer = build("adamw", **EARLY)
    optimizer = accelerator.prepare(optimizer)
    accelerator.backward(model.loss())
    with pytest.raises(RuntimeError, match="step_in_backward cannot work with a GradScaler"):
        optimizer.step()


def test_the_plain_trainers_clip_and_accelerates_scaler_are_errors(tmp_path):
    world.run(1, other_loops, tmp_path)


def refusals(folder):
    for cause, keys in {
        "gradient_accumulation_steps": {"accumulation": 2},
        "DDP": {},
        "FSDP1": trainers.fsdp(1),
    }.items():
        with (
            trainers.as_on_an_accelerator(),
            pytest.raises(ConfigError, match=f"step_in_backward.*{cause}"),
        ):
            trainer_of(folder, EARLY, **keys).train()
    task.import_deepspeed()
    for stage in (0, 2):
        with pytest.raises(ConfigError, match=r"step_in_backward.*DeepSpeed"):
            initialize(task.model(), task.config("adamw", **EARLY), config=task.zero(stage))


def test_what_cannot_work_is_refused_before_the_first_step(tmp_path):
    pytest.importorskip("deepspeed")
    world.run(2, refusals, tmp_path)
