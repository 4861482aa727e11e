"""Runs LLaMA-Factory's training with `ConfiguredTrainer` mixed into the trainer of its stage.

LLaMA-Factory has no hook for an optimizer, so the class is swapped while the run lasts. Its own
launcher is never called: on several devices that starts new processes, which would lack the swap.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch.distributed as dist
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from optim_factory.config import TrainHyperParams
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.ignoring import ignoring
from optim_factory.config.merging import ROOT
from optim_factory.config.sources import read_source
from optim_factory.errors import ConfigError
from optim_factory.integrations.adapting import over_framework, replaced, split_overrides
from optim_factory.loading import load_config
from optim_factory.optimizer.torch_schedulers import innermost

_TRAINERS = {
    "sft": "CustomSeq2SeqTrainer",
    "pt": "CustomTrainer",
    "rm": "PairwiseTrainer",
    "dpo": "CustomDPOTrainer",
    "kto": "CustomKTOTrainer",
}
_OTHER_ENGINES = {
    "use_mca": "Megatron builds its own optimizer",
    "use_kt": "KTransformers brings its own Trainer",
    "use_hyper_parallel": "HyperParallel brings its own trainer",
    "use_ray": "Ray's workers would train with LLaMA-Factory's optimizer",
    "use_v1": "LLaMA-Factory's v1 engine does not use the Trainer",
}
_USE_THEIRS = "or train with llamafactory-cli and its optimizer"


@dataclass(frozen=True)
class Job:
    """A run: LLaMA-Factory's arguments, and the config of its optimizer and schedule."""

    arguments: dict[str, Any]
    config: TrainHyperParams

    @property
    def stage(self) -> str:
        return str(self.arguments.get("stage", "sft"))


def load_job(
    file: str, *ours: str, overrides: Sequence[str] = (), ignore: Sequence[str] = ()
) -> Job:
    """Reads LLaMA-Factory's file with our files on top. This imports none of LLaMA-Factory.

    Overrides under `optimizer.` and `scheduler.` are ours, and all others LLaMA-Factory's.
    `ignore` is as for `load_config`.
    """
    with ignoring(ignore):
        return _load_job(file, ours, overrides)


def _load_job(file: str, ours: Sequence[str], overrides: Sequence[str]) -> Job:
    our_overrides, their_overrides = split_overrides(overrides)
    arguments, changed = _read_arguments(file, their_overrides)
    _refuse_other_engines(arguments, file)
    # The dialect tells LLaMA-Factory's schedules from transformers' by this key.
    implied = {} if "finetuning_type" in arguments else {"finetuning_type": "lora"}
    theirs = load_config(file, *filter(None, [implied | changed]), dialect="hf")
    job = Job(arguments, over_framework(theirs, *ours, overrides=our_overrides))
    if job.stage not in _TRAINERS:
        problem = "its loop is not the Trainer's" if job.stage == "ppo" else "no such stage"
        fix = f"Use one of {', '.join(_TRAINERS)}, {_USE_THEIRS}."
        raise ConfigError(problem, fix=fix, key="stage", value=job.stage, source=file)
    return job


def train(job: Job) -> None:
    """Runs the job in this process, which may be one rank of several."""
    tuner = importlib.import_module("llamafactory.train.tuner")
    with _configured_trainer(job) as guard, _complete_fsdp2_resume():
        tuner.run_exp(args=dict(job.arguments), callbacks=[guard])


def torchrun_options() -> list[str] | None:
    """How llamafactory-cli would start torchrun here, or None to train in this process."""
    if "LOCAL_RANK" in os.environ:
        return None
    misc = importlib.import_module("llamafactory.extras.misc")
    devices, variable = misc.get_device_count(), os.environ.get
    if devices < 2 and not _is_set("FORCE_TORCHRUN"):
        return None
    nodes, address = variable("NNODES", "1"), variable("MASTER_ADDR", "127.0.0.1")
    port = variable("MASTER_PORT") or misc.find_available_port()
    options: dict[str, object] = {"nproc-per-node": variable("NPROC_PER_NODE", max(devices, 1))}
    if rendezvous := variable("RDZV_ID"):
        if (fewest := variable("MIN_NNODES")) and (most := variable("MAX_NNODES")):
            nodes = f"{fewest}:{most}"
        options |= {
            "rdzv-id": rendezvous,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"{address}:{port}",
            "max-restarts": variable("MAX_RESTARTS", "0"),
        }
    else:
        rank = variable("NODE_RANK", "0")
        options |= {"node-rank": rank, "master-addr": address, "master-port": port}
    return [f"--{name}={value}" for name, value in (options | {"nnodes": nodes}).items()]


def rank_variables() -> dict[str, str]:
    """The memory settings that llamafactory-cli gives the ranks that it starts."""
    if not _is_set("OPTIM_TORCH", "1"):
        return {}
    return {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCH_NCCL_AVOID_RECORD_STREAMS": "1",
    }


def _is_set(variable: str, default: str = "0") -> bool:
    return os.environ.get(variable, default).lower() in ("1", "true", "y")


def _read_arguments(file: str, overrides: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """All arguments as LLaMA-Factory's own reader gives them, and the overrides alone."""
    if read_source(file).data.keys() & {ROOT, *SECTIONS, *(f"{kind}_type" for kind in SECTIONS)}:
        fix = "Name LLaMA-Factory's file first, and optim-factory's config after it."
        raise ConfigError("has settings in our format", fix=fix, source=file)
    try:
        changed = OmegaConf.from_dotlist(overrides)
        nodes = OmegaConf.merge(OmegaConf.load(file), changed), changed
    except (OmegaConfBaseException, YAMLError, TypeError, ValueError) as error:
        problem = f"cannot be read with the overrides {overrides}: {error}"
        raise ConfigError(problem, source=file) from None
    merged, alone = (cast(dict[str, Any], OmegaConf.to_container(node)) for node in nodes)
    return merged, alone


def _refuse_other_engines(arguments: Mapping[str, Any], file: str) -> None:
    for key, problem in _OTHER_ENGINES.items():
        if _is_set(variable := key.upper()):
            fix, value = f"Unset it, {_USE_THEIRS}.", os.environ[variable]
            raise ConfigError(problem, fix=fix, key=variable, value=value, source="environment")
        if value := arguments.get(key, ""):
            fix = f"Remove it, {_USE_THEIRS}."
            raise ConfigError(problem, fix=fix, key=key, value=value, source=file)


def _complete_fsdp2_resume() -> contextlib.AbstractContextManager[None]:
    """Replaces the Trainer's load of a sharded optimizer while the run lasts.

    Accelerate 1.11, the newest that LLaMA-Factory allows, saves the state by the parameters' names
    and asks for it by their positions.
    """
    module: Any = importlib.import_module("transformers.trainer")
    load = functools.partial(_load_fsdp_optimizer, module.load_fsdp_optimizer)
    return replaced(module, "load_fsdp_optimizer", load)


def _load_fsdp_optimizer(
    stock: Callable[..., None],
    plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: Any,
    folder: str,
    **kwargs: Any,
) -> None:
    shards = os.path.join(folder, "optimizer_0")
    if getattr(plugin, "fsdp_version", 1) == 2 and os.path.isdir(shards):
        from optim_factory.integrations.dcp import load_optimizer  # Slow to import.

        load_optimizer(model, innermost(optimizer), shards)
    else:
        stock(plugin, accelerator, optimizer, model, folder, **kwargs)


@contextlib.contextmanager
def _configured_trainer(job: Job) -> Iterator[object]:
    """Swaps the stage's trainer. Yields a callback that stops a run which got another one."""
    from transformers import TrainerCallback

    from optim_factory.integrations.transformers import ConfiguredTrainer

    name, package = _TRAINERS[job.stage], f"llamafactory.train.{job.stage}"
    unknown = ConfigError(
        f"this LLaMA-Factory does not train through {package}.trainer.{name}",
        fix=f"Install llamafactory 0.9.5, {_USE_THEIRS}.",
        key="stage",
        value=job.stage,
    )
    modules = [importlib.import_module(f"{package}.{part}") for part in ("trainer", "workflow")]
    stock: Any = getattr(modules[0], name, None)
    if stock is None:
        raise unknown
    was_built = False
    gloo_groups: list[object] = []

    class Trainer(ConfiguredTrainer, stock):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            nonlocal was_built
            with warnings.catch_warnings():  # DPO and KTO would turn off all warnings, ours too.
                super().__init__(*args, optim_config=job.config, **kwargs)
            was_built = True

    class Guard(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if not was_built:
                raise unknown
            if dist.is_initialized() and "gloo" in dist.get_backend():
                gloo_groups.append(dist.group.WORLD)

    holders = [module for module in modules if getattr(module, name, None) is stock]
    try:
        with contextlib.ExitStack() as swaps:
            for module in holders:
                swaps.enter_context(replaced(module, name, Trainer))
            yield Guard()
    finally:
        if gloo_groups:
            # Freeing a group joins gloo's threads while holding the GIL, which they need to drop
            # the last collective's tensors. LLaMA-Factory would free it at once, and could hang.
            time.sleep(1)
            gloo_groups.clear()
