"""Reads DeepSpeed's own settings, and refuses those that a config cannot run under."""

from __future__ import annotations

import base64
import copy
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_factory.errors import ConfigError

Settings = dict[str, Any]

SOURCE = "DeepSpeed's config"


def read_settings(config: Settings | str | os.PathLike[str]) -> Settings:
    """A copy of what DeepSpeed takes as `config`: a dict, or Hjson in a file or in base64."""
    if isinstance(config, dict):
        return copy.deepcopy(config)
    hjson, utils = map(importlib.import_module, ("hjson", "deepspeed.runtime.config_utils"))
    if os.path.exists(config):
        text = Path(config).read_bytes()
    else:
        try:
            text = base64.b64decode(str(config), altchars=b"-_", validate=True).decode().encode()
        except ValueError:
            fix = f"A relative path starts from {Path.cwd()}."
            raise ConfigError("no such file", fix=fix, source=str(config)) from None
    try:
        return dict(hjson.loads(text, object_pairs_hook=utils.dict_raise_error_on_duplicate_keys))
    except (TypeError, ValueError) as error:
        fix = "Write DeepSpeed's settings as JSON, which may have comments."
        raise ConfigError(f"cannot be read ({error})", fix=fix, source=str(config)) from None


def check_settings(settings: Settings, ours: str) -> None:
    """Refuses settings under which DeepSpeed would not step or resume as the config says.

    `ours` is the name of the argument that holds the config.
    """
    for key in ("optimizer", "scheduler"):
        if key in settings:
            fix = f"Remove that section from {SOURCE}."
            raise ConfigError(f"{ours} sets the {key} too", fix=fix, key=key, source=SOURCE)
    for key, problem, fix in _unsupported(settings):
        raise ConfigError(problem, fix=fix, key=key, source=SOURCE)


def _unsupported(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """The key, the problem and the fix of each unsupported setting."""
    zero, stage = settings.get("zero_optimization"), zero_stage(settings)
    needs_its_adam = {
        "offload_optimizer.device": value_at(zero, "offload_optimizer.device") == "nvme",
        "offload_param.device": value_at(zero, "offload_param.device") == "nvme",
        "offload_optimizer.ratio": value_at(zero, "offload_optimizer.ratio") not in (None, 1),
        "offload_optimizer.super_offload": is_on(zero, "offload_optimizer.super_offload"),
        "zenflow": value_at(zero, "zenflow") is not None,
        "reflow": value_at(zero, "reflow") is not None,
    }
    its_adam = "works only with DeepSpeed's own Adam"
    for key in filter(needs_its_adam.get, needs_its_adam):
        yield f"zero_optimization.{key}", its_adam, "Offload wholly, and to the CPU."
    if is_on(settings, "compile.deepcompile") and is_on(settings, "compile.offload_opt_states"):
        yield "compile.offload_opt_states", its_adam, "Use zero_optimization.offload_optimizer."
    if is_on(settings, "fp16.enabled") and is_on(settings, "fp16.fp16_master_weights_and_grads"):
        yield "fp16.fp16_master_weights_and_grads", its_adam, "Remove it."
    bf16 = bf16_section(settings)
    key, states = f"{bf16}.bf16_master_weights_and_grads", f"{bf16}.bf16_optimizer_states"
    is_offloaded = value_at(zero, "offload_optimizer.device") == "cpu" or is_on(zero, "cpu_offload")
    has_bf16_masters = stage and is_on(settings, f"{bf16}.enabled") and is_on(settings, key)
    if has_bf16_masters and (is_offloaded or not is_on(settings, states)):
        yield key, its_adam, f"Remove it, or set {states} too and do not offload the optimizer."
    if is_on(settings, "checkpoint.load_universal"):
        problem = "a universal checkpoint drops the groups' settings, and all state but Adam's"
        yield "checkpoint.load_universal", problem, "Resume on as many ranks as saved."
    if stage and is_on(zero, "elastic_checkpoint"):
        problem = "an elastic checkpoint drops the groups' settings, and cannot be resumed"
        yield "zero_optimization.elastic_checkpoint", problem, "Remove it."
    if is_on(settings, "expert_parallel.enabled"):
        problem = "AutoEP replaces the experts' parameters, and needs groups of its own making"
        yield "expert_parallel.enabled", problem, "Shard the experts as DTensors, under FSDP2."
    if is_on(settings, "fp16.enabled") and not stage:
        problem = (
            "without ZeRO, DeepSpeed divides the gradients by a loss scale that it never applied"
        )
        yield "fp16.enabled", problem, "Use ZeRO 1, or bf16."
    is_bfloat16 = str(value_at(settings, "torch_autocast.dtype")).endswith(("bf16", "bfloat16"))
    if is_on(settings, "torch_autocast.enabled") and stage and not is_bfloat16:
        problem = "under ZeRO, DeepSpeed clips float16 autocast's gradients before it unscales them"
        yield "torch_autocast.dtype", problem, "Set it to bfloat16, or use the fp16 section."


def value_at(settings: Any, path: str) -> Any:
    """None where the setting is absent or "auto", which DeepSpeed reads as absent."""
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return None if settings == "auto" else settings


def is_on(settings: Any, path: str) -> bool:
    """Whether a switch is true, in any of the spellings that DeepSpeed takes."""
    return str(value_at(settings, path)).lower() in ("true", "t", "yes", "y", "on", "1", "1.0")


def is_off(settings: Settings, path: str) -> bool:
    return value_at(settings, path) is not None and not is_on(settings, path)


def bf16_section(settings: Settings) -> str:
    """DeepSpeed reads the older name only where the newer is absent."""
    return "bfloat16" if settings.get("bf16") is None else "bf16"


def zero_stage(settings: Settings) -> int:
    """`"zero_optimization": true` is an older spelling of stage 1."""
    zero = settings.get("zero_optimization")
    return int(zero is True or value_at(zero, "stage") or 0)
