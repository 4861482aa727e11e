"""Runs the task under the Trainer. Accelerate shards only on accelerators, so that is forced."""

import contextlib
from unittest import mock

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers import TrainingArguments

from optim_factory import load_config
from optim_factory.integrations.transformers import ConfiguredTrainer
from tests.stacks import task


@contextlib.contextmanager
def as_on_an_accelerator():
    task.as_under_torchrun()
    initialize, wrap, set_type = AcceleratorState.__init__, FSDP.__init__, FSDP.set_state_dict_type

    def sharding(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, **kwargs)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    def on_the_cpu(wrapper, *args, **kwargs):
        wrap(wrapper, *args, **kwargs | {"device_id": torch.device("cpu")})

    def without_offload(module, kind, *configs, **named):
        """On a CPU, FSDP1's offload frees the buffers that it returns."""
        for config in filter(None, (*configs, *named.values())):
            config.offload_to_cpu = False
        return set_type(module, kind, *configs, **named)

    with (
        mock.patch.object(FSDP, "set_state_dict_type", without_offload),
        mock.patch.object(AcceleratorState, "__init__", sharding),
        mock.patch.object(FSDP, "__init__", on_the_cpu),
    ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def arguments(folder, **keys):
    return TrainingArguments(
        output_dir=str(folder),
        max_steps=task.STEPS,
        save_steps=task.HALFWAY,
        logging_steps=1,
        per_device_train_batch_size=task.BATCH // 4,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
        **{"use_cpu": True} | keys,
    )


def config(rule, **keys):
    """The task's, with the defaults stated that the Trainer's arguments would replace."""
    defaults = load_config(task.config(rule)).optimizer
    names = "betas", "eps", "no_decay_norms_and_biases"
    own = {name: getattr(defaults, name) for name in names if hasattr(defaults, name)}
    return task.config(rule, **own | keys)


def trainer(rule, folder, net=None, **keys):
    return ConfiguredTrainer(
        net or task.model(),
        arguments(folder, **keys),
        train_dataset=task.samples(),
        optim_config=config(rule),
    )


def fsdp(version, state_dict_type="SHARDED_STATE_DICT"):
    config = {"version": version, "state_dict_type": state_dict_type, "auto_wrap_policy": "NO_WRAP"}
    if version == 1:
        config |= {"use_orig_params": True, "sync_module_states": False}
    return {"fsdp": True, "fsdp_config": config}
