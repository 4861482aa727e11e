"""Follows the `defaults:` list of a Hydra file, through the files beside it.

Hydra's own `compose` cannot serve. It is optional, it keeps process-wide state, it gives no lines,
and a file's `hydra.searchpath` makes it import packages of that file's choosing.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from optim_factory.config.ignoring import Remark
from optim_factory.config.tree import Document, SizeGuard, split_key

_ENTRY = re.compile(r"(?:(override|optional) +)?(/?)([\w./-]*)(?:@([\w.]*))?")
_PACKAGE = re.compile(r"#\s*@package\s+([\w.]+)")
_OURS = re.compile(r"(?i)optim|sched|hyperparams")
_USE_HYDRA = "Compose the config with Hydra, and pass the node."


class _File(NamedTuple):
    path: Path
    group: tuple[str, ...]
    package: str | None
    """What the entry says after `@`."""


def declared_package(text: str) -> str | None:
    """The `# @package` among the comments at the top of a file."""
    header = re.match(r"(?:[ \t]*(?:#.*)?\n)*", text)
    found = _PACKAGE.search(header[0] if header else "")
    return found[1] if found else None


class Composer:
    """Merges a file with its defaults. `read` gives one file's own keys and its `@package`."""

    def __init__(self, path: Path, read: Callable[[Path], tuple[Document, str | None]]) -> None:
        self._path, self._read = path.expanduser(), read
        self._choices: dict[tuple[Path, str | None], object] = {}
        """The options that `override` entries have picked, by group and package."""
        self._guard = SizeGuard("Look for files that list each other under `defaults`.")

    def composed(self, document: Document) -> Document:
        if not _has_list(document):
            return document
        merged = Document({}, {(): document.origins[()]})
        for layer in reversed(self._layers(document, self._path.parent, (), 0)):
            merged = merged.merged(layer)
        merged.origins[()] = document.origins[()]
        return merged

    def _layers(
        self, document: Document, folder: Path, package: tuple[str, ...], depth: int
    ) -> list[Document]:
        """The documents to merge, last first, so that an `override` is seen before its target."""
        self._guard.count(100 + len(document.origins), depth)
        entries = document.data.pop("defaults") if _has_list(document) else []
        layers = [] if "_self_" in entries else [document.nested(*package)]
        for index, entry in reversed(list(enumerate(entries))):
            if entry == "_self_":
                layers.append(document.nested(*package))
                continue
            place = document.origins["defaults", str(index)].place
            self._guard.count(10, depth)
            for path, implied, written in reversed(self._files(entry, folder, place)):
                inner, declared = self._read(path)
                if written is None and declared is not None:
                    where = _moved((), declared, implied)
                else:
                    where = _moved(package, "_group_" if written is None else written, implied)
                layers += self._layers(inner, path.parent, where, depth + 1)
        return layers

    def _files(self, entry: object, folder: Path, place: str) -> list[_File]:
        is_group = isinstance(entry, dict) and len(entry) == 1
        key, option = (
            next(iter(entry.items())) if isinstance(entry, dict) and entry else (entry, "")
        )
        if not (parts := _ENTRY.fullmatch(str(key))):
            problem = f"{entry!r:.200} under `defaults` is not read"
            name = f"{key!s:.200}" if _OURS.search(str(key)) else ""
            Remark(place, problem, _USE_HYDRA, name).report()
            return []
        keyword, is_absolute, name, package = parts.groups()
        base = (self._path.parent if is_absolute else folder) / name
        if name.partition("/")[0] == "hydra":
            return []
        if keyword == "override":
            self._choices.setdefault((base, package), option)
            return []
        option = self._choices.get((base, package), option)
        options = option if isinstance(option, list) else [] if option is None else [option]
        found, group = [], (Path(name) if is_group else Path(name).parent).parts
        for stem in (base / str(each) for each in options) if is_group else [base]:
            if os.path.isfile(path := Path(f"{str(stem).removesuffix('.yaml')}.yaml")):
                found.append(_File(path, group, package))
            elif keyword != "optional":
                _not_found(path, name, place).report()
        return found


def _not_found(path: Path, name: str, place: str) -> Remark:
    """A missing file may be in Hydra's config store: an error only if it may hold our keys."""
    others = [other.stem for other in path.parent.glob("*.yaml")]
    near = difflib.get_close_matches(path.stem, others, n=1, cutoff=0.75)
    fix = f"Did you mean {near[0]!r}? Otherwise: {_USE_HYDRA}" if near else _USE_HYDRA
    problem = f"{path} under `defaults` is not found"
    return Remark(place, problem, fix, name if near or _OURS.search(name) else "")


def _has_list(document: Document) -> bool:
    return isinstance(document.data.get("defaults"), list)


def _moved(package: tuple[str, ...], written: str, group: tuple[str, ...]) -> tuple[str, ...]:
    """`package`, followed by a written one, with Hydra's keywords in it resolved."""
    for part in split_key(written):
        if part == "_global_":
            package = ()
        elif part != "_here_":
            package += group if part == "_group_" else (part,)
    return package
