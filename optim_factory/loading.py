"""Reads sources, merges them left to right, applies overrides, and validates the result.

`frameworks` is imported inside the functions, so that a config in our own format never loads it.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from omegaconf import ListConfig

from optim_factory.config import building, files, merging, saving, selecting
from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.ignoring import ignoring
from optim_factory.config.provenance import blame
from optim_factory.config.sources import read_file, read_source
from optim_factory.config.tree import Document, Origin
from optim_factory.config.values import choose, under
from optim_factory.errors import ConfigError, listed

_OWN_DIALECTS = ("auto", "native")


def load_config(
    *sources: object,
    overrides: Iterable[str] | None = (),
    dialect: str = "auto",
    ignore: Iterable[str] | None = (),
    section: str | None = None,
) -> TrainHyperParams:
    """Merges the sources left to right, applies the overrides and validates the result.

    Args:
        sources: Paths of YAML, JSON or launch scripts, dicts, `DictConfig`s, dataclasses, pydantic
            models, namespaces or argv lists. Where one has a `hyperparams:` section, only that is
            read.
        overrides: `key.path=value` strings that address the result, such as
            `optimizer.learning_rate=3e-4`.
        dialect: `native`, or a name from docs/reference/frameworks.md, such as `hf`. `auto`
            reads our own format unless a source has keys that only another framework uses.
        ignore: Settings to go on without, such as `use_mup`, where they would be an error because
            they cannot be followed or read. Each such error gives the name.
        section: The dotted path of the part of a larger file to read, such as `generator`, or `.`
            for the `optimizer` and `scheduler` at its top level. References and overrides still
            reach the whole file. A source that is just a config is merged with that part.

    Raises:
        ConfigError: With the source, the key, the value and the fix.
    """
    if dialect not in _OWN_DIALECTS:
        from optim_factory import frameworks

        with under("dialect"):
            dialect = choose(dialect, frameworks.NAMES)
    overrides = [overrides] if isinstance(overrides, str) else list(overrides or ())
    with ignoring(ignore):
        documents = list(map(_document, sources))
        if section is not None:
            documents, overrides = selecting.select(documents, overrides, section)
        documents = [_identified(document, dialect) for document in documents]
        return _build(_merged(documents, overrides, dialect))


def sections_in(
    *sources: object, dialect: str = "auto", ignore: Iterable[str] | None = ()
) -> list[str]:
    """Each `section` that reads a config of ours in these sources. Empty where none is needed."""
    with ignoring(ignore):
        found = (name for source in sources for name in _sections(_document(source), dialect))
        return list(dict.fromkeys(found))


def load_on_top(
    base: TrainHyperParams,
    *sources: object,
    overrides: Sequence[str] = (),
    ignore: Iterable[str] | None = (),
) -> TrainHyperParams:
    """Lays the stated keys of sources in our own format over `base`.

    A key also replaces its other spelling in `base`, as `warmup_ratio` replaces `num_warmup_steps`.
    """
    with ignoring(ignore):
        documents = [merging.without_defaults(_read(source)) for source in (base, *sources)]
        merged = _merged(documents, overrides, "native")
        merging.drop_replaced_spellings(merged, base=documents[0])
        return _build(merged)


def load_for_optimizer(cfg: object) -> TrainHyperParams:
    """Loads anything that `load_config` takes, or the optimizer section alone."""
    return _load_for("optimizer", cfg)


def load_for_scheduler(cfg: object) -> TrainHyperParams:
    """Loads anything that `load_config` takes, or the scheduler section alone."""
    return _load_for("scheduler", cfg)


def save_config(cfg: object, path: str | os.PathLike[str]) -> None:
    """Writes a config with every key spelled out. A failure leaves an old file whole.

    Args:
        cfg: Anything that `load_config` takes.
        path: The file: JSON if its name ends in `.json`, and YAML otherwise.
    """
    saving.write(load_config(cfg), Path(path))


def _load_for(kind: str, cfg: object) -> TrainHyperParams:
    document = _read(cfg)
    if merging.lone_section(document) not in (None, kind):
        fix = f"Pass the whole config, or its {kind} section."
        raise ConfigError(f"has no {kind} settings", fix=fix, source=document.place)
    if not merging.is_plain(document):
        from optim_factory.frameworks import detection

        if detection.is_our_section(document, kind):
            document = document.nested(kind)
    return _build(_merged([document], (), "auto"))


def _read(source: object) -> Document:
    return _identified(_document(source), "auto")


def _identified(document: Document, dialect: str) -> Document:
    if dialect in _OWN_DIALECTS and merging.is_plain(document):
        return document
    from optim_factory import frameworks

    document, sections = frameworks.identified(document, dialect), _sections(document, dialect)
    if sections and document.data.keys().isdisjoint({*SECTIONS, "_target_"}):
        raise ConfigError(
            f"holds its settings in the sections {listed(map(repr, sections), 20)}",
            fix=f"Read one of them with load_config(..., section={sections[0]!r}).",
            source=document.place,
        )
    return document


def _sections(document: Document, dialect: str) -> list[str]:
    """Another framework's file has none: that framework's table knows where its settings are."""
    if dialect not in _OWN_DIALECTS or not (paths := selecting.find_sections(document.data)):
        return []
    from optim_factory.frameworks import detection

    if dialect == "auto":
        detection.refuse_unsupported(document)
        if detection.claimant(document):
            return []
    return list(map(selecting.section_name, paths))


def _document(source: object) -> Document:
    if isinstance(source, list | tuple | ListConfig):
        from optim_factory.frameworks.command_line import read_argv

        with blame(type(source).__name__):
            return read_argv(list(source))
    if not isinstance(source, str | os.PathLike):
        return read_source(source)
    path = Path(source)
    with blame(str(source)):
        text = files.read_text(path)
        if not files.is_script(path, text):
            return read_file(path, text)
        from optim_factory.frameworks.scripts.reading import read_script

        return read_script(path.expanduser())


def _merged(documents: list[Document], overrides: Sequence[str], dialect: str) -> Document:
    if dialect not in _OWN_DIALECTS or not all(map(merging.is_plain, documents)):
        from optim_factory import frameworks

        layers = frameworks.as_layers(documents, overrides, dialect)
    else:
        layers = [merging.as_layer(document) for document in documents]
    empty = Document({merging.ROOT: {}}, {(): Origin("load_config")})
    merged = functools.reduce(merging.merge, layers, empty)
    return functools.reduce(merging.apply_override, overrides, merged)


def _build(merged: Document) -> TrainHyperParams:
    config = building.resolved(merged)
    with blame(config.origins):
        if any(origin.is_wall_x for origin in config.origins.values()):
            from optim_factory.frameworks.dialects import wall_x

            wall_x.Adapter(config).run()
        if error := building.unknown_top_level_key(config):
            from optim_factory.frameworks import detection

            error.fix += detection.dialect_hint(config.data.keys())
            raise error
        return building.build_config(config)
