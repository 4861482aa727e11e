"""Times optimizer steps beside their baselines, on any device: settings -> cases -> report."""

from optim_factory.cli.bench.baselines import Baseline
from optim_factory.cli.bench.cases import Case, Contender, Work
from optim_factory.cli.bench.race import measure
from optim_factory.cli.bench.report import Report, Result
from optim_factory.cli.bench.settings import BenchSettings, load_settings
from optim_factory.cli.bench.steps import step_case

__all__ = [
    "Baseline",
    "BenchSettings",
    "Case",
    "Contender",
    "Report",
    "Result",
    "Work",
    "load_settings",
    "measure",
    "step_case",
]
