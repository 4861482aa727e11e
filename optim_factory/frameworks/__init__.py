"""Translates other frameworks' settings into our own format.

`detection` tells whose a source is, a table in `dialects` translates it, and `unread` judges the
keys that are left over. `command_line` and `scripts` turn flags into sources.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from optim_factory.config.hyperparams import SECTIONS, TrainHyperParams
from optim_factory.config.merging import ROOT, as_layer, own_origins
from optim_factory.config.provenance import Reading
from optim_factory.config.sources import read_source
from optim_factory.config.tree import Document, Origin, lookup
from optim_factory.config.values import field_types
from optim_factory.errors import ConfigError, listed, warn
from optim_factory.frameworks import command_line, detection, unread
from optim_factory.frameworks.base import Dialect
from optim_factory.frameworks.detection import DIALECTS
from optim_factory.frameworks.dialects import wall_x
from optim_factory.frameworks.source import Source

__all__ = ["DIALECTS", "NAMES", "as_layers", "identified"]

NAMES = ("auto", "native", "wall_x", *DIALECTS)
_LOOP_KEYS = field_types(TrainHyperParams).keys() - SECTIONS.keys()


def identified(document: Document, dialect: str) -> Document:
    """Refuses the source of a framework that we cannot read, and marks the keys of wall-x's."""
    if dialect == "auto":
        detection.refuse_unsupported(document)
    return wall_x.marked(document, dialect)


def as_layers(documents: list[Document], overrides: Sequence[str], dialect: str) -> list[Document]:
    """The sources in our own format. Neighbours in another format merge before translation."""
    for index, document in enumerate(documents):
        if document.program:
            command_line.fill_unknown_values(document.data, documents[index + 1 :], overrides)
    layers: list[Document] = []
    for is_ours, group in itertools.groupby(documents, detection.is_ours):
        run = list(group)
        if not is_ours and dialect not in ("native", "wall_x"):
            end = len(run)
            while end > 1 and run[end - 1].data.keys() <= _LOOP_KEYS:
                end -= 1  # A last source such as {"num_epoch": 3} applies to the translation.
            foreign = functools.reduce(Document.merged, run[:end])
            if name := detection.detect(foreign) if dialect == "auto" else dialect:
                run[:end] = [_translated(foreign, name)]
                _refuse_reset(run[0], name, layers)
        for document in run:
            unread.judge_beside_root(document)
            layers.append(as_layer(document))
    return layers


def _translated(document: Document, name: str) -> Document:
    """A source of the named dialect in our own format. Its origins hold the `Reading`."""
    claimant = detection.claimant(document)
    if claimant and name in DIALECTS[claimant].variant_of:
        name = claimant
    table = DIALECTS[name](source := Source(document, dashes=DIALECTS[name].dashes))
    with table.blamed():
        translation = read_source(table.translate())
    sources, verdict = [source, *source.linked], f"is not read by {name}"
    passed_over: list[str] = []
    for each in sources:
        paths = unread.passed_over(each)
        unread.judge(each, paths, verdict, table if each is source else None)
        passed_over += (each.entry(path).label for path in (*dict.fromkeys(each.ignored), *paths))
    messages = [message for each in sources for message in each.warnings]
    if claimant not in (None, name):
        messages.append(f"{source.place} looks like {claimant}'s, which has other defaults.")
    if not messages and _finds_nothing(table, document):
        messages.append(
            f"{source.place}: {name} finds none of its settings here, so all are its defaults. "
            "Pass the source that sets the learning rate."
        )
    for message in messages:
        warn(message)
    reading = Reading(
        f"{source.place} (read as {name})",
        tuple(passed_over),
        read=tuple(e for each in sources for at, e in each.read.items() if at not in each.ignored),
        defaulted=tuple(entry for each in sources for entry in each.defaulted.values()),
        theirs={ours: entry for each in sources for ours, entry in each.theirs.items()},
        shares=table.shares_of_default_horizon(),
    )
    origins = dict.fromkeys(translation.origins, Origin(reading.place, reading=reading))
    return Document(translation.data, origins)


def _finds_nothing(table: Dialect, document: Document) -> bool:
    """Whether a source has keys, but no optimizer or scheduler setting of this dialect."""
    source = table.source
    others = [path for key, path in table.paths.items() if key not in table.settings()]
    # A command such as `swift sft` names its framework, and may well rely on the defaults.
    is_named = table.claims(Source(dataclasses.replace(document, data={})))
    return bool(source.data) and not (source.read.keys() - others or source.linked or is_named)


def _refuse_reset(translation: Document, dialect: str, earlier: list[Document]) -> None:
    """Raises where a framework's defaults would overwrite what an earlier source stated."""
    defaults = DIALECTS[dialect](Source(Document({}, translation.origins))).translate()
    entries = translation.origins[()].reading.read
    flags = (command_line.flag_name(entry.key.rpartition(".")[2]) for entry in entries)
    written = {command_line.OUR_KEY.get(flag) for flag in flags}
    reset = {
        ".".join(key): None
        for layer in earlier
        for key, at in own_origins(layer).items()
        if key in translation.origins and not at.is_default and len(key) < 3
        if not isinstance(value := lookup(translation.data, key), dict)
        if lookup(defaults, key) == value != lookup(layer.data, (ROOT, *key))
        if ".".join(key) not in written
    }
    if reset:
        raise ConfigError(
            f"is a whole config, and resets {listed(reset)} of the sources before it to "
            f"{dialect}'s defaults",
            fix="Put it first, or write it in our own format.",
            source=translation.place,
        )
