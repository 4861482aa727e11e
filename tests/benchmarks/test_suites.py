import functools
import json

import pytest
import torch

from benchmarks import shapes, suites
from benchmarks.__main__ import main
from optim_factory import explain


@pytest.mark.parametrize(
    ("name", "millions", "matrices"),
    [
        ("two_blocks", 14.2, 8),
        ("gpt2", 60.6, 12),
        ("llama", 13.6, 7),
        ("llama_8b", 218.1, 7),
        ("moe", 9.1, 6),
        ("conv", 11.7, 20),
        ("lora", 13.6, 256),
        ("tiny", 0.8, 1000),
    ],
)
def test_each_shape_set_is_what_the_docs_say(name, millions, matrices):
    with torch.device("meta"):
        model = shapes.SETS[name]()
    plan = explain(model, {"optimizer_type": "muon"})
    assert round(sum(param.numel() for param in model.parameters()) / 1e6, 1) == millions
    assert sum(param.algorithm == "muon" for param in plan.params.values()) == matrices


def test_the_command_runs_every_suite(tmp_path, monkeypatch):
    monkeypatch.setitem(shapes.SETS, "tiny", functools.partial(shapes.blocks, 1, 8, vectors=True))
    monkeypatch.setattr(
        suites, "blocks", lambda depth, width, vectors: shapes.blocks(depth // 8, 8)
    )
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name: None
    )  # No plot, no other baselines.
    keys = "device=cpu sets=[tiny] matrices=[[2,8,12]] rounds=1 warmup=1 memory=false seconds=0.01"
    assert main([*keys.split(), "optimizer.learning_rate=1e-3", f"out={tmp_path}"]) == 0
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert list({result["suite"]: 0 for result in results}) == suites.SuiteSettings().suites
    assert [
        r["skipped"] for r in results if not r["seconds"] and "`seconds`" not in r["skipped"]
    ] == []
    state = {
        r["contender"]: r["state_bytes"] // r["parameters"]
        for r in results
        if r["suite"] == "precision"
    }
    assert (state["bfloat16 stochastic"], state["bfloat16 master"]) == (4, 10)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sets=[gtp2]", "gpt2"),
        ("optimizer.optimizer_type=sgd", "suites"),
        ("optimizer.learning_rat=1", "learning_rate"),
    ],
)
def test_a_bad_key_ends_with_a_message(tmp_path, capsys, override, message):
    assert main(["suites=[precision]", "sets=[moe]", f"out={tmp_path}", override]) == 2
    assert message in capsys.readouterr().err
