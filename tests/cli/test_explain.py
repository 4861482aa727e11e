"""`explain`, and `bench`, which takes its model in the same way."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from optim_factory import (
    OptimizerConfig,
    SchedulerConfig,
    build_optimizer,
    explain,
    load_config,
)
from optim_factory.registry import OPTIMIZERS, SCHEDULERS
from tests.cli.built_in import built_in
from tests.config.helpers import isolate
from tests.optimizer.support import train, wide_net

MUON = "optimizer.optimizer_type=muon"
LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


def small():
    return runpy.run_path("my_models.py")["small"]()


def write_model(config):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))


def allocated(model, overrides):
    """The bytes of the state after a real step, but for the step counters."""
    optimizer = build_optimizer(model, load_config(overrides=overrides))
    train(model, optimizer, [0])
    return sum(t.nbytes for state in optimizer.state.values() for t in state.values() if t.ndim)


@pytest.mark.parametrize("spec", ["my_models:small", "my_models.py:small", "my_models:built"])
def test_it_prints_the_plan_of_a_callable(cli, spec):
    plan = explain(small(), {"optimizer_type": "muon"})
    assert cli.text(f"explain {spec} {MUON}").startswith(f"{plan}\nmemory: weights 3.5 kB")


def test_json_has_every_parameter(cli):
    data = cli.json(f"explain my_models:small {MUON} --json")
    params = {param["name"]: param for param in data["params"]}
    assert list(params) == ["0.weight", "1.weight", "1.bias", "2.weight", "3.bias"]
    assert (params["0.weight"]["aliases"], data["frozen"]) == (["3.weight"], ["2.bias"])
    assert params["1.weight"]["algorithm"] == "muon"
    assert (data["memory"]["weights"], data["memory"]["gradients"]) == (866 * 4, 858 * 4)


@pytest.mark.parametrize("rule", built_in(OPTIMIZERS))
@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "native"), ("bfloat16", "master"), ("float16", "master")]
)
def test_the_states_memory_is_what_a_step_allocates(cli, rule, dtype, precision):
    overrides = [f"optimizer.optimizer_type={rule}", f"optimizer.precision={precision}"]
    data = cli.json(f"explain my_models:small {' '.join(overrides)} --dtype {dtype} --json")
    assert data["memory"]["state"] == allocated(small().to(getattr(torch, dtype)), overrides)


@pytest.mark.parametrize("rule", ["adamw", "muon", "torch.optim.RMSprop"])
def test_the_average_of_the_weights_is_counted(cli, rule):
    line = f"explain my_models:small optimizer.optimizer_type={rule} --json"
    without, with_it = (
        cli.json(f"{line} {more}")["memory"] for more in ("", "optimizer.weight_average.decay=0.9")
    )
    assert with_it["state"] == without["state"] + without["gradients"]
    group = "optimizer.lr_groups=[{name: a, include: ['0.'], weight_average: false}]"
    in_part = cli.json(f'{line} optimizer.weight_average.decay=0.9 "{group}"')["memory"]
    assert in_part["state"] == with_it["state"] - small()[0].weight.nbytes


def test_it_shows_the_schedules_and_the_ramps(cli):
    line = "explain my_models:small scheduler.num_training_steps=50"
    line += " 'scheduler.ramps.weight_decay=[[0, 0.2], [30, 0]]'"
    recipe = cli.json(f"{line} --json")["recipe"]
    assert any("weight_decay" in each for each in recipe)
    assert "\n".join(recipe) in cli.text(line)


@pytest.mark.parametrize(("cls", "state"), [("RMSprop", "3.5 kB"), ("SparseAdam", "unknown")])
def test_another_packages_state_is_measured_where_it_can_be(cli, monkeypatch, cls, state):
    monkeypatch.setitem(OPTIMIZERS.classes, "theirs", OptimizerConfig)
    monkeypatch.setitem(OPTIMIZERS._builders, "theirs", lambda g, _: getattr(torch.optim, cls)(g))
    shown = cli.text("explain my_models:small optimizer.optimizer_type=theirs")
    assert shown.endswith(f"optimizer state {state}\n")


def test_a_70b_model_needs_only_its_config(cli):
    write_model(LLAMA_70B)
    lines = cli.text(f"explain model {MUON}").splitlines()
    assert len(lines) < 25
    assert "muon: 560 tensors, 68,451,041,280 weights" in lines
    assert "memory: weights 141.1 GB, gradients 141.1 GB, optimizer state 145.3 GB" in lines


@pytest.mark.parametrize("architectures", [["GPT2LMHeadModel"], None])
def test_a_tied_head_stays_tied_without_weights(cli, architectures):
    write_model({"model_type": "gpt2", "n_layer": 1, "architectures": architectures})
    embedding = cli.json("explain model --json")["params"][0]
    assert embedding["aliases"] == (["lm_head.weight"] if architectures else [])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("no_models:small", "No module named 'no_models'"),
        ("no_models.py:small", "There is no file no_models.py"),
        ("my_models.py", "my_models.py:function"),
        ("my_models:smal", "no attribute 'smal'"),
        ("my_models:number", "neither callable nor a model"),
        ("my_models:nothing", "not NoneType"),
        ("my_models:needs_a_width", "It must take no arguments"),
        ("my_models:reads_a_value", "--no-meta"),
        (".", "Cannot read a model's config from ."),
        ("my_models:small optimizer.no_decay_params=[nrm]", "no_decay_params"),
    ],
)
def test_a_bad_model_is_explained(cli, spec, message):
    assert message in cli.error(f"explain {spec}")


def test_a_model_that_cannot_be_built_on_meta_is_built_for_real(cli):
    assert "4x4" in cli.text("explain my_models:reads_a_value --no-meta")


def test_without_transformers_the_error_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in cli.error("explain some/model")


def test_bench_times_the_users_model_and_config(cli):
    quick = "-s device=cpu -s rounds=2 -s seconds=0.05 -s memory=false -s peers=[] -s out=results"
    report = cli.json(f"bench my_models:small {MUON} {quick} --json")
    assert report == json.loads(Path("results/bench.json").read_text())
    ours = report["results"][0]
    assert (ours["suite"], ours["parameters"], ours["role"]) == ("muon", 858, "ours")
    assert min(ours["seconds"]) > 0
    assert "adamw: my_models:small" in cli.text(f"bench my_models:small {quick}")


def test_bench_refuses_bad_settings_and_a_model_that_cannot_fit(cli):
    assert "Did you mean 'rounds'?" in cli.error("bench my_models:small -s round=2")
    assert "fewer of the same layers" in cli.error("bench my_models:huge -s device=cpu")


def test_the_models_file_may_register_the_optimizer(cli, monkeypatch):
    isolate(monkeypatch, OPTIMIZERS)
    with Path("my_models.py").open("a") as file:
        file.write(
            "import optim_factory as of\n"
            "of.register_optimizer('mine')(lambda groups, config: torch.optim.Rprop(groups))\n"
            "@of.register_optimizer_config('mine')\n"
            "class Mine(of.OptimizerConfig): ...\n"
        )
    params = cli.json("explain my_models:small optimizer.optimizer_type=mine --json")["params"]
    assert {param["algorithm"] for param in params} == {"mine"}


def test_a_plug_ins_refusal_is_a_message(cli, monkeypatch):
    for registry, base in ((OPTIMIZERS, OptimizerConfig), (SCHEDULERS, SchedulerConfig)):
        isolate(monkeypatch, registry)
        registry.register_config("mine")(type("Mine", (base,), {}))
    OPTIMIZERS.register_builder("mine")(lambda groups, config: torch.optim.Rprop(groups, lr=-1))
    SCHEDULERS.register_builder("mine")(lambda config: lambda t: 1 - t)
    assert "Cannot build mine" in cli.error("explain my_models:small optimizer.optimizer_type=mine")
    assert "-1.0 at update 2" in cli.error("plot scheduler.scheduler_type=mine --steps 5")


def test_each_saving_is_what_that_change_gives_and_ranks_share_the_rows(cli):
    def explained(more):
        data = cli.json(f"explain tests.optimizer.support:wide_net --json {more}")
        return sum(data["memory"][key] for key in ("weights", "gradients", "state")), data

    now, data = explained("--ranks 3")
    changes = {
        "state_dtype: int8": "--ranks 3 optimizer.state_dtype=int8",
        "precision: stochastic  # with the model in bfloat16": "--ranks 3 --dtype bfloat16",
        "optimizer_type: adafactor": "--ranks 3 optimizer.optimizer_type=adafactor",
        "FSDP2 on 6 ranks": "--ranks 6",
    }
    expected = {label: now - explained(more)[0] for label, more in changes.items()}
    assert data["savings"] == expected | {"FSDP2's CPU offload": now}
    first_shards = (param.chunk(3)[0] for param in wide_net().parameters())
    assert data["memory"]["weights"] == sum(shard.nbytes for shard in first_shards)
    int8 = "optimizer.state_dtype=int8"
    assert explained(int8)[1]["memory"]["state"] == allocated(wide_net(), [int8])
    assert "less with state_dtype: int8" in cli.text("explain tests.optimizer.support:wide_net")
