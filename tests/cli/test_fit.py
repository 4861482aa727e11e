"""`explain` under the keys that save memory, and `--fit`."""

import itertools
from pathlib import Path

import pytest

from optim_factory.cli.fitting import parse_size

MIB = 2**20
MATRIX, COUNT = 4 * 4096**2, 64
MODEL = f"""
from torch import nn
def wide():
    return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range({COUNT})))
def tied():
    model = wide()
    model[1].weight = model[0].weight
    return model
def giant():
    return {{"a": nn.ModuleList(nn.Linear(2**14, 2**14, bias=False) for _ in range(3))}}
"""
ARGUMENTS = {
    "state_dtype": "optimizer.state_dtype=int8",
    "precision": "--dtype bfloat16",
    "step_in_backward": "optimizer.step_in_backward=true",
    "offload_state": "optimizer.offload_state=true",
}


@pytest.fixture(autouse=True)
def _models(cli):
    Path("my_models.py").write_text(MODEL)


def memory(cli, more, model="wide"):
    return cli.json(f"explain my_models:{model} --json {more}")["memory"]


def total(sizes):
    return sizes["weights"] + sizes["gradients"] + sizes["state"]


def test_the_new_keys_are_counted(cli):
    assert memory(cli, ARGUMENTS["step_in_backward"])["gradients"] == MATRIX + 16 * MIB
    assert memory(cli, ARGUMENTS["step_in_backward"], "tied")["gradients"] == 3 * MATRIX + 16 * MIB
    offloaded = memory(cli, ARGUMENTS["offload_state"])
    assert (offloaded["state"], offloaded["offloaded_state"]) == (256 * MIB, 2 * COUNT * MATRIX)
    muon = memory(cli, f"{ARGUMENTS['offload_state']} optimizer.optimizer_type=muon", "giant")
    assert muon["state"] == 4 * 2**28


def test_the_advice_is_the_mildest_that_fits_and_gives_the_memory_that_it_prints(cli):
    choices = [{*c} for size in range(5) for c in itertools.combinations(ARGUMENTS, size)]
    choices.sort(key=lambda keys: [key in keys for key in reversed(ARGUMENTS)])
    sizes = [memory(cli, " ".join(map(ARGUMENTS.get, keys))) for keys in choices]
    advised = set()
    for gib in (16, 12, 9, 7, 5, 3):
        fit = cli.json(f"explain my_models:wide --json --fit {gib}GiB")["fit"]
        first = next(i for i, each in enumerate(sizes) if total(each) <= gib * 2**30)
        assert {change["key"] for change in fit["changes"]} == choices[first]
        assert fit["memory"] == sizes[first]
        advised.add(first)
    assert len(advised) == 6


def test_it_says_what_each_change_costs_and_what_else_would_do(cli):
    text = cli.text("explain my_models:wide --fit 12GiB")
    assert "state_dtype: int8\n      Each update is off" in text
    assert "offload_state: true alone fits too" in text
    assert "Under FSDP2 on 2 ranks" in text
    assert "lion, it fits without offload" in cli.text("explain my_models:wide --fit 3.5GiB")
    assert "lion" not in cli.text("explain my_models:wide --fit 3GiB")
    assert "fits into 17.2 GB (16 GiB) as it is" in cli.text("explain my_models:wide --fit 16GiB")


def test_it_fails_where_nothing_fits_and_advises_nothing_that_the_config_rules_out(cli):
    result = cli("explain my_models:wide --fit 3GiB optimizer.clip_scope=global")
    assert (result.exit_code, "No settings fit" in result.stdout) == (1, True)
    assert "step_in_backward: true" not in result.stdout
    assert "rules out step_in_backward" in result.stdout
    accumulating = cli.text("explain my_models:wide --fit 5GiB gradient_accumulation_steps=4")
    assert "step_in_backward: true" not in accumulating
    assert "gradient_accumulation_steps rules out step_in_backward" in accumulating
    theirs = cli("explain my_models:wide --fit 3GiB optimizer.optimizer_type=torch.optim.RMSprop")
    assert "need a built-in optimizer type" in theirs.stdout
    unknown = "explain my_models:wide --fit 3GiB optimizer.optimizer_type=torch.optim.SparseAdam"
    assert "needs the size of the optimizer state" in cli.error(unknown)


def test_sizes(cli):
    assert [*map(parse_size, ["24GiB", "1.5 gb", "512MiB"])] == [24 * 2**30, 15 * 10**8, 512 * MIB]
    for text in ("24", "24G", "0GB", "GiB"):
        assert "such as 24GiB" in cli.error(f"explain my_models:wide --fit {text}")
