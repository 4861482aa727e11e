"""Microbenchmarks: python -m benchmarks [key=value ...]

For example: suites=[muon,int8] sets=[gpt2] device=cuda profile.enabled=true
The table of all rules beside their peers is `python -m benchmarks.peers`.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import rich

from benchmarks.suites import SuiteSettings, cases
from optim_factory import ConfigError
from optim_factory.cli.bench import load_settings, measure
from optim_factory.cli.bench.settings import ProfileSettings
from optim_kernels import BackendUnavailable


def main(overrides: Sequence[str]) -> int:
    if {"-h", "--help"} & set(overrides):
        print(__doc__, *_keys(SuiteSettings), *_keys(ProfileSettings, "profile."), sep="\n")
        return 0
    try:
        settings = load_settings(overrides, SuiteSettings)
        Path(settings.out).mkdir(parents=True, exist_ok=True)  # Fails now, not after the runs.
        report = measure(cases(settings), settings)
    except (ConfigError, BackendUnavailable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    saved = report.save(settings.out)
    rich.print(report)
    print("Saved", *saved)
    return 0


def _keys(cls: type, prefix: str = "") -> list[str]:
    lines = []
    for field in dataclasses.fields(cls):
        if doc := field.metadata.get("doc"):
            choices = ", ".join(field.metadata.get("choices", ()))
            lines.append(f"  {prefix + field.name:16} {doc} {choices}".rstrip())
    return lines


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
