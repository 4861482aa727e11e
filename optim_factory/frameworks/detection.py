"""Tells which framework a source belongs to."""

from __future__ import annotations

import re
from collections.abc import Callable, Set
from typing import Any

from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.merging import ROOT, lone_section
from optim_factory.config.tree import Deferred, Document, Interpolation, children
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, listed, warn
from optim_factory.frameworks.base import Dialect
from optim_factory.frameworks.dialects import (
    archai,
    deepspeed,
    diffusers,
    hf,
    mindspeed,
    mindspeed_llm,
    mindspeed_mm,
    swift,
)
from optim_factory.frameworks.source import Source

DIALECTS: dict[str, type[Dialect]] = {  # The first that claims a source gets it.
    "deepspeed": deepspeed.DeepSpeed,
    "mindspeed_mm_finetune": mindspeed_mm.Finetune,
    "mindspeed_mm_t2i": mindspeed_mm.TextToImage,
    "mindspeed_mm_grpo": mindspeed_mm.DanceGRPO,
    "diffusers": diffusers.Diffusers,
    "llamafactory_v1": hf.LlamaFactoryV1,
    "mindspeed_mm_megatron": mindspeed_mm.MindSpeedMMMegatron,
    "swift_megatron": swift.SwiftMegatron,
    "swift": swift.Swift,
    "mindspeed_llm": mindspeed_llm.MindSpeedLLM,
    "mindspeed_mm": mindspeed_mm.MindSpeedMM,
    "mindspeed": mindspeed.MindSpeed,
    "archai": archai.Archai,
    "hf": hf.HuggingFace,
}
# A source that no dialect claims goes to one of these, by its keys. The rest reuse these keys.
_BY_KEYS = "mindspeed_mm", "mindspeed", "archai", "hf"
_KEYS = {name: {*DIALECTS[name].specs, *DIALECTS[name].companions} for name in _BY_KEYS}
_ALL_KEYS = set[str]().union(*_KEYS.values())
# Any program may have these flags, so they do not show that it is built on a framework.
_GENERIC_FLAG = re.compile(
    r"(min_)?lr|learning_rate|weight_decay|optim(izer)?|momentum|adam_\w+|ema_decay|clip_grad"
    r"|max_grad_norm|warmup_(steps|ratio)|max_steps|num_train_epochs|gradient_accumulation_steps"
    r"|seed|bf16|fp16|deepspeed"
)
_OWN_LOOP = "If the program has a loop of its own, write its settings in our format."
# These frameworks share keys such as `learning_rate` with our dialects, but not the defaults.
_UNSUPPORTED: dict[str, Callable[[dict[str, Any]], object]] = {
    "axolotl": lambda data: (
        "base_model" in data and data.keys() & {"datasets", "pretraining_dataset", "sequence_len"}
    ),
    "torchtune": lambda data: any(_has(data, name, "_component_") for name in data),
    "LitGPT": lambda data: "out_dir" in data and _has(data, "train", "lr_warmup_steps"),
    "LightningCLI": lambda data: "trainer" in data and _has(data, "optimizer", "class_path"),
    "verl": lambda data: "actor_rollout_ref" in data or _targets_verl(data, data.get("optim")),
    "torchtitan": lambda data: _has(data, "job", "dump_folder"),
    "MMEngine": lambda data: data.keys() & {"optim_wrapper", "param_scheduler"},
    "NeMo": lambda data: "exp_manager" in data and _has(data, "model", "optim"),
}


def refuse_unsupported(document: Document) -> None:
    """Raises for the config of a framework that has no dialect, lest it be read as another's."""
    if ROOT in document.data or document.classes:
        return
    if name := next((name for name, marks in _UNSUPPORTED.items() if marks(document.data)), None):
        raise ConfigError(
            f"is a config of {name}, whose format optim-factory does not read",
            fix="Write its optimizer and schedule in our format, in a file of their own or under "
            f"`{ROOT}:` in this one. If it is another framework's, pass that `dialect`.",
            source=document.place,
        )


def is_ours(document: Document) -> bool:
    """Whether a source has the sections of our own format, whatever else it holds."""
    data = document.data
    if ROOT in data:
        return True
    forms = dict if document.from_command_line else dict | Interpolation | Deferred
    has_section = any(isinstance(data.get(kind), forms) for kind in SECTIONS)
    is_lone = lone_section(document) and not document.from_command_line
    return bool(has_section or is_lone) and not _is_deepspeed(document)


def is_our_section(document: Document, kind: str) -> bool:
    """Whether flat keys are more likely our section `kind` than another framework's file."""
    keys = document.data.keys()
    if is_ours(document) or _is_deepspeed(document) or keys <= field_types(TrainHyperParams).keys():
        return False
    foreign = _foreign_keys(document)
    if claimant(document):
        foreign = (keys & _ALL_KEYS) | (keys - _our_keys())
    return len((keys & SECTIONS[kind].known_keys()) - _ALL_KEYS) >= len(foreign)


def dialect_hint(keys: Set[str]) -> str:
    """A sentence that names the dialects which would read these keys, or ""."""
    names = [n for n, known in _KEYS.items() if keys <= known and keys & DIALECTS[n].settings()]
    return f" For another framework's keys, pass {_choice(names)}." if names else ""


def claimant(document: Document) -> str | None:
    """The dialect whose unmistakable marks a source has, if any."""
    source = Source(document)
    return next((name for name, dialect in DIALECTS.items() if dialect.claims(source)), None)


def detect(document: Document) -> str | None:
    """The dialect of a source, or None where it has no key of another framework."""
    if (name := claimant(document)) or not (foreign := _foreign_keys(document)):
        return name
    name, keys = _by_keys(document, foreign), document.data.keys() & _ALL_KEYS
    if document.program and document.from_command_line:
        is_megatron = re.match("(pre|post)train", document.program[-1])
        if not is_megatron and all(map(_GENERIC_FLAG.fullmatch, keys)):
            warn(
                f"{document.place}: nothing shows that its program is built on {name}, "
                f"whose defaults stand in. If it is, pass dialect={name!r}. {_OWN_LOOP}"
            )
    return name


def _by_keys(document: Document, foreign: set[str]) -> str:
    present = document.data.keys() & _ALL_KEYS
    evidence = {name: present & keys for name, keys in _KEYS.items() if keys & foreign}
    # A framework drops out when another one explains all the keys that it does, and more.
    for telling in (foreign, present):
        others = [keys & telling for keys in evidence.values()]
        evidence = {n: k for n, k in evidence.items() if not any(k & telling < o for o in others)}
    if document.from_command_line and "mindspeed" in evidence and "learning_rate" not in present:
        return "mindspeed"
    # An optimizer's setting is better evidence than a batch size or a seed.
    useful = {name: keys for name, keys in evidence.items() if keys & DIALECTS[name].settings()}
    best = {name: k for name, k in useful.items() if k & foreign & DIALECTS[name].settings()}
    evidence = best or useful or evidence
    if len(evidence) == 1:
        return next(iter(evidence))
    if not useful:
        fix = "Pass the file that sets the learning rate."
        raise ConfigError("has no optimizer settings that we know", fix=fix, source=document.place)
    reasons = " or ".join(f"{name} ({listed(sorted(keys), 3)})" for name, keys in evidence.items())
    fix = f"Pass {_choice(list(evidence))} to load_config."
    raise ConfigError(
        f"cannot tell whose settings these are: {reasons}",
        fix=f"{fix} {_OWN_LOOP}" if document.program else fix,
        source=document.place,
    )


def _foreign_keys(document: Document) -> set[str]:
    """The keys of a source that another framework uses and we do not."""
    keys = document.data.keys() & _ALL_KEYS
    if document.from_command_line:
        return keys
    return keys - _our_keys() - {"lr"}  # `lr` is just as likely a slip for our `learning_rate`.


def _our_keys() -> set[str]:
    sections = (section.known_keys() for section in SECTIONS.values())
    return set(field_types(TrainHyperParams)).union(*sections)


def _is_deepspeed(document: Document) -> bool:
    """DeepSpeed's file has an `optimizer` and a `scheduler` section, as ours does."""
    return deepspeed.DeepSpeed.claims(Source(document))


def _has(data: dict[str, Any], section: str, key: str) -> bool:
    return key in children(data.get(section))


def _targets_verl(*sections: Any) -> bool:
    return any(str(children(each).get("_target_")).startswith("verl.") for each in sections)


def _choice(names: list[str]) -> str:
    return f"dialect={' or '.join(map(repr, names))}"
