"""The checks of a config that need no model, and an account of which keys were read."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable, Iterator

from optim_factory.config import TrainHyperParams, blame
from optim_factory.config.classes import ClassConfig
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.config.normalize import normalize, refuse_idle_keys
from optim_factory.config.provenance import Entry, origins_of, readings_of
from optim_factory.optimizer.foreign.checks import refuse_engine_options
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import GroupRules
from optim_factory.registry import OPTIMIZERS
from optim_factory.schedules import RunSchedule, build_schedule


def rehearse(cfg: TrainHyperParams, total_steps: int = sys.maxsize) -> RunSchedule:
    """Raises and warns as the builders would, and returns what the scheduler would follow.

    A trainer may supply `num_training_steps`, so a config without it passes.
    """
    with blame(cfg):
        normalized, options = normalize(cfg.optimizer), Options.of(cfg.optimizer, cfg.seed)
        if normalized.rule:
            GroupRules(normalized.rule, normalized.rule_config).check(options)
        elif isinstance(cfg.optimizer, ClassConfig):
            refuse_engine_options(cfg.optimizer, options)
        else:
            OPTIMIZERS.builder(cfg.optimizer.optimizer_type)  # Raises if none is registered.
        refuse_idle_keys(normalized)
    return build_schedule(cfg, total_steps)


def account_of(cfg: TrainHyperParams, section: str | None) -> str:
    """YAML comments that say which keys were read, took a default, or were passed over."""
    lines: list[str] = []
    beside: list[str] = []
    for reading in readings_of(cfg):
        if not (reading.read or reading.defaulted):
            beside += reading.passed_over
            continue
        read, defaulted = (map(_shown, entries) for entries in (reading.read, reading.defaulted))
        lines += _comments(reading.place, read, defaulted, reading.passed_over)
    given = [
        ".".join(key)
        for key, origin in origins_of(cfg).items()
        if key and len(key) == 1 + (key[0] in SECTIONS)
        if not (origin.reading or origin.is_default)
    ]
    if given or not lines:
        unset = [] if lines else ["every other key"]
        lines += _comments("In optim-factory's own format", given, unset, beside)
    if section is not None:
        lines.insert(0, f"# load_config(..., section={section!r})")
    return "".join(f"{line}\n" for line in lines)


def _shown(entry: Entry) -> str:
    """Without spaces, so that no line breaks inside it."""
    value = "?" if entry.value is ... else re.sub(r",?\s+", ",", str(entry.value)[:40].strip())
    return f"{entry.label}={value}"


def _comments(title: str, *lists: Iterable[str]) -> Iterator[str]:
    yield f"# {' '.join(title.split())}"
    for name, items in zip(("read", "defaulted", "passed over"), lists, strict=True):
        if text := " ".join(", ".join(items).split()):
            yield from textwrap.wrap(
                text,
                width=100,
                initial_indent=f"#   {name}: ",
                subsequent_indent="#     ",
                break_long_words=False,
                break_on_hyphens=False,
            )
