"""Reads YAML and JSON as people save them. Nothing in a file can construct an object."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml

from optim_factory.config.tree import MAX_DEPTH, Deferred, KeyPath, Origin, Origins, SizeGuard
from optim_factory.errors import ConfigError, did_you_mean, warn

MAX_BYTES = 2**20

SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sub")
_UNREAD = {
    ".toml": ("TOML", "Load it with tomllib"),
    ".py": ("Python", "Import it yourself"),
    ".ini": ("INI", "Load it with configparser"),
}
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DATA_TAGS = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|seq|map|python/tuple)")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")  # 1.000 is one or a thousand, by locale.
_NO_SPACE = re.compile(r"[A-Za-z_][\w.-]*(:[^\s/\\]|：|=)")
_NO_SPACE_ERROR = "a key needs a colon and a space after it", "Write `key: value`."
_SECOND_MERGE = (
    "a second `<<` is merged over the first, which other parsers may drop. "
    "Write one `<<: [*a, *b]`, in which the first wins."
)
_SURROGATE_PAIR = re.compile(r"(?i)(\\\\)|\\ud[89ab]\w\w\\ud[c-f]\w\w")
_UNDECODED = "\ufffd"
_ODD_SPACE = re.compile("[\xa0\u2000-\u200d\u202f\u3000]")


def read_text(path: Path) -> str:
    """A file's text. Bytes that do not decode, as in Windows-1252, become lone surrogates."""
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) <= MAX_BYTES:
            encoding: str = json.detect_encoding(raw)
            if encoding == "utf-8" and not _is_text(raw, encoding) and _is_text(raw, "gb18030"):
                encoding = "gb18030"  # GBK, in which Chinese Windows saves files.
            return io.TextIOWrapper(io.BytesIO(raw), encoding, errors="surrogateescape").read()
    except FileNotFoundError:
        near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
        fix = near or f"A relative path starts from {Path.cwd()}."
        raise ConfigError("no such file", fix=fix) from None
    except (OSError, ValueError, RuntimeError) as error:
        fix = "Name a YAML, JSON or shell file in UTF-8."
        raise ConfigError(f"cannot be read ({error})", fix=fix) from None
    fix = "Check that this is the config file."
    raise ConfigError(f"larger than the limit of {MAX_BYTES:,} bytes", fix=fix)


def _is_text(raw: bytes, encoding: str) -> bool:
    return raw.decode(encoding, "ignore").encode(encoding) == raw


def is_script(path: Path, text: str) -> bool:
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return False
    return path.suffix.lower() in SCRIPT_SUFFIXES or bool(re.match(r"#!.*\b(ba|z)?sh\b", text))


def parse_file(path: Path, text: str) -> tuple[Any, Origins]:
    """The data in a file's text, and where its keys are."""
    if unread := _UNREAD.get(path.suffix.lower()):
        fix = f"{unread[1]} and pass the dict, or write the settings as YAML."
        raise ConfigError(f"{unread[0]} files are not read", fix=fix)
    text = re.sub("[\udc80-\udcff]", _UNDECODED, text)
    # An empty file and a Markdown code fence get better messages from the YAML parser.
    if path.suffix.lower() == ".json" and text.strip()[:1] not in ("", "`"):
        text = _json_as_yaml(text, path)
    return parse(text, str(path))


def parse(text: str, name: str, *, numbered: bool = True) -> tuple[Any, Origins]:
    """The data in YAML text, and where its keys are. Aliases share their objects."""
    builder = _Builder(text, name, numbered)
    try:
        return builder.document(), builder.origins
    except (yaml.YAMLError, UnicodeError) as error:
        raise builder.error(*_diagnose(text, error)) from None


def scalar(text: str) -> Any:
    """An unquoted value. Unlike YAML 1.1: `1e-4` is a number, `010` is ten, `no` is a word."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.lower().lstrip("+-") in (".inf", ".nan") and len(text) <= 5:
        return float(text.replace(".", ""))
    digits = text.replace("_", "") if text[0] != "_" else text
    if _INTEGER.fullmatch(digits):
        return int(digits)
    return float(digits) if _FLOAT.fullmatch(digits) and not _THOUSANDS.fullmatch(text) else text


def _json_as_yaml(text: str, path: Path) -> str:
    """Checks JSON, and respells it for the YAML parser, which alone gives the line of each key.

    YAML refuses two things that JSON has: tabs, and the escapes of surrogate pairs.
    """
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"not valid JSON ({error.msg})",
            fix="JSON takes double quotes and decimal points; no comments or trailing commas.",
            source=f"{path}, line {error.lineno}",
        ) from None
    except (RecursionError, ValueError):
        return text  # It is past one of our limits, which the YAML parser names.
    return _SURROGATE_PAIR.sub(lambda m: m[1] or json.loads(f'"{m[0]}"'), text.replace("\t", " "))


def _diagnose(text: str, error: Exception) -> tuple[int, str, str]:
    """The line, cause and fix of a syntax error. The parser often notices one a line late."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        control = re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", text)
        number = text.count("\n", 0, control.start() if control else 0) + 1
        return number, "holds a character that is not text", "Save it as plain UTF-8 text."
    problem = getattr(error, "problem", "")
    if "nesting" in problem:  # The parser looks ahead, and can meet its own limit before ours.
        return mark.line + 1, f"nested deeper than the limit of {MAX_DEPTH} levels", "Flatten it."
    if "escape" in problem:
        fix = "Put a regex or a Windows path in single quotes."
        return mark.line + 1, "a backslash inside double quotes starts an escape", fix
    lines = list(enumerate(text.split("\n")[: mark.line + 1], start=1))
    code = [(number, line) for number, line in lines if line.strip()[:1] not in ("", "#")]
    for number, line in code[-3:]:
        if line.startswith("```"):
            return number, "a Markdown code fence", "Remove the lines with backticks."
        if re.match(r" *\t", line):
            return number, "a tab in the indentation", "Indent with spaces."
        if _ODD_SPACE.search(line.split("#")[0]):
            return number, "a non-breaking or wide space", "Retype it as a plain space."
        if _NO_SPACE.match(line.lstrip(" -")):
            return number, *_NO_SPACE_ERROR
    return mark.line + 1, f"not valid YAML ({problem})", "Check the indentation and the quotes."


class _Builder:
    """Builds data from the YAML parser's events, to record each key's line and limit the size."""

    def __init__(self, text: str, name: str, numbered: bool) -> None:
        self.origins: Origins = {(): Origin(name)}
        self._name, self._numbered = name, numbered
        self._events: Iterator[Any] = yaml.parse(text, Loader=_PARSER)
        self._anchors: dict[str, tuple[KeyPath, Any]] = {}
        self._guard = SizeGuard()

    def _place(self, line: int) -> str:
        return f"{self._name}, line {line}" if self._numbered else self._name

    def error(self, line: int, problem: str, fix: str, **details: Any) -> ConfigError:
        return ConfigError(problem, fix=fix, source=self._place(line), **details)

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, ())) is not None:
                if found is not None:
                    fix = "Keep one per file; load_config merges files."
                    raise self.error(_line(event), "a second YAML document", fix)
                found = value
                if self._numbered and isinstance(value, str) and _NO_SPACE.match(value):
                    raise self.error(_line(event), *_NO_SPACE_ERROR, value=value)
        return found

    def _value(self, event: Any, path: KeyPath) -> Any:
        self._guard.count(1, len(path))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                fix = "Define the anchor above it, or put a pattern that starts with * in quotes."
                raise self.error(_line(event), f"*{event.anchor} has no anchor", fix)
            anchor, shared = self._anchors[event.anchor]
            user = path[: path.index("<<")] if "<<" in path else path
            if at := self.origins.get(user):
                self.origins[user] = at._replace(anchors=(*at.anchors, anchor))
            return shared
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            for item in self._until_end():
                value.append(self._item(item, (*path, str(len(value))), _line(item)))
        else:
            is_text = event.tag.endswith(":str") if event.tag else event.style
            value = event.value if is_text else scalar(event.value)
            if _UNDECODED in event.value:
                fix = "Save the file as UTF-8. Other encodings serve only for comments."
                value = _if_read(self.error(_line(event), "a value is not UTF-8 text", fix))
        if event.tag and not _DATA_TAGS.fullmatch(event.tag):
            fix = "A config holds plain data only: remove the tag."
            error = self.error(_line(event), f"the tag {event.tag!r} is not allowed", fix)
            if not path:
                raise error
            value = _if_read(error)
        if event.anchor:
            # Redefining one is valid YAML, and real files do.
            self._anchors[event.anchor] = path, value
        return value

    def _item(self, event: Any, path: KeyPath, line: int) -> Any:
        self.origins[path] = Origin(self._place(line))
        return self._value(event, path)

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_event in self._until_end():
            key, line = self._key(key_event, path), _line(key_event)
            event = next(self._events)
            value = self._item(event, (*path, key), line)
            if key == "<<":
                if inherited:  # Parsers differ: some merge both, and some drop the first.
                    warn(f"{self._place(line)}: {_SECOND_MERGE}")
                inherited |= self._inherit(value, line)
                continue
            if value is None and _NO_SPACE.match(key):
                raise self.error(line, *_NO_SPACE_ERROR, key=key)
            if value is None and own and _FLOAT.fullmatch(key) and _line(event) == line:
                raise self.error(line, "a comma splits a number", "Write a decimal point.")
            if key in own:
                problem = f"repeats the key on line {lines[key]}"
                value = _if_read(self.error(line, problem, "Keep one of them."))
            elif _line(event) > line and isinstance(value, str) and _NO_SPACE.match(value):
                value = _if_read(self.error(_line(event), *_NO_SPACE_ERROR, value=value))
            own[key], lines[key] = value, line
        return inherited | own

    def _key(self, event: Any, path: KeyPath) -> str:
        key = self._value(event, (*path, ""))
        if isinstance(key, list | dict):
            fix = "Put text that starts with { or [ in quotes."
            raise self.error(_line(event), "a key must be a word", fix)
        text = str(getattr(event, "value", key))
        if _ODD_SPACE.match(text):
            fix = "Retype it as a plain space."
            raise self.error(_line(event), "a non-breaking or wide space", fix)
        return text

    def _inherit(self, value: Any, line: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for base in reversed(value if isinstance(value, list) else [value]):
            if not isinstance(base, dict):
                raise self.error(line, "`<<` merges sections only", "Point it at one.")
            self._guard.count(1 + len(base), 0)
            merged.update(base)
        return merged


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _if_read(error: ConfigError) -> Deferred:
    """A value that raises only if it is read, since a file may have sections of other programs."""

    def fail() -> NoReturn:
        raise error

    return Deferred(fail)
