"""The weight average under DeepSpeed, and the memory of a resume under the Trainer."""

from unittest import mock

import pytest
import torch
from transformers import TrainingArguments

from optim_factory import ConfigError, averaged_weights
from optim_factory.integrations.deepspeed import initialize
from optim_factory.integrations.transformers import ConfiguredTrainer
from tests.distributed import world
from tests.stacks import task
from tests.stacks.test_deepspeed import BATCHES, start, train
from tests.stacks.test_memory import WIDTH, Deep

pytestmark = pytest.mark.stacks


def under_deepspeed():
    task.import_deepspeed()
    without = [{"name": "without", "roles": ["vector"], "weight_average": False}]
    train(plain := start(task.zero(0), "adamw", weight_average={}, lr_groups=without), range(1))
    matrices = {name for name, param in plain.module.named_parameters() if param.ndim > 1}
    assert averaged_weights(plain.optimizer).keys() == matrices

    train(engine := start(task.zero(2), "ema_adamw", lr_groups=without), range(1))
    assert {"ema" in state for state in engine.basic_optimizer.state.values()} == {False, True}
    for given in (engine.optimizer, engine.basic_optimizer.state_dict()):
        with pytest.raises(ValueError, match=r"DeepSpeed.*Use DDP or FSDP2"):
            averaged_weights(given)

    ramps = {"scheduler_type": "constant", "ramps": {"weight_average.decay": [[0, 0.5]]}}
    for average, message in (({}, "Remove it, or use DDP or FSDP2"), (None, "without weight_av")):
        cfg = {"optimizer": {"weight_average": average}, "scheduler": ramps}
        with pytest.raises(ConfigError, match=message):
            initialize(task.model(), cfg, config=task.zero(2) | BATCHES)

    engine.basic_optimizer.param_groups[0]["start_step"] = 5
    with pytest.raises(ConfigError, match="a parameter group would ignore it"):
        train(engine, [2])


def test_deepspeed_gives_the_average_where_it_steps_the_models_own_weights_and_else_refuses():
    world.run(2, under_deepspeed)


def test_the_trainer_resumes_from_a_mapped_file(tmp_path):
    def trainer():
        arguments = TrainingArguments(str(tmp_path), max_steps=1, save_steps=1, use_cpu=True)
        cfg = {"optimizer": {"weight_average": {}}}
        data = [{"x": torch.ones(WIDTH)}] * 99
        return ConfiguredTrainer(Deep(), arguments, train_dataset=data, optim_config=cfg)

    (first := trainer()).train()
    with mock.patch.object(torch, "load", wraps=torch.load) as load:
        (second := trainer()).create_optimizer_and_scheduler(1)
        second.rewind_to(tmp_path / "checkpoint-1")
    (call,) = (call for call in load.call_args_list if str(call.args[0]).endswith("optimizer.pt"))
    assert call.kwargs["mmap"]
    (tmp_path / "checkpoint-1/optimizer.pt").write_bytes(b"")  # No state may lie in the file.
    torch.testing.assert_close(*(averaged_weights(t.optimizer) for t in (first, second)))
