"""Sources, left to right, then overrides, then one validated `TrainHyperParams`."""

from __future__ import annotations

import functools
import itertools
import typing
from collections.abc import Iterable
from typing import Any

from optim_factory import frameworks as dialects
from optim_factory.config.groups import LRGroupConfig
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.ignoring import ignoring
from optim_factory.config.interpolation import resolve
from optim_factory.config.merging import ROOT as ROOT
from optim_factory.config.merging import (
    apply_override,
    given_later,
    merge,
    own_origins,
    scope_of,
)
from optim_factory.config.provenance import blame_origins, remember
from optim_factory.config.scheduler import SPELLINGS
from optim_factory.config.sources import read_source
from optim_factory.config.subclassing import ensure_dataclass
from optim_factory.config.tree import (
    Deferred,
    Document,
    Interpolation,
    KeyPath,
    Origin,
    Origins,
    children,
    lookup,
    next_layer,
    split_key,
)
from optim_factory.config.values import build, choose, field_types, under, unknown_key
from optim_factory.errors import ConfigError, listed
from optim_factory.frameworks import unsupported, wall_x
from optim_factory.frameworks.scripts.command_line import flag_name
from optim_factory.frameworks.scripts.reading import SAME_AS, settle

_LOOP_KEYS = field_types(TrainHyperParams).keys() - SECTIONS.keys()


def load_config(
    *sources: object,
    overrides: Iterable[str] | None = (),
    dialect: str = "auto",
    ignore: Iterable[str] | None = (),
) -> TrainHyperParams:
    """Merges the sources left to right, applies the overrides and validates the result.

    Args:
        sources: Paths of YAML, JSON or launch scripts, dicts, `DictConfig`s, dataclasses, pydantic
            models, namespaces or argv lists. Where one has a `hyperparams:` section, only that is
            read.
        overrides: `key.path=value` strings that address the result, such as
            `optimizer.learning_rate=3e-4`.
        dialect: `native`, or a framework's name from docs/frameworks.md, such as `hf`. `auto`
            reads our own format unless a source has keys that only another framework uses.
        ignore: Settings to go on without, such as `use_mup`, where they would be an error because
            they cannot be followed or read. Each such error gives the name.

    Raises:
        ConfigError: With the source, the key, the value and the fix.
    """
    with under("dialect"):
        dialect = choose(dialect, dialects.NAMES)
    with ignoring(ignore):
        return _build(_combined([_read(source, dialect) for source in sources], overrides, dialect))


def load_on_top(
    base: TrainHyperParams,
    *sources: object,
    overrides: Iterable[str] = (),
    ignore: Iterable[str] | None = (),
) -> TrainHyperParams:
    """Native sources over a translated config. A key also replaces its other spelling there."""
    with ignoring(ignore):
        documents = [_only_stated(_read(source)) for source in (base, *sources)]
        merged = _combined(documents, overrides, "native")
        _drop_other_spellings(merged, last_of_base=next_layer(documents[0].origins))
        return _build(merged)


def _read(source: object, dialect: str = "auto") -> Document:
    document = read_source(source)
    if dialect == "auto":
        unsupported.refuse(document)
    return wall_x.marked(document, source, dialect)


def _drop_other_spellings(merged: Document, last_of_base: int) -> None:
    keys = children(lookup(merged.data, (ROOT, "scheduler")))
    for pair in (pair for pair in SPELLINGS if keys.keys() >= set(pair)):
        kept = [key for key in pair if merged.origins[ROOT, "scheduler", key].layer <= last_of_base]
        if len(kept) == 1:
            del keys[kept[0]]


def _only_stated(document: Document) -> Document:
    """Without the defaults of the config objects in it, which would hide an earlier source."""
    for path in document.classes:
        keys = children(lookup(document.data, path))
        for key in [key for key in keys if document.origins[(*path, key)].is_default]:
            del keys[key], document.origins[(*path, key)]
    return document


def _combined(documents: list[Document], overrides: Iterable[str] | None, dialect: str) -> Document:
    merged = Document({ROOT: {}}, {(): Origin("load_config")})
    overrides = [overrides] if isinstance(overrides, str) else list(overrides or ())
    for index, document in enumerate(documents):
        if document.program:
            settle(document.data, functools.partial(given_later, documents[index + 1 :], overrides))
    for layer in _layers(documents, dialect):
        merged = merge(merged, layer)
    for override in overrides:
        merged = apply_override(merged, override)
    return merged


def load_for_optimizer(cfg: object) -> TrainHyperParams:
    """Loads anything that `load_config` takes, or the optimizer section alone."""
    return _load_for("optimizer", cfg)


def load_for_scheduler(cfg: object) -> TrainHyperParams:
    """Loads anything that `load_config` takes, or the scheduler section alone."""
    return _load_for("scheduler", cfg)


def _load_for(kind: str, cfg: object) -> TrainHyperParams:
    document = _read(cfg)
    if _lone_section(document) not in (None, kind):
        fix = f"Pass the whole config, or its {kind} section."
        raise ConfigError(f"has no {kind} settings", fix=fix, source=document.origins[()].place)
    if not _is_ours(document) and _reads_as_section(document, kind):
        document = document.nested(kind)
    return _build(merge(Document({ROOT: {}}), _layers([document], "auto")[0]))


def _lone_section(document: Document) -> str | None:
    return next((kind for kind in SECTIONS if f"{kind}_type" in document.data), None)


def _is_ours(document: Document) -> bool:
    """Whether a source is plainly in our own format."""
    data = document.data
    if ROOT in data:
        return True
    if dialects.is_claimed(document):
        return False
    if document.from_command_line and not any(isinstance(data.get(k), dict) for k in SECTIONS):
        return False
    has_section = any(isinstance(data.get(k), dict | Interpolation | Deferred) for k in SECTIONS)
    return has_section or bool(_lone_section(document))


def _reads_as_section(document: Document, kind: str) -> bool:
    """Whether flat keys are more likely one of our sections than another framework's file."""
    keys = document.data.keys()
    if dialects.is_claimed(document) or keys <= field_types(TrainHyperParams).keys():
        return False
    only_ours = (keys & SECTIONS[kind].known_keys()) - dialects.known_keys()
    return len(only_ours) >= len(dialects.foreign_keys(document))


def _layers(documents: list[Document], dialect: str) -> list[Document]:
    """Each source in our format. A run of another framework's files merges before it is read."""
    layers: list[Document] = []
    for ours, group in itertools.groupby(documents, _is_ours):
        run = list(group)
        if not ours and dialect not in ("native", "wall_x"):
            end = len(run)
            while end > 1 and run[end - 1].data.keys() <= _LOOP_KEYS:
                end -= 1  # Such as {"num_epoch": 3}, which is meant for the translation.
            foreign = functools.reduce(Document.merged, run[:end])
            if name := dialects.detect(foreign) if dialect == "auto" else dialect:
                run[:end] = [_translated(foreign, name, layers)]
        layers += (_mark_written_out(_under_root(document)) for document in run)
    return layers


def _mark_written_out(layer: Document) -> Document:
    """Marks the keys of each section that has all those of the first release."""
    for kind, section in SECTIONS.items():
        paths = ((ROOT, kind, key) for key in children(lookup(layer.data, (ROOT, kind))))
        own = {path: at for path in paths if (at := layer.origins.get(path)) and not at.is_default}
        is_whole = section.first_keys() <= {path[-1] for path in own}
        if is_whole and not any(at.is_written_out for at in own.values()):
            layer.origins |= {path: at._replace(is_written_out=True) for path, at in own.items()}
    return layer


def _under_root(document: Document) -> Document:
    if ROOT not in document.data:
        kind = _lone_section(document)
        return document.nested(ROOT, kind) if kind else document.nested(ROOT)
    return dialects.surveyed(document, ROOT)


def _translated(document: Document, dialect: str, earlier: list[Document]) -> Document:
    translation = dialects.read(document, dialect)
    origin = translation.origins[()]
    defaults = dialects.DIALECTS[dialect]().translate()
    written = {flag_name(entry.key.rpartition(".")[2]) for entry in origin.reading.read}
    reset = {
        ".".join(key): None
        for layer in earlier
        for key, at in own_origins(layer).items()
        if key in translation.origins and not at.is_default and len(key) < 3
        if not isinstance(value := lookup(translation.data, key), dict)
        if lookup(defaults, key) == value != lookup(layer.data, (ROOT, *key))
        if written.isdisjoint(SAME_AS.get(".".join(key), ()))
    }
    if reset:
        raise ConfigError(
            f"is a whole config, and resets {listed(reset)} of the sources before it to "
            f"{dialect}'s defaults",
            fix="Put it first, or write it in our own format.",
            source=origin.place,
        )
    return translation


def _build(merged: Document) -> TrainHyperParams:
    origins = own_origins(merged)
    with blame_origins(origins):
        data = _section(resolve(scope_of(merged.data), (ROOT,), hide=1), ROOT)
        wall_x.adapt(data, origins)
        cls = merged.classes.get((ROOT,), TrainHyperParams)
        for key in data:
            if key not in field_types(cls):
                raise _misplaced(key, data)
        _build_group_schedules(data, merged.classes, origins)
        for kind in SECTIONS:
            keys = _without_defaults(_section(data.get(kind, {}), kind), (kind,), origins)
            given_class = merged.classes.get((ROOT, kind))
            data[kind] = SECTIONS[kind].build(keys, given_class, _inside((kind,), origins))
            for key in keys.keys() - field_types(type(data[kind])).keys():
                if key in getattr(data[kind], "args", ()):  # It went to another package's class.
                    origins[kind, "args"] = origins[kind, "args", key] = origins[kind, key]
        config: TrainHyperParams = build(cls, data)
    remember(config, origins)
    return config


def _build_group_schedules(
    data: dict[str, Any], classes: dict[KeyPath, type], origins: Origins
) -> None:
    """A group could build its own, but would not know the class or the file that it came from."""
    if "scheduler" in _group_class(data, classes)._their_keys():
        return
    for index, group in children(lookup(data, ("optimizer", "lr_groups"))).items():
        if isinstance(keys := lookup(group, ("scheduler",)), dict):
            key = f"optimizer.lr_groups[{index}]"
            path = (*split_key(key), "scheduler")
            keys, given_class = _without_defaults(keys, path, origins), classes.get((ROOT, *path))
            with under(key):
                section = SECTIONS["scheduler"].build(keys, given_class, _inside(path, origins))
            group["scheduler"] = section


def _inside(path: KeyPath, origins: Origins) -> dict[str, Origin]:
    return {key[-1]: at for key, at in origins.items() if key and key[:-1] == path}


def _group_class(data: dict[str, Any], classes: dict[KeyPath, type]) -> type[LRGroupConfig]:
    """The class that the optimizer's config declares for its groups."""
    name = str(lookup(data, ("optimizer", "optimizer_type"))).strip()
    cls = classes.get((ROOT, "optimizer")) or SECTIONS["optimizer"].registry.classes.get(name)
    if not (cls and issubclass(cls, SECTIONS["optimizer"].base)):
        return LRGroupConfig
    ensure_dataclass(cls)
    hints: list[Any] = [field_types(cls)["lr_groups"]]
    for hint in hints:
        hints += typing.get_args(hint)
    declared = (hint for hint in hints if hasattr(hint, "_their_keys"))
    return next(declared, LRGroupConfig)


def _without_defaults(keys: dict[str, Any], path: KeyPath, origins: Origins) -> dict[str, Any]:
    """A config object brings its type's defaults, which a later change of type must not inherit."""
    return {
        key: value
        for key, value in keys.items()
        if key == f"{path[-1]}_type" or not origins.get((*path, key), origins[()]).is_default
    }


def _section(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        fix = "Write its keys under it, indented."
        if key in SECTIONS and isinstance(value, str):
            fix = f"Write `{key}_type: {value:.40}` under it, indented."
        raise ConfigError("expected a section", fix=fix, key=key, value=value)
    return value


def _misplaced(key: str, data: dict[str, Any]) -> ConfigError:
    error = unknown_key(key, data[key], [*field_types(TrainHyperParams), ROOT])
    if key == ROOT:
        error.fix = f"Keys and overrides start inside `{ROOT}`: leave it out."
        return error
    if isinstance(data[key], dict):
        error.fix += f" In a larger file, put ours under `{ROOT}:`."
    for kind, section in SECTIONS.items():
        if (meant := "learning_rate" if key == "lr" else key) in section.known_keys():
            error.fix = f"Did you mean '{kind}.{meant}'?"
    if candidates := dialects.reading(data.keys()):
        error.fix += f" For another framework's keys, pass dialect={' or '.join(candidates)}."
    return error
