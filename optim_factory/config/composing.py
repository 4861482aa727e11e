"""Follows the `defaults:` list of a Hydra file, through the files beside it.

Hydra's own `compose` cannot serve. It is optional, it keeps process-wide state, it gives no lines,
and a file's `hydra.searchpath` makes it import packages of that file's choosing.
"""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from optim_factory.config.files import read_text
from optim_factory.config.ignoring import Remark
from optim_factory.config.provenance import blame
from optim_factory.config.tree import Document, KeyPath, SizeGuard, split_key

_ENTRY = re.compile(r"(?:(override|optional) +)?(/?)([\w./-]*)(?:@([\w.]*))?")
_PACKAGE = re.compile(r"#\s*@package\s+([\w.]+)")
_TOP_COMMENTS = re.compile(r"^(?:[ \t]*(?:#.*)?\n)*")
_OURS = re.compile(r"(?i)optim|sched|hyperparams")
_USE_HYDRA = "Compose the config with Hydra, and pass the resulting DictConfig."


def compose(document: Document, path: Path, read: Callable[[Path, str], Document]) -> Document:
    """Merges the file at `path` with its defaults. `read` gives one file's own keys."""
    if not _has_list(document):
        return document
    root, guard = path.parent, SizeGuard("Look for files that list each other under `defaults`.")
    overridden: dict[tuple[Path, str | None], object] = {}  # Options, by group and package.

    def layers(own: Document, folder: Path, package: KeyPath, depth: int) -> Iterator[Document]:
        """The documents to merge, last first, so that an `override` is seen before its target."""
        guard.count(100 + len(own.origins), depth)
        entries = own.data.pop("defaults") if _has_list(own) else []
        if "_self_" not in entries:
            entries.append("_self_")
        for index, entry in reversed(list(enumerate(entries))):
            if entry == "_self_":
                yield own.nested(*package)
                continue
            guard.count(10, depth)
            place = own.origins["defaults", str(index)].place
            for file, group, written in reversed(list(files(entry, folder, place))):
                with blame(str(file)):
                    inner = read(file, text := read_text(file))
                declared = _PACKAGE.search(_TOP_COMMENTS.findall(text)[0])
                if written is None and declared:
                    where = _moved((), declared[1], group)
                else:
                    where = _moved(package, "_group_" if written is None else written, group)
                yield from layers(inner, file.parent, where, depth + 1)

    def files(entry: Any, folder: Path, place: str) -> Iterator[tuple[Path, KeyPath, str | None]]:
        """The files that an entry names, each with its group and the package after `@`."""
        key, option = next(iter(entry.items() if isinstance(entry, dict) else ()), (entry, ""))
        if not (parts := _ENTRY.fullmatch(str(key))):
            name = f"{key!s:.200}" if _OURS.search(str(key)) else ""
            Remark(place, f"{entry!r:.200} under `defaults` is not read", _USE_HYDRA, name).report()
            return
        keyword, is_absolute, name, package = parts.groups()
        base = (root if is_absolute else folder) / name
        if keyword == "override":
            overridden.setdefault((base, package), option)
        if keyword == "override" or name.partition("/")[0] == "hydra":
            return
        option = overridden.get((base, package), option)
        options = option if isinstance(option, list) else [] if option is None else [option]
        is_group = isinstance(entry, dict) and len(entry) == 1
        for stem in (base / str(each) for each in options) if is_group else [base]:
            if os.path.isfile(file := Path(f"{str(stem).removesuffix('.yaml')}.yaml")):
                yield file, (Path(name) if is_group else Path(name).parent).parts, package
            elif keyword != "optional":
                _not_found(file, name, place).report()

    last_first = [*layers(document, root, (), 0), Document({}, {(): document.origins[()]})]
    merged = functools.reduce(Document.merged, reversed(last_first))
    merged.origins[()] = document.origins[()]
    return merged


def _not_found(path: Path, name: str, place: str) -> Remark:
    """A missing file may be in Hydra's config store: an error only if it may hold our keys."""
    others = [other.stem for other in path.parent.glob("*.yaml")]
    near = difflib.get_close_matches(path.stem, others, n=1, cutoff=0.75)
    fix = f"Did you mean {near[0]!r}? Otherwise: {_USE_HYDRA}" if near else _USE_HYDRA
    problem = f"{path} under `defaults` is not found"
    return Remark(place, problem, fix, name if near or _OURS.search(name) else "")


def _has_list(document: Document) -> bool:
    return isinstance(document.data.get("defaults"), list)


def _moved(package: KeyPath, written: str, group: KeyPath) -> KeyPath:
    """`package`, followed by a written one, with Hydra's keywords in it resolved."""
    for part in split_key(written):
        if part == "_global_":
            package = ()
        elif part != "_here_":
            package += group if part == "_group_" else (part,)
    return package
