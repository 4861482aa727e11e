"""The default Muon's whole step, beside NorMuon's, `torch.optim.Muon`'s and the plain loop's."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Mapping
from typing import Any

import rich
import torch
from torch import nn

from benchmarks.shapes import SETS
from optim_factory.cli.bench import BenchSettings, Case, measure, step_case

OURS = {
    "muon": {},
    "normuon": {"optimizer_type": "normuon"},
    "dmuon": {"optimizer_type": "dmuon"},
    "gram in float32": {"ns_backend": "gram", "ns_dtype": "float32"},
}


def squares(side: int, count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(side, side, bias=False) for _ in range(count)))


MODELS: dict[str, Callable[[], nn.Module]] = {
    **SETS,
    "square_768": functools.partial(squares, 768, 4),
    "square_2048": functools.partial(squares, 2048, 1),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", nargs="+", choices=MODELS, default=["two_blocks", "square_768", "square_2048"]
    )
    parser.add_argument("--ours", nargs="+", choices=OURS, default=["muon", "normuon"])
    parser.add_argument("--peers", nargs="*", choices=("torch", "plain"), default=["torch"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)
    settings = BenchSettings(rounds=args.rounds, memory=False, peers=args.peers)
    ours = {name: OURS[name] for name in args.ours}
    rich.print(measure((side_by_side(name, ours, settings) for name in args.sets), settings))


def side_by_side(shapes: str, ours: Mapping[str, dict[str, Any]], settings: BenchSettings) -> Case:
    """Our step under each of these changes to Muon's config, and then the peers' steps."""
    cases = []
    for keys in ours.values():
        with torch.device("meta"):
            model = MODELS[shapes]()
        # Otherwise a model's last matrix would count as its output layer, and go to AdamW.
        routing = {} if shapes in SETS else {"muon_include": [".*"]}
        config = {"optimizer_type": "muon", **routing, **keys}
        cases.append(step_case(shapes, model, config, settings))
    own = [case.contenders[0]._replace(name=name) for name, case in zip(ours, cases, strict=True)]
    return cases[0]._replace(contenders=[*own, *cases[0].contenders[1:]])


if __name__ == "__main__":
    main()
