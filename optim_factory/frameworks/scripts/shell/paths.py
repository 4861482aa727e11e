"""The files that a script names, and those that it writes before it uses them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from optim_factory.frameworks.scripts.shell.unknowns import MARK

_IN_PLACE = re.compile(r"-[a-zA-Z]*i|--in-?place")


class Site(NamedTuple):
    """The script that holds a command, and the working directory there."""

    script: str
    folder: str

    def find(self, name: str) -> Path | None:
        """The regular file that the command means by `name`.

        A script is started from its own folder or from one above it, so all of those are tried.
        A `cd` to a folder that this machine lacks is passed over.
        """
        if len(name) >= 4096 or "\0" in name or MARK.search(name):
            return None
        roots = [Path(), *Path(os.path.abspath(self.script)).parents]
        folders = [root / self.folder for root in roots if os.path.isdir(root / self.folder)]
        paths = (folder / os.path.expanduser(name) for folder in folders or roots)
        return next(filter(os.path.isfile, paths), None)

    def identify(self, name: str) -> str:
        """The same text for each spelling of one file, whether or not it exists yet."""
        return os.path.abspath(self.find(name) or os.path.join(self.folder, name))


class Write(NamedTuple):
    place: str
    site: Site
    name: str
    text: str | None = None
    """The whole of the file, where a here-document gives it."""


def last_write(writes: list[Write], site: Site, name: str) -> Write | None:
    base = os.path.basename(name)
    alike = (write for write in reversed(writes) if os.path.basename(write.name) == base)
    return next((w for w in alike if w.site.identify(w.name) == site.identify(name)), None)


def changed_by(name: str, arguments: list[str]) -> list[str]:
    """The words that may name a file which the command `name` changes."""
    if name in ("cp", "mv", "ln") and len(arguments) > 1:  # The target may be a folder.
        return [arguments[-1], os.path.join(arguments[-1], os.path.basename(arguments[-2]))]
    edits = name in ("sed", "perl", "yq") and any(map(_IN_PLACE.match, arguments))
    return arguments if edits or name == "tee" else []
