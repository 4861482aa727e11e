import io
import re
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.image import imread
from rich.console import Console
from torch import nn

from optim_factory import build_optimizer, build_scheduler, load_config
from optim_factory.cli.plotting import trace

GROUP = "optimizer.lr_groups=[{name: a, lr: 0.5, include: ['1.']}]"
LATE = (
    "optimizer.lr_groups=[{name: a, lr: 0.5, include: ['1.'], start_step: 5, stop_step: 15, "
    "scheduler: {scheduler_type: linear, num_warmup_steps: 2, ramps: {eps: [[0, 1], [4, 2]]}}}]"
)
RAMP = "scheduler.ramps={betas.0: [[0, 0.5], [50%, 0.9]]}"


@pytest.mark.parametrize(
    ("overrides", "needs_model"),
    [
        ([], False),
        (["optimizer.optimizer_type=dmuon", "scheduler.min_lr=1e-5"], False),
        (["optimizer.optimizer_type=dmuon", GROUP], False),
        (["optimizer.optimizer_type=muon", "optimizer.adamw_lr=0.01", GROUP], False),
        ([LATE, RAMP, "optimizer.optimizer_type=dmuon"], False),
        ([GROUP, "optimizer.train_action_expert_only=true"], False),
        (["optimizer.lr_scaling_plan=[{match: '1', scale: 0.5}]"], True),
    ],
)
def test_the_curves_are_those_of_a_real_run(cli, overrides, needs_model):
    overrides = [*overrides, "scheduler.num_warmup_steps=3"]
    cfg, model = load_config(overrides=overrides), runpy.run_path("my_models.py")["small"]()
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, num_training_steps=20)
    rates = []
    for _ in range(20):
        rates.append([group["lr"] for group in optimizer.param_groups])
        scheduler.step()

    line = " ".join(["plot --steps 20 --json", *(f'"{word}"' for word in overrides)])
    with_model = cli.json(f"{line} --model my_models:small")
    assert with_model["updates"] == list(range(20))
    assert sorted(map(tuple, with_model["lr"].values())) == sorted(zip(*rates, strict=True))
    if needs_model:
        assert "--model" in cli.error(line)
    else:
        assert cli.json(line)["lr"] == with_model["lr"]


def test_a_long_run_is_sampled_with_its_peak(cli):
    data = cli.json("plot scheduler.num_training_steps=1e9 scheduler.num_warmup_steps=7 --json")
    assert (len(data["updates"]), data["updates"][-1]) == (1001, 10**9 - 1)
    assert max(data["lr"]["base (adamw)"]) == 1e-4


def test_the_terminal_chart_has_the_curves_shape(cli):
    keys = "scheduler.scheduler_type=step scheduler.step_size=50 scheduler.gamma=0.5"
    lines = cli.text(f"plot {keys} --steps 100").splitlines()
    widths = [line.count("█") for line in lines[:10]]
    assert widths == [widths[0]] * 5 + [2 * widths[0]] * 5
    assert "base (adamw) 0.0001 0.0001 5e-05" in " ".join(" ".join(lines).split())


def test_a_run_of_one_update_at_rate_zero_can_be_plotted(cli):
    assert "base" in cli.text("plot scheduler.lr_start=0 scheduler.num_warmup_steps=5 --steps 1")


def test_it_draws_an_image(cli):
    cli.text("plot optimizer.optimizer_type=dmuon --steps 50 --out plots/lr.png")
    colours = {tuple(p) for p in (imread("plots/lr.png")[..., :3] * 255).round().reshape(-1, 3)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # matplotlib's first two: one for each half.


def test_it_shows_the_ramps_and_when_a_group_is_active(cli):
    curves = trace(load_config(overrides=[LATE, RAMP]), None, 20)
    assert curves.active == {"a": (5, 15)}
    assert curves.ramps["betas.0"][::5] == pytest.approx([0.5, 0.7, 0.9, 0.9])
    assert curves.ramps["eps of a"][4:11] == [1, 1, 1.25, 1.5, 1.75, 2, 2]
    lines = cli.text(f'plot --steps 20 "{LATE}" "{RAMP}"').splitlines()
    assert {"base", "a, active from update 5 to 14", "betas.0", "eps of a"} <= {*lines}


@pytest.mark.parametrize("name", [r"$\foo$", "_hidden"])
def test_a_groups_name_stays_text_in_an_image(tmp_path, name):
    config = load_config(overrides=[LATE.replace("name: a", f"name: '{name}'")])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        trace(config, None, 20).save(path := tmp_path / "lr.svg")
    texts = {element.text for element in ElementTree.parse(path).iter()}
    assert {f"{name} (adamw)", f"eps of {name}", name} <= texts


def test_a_groups_layers_are_one_band_and_every_group_has_its_own_colour(tmp_path):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30)))
    groups = [{"name": f"g{i}", "match": rf"{i}\.", "lr_scale": 0.5} for i in range(14)]
    optimizer = {"layer_decay": 0.9, "lr_groups": groups}
    cfg = load_config({"optimizer": optimizer, "scheduler": {"scheduler_type": "constant"}})
    curves = trace(cfg, model, 5)
    labels = {f"g{i} (adamw)" for i in range(14)} | {"base (adamw, 16 learning rates)"}
    assert set(curves.bands) == labels
    base = [group["lr"] for group in build_optimizer(model, cfg).param_groups[:16]]
    band = curves.bands["base (adamw, 16 learning rates)"]
    assert (band.low[0], band.high[0]) == (min(base), max(base))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        curves.save(path := tmp_path / "lr.svg")
    assert labels <= {element.text for element in ElementTree.parse(path).iter()}
    assert len(set(re.findall(r"stroke: (#\w+); stroke-width: 1.5", path.read_text()))) == 15


def test_equal_bands_are_drawn_once_and_no_name_or_number_is_cut_off(tmp_path):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
    groups = [{"name": "long_" * 20, "match": r"5\.", "lr_scale": 0.5}]
    optimizer = {"optimizer_type": "muon", "layer_decay": 0.9, "lr_groups": groups}
    cfg = load_config({"optimizer": optimizer, "scheduler": {"num_warmup_steps": 10}})
    curves = trace(cfg, model, 100)
    assert "base (adamw and muon, 5 learning rates)" in curves.bands
    Console(file=(text := io.StringIO()), width=60).print(curves)
    assert "…" not in text.getvalue()
    curves.save(path := tmp_path / "lr.png")
    assert (imread(path)[:, [0, -1]] == 1).all()


def test_errors_say_what_to_do(cli, monkeypatch):
    assert "Pass --steps" in cli.error("plot seed=1")
    assert "would never train" in cli.error(f'plot --steps 5 "{LATE}"')
    assert "can move momentum" in cli.error(f'plot --steps 5 optimizer.optimizer_type=sgd "{RAMP}"')
    assert "Use .png" in cli.error("plot --steps 5 --out lr.txt")
    assert not Path("lr.txt").exists()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in cli.error("plot --steps 5 --out lr.png")


def test_a_group_whose_roles_leave_out_matrices_has_no_line_for_muon():
    config = {"optimizer_type": "muon", "lr_groups": [{"name": "a", "roles": ["embedding"]}]}
    lines = trace(load_config(config), None, 5).lines
    assert set(lines) == {"base (muon)", "base (adamw)", "a (adamw)"}
