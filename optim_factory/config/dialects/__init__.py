"""Other frameworks' settings: telling whose they are, and translating them into ours."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

from optim_factory.config.dialects.archai import Archai
from optim_factory.config.dialects.base import Dialect, how_to_register
from optim_factory.config.dialects.hf import HuggingFace
from optim_factory.config.dialects.mindspeed import MindSpeed
from optim_factory.config.dialects.mindspeed_mm import MindSpeedMM
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.interpolation import resolve
from optim_factory.config.provenance import blame_origins, place_of, warn
from optim_factory.config.tree import Deferred, Document
from optim_factory.config.values import build, coerce, field_types, is_none, join, under
from optim_factory.errors import ConfigError, folded, listed

DIALECTS: dict[str, type[Dialect]] = {
    "mindspeed_mm": MindSpeedMM,
    "mindspeed": MindSpeed,
    "archai": Archai,
    "hf": HuggingFace,
}

# Spellings that are too far from a dialect's own to be typos, but are surely meant to be read.
_RATE_KEYS = frozenset(
    {"lr", "learning_rate", "min_lr", "lr_min", "betas", "adam_eps", "adam_epsilon", "optimizer"}
    | {"clip_grad", "max_grad_norm", "lr_scheduler", "lr_scheduler_type", "warmup_ratio"}
    | {"warmup_steps", "num_warmup_steps", "lr_warmup_steps", "num_training_steps"}
)


def known_keys() -> set[str]:
    """The keys that any dialect knows."""
    return {key for dialect in DIALECTS.values() for key in _keys(dialect)}


def foreign_keys(document: Document) -> set[str]:
    """The keys in `document` that another framework uses and we do not."""
    keys = document.data.keys() & known_keys()
    for dialect in DIALECTS.values():
        section = document.data.get(dialect.section) if dialect.section else None
        if isinstance(section, Deferred) or _holds_keys_of(section, dialect):
            keys.add(dialect.section)
    if document.from_command_line:
        return keys
    return keys - _our_keys() - {"lr"}  # That is as likely a slip for learning_rate.


def reading(keys: Iterable[str]) -> list[str]:
    """The dialects that know all of these keys, quoted for a message."""
    return [repr(name) for name, dialect in DIALECTS.items() if _keys(dialect).issuperset(keys)]


def detect(document: Document) -> str | None:
    """The dialect of a document, or None where nothing in it is foreign."""
    if not (foreign := foreign_keys(document)):
        return None
    for name, dialect in DIALECTS.items():
        if dialect.section in foreign:
            return name
    present = document.data.keys() & known_keys()
    known = {name: present & _keys(dialect) for name, dialect in DIALECTS.items()}
    # A framework drops out when another explains all that it does, and more.
    evidence = {
        name: keys
        for name, keys in known.items()
        if keys & foreign and not any(keys & foreign < other & foreign for other in known.values())
    }
    evidence = {n: k for n, k in evidence.items() if not any(k < o for o in evidence.values())}
    if document.from_command_line and "mindspeed" in evidence and "learning_rate" not in present:
        return "mindspeed"
    if len(evidence) == 1:
        return next(iter(evidence))
    reasons = " or ".join(f"{name} ({listed(sorted(keys), 3)})" for name, keys in evidence.items())
    raise ConfigError(
        f"cannot tell whose settings these are: {reasons}",
        fix=f"Pass dialect={' or '.join(map(repr, evidence))} to load_config.",
        source=document.origins[()].place,
    )


def translate(document: Document, name: str) -> dict[str, Any]:
    """A document in the named dialect as plain data in our own format."""
    dialect = DIALECTS[name]
    heading = (dialect.section,) if dialect.section and dialect.section in document.data else ()
    with blame_origins(document.origins):
        data = document.data[dialect.section] if heading else document.data
        if not isinstance(data, dict):
            data = resolve(document.data, heading)
            document = Document(document.data | {dialect.section: data}, document.origins)
        wanted = [*field_types(dialect), *dialect.lacking]
        with under("".join(heading)):
            data = coerce(data, dict)
        values = {key: resolve(document.data, (*heading, key)) for key in wanted if key in data}
        with under("".join(heading)):
            for key in dialect.lacking:
                _refuse_unless_harmless(key, values.pop(key, None), dialect.lacking[key])
            translation = build(dialect, values).translate()
    hints = {
        join("".join(heading), key): _near_miss(key, dialect) or _only_ours(key)
        for key in data
        if key not in _keys(dialect)
    }
    for key in document.data if heading else ():
        hints[key] = f"Put it under {dialect.section}." if key in wanted else _only_ours(key)
    for path, hint in hints.items():
        if hint:
            warn(f"{place_of(path, document.origins)}: {path} is not read by {name}. {hint}")
    return translation


def _keys(dialect: type[Dialect]) -> set[str]:
    return {*field_types(dialect), *dialect.lacking, *dialect.companions}


def _our_keys() -> set[str]:
    return set(field_types(TrainHyperParams)).union(
        *(part.known_keys() for part in SECTIONS.values())
    )


def _holds_keys_of(section: object, dialect: type[Dialect]) -> bool:
    return isinstance(section, dict) and bool((section.keys() & _keys(dialect)) - _our_keys())


def _refuse_unless_harmless(key: str, value: Any, harmless: tuple[Any, ...]) -> None:
    with under(key):
        if is_none(value) or any(coerce(value, type(option)) == option for option in harmless):
            return
    problem = "changes the optimizer or the schedule in a way that optim-factory lacks"
    fix = f"Remove it to train without it. {how_to_register('optimizer')}"
    raise ConfigError(problem, fix=fix, key=key, value=value)


def _only_ours(key: str) -> str:
    """Where one of our keys belongs. A schedule's plain words, such as `mode`, may be anyone's."""
    paths = [key] if key in field_types(TrainHyperParams) and key not in SECTIONS else []
    for kind, section in SECTIONS.items():
        if key in section.known_keys() and (kind == "optimizer" or "_" in key):
            paths.append(f"{kind}.{key}")
    return f"Set {paths[0]} in a later source or an override." if paths else ""


def _near_miss(key: str, dialect: type[Dialect]) -> str:
    spelled = folded(key).replace("-", "_")
    cutoff = min(0.87, 0.999 - 1 / max(len(spelled), 4))  # One slip, even in a short key.
    names = [*field_types(dialect), *dialect.lacking]
    if near := difflib.get_close_matches(spelled[:100], names, n=1, cutoff=cutoff):
        return f"Did you mean {near[0]!r}?"
    if spelled in _RATE_KEYS:
        return f"Its keys are {', '.join(field_types(dialect))}."
    return ""
