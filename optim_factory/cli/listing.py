"""The catalog for people and for scripts: terminal tables, Markdown and JSON."""

from __future__ import annotations

import json
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.markdown import Markdown
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from optim_factory.cli import catalog
from optim_factory.cli.catalog import Entry, Key
from optim_factory.cli.reporting import CommandError
from optim_factory.config import TrainHyperParams
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.errors import did_you_mean

_HEADER = ("Key", "Default", "Takes", "Meaning")
_BOUNDS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_PREFACE = """\
# Config reference

Every key, with its default. `optim-factory list --markdown > docs/config.md` writes this page from
the config dataclasses, so edit those instead."""


class Block(NamedTuple):
    """A heading, a sentence and a table of keys."""

    level: int
    title: str
    text: str
    keys: Sequence[Key]


def select(names: Sequence[str]) -> list[Entry]:
    """The named types, or all of them."""
    entries = [entry for kind in SECTIONS for entry in catalog.entries(kind)]
    known = [name for entry in entries for name in entry.names]
    for name in names:
        if name not in known:
            hint = did_you_mean(name.lower(), known) or f"Use one of {', '.join(known)}."
            raise CommandError(f"No optimizer or schedule is called {name!r}. {hint}")
    return [entry for entry in entries if not names or set(names) & set(entry.names)]


def as_data(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    return [
        {
            "kind": entry.kind,
            "name": entry.names[0],
            "aliases": entry.names[1:],
            "description": entry.description,
            "keys": {key.name: _key_data(key) for key in entry.keys},
        }
        for entry in entries
    ]


def as_markdown(entries: Sequence[Entry]) -> str:
    parts = [_PREFACE]
    for block in _blocks(entries):
        parts += [f"{'#' * block.level} {block.title}", block.text]
        if block.keys:
            rows = [_HEADER, ["---"] * len(_HEADER), *map(_row, block.keys)]
            cells = ([cell.replace("|", r"\|") for cell in row] for row in rows)
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in cells))
    return "\n\n".join(filter(None, parts))


def as_tables(entries: Sequence[Entry]) -> Group:
    parts: list[RenderableType] = []
    for block in _blocks(entries):
        table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for key in block.keys:
            name, default, takes, meaning = (cell.replace("`", "") for cell in _row(key))
            setting = Text.assemble((name, "cyan"), f": {default}")
            table.add_row(setting, Text.assemble(meaning, (f" ({takes})", "dim")))
        parts += [Markdown(f"**{block.title}**: {block.text}"), Padding(table, (0, 0, 1, 2))]
    return Group(*parts)


def _blocks(entries: Sequence[Entry]) -> Iterator[Block]:
    kinds = [kind for kind in SECTIONS if any(entry.kind == kind for entry in entries)]
    if len(kinds) == len(SECTIONS):
        yield Block(2, "Top level", catalog.describe(TrainHyperParams), catalog.top_level_keys())
    for kind in kinds:
        base = SECTIONS[kind].base
        yield Block(2, f"The `{kind}` section", catalog.describe(base), catalog.keys_of(base))
        for entry in entries:
            if entry.kind == kind:
                aliases = ", ".join(f"`{name}`" for name in entry.names[1:])
                text = entry.description + (f" Also called {aliases}." if aliases else "")
                yield Block(3, f"`{kind}_type: {entry.names[0]}`", text, entry.own_keys)
    hints = (key.hint for entry in entries for key in entry.keys)
    for cls in dict.fromkeys(cls for hint in hints for cls in catalog.nested_classes(hint)):
        yield Block(2, f"`{cls.__name__}`", catalog.describe(cls), catalog.keys_of(cls))


def _row(key: Key) -> Sequence[str]:
    default = "required" if key.required else f"`{_spelled(key.default)}`"
    return f"`{key.name}`", default, _takes(key), key.description


def _key_data(key: Key) -> dict[str, Any]:
    default = {} if key.required else {"default": key.default}
    return {"type": _type(key.hint), **default, "description": key.description, **key.limits}


def _spelled(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, default=str)


def _takes(key: Key) -> str:
    if "choices" in key.limits:
        return ", ".join(f"`{choice}`" for choice in key.limits["choices"])
    bounds = [
        f"{sign} {key.limits[name]:g}" for name, sign in _BOUNDS.items() if name in key.limits
    ]
    return ", ".join([_type(key.hint), *bounds])


def _type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in catalog.UNIONS:
        return " or ".join(_type(option) for option in arguments if option is not type(None))
    if origin is typing.Literal:
        return " or ".join(map(str, arguments))
    if origin is tuple and ... not in arguments:
        return f"[{', '.join(map(_type, arguments))}]"
    if origin in catalog.LISTS and arguments:
        return f"list of {_type(arguments[0])}"
    return getattr(origin or hint, "__name__", str(hint))
