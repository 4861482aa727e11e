"""The search, the cache and the arithmetic of the training benchmarks, and their commands."""

import json
import math
import re
from pathlib import Path

import pytest

from optim_factory import explain, load_config

TINY = ["--text", "text", "--steps", "2", "--batch", "2"]


@pytest.fixture
def benchmark(script):
    Path("text").write_bytes(b"to be or not to be, " * 35)
    return lambda name: script(f"benchmarks.{name}")


@pytest.fixture
def settings(benchmark):
    runs = benchmark("runs")
    return runs.read_settings(runs.RECIPE) | {runs.TOTAL_STEPS: 10, runs.BATCH: 4, "seed": 0}


def test_the_search_finds_the_bottom_of_a_bowl_and_tries_no_point_twice(benchmark):
    tuning, axes = benchmark("tuning"), {"x": range(10), "y": range(10)}

    def search(budget):
        def bowl(point):
            return (point["x"] - 8) ** 2 + (point["y"] - 2) ** 2

        return tuning.search(bowl, axes, {"x": 3, "y": 5}, budget)

    trials = search(100)
    assert tuning.best(trials) == {"x": 8, "y": 2}
    assert len({tuple(point.values()) for point, _ in trials}) == len(trials)
    assert search(4) == trials[:4]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_every_value_of_the_search_is_a_different_config(benchmark, optimizer):
    tuning = benchmark("tuning")
    for name, values in tuning.AXES.items():
        configs = set()
        for value in values:
            settings = tuning.settings_at(tuning.START | {name: value}, optimizer)
            overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
            configs.add(repr(load_config(overrides=overrides)))
        assert len(configs) == len(values)


@pytest.mark.parametrize(("target", "steps"), [(2.75, 225), (2, 300), (9, 100), (0.5, None)])
def test_the_horizon_is_interpolated(benchmark, target, steps):
    losses = {100: 5, 200: 3, 300: 2, 400: 1}
    for expected in losses:
        assert benchmark("time_to_loss").steps_to(target, losses.get, [*losses], expected) == steps


def test_a_run_is_computed_once_for_its_settings_and_text(benchmark, settings):
    def loss(settings, text="text"):
        return benchmark("runs").Runs(Path("runs.jsonl"), Path(text)).loss(settings, 32)

    Path("other").write_bytes(b"that is the question" * 35)
    first = loss(settings)
    assert loss(dict(reversed(settings.items()))) == first
    assert len({first, loss(settings | {"seed": 1}), loss(settings, "other")}) == 3
    assert len(Path("runs.jsonl").read_text().splitlines()) == 3


def test_a_run_that_diverges_ranks_last(benchmark, settings):
    runs = benchmark("runs").Runs(Path("runs.jsonl"), Path("text"))
    assert runs.loss(settings | {"optimizer.learning_rate": 1e30}, 32) == math.inf


def test_the_recipe_trains_with_the_rates_that_its_comments_give(benchmark, script, settings):
    runs = benchmark("runs")
    plans = explain(script("byte_transformer").ByteTransformer(32), load_config(runs.RECIPE)).params
    names = ("tokens", "blocks.0.up", "blocks.0.out", "blocks.0.down", "norm", "head")
    rates = [plans[f"{name}.weight"].lr for name in names]
    assert rates == pytest.approx([0.032, 0.0448, 0.016, 0.0224, 0.016, 0.008])
    assert runs.Runs(Path("runs.jsonl"), Path("text")).loss(settings, 32) < math.log(256) / 2


def test_both_optimizers_get_the_budget_and_the_winners_run_on_other_seeds(benchmark):
    benchmark("time_to_loss").main([*TINY, *["--search", "3", "--width", "32", "--seeds", "7"]])
    records = [json.loads(line) for line in Path("out/runs.jsonl").read_text().splitlines()]
    report = json.loads(Path("out/time_to_loss.json").read_text())
    for name in ("adamw", "muon"):
        own = [record for record in records if record["run"]["optimizer.optimizer_type"] == name]
        assert [record["run"]["seed"] for record in own[:4]] == [0, 0, 0, 7]
        winner = min(own[:3], key=lambda record: record["loss"])["run"] | {"seed": 7}
        assert report["final"][name] == [r["loss"] for r in own if r["run"] == winner]
    assert Path("out/time_to_loss.png").exists()


def test_without_a_search_one_race_runs_only_its_two_contenders(benchmark, capsys):
    benchmark("time_to_loss").main([*TINY, *["--races", "recipe", "--width", "32", "--seeds", "7"]])
    runs = [json.loads(line)["run"] for line in Path("out/runs.jsonl").read_text().splitlines()]
    kinds = {(run["optimizer.optimizer_type"], run["seed"]) for run in runs}
    assert kinds == {("muon", 7), ("normuon", 7)}
    assert "muon's loss" in capsys.readouterr().out


def test_the_time_counts_the_cost_of_a_step(benchmark):
    report = {
        "full": 400,
        "trials": {},
        "final": {"adamw": [2, 2], "muon": [1, 1], "recipe": [1, 1]},
        "steps": {"muon": [200, 240], "recipe": [300, None]},
        "step_seconds": {"adamw": 1, "muon": 1.2, "recipe": 1},
    }
    summary = benchmark("time_to_loss").summary(report)
    assert "55% (50% to 60%) of its steps and 66% (60% to 72%) of its time" in summary
    assert "misses muon's loss on 1 of 2 seeds" in summary


def test_each_removal_changes_the_run(benchmark, capsys):
    benchmark("ablation").main([*TINY, *["--width", "32", "--seeds", "1"]])
    losses = {json.loads(line)["loss"] for line in Path("out/runs.jsonl").read_text().splitlines()}
    assert len(losses) == 1 + capsys.readouterr().out.count("without") == 6


def test_the_width_key_changes_the_sweep(benchmark, capsys):
    benchmark("width_sweep").main([*TINY, "--widths", "32"])
    rows = re.findall(r"^ +32 .*", capsys.readouterr().out, re.MULTILINE)
    assert len(set(rows)) == 4
    assert Path("out/width.png").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--steps 0", "must be positive"),
        ("--width 50", "multiple of 32"),
        ("--recipe x.yaml", "x.yaml"),
    ],
)
def test_bad_input_ends_with_a_message(benchmark, capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        benchmark("time_to_loss").main([*TINY, *argv.split()])
    assert re.search(f"error: .*{message}", capsys.readouterr().err)
