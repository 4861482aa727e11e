"""Every built-in rule beside its fastest peer, as one Markdown table.

    python -m benchmarks.peers                               # about six minutes on two cores
    python -m benchmarks.peers rules=[lion] sets=[lora]      # a part of the table
    python -m benchmarks.peers sets=[two_blocks] peers=[.*]  # with the peers that always lose

A cell is the fastest peer's time over ours, so above 1× ours is faster. Both sides clip. All peers
take one turn first, and only the fastest goes on to take turns with us. DeepSpeed builds its
kernels in the first run on a machine, which adds a few minutes.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.shapes import SETS, usual_sets
from optim_factory import ConfigError, setting
from optim_factory.cli.bench import BenchSettings, Case, Result, load_settings, measure, step_case
from optim_factory.cli.bench.baselines import deepspeed_baselines
from optim_factory.cli.bench.probes import describe_machine

# `dmuon`, `jitlamb` and the `fused_*` names are other settings of these rules.
_TYPES = "adamw adam ema_adamw sgd adagrad lion lamb adafactor muon normuon".split()  # noqa: SIM905
RULES: dict[str, dict[str, Any]] = {name: {"optimizer_type": name} for name in _TYPES}
RULES["sgd_momentum"] = {"optimizer_type": "sgd", "momentum": 0.9}
_DTYPES = ("float32", "bfloat16")
# With the development packages installed, none of these was the fastest on any set that was tried.
_NEVER_FASTEST = "HeavyBall|lion_pytorch|torch.optim.Muon|.* (AdamW?|Adagrad|Lion) foreach"
_LONG_SECONDS, _LONG_ROUNDS = 0.15, 3  # A peer with a longer step takes at most so many turns.

Row = tuple[str, str]
"""A rule and a dtype."""


@dataclass
class PeerSettings(BenchSettings):
    rounds: int = setting(5, "How many turns each contender takes.", ge=1)
    warmup: int = setting(1, "Untimed calls before the first turn.", ge=1)
    peers: list[str] = setting(
        [f"(?!{_NEVER_FASTEST})"], "Regexes of the baselines to run.", regex=True
    )
    memory: bool = setting(False, "Measure peak memory too.")
    rules: list[str] = setting(sorted(RULES), "The rules.", choices=[*RULES])
    dtypes: list[str] = setting(list(_DTYPES), "The weights' dtypes.", choices=_DTYPES)
    sets: list[str] | None = setting(None, "Shape sets. None: the usual ones.", choices=[*SETS])
    optimizer: dict[str, Any] = setting({}, "Keys for every config: optimizer.max_grad_norm=0.")


def main(overrides: Sequence[str]) -> int:
    if {"-h", "--help"} & set(overrides):
        print(__doc__)
        return 0
    try:
        settings = load_settings(overrides, PeerSettings)
        Path(settings.out).mkdir(parents=True, exist_ok=True)
        cells: dict[Row, dict[str, Result]] = defaultdict(dict)
        for name, rule, dtype in itertools.product(
            settings.sets or usual_sets(settings.device), settings.rules, settings.dtypes
        ):
            ours, peer = race(_case(rule, dtype, name, settings), settings)
            cells[rule, dtype][name] = peer
            times = (f"{each.contender} {1e3 * (each.median or 0):.1f} ms" for each in (ours, peer))
            print(f"{rule}, {dtype}, {name}:", ", ".join(times), file=sys.stderr)
    except (ConfigError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    text = "\n".join([*table(cells), "", describe_machine(settings.torch_device), ""])
    Path(settings.out, "peers.md").write_text(text, encoding="utf-8")
    print(text)
    return 0


@functools.lru_cache(len(_DTYPES))
def _model(name: str, dtype: str) -> nn.Module:
    """`step_case` gives it weights, which the next rules reuse."""
    with torch.device("meta"):
        return SETS[name]().to(getattr(torch, dtype))


def _case(rule: str, dtype: str, name: str, settings: PeerSettings) -> Case:
    model, keys = _model(name, dtype), settings.optimizer | RULES[rule]
    others = deepspeed_baselines(settings.torch_device, keys["optimizer_type"])
    case = step_case(name, model, {"optimizer": keys}, settings, extra_baselines=others)
    if rule == "adafactor" and dtype != "float32":  # torch's keeps 16-bit state, so it is no equal.
        wide = _case(rule, "float32", name, settings).contenders
        wide = [c._replace(name=f"{c.name} in float32") for c in wide if c.name.startswith("torch")]
        return case._replace(contenders=[*case.contenders, *wide])
    return case


def race(case: Case, settings: BenchSettings) -> tuple[Result, Result]:
    """Our result, and that of the fastest peer."""
    ours, *peers = (each for each in case.contenders if each.role != "bound")
    peers = [peer for peer in peers if any(re.match(p, peer.name) for p in settings.peers)]
    # A Muon whose products are in the slower dtype cannot win where products take the time.
    seconds = min((peer.estimate for peer in peers), default=0.0)
    peers = [peer for peer in peers if peer.estimate <= max(_LONG_SECONDS, 1.2 * seconds)]
    if len(peers) > 1:
        heat = measure([case._replace(contenders=peers)], replace(settings, rounds=1)).results
        ran = [(each.median, index) for index, each in enumerate(heat) if each.median]
        seconds, index = min(ran, default=(0.0, 0))
        peers = [peers[index]]
    if seconds > _LONG_SECONDS:
        settings = replace(settings, rounds=min(settings.rounds, _LONG_ROUNDS))
    own, *others = measure([case._replace(contenders=[ours, *peers])], settings).results
    if not (others and others[0].ratio):
        reasons = "".join(f" ({other.contender}: {other.skipped})" for other in others)
        problem = f"leaves no peer that runs {case.suite}{reasons}"
        raise ConfigError(problem, fix="Allow others, or leave out that rule.", key="peers")
    return own, others[0]


def table(cells: Mapping[Row, Mapping[str, Result]]) -> Iterator[str]:
    """A ratio below 1 is bold."""
    sets = list(next(iter(cells.values())))
    yield _line(["Rule", "Weights", *(f"`{name}`" for name in sets), "Fastest peer"])
    yield "|---|---|" + "--:|" * len(sets) + "---|"
    for (rule, dtype), peers in cells.items():
        ratios = (peer.ratio or 0 for peer in peers.values())
        shown = (f"**{r:.2f}×**" if r < 1 else f"{r:.{2 if r < 10 else 1}f}×" for r in ratios)
        title = f"`{rule}`".replace("_momentum`", "` with momentum")
        yield _line([title, dtype, *shown, _names(peers)])


def _names(peers: Mapping[str, Result]) -> str:
    """The usual winner, then each other one with the sets that it wins."""
    wins = defaultdict(list)
    for name, peer in peers.items():
        wins[peer.contender].append(f"`{name}`")
    usual, *others = sorted(wins, key=lambda contender: -len(wins[contender]))
    return "; ".join([usual, *(f"{other} on {', '.join(wins[other])}" for other in others)])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
