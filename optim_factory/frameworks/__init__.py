"""Other frameworks' settings: telling whose they are, and translating them into ours.

A framework is one file with one table (`base.Dialect`), and one line in `DIALECTS`. wall-x,
whose keys are ours, needs no table.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable

from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.ignoring import refuse
from optim_factory.config.provenance import Reading
from optim_factory.config.sources import read_source
from optim_factory.config.tree import Document, KeyPath, Origin, children, lookup
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, listed, warn
from optim_factory.frameworks import unread
from optim_factory.frameworks.archai import Archai
from optim_factory.frameworks.base import Dialect
from optim_factory.frameworks.deepspeed import DeepSpeed
from optim_factory.frameworks.diffusers import Diffusers
from optim_factory.frameworks.former import former_overrides
from optim_factory.frameworks.hf import HuggingFace
from optim_factory.frameworks.llamafactory_v1 import LlamaFactoryV1
from optim_factory.frameworks.mindspeed import MindSpeed
from optim_factory.frameworks.mindspeed_llm import MindSpeedLLM
from optim_factory.frameworks.mindspeed_mm import MindSpeedMM
from optim_factory.frameworks.mindspeed_mm_examples import DanceGRPO, Finetune, TextToImage
from optim_factory.frameworks.mindspeed_mm_megatron import MindSpeedMMMegatron
from optim_factory.frameworks.source import Source
from optim_factory.frameworks.swift import Swift, SwiftMegatron
from optim_factory.frameworks.vocabulary import is_noise_schedule

DIALECTS: dict[str, type[Dialect]] = {  # The first that claims a source gets it.
    "deepspeed": DeepSpeed,
    "mindspeed_mm_finetune": Finetune,
    "mindspeed_mm_t2i": TextToImage,
    "mindspeed_mm_grpo": DanceGRPO,
    "diffusers": Diffusers,
    "llamafactory_v1": LlamaFactoryV1,
    "mindspeed_mm_megatron": MindSpeedMMMegatron,
    "swift_megatron": SwiftMegatron,
    "swift": Swift,
    "mindspeed_llm": MindSpeedLLM,
    "mindspeed_mm": MindSpeedMM,
    "mindspeed": MindSpeed,
    "archai": Archai,
    "hf": HuggingFace,
}
NAMES = ("auto", "native", "wall_x", *DIALECTS)
# A source that none claims goes by its keys to one of these. The others share their keys.
_KEYS = {
    name: {*field_types(dialect), *dialect.lacking, *dialect.companions}
    for name in ("mindspeed_mm", "mindspeed", "archai", "hf")
    if (dialect := DIALECTS[name])
}
# Any program may have these flags, so they do not show that it is built on a framework.
_ANYONES_FLAG = re.compile(
    r"(min_)?lr|learning_rate|weight_decay|optim(izer)?|momentum|adam_\w+|ema_decay|clip_grad"
    r"|max_grad_norm|warmup_(steps|ratio)|max_steps|num_train_epochs|gradient_accumulation_steps"
    r"|seed|bf16|fp16|deepspeed"
)
# Hydra's own, and the copy of the file in a config that wall-x has saved.
_NOT_SETTINGS = ("defaults", "hydra", "_raw_yaml")
_OWN_LOOP = "If the program has a loop of its own, write its settings in our format."


def known_keys() -> set[str]:
    """The keys that tell a dialect."""
    return set().union(*_KEYS.values())


def foreign_keys(document: Document) -> set[str]:
    """The keys in `document` that another framework uses and we do not."""
    if _claimant(document):
        return (document.data.keys() & known_keys()) | (document.data.keys() - _our_keys())
    return _telling_keys(document)


def _telling_keys(document: Document) -> set[str]:
    keys = document.data.keys() & known_keys()
    if document.from_command_line:
        return keys
    return keys - _our_keys() - {"lr"}  # That is as likely a slip for learning_rate.


def is_claimed(document: Document) -> bool:
    """Whether a document is another framework's even if it has sections named like ours."""
    return DeepSpeed.claims(Source(document))


def reading(keys: Iterable[str]) -> list[str]:
    """The dialects that know all of these keys and have a use for one, quoted for a message."""
    keys = set(keys)
    return [repr(n) for n, known in _KEYS.items() if keys <= known and keys & _settings(n)]


def detect(document: Document) -> str | None:
    """The dialect of a document, or None where nothing in it is foreign."""
    if claimant := _claimant(document):
        return claimant
    name = _by_keys(document)
    if name and document.program and document.from_command_line and _is_anyones(document):
        warn(
            f"{document.origins[()].place}: nothing shows that its program is built on {name}, "
            f"whose defaults stand in. If it is, pass dialect={name!r}. {_OWN_LOOP}"
        )
    return name


def _is_anyones(document: Document) -> bool:
    is_megatrons = re.match("(pre|post)train", document.program[-1])
    flags = document.data.keys() & known_keys()
    return not is_megatrons and all(map(_ANYONES_FLAG.fullmatch, flags))


def _by_keys(document: Document) -> str | None:
    if not (foreign := _telling_keys(document)):
        return None
    present = document.data.keys() & known_keys()
    evidence = {name: present & keys for name, keys in _KEYS.items() if keys & foreign}
    # A framework drops out when another explains all that it does, and more.
    for telling in (foreign, present):
        others = [keys & telling for keys in evidence.values()]
        evidence = {n: k for n, k in evidence.items() if not any(k & telling < o for o in others)}
    if document.from_command_line and "mindspeed" in evidence and "learning_rate" not in present:
        return "mindspeed"
    # So does one that explains only a batch size or the like, beside one that explains settings.
    useful = {name: keys for name, keys in evidence.items() if keys & _settings(name)}
    evidence = {name: k for name, k in useful.items() if k & foreign & _settings(name)} or (
        useful or evidence
    )
    if len(evidence) == 1:
        return next(iter(evidence))
    place = document.origins[()].place
    if not useful:
        fix = "Pass the file that sets the learning rate."
        raise ConfigError("has no optimizer settings that we know", fix=fix, source=place)
    reasons = " or ".join(f"{name} ({listed(sorted(keys), 3)})" for name, keys in evidence.items())
    fix = f"Pass dialect={' or '.join(map(repr, evidence))} to load_config."
    raise ConfigError(
        f"cannot tell whose settings these are: {reasons}",
        fix=f"{fix} {_OWN_LOOP}" if document.program else fix,
        source=place,
    )


def read(document: Document, name: str) -> Document:
    """A document in the named dialect, in our own format. Its origins hold the `Reading`."""
    claimant = _claimant(document)
    if claimant and name in DIALECTS[claimant].variant_of:
        name = claimant
    dialect = DIALECTS[name]
    table = dialect.of(source := Source(document, dashes=dialect.dashes))
    with table.blamed():
        data = table.translate()
    # A command that names its framework may well leave everything to the defaults.
    is_named = dialect.claims(Source(dataclasses.replace(document, data={})))
    passed_over = _report(table, name, claimant, is_named)
    sources = [source, *source.linked]
    formerly = dialect.formerly or (name if source.linked else "")
    result = Reading(
        place := f"{source.place} (read as {name})",
        passed_over,
        read=tuple(e for each in sources for at, e in each.read.items() if at not in each.ignored),
        defaulted=tuple(entry for each in sources for entry in each.defaulted.values()),
        theirs={ours: entry for each in sources for ours, entry in each.theirs.items()},
        shares=table.shares_of_default_horizon(),
        former=former_overrides(document, DIALECTS[formerly], data) if formerly else (),
    )
    translation = read_source(data)
    origins = dict.fromkeys(translation.origins, Origin(place, reading=result))
    return Document(translation.data, origins)


def surveyed(document: Document, root: str) -> Document:
    """Judges the settings that stand beside our section `root`, and notes all that does."""
    if document.data.keys() == {root}:
        return document
    source = Source(document)
    source.read[root,] = source.entry((root,))
    paths = unread.passed_over(source)
    if not unread.is_opaque(document.data[root]):
        stray = [(kind,) for kind in SECTIONS if (kind,) in paths and _is_stray(source, kind, root)]
        for (kind,) in stray:
            problem, fix = f"is outside {root}, so it is not read", f"Move it to {root}.{kind}."
            place = source.entry((kind,)).place
            refuse(kind, ConfigError(problem, fix=fix, key=kind, source=place))
        suspects = [path for path in paths if path[0] not in _NOT_SETTINGS]
        unread.judge(source, suspects, f"is outside {root}, so it is not read")
    for message in source.warnings:
        warn(message)
    origin = document.origins[()]._replace(reading=Reading(source.place, _labels(source, paths)))
    return dataclasses.replace(document, origins=document.origins | {(): origin, (root,): origin})


def _is_stray(source: Source, kind: str, root: str) -> bool:
    """A `scheduler` may be a diffusion model's or a cluster's, so it has to show that it is not."""
    section = source.data[kind]
    if unread.is_off(section) or repr(section) == repr(lookup(source.data, (root, kind))):
        return False
    if kind == "optimizer":
        return True
    has_our_keys = children(section).keys() & SECTIONS[kind].known_keys()
    return bool(has_our_keys) and not is_noise_schedule(section)


def _report(table: Dialect, name: str, claimant: str | None, is_named: bool) -> tuple[str, ...]:
    """Warns of all that is amiss, and returns the keys that were passed over."""
    source, verdict = table.source, f"is not read by {name}"
    labels: tuple[str, ...] = ()
    for each in (source, *source.linked):
        paths = unread.passed_over(each)
        unread.judge(each, paths, verdict, type(table) if each is source else None)
        labels += _labels(each, [*dict.fromkeys(each.ignored), *paths])
    messages = [message for each in (source, *source.linked) for message in each.warnings]
    if claimant not in (None, name):
        messages.append(f"{source.place} looks like {claimant}'s, which has other defaults.")
    others = [path for key, path in table.paths.items() if key not in table.settings()]
    if source.data and not (messages or source.read.keys() - others or source.linked or is_named):
        messages.append(
            f"{source.place}: {name} finds none of its settings here, so all are its defaults. "
            "Pass the source that sets the learning rate."
        )
    for message in messages:
        warn(message)
    return labels


def _labels(source: Source, paths: list[KeyPath]) -> tuple[str, ...]:
    return tuple(source.entry(path).label for path in paths)


def _claimant(document: Document) -> str | None:
    source = Source(document)
    return next((name for name, dialect in DIALECTS.items() if dialect.claims(source)), None)


def _settings(name: str) -> set[str]:
    return DIALECTS[name].settings()


def _our_keys() -> set[str]:
    return set(field_types(TrainHyperParams)).union(
        *(part.known_keys() for part in SECTIONS.values())
    )
