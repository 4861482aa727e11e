"""The catalog for people and for scripts: terminal tables, Markdown and JSON."""

from __future__ import annotations

import json
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
from optim_factory.config.classes import MODULES, ClassConfig
from optim_factory.config.hyperparams import SECTIONS
from optim_factory.errors import did_you_mean, folded

_HEADER = ("Key", "Default", "Takes", "Meaning")
_BOUNDS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_PREFACE = """\
# Config keys

Every key, with its default. `optim-factory list NAME` shows the keys of one type in the terminal.

<!-- Generated from the code: optim-factory list --markdown > docs/reference/keys.md -->"""


class Block(NamedTuple):
    """A heading, a paragraph and a table of keys."""

    level: int
    title: str
    text: str
    keys: Sequence[Key]


def select(names: Sequence[str]) -> list[Entry]:
    """The named types, or all of them."""
    entries = [entry for kind in SECTIONS for entry in catalog.entries(kind)]
    known = [name for entry in entries for name in entry.names]
    wanted = set(map(folded, names))
    for name in names:
        if folded(name) in map(folded, known):
            continue
        if "." not in name:
            hint = did_you_mean(folded(name), known) or f"Use one of {', '.join(known)}."
            raise CommandError(f"No optimizer or schedule is called {name!r}. {hint}")
        ClassConfig(optimizer_type=name)  # Raises if there is no such class.
        entries.append(Entry("optimizer", [name], ClassConfig))
    return [entry for entry in entries if not names or wanted & set(map(folded, entry.names))]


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
    """The reference page. A key that several types inherit has one row, which the others name."""
    parts = [_PREFACE]
    for block in _with_nested(_reference(entries)):
        parts += [f"{'#' * block.level} {block.title}", block.text]
        if block.keys:
            rows = [_HEADER, ["---"] * len(_HEADER), *map(_row, block.keys)]
            cells = ([cell.replace("|", r"\|") for cell in row] for row in rows)
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in cells))
    return "\n\n".join(filter(None, parts))


def as_overview(entries: Sequence[Entry]) -> Group:
    """Each type in a sentence."""
    parts: list[RenderableType] = []
    for kind in _kinds(entries):
        rows = [
            (Text(entry.names[0], "cyan"), Text(_about(entry).replace("`", "")))
            for entry in entries
            if entry.kind == kind
        ]
        if kind == "optimizer":
            classes = f"A class of {', '.join(MODULES)}, such as torch.optim.RMSprop."
            rows.append((Text("MODULE.CLASS", "cyan"), Text(classes)))
        parts += [Text(f"{kind}_type", "bold"), _grid(rows)]
    hint = "`list NAME` shows a type's own keys, and `list --shared` the keys that all types take."
    return Group(*parts, Text(hint))


def as_tables(entries: Sequence[Entry], *, own: bool, shared: bool) -> Group:
    """The keys that only these types take, the keys that all types take, or both."""
    blocks = [_type_block(entry, entry.own_keys) for entry in entries if own]
    if shared:
        blocks += [*_top_level(entries), *map(_section_block, _kinds(entries))]
    parts: list[RenderableType] = []
    for block in _with_nested(blocks):
        cells = ([cell.replace("`", "") for cell in _row(key)] for key in block.keys)
        rows = [
            (
                Text.assemble((name, "cyan"), f": {default}"),
                Text.assemble(meaning, (f" ({takes})", "dim")),
            )
            for name, default, takes, meaning in cells
        ]
        parts += [Markdown(f"**{block.title}**: {block.text}"), _grid(rows)]
    if not shared:
        kinds = " and ".join(f"every {kind}" for kind in _kinds(entries))
        parts.append(Text(f"Add --shared for the keys that {kinds} takes."))
    return Group(*parts)


def _grid(rows: Sequence[tuple[Text, Text]]) -> Padding:
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    return Padding(table, (0, 0, 1, 2))


def _reference(entries: Sequence[Entry]) -> Iterator[Block]:
    yield from _top_level(entries)
    for kind in _kinds(entries):
        yield _section_block(kind)
        yield from _type_blocks([entry for entry in entries if entry.kind == kind])


def _type_blocks(entries: Sequence[Entry]) -> Iterator[Block]:
    """A block for each type, after one for each base class that several of them have."""
    types = {entry.cls: entry for entry in entries}
    users: dict[type, dict[str, None]] = defaultdict(dict)
    declared: dict[type, dict[str, Key]] = defaultdict(dict)
    for entry in entries:
        for key in entry.own_keys:
            users[key.home][f"`{entry.names[0]}`"], declared[key.home][key.name] = None, key
    common = [home for home in users if home not in types and len(users[home]) > 1]
    places = dict.fromkeys(common, "above")
    places |= {cls: f"see `{entry.names[0]}`" for cls, entry in types.items()}
    for home in common:
        title = f"Keys of {_in_words(list(users[home]))}"
        if len(users[home]) > 4:
            title = _in_words([f"`{name}`" for name in declared[home]])
        yield Block(3, title, catalog.describe(home), list(declared[home].values()))
    for entry in entries:
        elsewhere: dict[str, list[str]] = defaultdict(list)
        rows = []
        for key in entry.own_keys:
            if key.home in places and key.home is not entry.cls:
                elsewhere[places[key.home]].append(f"`{key.name}`")
            else:
                rows.append(key)
        block = _type_block(entry, rows)
        also = "; ".join(f"{', '.join(names)} ({place})" for place, names in elsewhere.items())
        yield block._replace(text=f"{block.text} It takes {also}.") if also else block


def _with_nested(blocks: Iterable[Block]) -> list[Block]:
    """The blocks, then one for each class whose keys stand under one of theirs."""
    found = list(blocks)
    keys = (key for block in found for key in block.keys)
    holders = {cls: key.name for key in keys for cls in catalog.nested_classes(key.hint)}
    return found + [
        Block(2, f"`{cls.__name__}`, under `{name}`", catalog.describe(cls), catalog.keys_of(cls))
        for cls, name in holders.items()
    ]


def _kinds(entries: Sequence[Entry]) -> list[str]:
    return [kind for kind in SECTIONS if any(entry.kind == kind for entry in entries)]


def _top_level(entries: Sequence[Entry]) -> Iterator[Block]:
    if len(_kinds(entries)) == len(SECTIONS):
        yield Block(2, "Top level", catalog.describe(TrainHyperParams), catalog.top_level_keys())


def _section_block(kind: str) -> Block:
    base = SECTIONS[kind].base
    return Block(2, f"The `{kind}` section", catalog.describe(base), catalog.keys_of(base))


def _type_block(entry: Entry, keys: Sequence[Key]) -> Block:
    return Block(3, f"`{entry.kind}_type: {entry.names[0]}`", _about(entry), keys)


def _about(entry: Entry) -> str:
    aliases = [f"`{name}`" for name in entry.names[1:]]
    return entry.description + (f" Also called {_in_words(aliases)}." if aliases else "")


def _in_words(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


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
