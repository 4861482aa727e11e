"""Reads DeepSpeed's own settings, and refuses those that a config cannot run under."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from optim_factory.errors import ConfigError

Settings = dict[str, Any]

SOURCE = "DeepSpeed's config"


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
    zero = settings.get("zero_optimization") or {}
    needs_its_adam = {
        "offload_optimizer.device": _get(zero, "offload_optimizer.device") == "nvme",
        "offload_param.device": _get(zero, "offload_param.device") == "nvme",
        "offload_optimizer.ratio": _get(zero, "offload_optimizer.ratio") not in (None, 1),
        "offload_optimizer.super_offload": _get(zero, "offload_optimizer.super_offload"),
        "zenflow": _get(zero, "zenflow") is not None,
    }
    for key in filter(needs_its_adam.get, needs_its_adam):
        problem = "works only with DeepSpeed's own Adam"
        yield f"zero_optimization.{key}", problem, "Offload wholly, and to the CPU."
    if _get(settings, "checkpoint.load_universal"):
        problem = "a universal checkpoint drops the groups' settings, and all state but Adam's"
        yield "checkpoint.load_universal", problem, "Resume on as many ranks as saved."
    if is_on(settings, "fp16") and not zero_stage(settings):
        problem = (
            "without ZeRO, DeepSpeed divides the gradients by a loss scale that it never applied"
        )
        yield "fp16.enabled", problem, "Use ZeRO 1, or bf16."
    is_bfloat16 = str(_get(settings, "torch_autocast.dtype")).endswith(("bf16", "bfloat16"))
    if is_on(settings, "torch_autocast") and zero_stage(settings) and not is_bfloat16:
        problem = "under ZeRO, DeepSpeed clips float16 autocast's gradients before it unscales them"
        yield "torch_autocast.dtype", problem, "Set it to bfloat16, or use the fp16 section."


def _get(settings: Any, path: str) -> Any:
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def is_on(settings: Settings, section: str) -> bool:
    return _get(settings, f"{section}.enabled") in (True, "true")


def zero_stage(settings: Settings) -> int:
    return int(_get(settings, "zero_optimization.stage") or 0)
