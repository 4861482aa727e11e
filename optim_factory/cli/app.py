"""The commands and their options."""

import dataclasses
import io
import json
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
from rich.console import Console, RenderableType
from typer import Argument, Option

from optim_factory import factory
from optim_factory.cli import fitting, launching, listing, memory, plotting
from optim_factory.cli.bench import BenchSettings, load_settings, measure, step_case
from optim_factory.cli.checking import account_of, rehearse
from optim_factory.cli.models import ImportsFirst, import_module, load_model
from optim_factory.cli.reporting import CommandError, reported
from optim_factory.cli.schema import json_schema
from optim_factory.config import TrainHyperParams, to_yaml
from optim_factory.config.provenance import stated_keys
from optim_factory.config.saving import to_json
from optim_factory.errors import listed
from optim_factory.frameworks import NAMES
from optim_factory.loading import load_config, sections_in

app = typer.Typer(
    name="optim-factory",
    cls=ImportsFirst,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
llamafactory = typer.Typer(
    no_args_is_help=True, help="Run LLaMA-Factory with optim-factory's optimizer."
)
app.add_typer(llamafactory, name="llamafactory")

_MODEL_HELP = (
    "A function that builds the model, as `module:function` or `file.py:function`, or a Hugging "
    "Face model's name or folder."
)
_BENCH_KEYS = ", ".join(field.name for field in dataclasses.fields(BenchSettings))
Model = Annotated[str, Argument(help=_MODEL_HELP, metavar="MODEL")]
Sources = Annotated[
    list[str] | None,
    Argument(
        help="YAML files, JSON files or launch scripts, which are merged from left to right, and "
        "overrides such as `optimizer.learning_rate=3e-4`. A training script's own flags may "
        "follow after `--`.",
        metavar="CONFIG",
    ),
]
Section = Annotated[
    str | None,
    Option(metavar="PATH", help="Read only this part of a larger file, such as `generator`."),
]
Dialect = Annotated[
    str, Option(help=f"The framework whose format the files are in: {', '.join(NAMES)}.")
]
Ignore = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Load the config without this setting, which would otherwise be an error because "
        "optim-factory cannot follow it. Repeatable.",
    ),
]
Meta = Annotated[
    bool, Option(help="Build the model on the meta device, so that it takes no memory.")
]
DType = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    Option(help="Cast the model's weights to this dtype."),
]
OptimConfig = Annotated[
    str | None,
    Option(metavar="FILE", help="An optim-factory config, whose keys overrule the framework's."),
]
_PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(metadata.version("optim-factory"))
        raise typer.Exit


@app.callback()
def main(
    context: typer.Context,
    imports: Annotated[
        list[str] | None,
        Option(
            "--import",
            metavar="MODULE",
            help="First import this module or `.py` file, so that the optimizers and schedules "
            "that it registers can be used. Repeatable.",
        ),
    ] = None,
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """See what an optimizer config will do before you train with it."""
    context.obj = imports or []  # A command that starts other processes passes them on.
    with reported():
        for name in context.obj:
            import_module(name)


@app.command("list")
def list_types(
    names: Annotated[
        list[str] | None,
        Argument(help="The types whose keys to show, such as `muon` or `cosine`.", metavar="NAME"),
    ] = None,
    shared: Annotated[
        bool, Option("--shared", help="Show the keys that every optimizer or schedule takes.")
    ] = False,
    as_json: Json = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Print the reference of all keys as Markdown.")
    ] = False,
) -> None:
    """List the optimizer and schedule types, or show the keys of the named ones."""
    with reported():
        entries = listing.select(names or [])
        if as_json:
            _print_json(listing.as_data(entries))
        elif markdown:
            typer.echo(listing.as_markdown(entries))
        elif names or shared:
            _print(listing.as_tables(entries, own=bool(names), shared=shared))
        else:
            _print(listing.as_overview(entries))


@app.command(no_args_is_help=True)
def check(
    sources: Sources = None,
    section: Section = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    strict: Annotated[bool, Option("--strict", help="Treat a warning as an error.")] = False,
    as_json: Json = False,
) -> None:
    """Check a config, and print it in optim-factory's own format with every key filled in.

    The config may be another framework's. Comments at the top say which keys were read, which
    took a default, and which were passed over. In a file with several sections, all are checked.
    """
    with reported(strict=strict):
        configs = _Sources.of(sources, dialect, ignore).load_all(section)
        for name, cfg in configs.items():
            # A scheduler's section alone does not say which optimizer it has to fit.
            if name is None or stated_keys(cfg.optimizer):
                rehearse(cfg)
        if not as_json:
            texts = (account_of(cfg, name) + to_yaml(cfg) for name, cfg in configs.items())
            typer.echo("---\n".join(texts), nl=False)
        elif len(configs) > 1:
            _print_json({name: json.loads(to_json(cfg)) for name, cfg in configs.items()})
        else:
            typer.echo(to_json(*configs.values()), nl=False)


@app.command(no_args_is_help=True)
def explain(
    model: Model,
    sources: Sources = None,
    fit: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Print the least drastic settings that fit the weights, the gradients and the "
            "optimizer state into this much device memory, such as `24GiB`. Activations are not "
            "counted. The command fails if no settings fit.",
        ),
    ] = None,
    ranks: Annotated[
        int, Option(min=1, help="Give the memory of one rank, with FSDP2 over this many ranks.")
    ] = 1,
    section: Section = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    dtype: DType = None,
    meta: Meta = True,
    as_json: Json = False,
) -> None:
    """Show each parameter's algorithm, learning rate and weight decay, and the memory needed."""
    with reported():
        limit = None if fit is None else fitting.parse_size(fit)
        module = load_model(model, meta=meta, dtype=dtype)  # First: its file may register types.
        cfg = _Sources.of(sources, dialect, ignore).load(section)
        plan = factory.explain(module, cfg)
        accumulates = cfg.gradient_accumulation_steps > 1
        budget = fitting.Budget(module, plan, cfg.optimizer, ranks, accumulates)
        sizes, savings = budget.memory(), budget.savings()
        found = None if limit is None else budget.fit(limit)
        if as_json:
            data = {"params": list(plan.params.values()), "frozen": plan.frozen, "memory": sizes}
            data |= {"recipe": plan.recipe, "notes": plan.notes, "savings": savings}
            _print_json(data | ({"fit": found.as_json()} if found else {}))
        else:
            advice = ["", str(found)] if found else fitting.describe_savings(savings)
            typer.echo("\n".join([str(plan), str(sizes), *advice]))
    if found and not found.fits:
        raise typer.Exit(1)


@app.command(no_args_is_help=True)
def plot(
    sources: Sources = None,
    model: Annotated[
        str | None, Option(help=f"Plot the groups of this model. {_MODEL_HELP}")
    ] = None,
    steps: Annotated[
        int | None,
        Option(
            min=1,
            help="How many updates to plot. It is also the total training steps, if the config "
            "has no `num_training_steps`.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(help="Save the plot to this .png, .svg or .pdf file.")
    ] = None,
    section: Section = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    meta: Meta = True,
    as_json: Json = False,
) -> None:
    """Plot each parameter group's learning rate over the run, in the terminal or as an image."""
    with reported():
        module = load_model(model, meta=meta, dtype=None) if model else None
        curves = plotting.trace(_Sources.of(sources, dialect, ignore).load(section), module, steps)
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
        Option(
            "--set",
            "-s",
            metavar="KEY=VALUE",
            help=f"A setting of the benchmark itself: {_BENCH_KEYS}.",
        ),
    ] = None,
    section: Section = None,
    dialect: Dialect = "auto",
    ignore: Ignore = None,
    dtype: DType = None,
    meta: Meta = True,
    as_json: Json = False,
) -> None:
    """Time the optimizer step of this config on this model, and compare it with torch's.

    The weights and gradients are random, and the model's forward pass never runs.
    """
    with reported():
        how = load_settings(settings or [])
        module = load_model(model, meta=meta, dtype=dtype)
        cfg = _Sources.of(sources, dialect, ignore).load(section)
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
    context: typer.Context,
    file: Annotated[str, Argument(help="LLaMA-Factory's own YAML or JSON file.", metavar="FILE")],
    sources: Annotated[
        list[str] | None,
        Argument(
            help="optim-factory's config files, whose keys overrule LLaMA-Factory's, and overrides "
            "of either, such as `optimizer.momentum=0.9` or `output_dir=out`.",
            metavar="CONFIG",
        ),
    ] = None,
    ignore: Ignore = None,
) -> None:
    """Train as `llamafactory-cli train` does, with optim-factory's optimizer."""
    files, overrides = _files_and_overrides(sources or [])
    launching.train_llamafactory([file, *files], overrides, ignore or [], context.obj)


@app.command("wall-x", no_args_is_help=True, context_settings=_PASS_ON)
def train_wall_x(
    context: typer.Context, optim_config: OptimConfig = None, ignore: Ignore = None
) -> None:
    """Train as wall-x's `train_fsdp.py` does, with optim-factory's optimizer.

    It takes that script's arguments, and overrides such as `optimizer.momentum=0.9`. Start it with
    `torchrun --nproc-per-node 8 -m optim_factory.cli wall-x --config FILE`.
    """
    launching.train_rank("wall-x", context.args, optim_config, ignore or [])


@app.command("mindspeed-mm", no_args_is_help=True, context_settings=_PASS_ON)
def train_mindspeed_mm(
    context: typer.Context, optim_config: OptimConfig = None, ignore: Ignore = None
) -> None:
    """Train as MindSpeed-MM's FSDP `trainer.py` does, with optim-factory's optimizer.

    It takes that script's arguments, and overrides such as `optimizer.momentum=0.9`. Start it with
    `torchrun --nproc-per-node 8 -m optim_factory.cli mindspeed-mm FILE`.
    """
    launching.train_rank("mindspeed-mm", context.args, optim_config, ignore or [])


class _Sources(NamedTuple):
    """The config that a command's arguments name."""

    sources: list[Any]
    overrides: list[str]
    dialect: str
    ignore: list[str] | None

    @classmethod
    def of(cls, arguments: list[str] | None, dialect: str, ignore: list[str] | None) -> "_Sources":
        words = arguments or []
        first_flag = next((i for i, word in enumerate(words) if word.startswith("--")), len(words))
        words, flags = words[:first_flag], words[first_flag:]
        files, overrides = _files_and_overrides(words)
        return cls([*files, flags] if flags else files, overrides, dialect, ignore)

    def load_all(self, section: str | None) -> dict[str | None, TrainHyperParams]:
        """The named section, or else each one that the files have. None stands for a whole file."""
        return {name: self._load(name) for name in self._sections(section)}

    def load(self, section: str | None) -> TrainHyperParams:
        first, *others = names = self._sections(section)
        if others:
            raise CommandError(
                f"The config has the sections {listed(map(repr, names), 20)}. Choose one, such as "
                f"--section {first}."
            )
        return self._load(first)

    def _sections(self, section: str | None) -> Sequence[str | None]:
        if section is not None:
            return [section]
        return sections_in(*self.sources, dialect=self.dialect, ignore=self.ignore) or [None]

    def _load(self, section: str | None) -> TrainHyperParams:
        sources, overrides, dialect, ignore = self
        return load_config(
            *sources, overrides=overrides, dialect=dialect, ignore=ignore, section=section
        )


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
