"""The commands and their options."""

import dataclasses
import io
import json
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console, RenderableType
from typer import Argument, Option

from optim_factory import factory
from optim_factory.cli import launching, listing, memory, plotting
from optim_factory.cli.bench import BenchSettings, load_settings, measure, step_case
from optim_factory.cli.checking import account_of, rehearse
from optim_factory.cli.models import load_model
from optim_factory.cli.reporting import reported
from optim_factory.cli.schema import json_schema
from optim_factory.config import TrainHyperParams, to_yaml
from optim_factory.config.saving import to_json
from optim_factory.frameworks import NAMES
from optim_factory.loading import load_config

app = typer.Typer(
    name="optim-factory",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
llamafactory = typer.Typer(no_args_is_help=True, help="Run LLaMA-Factory with our optimizer.")
app.add_typer(llamafactory, name="llamafactory")

_MODEL_HELP = "`module:callable`, `file.py:callable`, or a Hugging Face name or folder."
_BENCH_KEYS = ", ".join(field.name for field in dataclasses.fields(BenchSettings))
Model = Annotated[str, Argument(help=_MODEL_HELP, metavar="MODEL")]
Sources = Annotated[
    list[str] | None,
    Argument(
        help="YAML or JSON files or launch scripts, merged left to right, and overrides such as "
        "`optimizer.learning_rate=3e-4`. After `--`, a launch script's flags.",
        metavar="CONFIG",
    ),
]
Dialect = Annotated[str, Option(help=f"Whose format the files are in: {', '.join(NAMES)}.")]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Go on without a setting that cannot be followed. Repeatable."),
]
Meta = Annotated[bool, Option(help="Build the model on the meta device, without weights.")]
DType = Annotated[
    Literal["float32", "bfloat16", "float16"] | None, Option(help="Cast the model to this.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(metadata.version("optim-factory"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """See what an optimizer config will do before you train with it."""


@app.command("list")
def list_types(
    names: Annotated[list[str] | None, Argument(help="Only these types.")] = None,
    as_json: Json = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """List the optimizers and schedules, with their keys, defaults and descriptions."""
    with reported():
        entries = listing.select(names or [])
        if as_json:
            _print_json(listing.as_data(entries))
        elif markdown:
            typer.echo(listing.as_markdown(entries))
        else:
            _print(listing.as_tables(entries))


@app.command(no_args_is_help=True)
def check(
    sources: Sources = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    strict: Annotated[bool, Option("--strict", help="Fail on a warning too.")] = False,
    as_json: Json = False,
) -> None:
    """Validate a config in any dialect, and print it as native YAML with every key.

    Comments at the top say which keys were read, took a default, or were passed over.
    """
    with reported(strict=strict):
        cfg = _load(sources, dialect, ignore)
        rehearse(cfg)
        typer.echo(to_json(cfg) if as_json else account_of(cfg) + to_yaml(cfg), nl=False)


@app.command(no_args_is_help=True)
def explain(
    model: Model,
    sources: Sources = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    dtype: DType = None,
    meta: Meta = True,
    as_json: Json = False,
    ranks: Annotated[int, Option(min=1, help="Give the memory for each of so many ranks.")] = 1,
) -> None:
    """Show which parameter gets what and why, the memory that takes, and what would save some."""
    with reported():
        module = load_model(model, meta=meta, dtype=dtype)  # First: its file may register types.
        cfg = _load(sources, dialect, ignore)
        plan = factory.explain(module, cfg)
        sizes = memory.estimate(module, plan, cfg.optimizer, ranks)
        savings = memory.savings(module, plan, cfg.optimizer, sizes)
        if as_json:
            data = {"params": list(plan.params.values()), "frozen": plan.frozen, "memory": sizes}
            _print_json(data | {"recipe": plan.recipe, "notes": plan.notes, "savings": savings})
        else:
            typer.echo("\n".join([str(plan), str(sizes), *memory.describe_savings(savings)]))


@app.command(no_args_is_help=True)
def plot(
    sources: Sources = None,
    model: Annotated[str | None, Option(help=f"Plot this model's groups: {_MODEL_HELP}")] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Updates to plot, and the default num_training_steps.")
    ] = None,
    out: Annotated[Path | None, Option(help="Write a .png, .svg or .pdf image.")] = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    meta: Meta = True,
    as_json: Json = False,
) -> None:
    """Plot each group's learning rate, in the terminal or to an image."""
    with reported():
        module = load_model(model, meta=meta, dtype=None) if model else None
        curves = plotting.trace(_load(sources, dialect, ignore), module, steps)
        if out:
            curves.save(out)
            typer.echo(f"Saved {out}", err=True)
        if as_json:
            _print_json(curves.as_json())
        elif not out:
            _print(curves)


@app.command(no_args_is_help=True)
def bench(
    model: Model,
    sources: Sources = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", "-s", metavar="KEY=VALUE", help=f"How to measure: {_BENCH_KEYS}."),
    ] = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    dtype: DType = None,
    meta: Meta = True,
    as_json: Json = False,
) -> None:
    """Time this config's step on this model, beside torch's optimizers.

    The weights and gradients are random, and the model's forward pass never runs.
    """
    with reported():
        how = load_settings(settings or [])
        module = load_model(model, meta=meta, dtype=dtype)
        cfg = _load(sources, dialect, ignore)
        sizes = memory.estimate(module, factory.explain(module, cfg), cfg.optimizer)
        sizes.check_fit(how.torch_device)
        Path(how.out).mkdir(parents=True, exist_ok=True)  # Fail now, not after the timings.
        report = measure([step_case(model, module, cfg, how)], how)
        if as_json:
            _print_json(report)
        else:
            _print(report)
        typer.echo(f"Saved {' and '.join(map(str, report.save(how.out)))}", err=True)


@app.command()
def schema() -> None:
    """Print a JSON Schema of the config, for completion and checks in an editor."""
    with reported():
        _print_json(json_schema())


@llamafactory.command("train", no_args_is_help=True)
def train_llamafactory(
    file: Annotated[str, Argument(help="LLaMA-Factory's own YAML or JSON file.", metavar="FILE")],
    sources: Annotated[
        list[str] | None,
        Argument(
            help="Our files, merged on top, and overrides: ours such as `optimizer.momentum=0.9`, "
            "and LLaMA-Factory's such as `output_dir=out`.",
            metavar="CONFIG",
        ),
    ] = None,
    ignore: Ignore = None,
) -> None:
    """Train as `llamafactory-cli train` does, with our optimizer and schedule."""
    files, overrides = _files_and_overrides(sources or [])
    launching.train_llamafactory([file, *files], overrides, ignore or [])


def _load(sources: list[str] | None, dialect: str, ignore: list[str] | None) -> TrainHyperParams:
    words = sources or []
    first_flag = next((i for i, word in enumerate(words) if word.startswith("--")), len(words))
    words, flags = words[:first_flag], words[first_flag:]
    files, overrides = _files_and_overrides(words)
    given = [*files, flags] if flags else files
    return load_config(*given, overrides=overrides, dialect=dialect, ignore=ignore)


def _files_and_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    overrides = [w for w in words if re.match(r"[^/\\=]*=", w) and not os.path.exists(w)]
    return [word for word in words if word not in overrides], overrides


def _print(renderable: RenderableType) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A Windows pipe cannot encode every sign.
    Console().print(renderable)


def _print_json(data: object) -> None:
    typer.echo(json.dumps(data, indent=2, default=_jsonable))


def _jsonable(value: object) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)
