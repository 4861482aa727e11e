import json

import pytest
import torch
from rich.console import Console
from torch import nn

from optim_factory import ConfigError, build_optimizer, registered_optimizers
from optim_factory.cli.bench import Case, Contender, Work, load_settings, measure, probes, step_case
from optim_factory.cli.bench.baselines import matrices, plain_newton_schulz
from optim_factory.plan import MatrixView
from tests import oracles

QUICK = ["device=cpu", "rounds=2", "warmup=1", "seconds=1", "memory=false"]


@pytest.fixture
def calls(monkeypatch):
    """A log of the calls of fake contenders, whose clock reads what they return."""
    monkeypatch.setattr(probes, "clock", lambda run, device: r if type(r := run()) is float else 0)
    return []


def fake(name, seconds, calls, role="peer", scale=1.0, **keys):
    return Contender(
        name, lambda: Work(lambda: calls.append(name) or seconds, scale=scale), role, **keys
    )


def race(contenders, *overrides):
    report = measure([Case("suite", "case", contenders)], load_settings([*QUICK, *overrides]))
    return {result.contender: result for result in report.results}


def test_contenders_take_turns_in_rotation_after_warming_up(calls):
    rivals = [
        fake("a", 0.1, calls, "ours"),
        fake("b", 0.3, calls),
        fake("c", 0.1, calls, scale=0.5),
    ]
    results = race(rivals, "rounds=3")
    assert "".join(calls) == "abc" + "abc" + "bca" + "cab"
    assert [result.ratio for result in results.values()] == pytest.approx([1, 3, 0.5])
    assert results["b"].seconds == [0.3] * 3


def test_slow_contenders_keep_to_the_budget(calls):
    rivals = [
        fake("ours", 0.6, calls, "ours"),
        fake("slow", 0.9, calls, estimate=0.9),
        fake("hopeless", 50.0, calls, estimate=50),
    ]
    results = race(rivals, "rounds=5")
    assert [len(result.seconds) for result in results.values()] == [2, 1, 0]
    assert calls.count("slow") == 1
    assert "up to 50 s" in results["hopeless"].skipped


def test_a_broken_baseline_is_reported_and_a_broken_one_of_ours_raises(calls):
    broken = Contender("broken", lambda: Work(lambda: 1 / 0))
    assert "ZeroDivisionError" in race([fake("a", 0.1, calls, "ours"), broken])["broken"].skipped
    with pytest.raises(ZeroDivisionError):
        race([broken._replace(role="ours")])


def test_baselines_are_chosen_by_regex(calls):
    rivals = [fake("a", 0.1, calls, "ours"), fake("torch x", 0.1, calls), fake("b", 0.1, calls)]
    assert list(race(rivals, "peers=[torch]")) == ["a", "torch x"]


def test_the_peak_counts_what_is_live_at_once():
    def allocate():
        torch.empty(1000)
        return [torch.empty(250), torch.empty(1500)]

    assert probes.peak_bytes(allocate, torch.device("cpu"))[1] == 4 * 1750


def small_model():
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Embedding(10, 8), nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 10)
        )
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "kind", ["adamw", "muon", "ema_adamw", "lamb", "sgd", "adam", "adagrad", "lion", "adafactor"]
)
def test_every_contender_of_a_rule_moves_every_weight(kind):
    assert kind in registered_optimizers()
    model = small_model()
    case = step_case(
        "small", model, {"optimizer_type": kind, "learning_rate": 0.1}, load_settings(QUICK)
    )
    assert model[3].weight is model[0].weight
    assert case.parameters == sum(param.numel() for param in model.parameters())
    for contender in case.contenders:
        if contender.role != "bound" and not contender.name.startswith("HeavyBall"):  # It compiles.
            before = [param.clone() for param in model.parameters()]
            work = contender.build()
            work.reset()
            work.run()
            assert not any(map(torch.equal, before, model.parameters())), contender.name


def test_a_baseline_does_the_same_job_as_ours_clipping_included():
    cfg = {"optimizer_type": "sgd", "learning_rate": 0.5, "max_grad_norm": 1e-3, "momentum": 0.9}
    model, moves = small_model(), []
    for contender in step_case("small", model, cfg, load_settings(QUICK)).contenders:
        before, work = model[1].weight.clone(), contender.build()
        for _ in range(2):
            work.reset()
            work.run()
        moves.append(model[1].weight - before)
    for move in moves[1:]:
        torch.testing.assert_close(move, moves[0], rtol=1e-3, atol=1e-8)


def test_the_plain_loop_is_newton_schulz():
    x = oracles.matrix_with_spectrum("1/k", 30, 12)
    exact = oracles.newton_schulz(x, oracles.JORDAN * 5)
    assert oracles.relative_error(plain_newton_schulz(x), exact) < 1e-4
    assert oracles.relative_error(plain_newton_schulz(torch.stack([x, 9 * x]))[1], exact) < 1e-4


def test_baselines_see_the_matrices_that_ours_does():
    params = [torch.ones(shape) for shape in [(6, 4), (5, 2, 3, 3), (2, 3, 4)]]
    for param in params:
        param.grad = torch.ones_like(param)
    views = [MatrixView(splits=(4, 2)), MatrixView(), MatrixView(1, stacked=True)]
    cuts = matrices([{"params": params, "matrices": views}], unstack=True)
    assert [cut.grad.shape for cut in cuts] == [(4, 4), (2, 4), (5, 18), (3, 4), (3, 4)]


def test_a_report_has_a_table_json_a_plot_and_a_labelled_trace(tmp_path):
    keys = [
        "memory=true",
        "peers=[plain]",
        "seconds=0.01",
        "profile.enabled=true",
        f"out={tmp_path}",
    ]
    settings, model = load_settings([*QUICK, *keys]), small_model()
    report = measure([step_case("small", model, {"optimizer_type": "muon"}, settings)], settings)
    ours = report.results[0]
    state = build_optimizer(model, {"optimizer_type": "muon"}).state.values()
    assert ours.state_bytes == sum(tensor.nbytes for each in state for tensor in each.values())

    console = Console(record=True, width=80)
    console.print(report)
    text = console.export_text()
    assert f"optim-factory, ran: {ours.kernels[0]}" in text
    assert "…" not in text
    saved, plot = report.save(tmp_path)
    assert json.loads(saved.read_text())["results"][0]["seconds"] == ours.seconds
    assert plot.read_bytes().startswith(b"\x89PNG")
    (trace,) = (tmp_path / "traces").iterdir()
    labels = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert [labels.count(f"optim_factory.{phase}") for phase in ("norm", "update", "muon")] == [
        2
    ] * 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("round=3", "Did you mean 'rounds'"),
        ("rounds=0", "at least 1"),
        ("rounds", "key=value"),
        ("peers=[a", r"\[a,b\]"),
        ("profile.active=many", "profile.active"),
        ("device=tpu", "not on this machine"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_settings([override])
