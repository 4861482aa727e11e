"""Knows the files of frameworks that have no dialect, so that none is read as another's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from optim_factory.config.tree import Document, children, lookup
from optim_factory.errors import ConfigError


def _has(data: dict[str, Any], section: str, key: str) -> bool:
    return key in children(data.get(section))


_MARKS: dict[str, Callable[[dict[str, Any]], object]] = {
    "axolotl": lambda data: (
        "base_model" in data and data.keys() & {"datasets", "pretraining_dataset", "sequence_len"}
    ),
    "torchtune": lambda data: any(_has(data, name, "_component_") for name in data),
    "LitGPT": lambda data: "out_dir" in data and _has(data, "train", "lr_warmup_steps"),
    "LightningCLI": lambda data: "trainer" in data and _has(data, "optimizer", "class_path"),
    "verl": lambda data: (
        "actor_rollout_ref" in data
        or any(
            str(lookup(data, (*path, "_target_"))).startswith("verl.") for path in ((), ("optim",))
        )
    ),
    "torchtitan": lambda data: _has(data, "job", "dump_folder"),
    "MMEngine": lambda data: data.keys() & {"optim_wrapper", "param_scheduler"},
    "NeMo": lambda data: "exp_manager" in data and _has(data, "model", "optim"),
}


def refuse(document: Document) -> None:
    """They share keys such as `learning_rate` with our dialects, but not the defaults."""
    if "hyperparams" in document.data or document.classes:
        return
    if name := next((name for name, marks in _MARKS.items() if marks(document.data)), None):
        raise ConfigError(
            f"is a config of {name}, whose format optim-factory does not read",
            fix="Write its optimizer and schedule in our format, in a file of their own or under "
            "`hyperparams:` in this one. If it is another framework's, pass that `dialect`.",
            source=document.origins[()].place,
        )
