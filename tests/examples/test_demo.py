"""The demo and the benchmark that shares its loop, on short runs."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for folder in ("examples", "benchmarks"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return importlib.import_module


def test_held_out_loss_falls_under_both_optimizers(script, capsys):
    script("demo").main(["scheduler.num_training_steps=15", "batch_size_per_gpu=4"])
    output = capsys.readouterr().out
    losses = re.findall(r"^(\w+) +([\d.]+) -> ([\d.]+)", output, re.MULTILINE)
    assert [name for name, _, _ in losses] == ["adamw", "muon"]
    assert all(float(last) < 0.7 * float(first) for _, first, last in losses)
    assert re.search(r"blocks\.\{0\.\.2\}\.qkv\.weight .* muon .* split in 3", output)
    assert imread("out/demo.png").shape[:2] == (480, 1200)


def test_the_held_out_text_is_never_trained_on(script):
    Path("text").write_bytes(b"a" * 900 + b"b" * 100)
    text = script("byte_transformer").Text(Path("text"))
    assert torch.all(text.training == ord("a"))
    assert torch.all(text.held_out == ord("b"))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--text", "absent.txt"], "No such file.*absent.txt"),
        (["--text", "short.txt"], "short.txt has 5 bytes"),
        (["optimizer.learning_rat=1"], "learning_rate"),
        (["optimizer.no_decay_params=[typo]"], "matches no parameter"),
    ],
)
def test_bad_input_ends_with_a_message(script, capsys, argv, message):
    Path("short.txt").write_text("short")
    with pytest.raises(SystemExit, match="2"):
        script("demo").main(argv)
    assert re.search(message, capsys.readouterr().err)


def test_time_to_loss_picks_the_best_rate_and_runs_it_on_every_seed(script):
    Path("text").write_bytes(b"to be or not to be, " * 35)
    options = "batch_size_per_gpu=2 --text text --steps 3 --factors 0.25 1e-4 --seeds 0 1"
    script("time_to_loss").main(options.split())
    results = json.loads(Path("out/time_to_loss.json").read_text())["optimizers"]
    assert [result["best_rate"] for result in results.values()] == [1e-3, 4e-3]
    assert [run["reached"]["steps"] for run in results["adamw"]["runs"]] == [3, 3]
    targets = [run["target"] for run in results["muon"]["runs"]]
    assert targets == [run["losses"][-1] for run in results["adamw"]["runs"]]
    assert Path("out/time_to_loss.png").exists()


def test_the_crossing_is_interpolated(script):
    module = script("time_to_loss")
    history = module.History(steps=[0, 100, 200], seconds=[0, 4, 12], losses=[5, 3, 2])
    assert module.reach(history, 2.75) == {"steps": 125, "seconds": 6}
    assert module.reach(history, 1.5) is None
