"""Resolves `${...}` with OmegaConf, after counting what that will cost.

OmegaConf evaluates a reference again at each use, so a few hundred bytes can run for hours. The
count is taken from the text alone, and OmegaConf then sees only the values that it reached.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from optim_factory.config.tree import (
    Deferred,
    Interpolation,
    KeyPath,
    as_node,
    children,
    is_missing,
    key_text,
    lookup,
    split_key,
)
from optim_factory.errors import ConfigError

MAX_REFERENCES = 1_000
MAX_CHAIN = 16
MAX_CHARACTERS = 100_000
MAX_TEXT = 1_000

_KEY = r"[^${}:,'\"\s]"
_FORMS = re.compile(
    rf"""\$\{{\s*(?:
        (?P<key>{_KEY}+)\s*\}}
      | (?P<table>{_KEY}*[^.${{}}:\s][.\[])\$\{{{_KEY}+\}}{_KEY}*\}}
      | oc\.select\s*:\s*['"]?(?P<selected>{_KEY}+)['"]?\s*[,}}]
      | oc\.env\s*:
      | oc\.decode\s*:\s*['"]?\$\{{oc\.env:[^${{}}]*\}}['"]?\s*\}}
    )""",
    re.VERBOSE,
)


def resolve(root: dict[str, Any], path: KeyPath, *, hide: int = 0) -> Any:
    """The finished value at `path`. Errors leave the first `hide` parts out of their key."""
    resolver = _Resolver(root, hide)
    resolver.walk(lookup(root, path), path, resolver.count)
    return resolver.walk(lookup(root, path), path, resolver.finish)


def is_allowed(text: str) -> bool:
    """Whether `text` only refers to other keys and to the environment."""
    return all(_FORMS.match(text, start) for start in _starts(text))


def referred_keys(value: object, path: KeyPath = ()) -> set[KeyPath]:
    """The keys that an interpolation names. `path` is where it is written."""
    text = value.text if isinstance(value, Interpolation) else ""
    forms = (_FORMS.match(text, start) for start in _starts(text))
    keys = (form[form.lastindex] for form in forms if form and form.lastindex)
    return {_absolute(key, path) for key in keys} - {()}


def linked_path(value: object, path: KeyPath) -> KeyPath | None:
    """The key that the value at `path` stands for, if that value is just `${key}`."""
    form = _FORMS.fullmatch(value.text) if isinstance(value, Interpolation) else None
    return _absolute(form["key"], path) if form and form["key"] else None


def evaluate(node: Any, *path: Any) -> Any:
    """The resolved value at `path` in an OmegaConf node."""
    try:
        for key in path:
            node = node[int(key) if OmegaConf.is_list(node) else key]
        if OmegaConf.is_config(node):
            return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, RecursionError) as error:
        raise _failure(error) from None
    return node


def _failure(error: Exception) -> ConfigError:
    cause = str(error).partition("\n")[0]
    fix = "Check the key or the environment variable that it names."
    return ConfigError(f"cannot be resolved ({cause:.200})", fix=fix)


def _starts(text: str) -> Iterator[int]:
    """Where each `${` is that no backslash escapes."""
    return (match.end(1) for match in re.finditer(r"(?<!\\)((?:\\\\)*)\$\{", text))


class _Resolver:
    def __init__(self, root: dict[str, Any], hide: int) -> None:
        self._root, self._hide = root, hide
        self._references = self._characters = 0
        self._reached: dict[KeyPath, set[KeyPath]] = {}
        """For each interpolation, the keys that it needs."""

    def walk(self, value: Any, path: KeyPath, visit: Callable[[Any, KeyPath], Any]) -> Any:
        """`value` with each leaf replaced by what `visit` returns."""
        if isinstance(value, dict | list):
            items = {k: self.walk(item, (*path, k), visit) for k, item in children(value).items()}
            return items if isinstance(value, dict) else list(items.values())
        try:
            return visit(value, path)
        except ConfigError as error:
            shown = lookup(self._root, path[: self._hide])
            error.key = key_text(shown, path[self._hide :])
            if isinstance(value, Interpolation):
                error.value = value.text
            raise

    def count(self, value: Any, path: KeyPath) -> None:
        if isinstance(value, Interpolation):
            self._reached[path] = set(self._reach(path, ()))

    def finish(self, value: Any, path: KeyPath) -> Any:
        if is_missing(value):
            raise ConfigError("is still ???", fix="Set it in a later source or an override.")
        if isinstance(value, Deferred):
            return value.get()
        if not isinstance(value, Interpolation):
            return value
        try:
            node = as_node(_pruned(self._root, (), self._reached[path]))
        except (OmegaConfBaseException, RecursionError) as error:
            raise _failure(error) from None
        return evaluate(node, *path)

    def _reach(self, path: KeyPath, chain: tuple[KeyPath, ...]) -> Iterator[KeyPath]:
        """The keys that OmegaConf will visit for a reference, counted as they are found."""
        # A path that runs through an interpolation reaches all that the interpolation does.
        for length in range(1, len(path) + 1):
            if not isinstance(lookup(self._root, path[:length]), dict | list):
                path = path[:length]
                break
        value = lookup(self._root, path)
        text = value.text if isinstance(value, Interpolation) else value
        self._references += 1
        self._characters += len(text) if isinstance(text, str) else 1
        self._check(path, chain)
        yield from (path[:length] for length in range(len(path) + 1))
        for key in children(value):
            yield from self._reach((*path, key), chain)
        if isinstance(value, Interpolation):
            for target in self._targets(value.text, path):
                yield from self._reach(target, (*chain, path))

    def _check(self, path: KeyPath, chain: tuple[KeyPath, ...]) -> None:
        if path in chain:
            raise ConfigError("refers to itself", fix="Write a plain value somewhere in the loop.")
        if (
            len(chain) > MAX_CHAIN
            or self._references > MAX_REFERENCES
            or self._characters > MAX_CHARACTERS
        ):
            raise ConfigError(
                f"interpolation grows past a limit ({MAX_REFERENCES:,} references, "
                f"{MAX_CHAIN} in a chain, {MAX_CHARACTERS:,} characters)",
                fix="Refer to plain values.",
            )

    def _targets(self, text: str, path: KeyPath) -> Iterator[KeyPath]:
        if len(text) > MAX_TEXT:
            problem = f"an interpolation is longer than the limit of {MAX_TEXT:,} characters"
            raise ConfigError(problem, fix="Write the value out.")
        for start in _starts(text):
            if not (form := _FORMS.match(text, start)):
                raise ConfigError(
                    "only ${key}, ${key.${key}}, oc.env, oc.select and oc.decode(oc.env) are read",
                    fix="To use another resolver, load the file with OmegaConf and pass the "
                    "DictConfig.",
                )
            if key := form["key"] or form["table"] or form["selected"]:
                yield _absolute(key, path)


def _absolute(key: str, path: KeyPath) -> KeyPath:
    """A key that starts with dots is relative to the `path` at which it is written."""
    dots = len(key) - len(key.lstrip("."))
    return (path[:-dots] if dots else ()) + split_key(key)


def _pruned(value: Any, path: KeyPath, reached: set[KeyPath]) -> Any:
    """The keys of `value` that are in `reached`. A list with gaps becomes a mapping by index."""
    if isinstance(value, dict | list):
        kept = {
            key: _pruned(item, (*path, key), reached)
            for key, item in children(value).items()
            if (*path, key) in reached
        }
        is_whole_list = isinstance(value, list) and len(kept) == len(value)
        return list(kept.values()) if is_whole_list else kept
    if isinstance(value, Deferred):
        return value.get()
    return value.text if isinstance(value, Interpolation) else value
