"""Reads a launch script as the settings that its training command would get."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from optim_factory.config import files
from optim_factory.config.ignoring import Remark
from optim_factory.config.sources import read_file
from optim_factory.config.tree import Document, Interpolation, KeyPath, Origin, literal
from optim_factory.errors import ConfigError
from optim_factory.frameworks import command_line
from optim_factory.frameworks.command_line import ABOUT_UPDATES, flag_name
from optim_factory.frameworks.scripts import shell, side_files
from optim_factory.frameworks.scripts.launches import TRAINING_FLAG, Launch, launches
from optim_factory.frameworks.scripts.shell.trace import FROM_ITS_FOLDER, Call, Trace
from optim_factory.frameworks.scripts.shell.unknowns import MARK, Question, Unknown

_ABOUT_TRAINING = re.compile(r"OPTIM|(?<![A-Z])LR(?![A-Z])|SCHED|TRAIN|HYPER|GPT", re.IGNORECASE)
_FLAG_AND_VALUE = re.compile(r"\s*--[\w-]+\s")
_HYDRA_RATE = re.compile(r"\+{0,2}([\w.]{1,100}\.)?(lr|learning_rate)=")


class _Command(NamedTuple):
    """What one training command gets, on one way through the script."""

    launch: Launch
    flags: dict[str, Any]
    config: tuple[Path, str | None] | None
    """The config file, and its text where the script writes it."""
    flipped: Question | None
    """The last unknown test that was answered the other way to get here."""


def read_script(path: Path) -> Document:
    """The flags of the training command, over the config file that it is given."""
    commands: list[_Command] = []
    remarks: list[Remark] = []
    failed: list[Trace] = []
    errors_after_training: set[str] = set()
    for trace, flipped in shell.traces(path, lambda trace: bool(launches(trace))):
        if not (found := launches(trace)):
            failed += [trace] if trace.error or not failed else []
            remarks += trace.doubts  # This way may train after all.
            continue
        remarks += (doubt for launch in found for doubt in launch.call.doubts)
        commands += (_command(launch, flipped) for launch in found)
        remarks += trace.remarks + _broken_continuations(trace)
        if error := trace.error:
            errors_after_training.add(str(error))
            fix = f"{error.fix} The rest is not read."
            remarks.append(Remark(error.source, error.problem, fix))
    if not commands:
        raise _no_training(failed[0])
    for trace in failed:
        if trace.error and str(trace.error) not in errors_after_training:
            raise _no_training(trace)
    best = max(command.launch.likelihood for command in commands)
    first, *others = (command for command in commands if command.launch.likelihood == best)
    for other in others:
        if other.config != first.config:
            raise _unknown_config(_difference(first, other))
    flags = _document(path, first, others)
    if first.config:
        flags = _over_config(flags, read_file(*first.config), remarks)
    remarks += side_files.remarks(first.launch, flags.data)
    errors = {remark._replace(name="") for remark in remarks if remark.name}
    for remark in dict.fromkeys(remarks):
        if remark not in errors:  # An error takes the place of a warning with the same words.
            remark.report()
    return flags


def _no_training(trace: Trace) -> ConfigError:
    if trace.error:
        return ConfigError(trace.error.problem, fix=trace.error.fix, source=trace.error.source)
    fix = "Load the script or the config file that holds the learning rate."
    for call in trace.calls:
        if any(map(_HYDRA_RATE.match, call.words)):
            problem = "passes overrides to a config that the program composes, which is not read"
            fix = "Load that config, as a file or as Hydra's node."
            return ConfigError(problem, fix=fix, source=call.place)
    problem = "starts no command with optimizer settings or a config file"
    missing = ((call.place, trace.unknowns.shown(call.missing)) for call in trace.calls)
    remarks = [Remark(place, f"{script} is not found") for place, script in missing if script]
    remarks += trace.remarks + _broken_continuations(trace) + [*trace.doubts]
    return ConfigError(problem, fix=" ".join([*map(str, remarks[:3]), fix]))


def _broken_continuations(trace: Trace) -> list[Remark]:
    problem = "starts a new command, so the flags from here on are not passed"
    fix = "End the line above with a backslash, and no space or comment after it."
    return [
        Remark(place, f"{words[0].partition('=')[0]:.60} {problem}", fix, flag_name(words[0]))
        for place, words, *_ in trace.calls
        if words[0].startswith("--") and any(map(ABOUT_UPDATES.match, words))
    ]


def _command(launch: Launch, flipped: Question | None) -> _Command:
    call, trace, unknowns = launch.call, launch.trace, launch.trace.unknowns

    def is_stray(word: str, flag: str, has_value: bool) -> bool:
        if unknown := unknowns.first(word) if MARK.fullmatch(word) else None:
            mentions = call.mentions.get(flag)
            is_beside = not mentions or re.match(r"[\s=]+\\?[\"']?[$`<]", mentions[0].rest)
            # An unquoted command's own words may show that it prints flags: `$(cat flags)`.
            command = re.match(r"\s+(\$\([^)]*|`[^`]*)", mentions[0].rest) if mentions else None
            name = command[1] if command and not ABOUT_UPDATES.match(f"--{flag}") else ""
            holds_flags = command_line.holds_flags(unknown.variable or name, flag)
            return has_value or not is_beside or holds_flags
        is_setting = has_value and launch.config and command_line.ASSIGNMENT.fullmatch(word)
        return bool(is_setting or re.fullmatch("-[A-Za-z]", word))

    # An array's quoted item may hold a flag together with its value.
    words = (w.split() if _FLAG_AND_VALUE.match(w) else [w] for w in launch.words if w.strip())
    flags = command_line.split_flags((word for some in words for word in some), is_stray)
    comments = map(unknowns.shown, flags.comments)
    trace.remarks += (command_line.comment_remark(call.place, text) for text in comments)
    for word in flags.strays:
        if setting := command_line.ASSIGNMENT.fullmatch(word):
            flags.values[setting[1]] = setting[2]
        elif (unknown := unknowns.first(word)) and MARK.fullmatch(word) and _may_matter(unknown):
            problem = f"the training command may get more flags from {unknown.cause}"
            trace.remarks.append(_unexpanded(unknown, problem))
    if call.missing and len(launch.program) == 1:
        script = unknowns.shown(call.missing)
        problem = f"{script} is not found, so only the flags that it is given can be read"
        trace.remarks.append(Remark(call.place, problem, FROM_ITS_FOLDER, Path(script).name))
    values: dict[str, Any] = {}
    for flag, value in flags.values.items():
        if unknown := unknowns.first(flag):
            trace.remarks.append(_unexpanded(unknown, f"a flag's name depends on {unknown.cause}"))
        else:
            values[flag] = unknowns.first(str(value)) or value
    if isinstance(values.get("deepspeed"), str):
        values["deepspeed"] = _deepspeed_file(launch, values["deepspeed"])
    return _Command(launch, values, _config_file(launch), flipped)


def _unexpanded(unknown: Unknown, problem: str) -> Remark:
    """The error for flags that we cannot see. `ignore` takes the variable's or command's name."""
    command = re.search("`(.+)`", unknown.cause)
    name = unknown.variable or (command[1] if command else unknown.cause.partition(", which")[0])
    way = f", or set {name} in the environment" if unknown.variable.isidentifier() else ""
    return Remark(unknown.place, problem, f"Write the flags in the script{way}.", name)


def _deepspeed_file(launch: Launch, name: str) -> str | Unknown:
    """The path as the command would find it, or the file's text if the script writes it."""
    write, path = launch.file(name)
    if not write:
        return str(path or name)
    if write.text is None:
        return Unknown(write.place, "what the script writes to that file")
    return launch.trace.unknowns.first(write.text) or write.text


def _may_matter(unknown: Unknown) -> bool:
    """Whether an unknown word may hold settings. `$@` and `$EXTRA` are usually empty."""
    if unknown.cause.startswith("<"):  # A placeholder, such as <your data>.
        return command_line.holds_flags(unknown.cause)
    return unknown.presumed is None or bool(_ABOUT_TRAINING.search(unknown.variable))


def _config_file(launch: Launch) -> tuple[Path, str | None] | None:
    if not (name := launch.config):
        return None
    fix = "Load the config file itself, and then any flags."
    (write, path), shown = launch.file(name), launch.trace.unknowns.shown(name)
    if write:
        if write.text is not None and not MARK.search(write.text):
            return Path(shown), write.text
        problem = f"writes {shown}, which the training command reads"
        raise ConfigError(problem, fix=fix, source=write.place)
    if path:
        return path, None
    if unknown := launch.trace.unknowns.first(name):
        raise _unknown_config(unknown)
    fix = f"{FROM_ITS_FOLDER} Or {fix[0].lower()}{fix[1:]}"
    raise ConfigError(f"passes {shown}, which is not found", fix=fix, source=launch.call.place)


def _unknown_config(unknown: Unknown) -> ConfigError:
    fix = "Load the config file that you mean, and then any flags."
    return ConfigError(f"the config file depends on {unknown.cause}", fix=fix, source=unknown.place)


def _difference(first: _Command, other: _Command) -> Unknown:
    """Why two training commands differ."""
    if other.flipped:
        unknown = other.flipped.unknown
        return unknown._replace(cause=f"a branch that tests {unknown.cause}")
    here, there = other.launch.call.place, first.launch.call.place
    if here == there:
        return Unknown(here, "which time this command is started")
    return Unknown(here, f"which training command is meant, this or the one at {there}")


def _document(path: Path, first: _Command, others: list[_Command]) -> Document:
    """The flags on which all the training commands agree. Any other flag raises if it is read."""
    flags, launch = dict(first.flags), first.launch
    for other in others:
        for flag in first.flags | other.flags:
            is_known = not isinstance(flags.get(flag), Unknown)
            if is_known and first.flags.get(flag) != other.flags.get(flag):
                flags[flag] = _difference(first, other)
    document = Document({}, {(): Origin(str(path))}, {}, True, launch.program)
    for flag, value in flags.items():
        key = tuple(flag.replace("-", "_").split(".", 8 if first.config else 0))
        origin = Origin(_place(launch.call, flag, value))
        document.origins |= {key[:length]: origin for length in range(1, len(key) + 1)}
        if isinstance(value, Unknown):
            value = command_line.UnknownValue(flag, value.place, value.cause, value.variable)
        elif isinstance(value, str) and "${" in value:
            value = Interpolation(literal(value))
        elif isinstance(value, str) and first.config:
            value = files.scalar(value)
        _put(document.data, key, value)
    return document


def _put(data: dict[str, Any], path: KeyPath, value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(data.get(key), dict):
            data[key] = {}
        data = data[key]
    data[path[-1]] = value


def _place(call: Call, flag: str, value: object) -> str:
    """Of the lines that spell a flag, the latest that also has its value, or else the latest."""
    mentions = call.mentions.get(flag, [])
    exact = [each for each in mentions if re.findall(r"[^\s=\"')]+", each.rest)[:1] == [value]]
    return (exact or mentions)[0].place if mentions else call.place


def _over_config(flags: Document, config: Document, remarks: list[Remark]) -> Document:
    if "hyperparams" in config.data:
        for key in (key for key in flags.data if TRAINING_FLAG.match(f"--{key}")):
            problem = f"--{key} is not read beside a file with `hyperparams`"
            fix = "Set it in that file, or in an override."
            remarks.append(Remark(flags.origins[key,].place, problem, fix, key))
    flags.from_command_line = False
    return config.merged(flags)
