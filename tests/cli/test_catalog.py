"""`list` and `schema`."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator
from typer.testing import CliRunner

from optim_factory import ConfigError, load_config
from optim_factory.cli.app import app
from optim_factory.cli.schema import json_schema
from optim_factory.config import to_yaml
from tests.cli.built_in import TYPES

ROOT = Path(__file__).parents[2]


def as_json(value):
    return json.loads(json.dumps(value))


def test_help_names_every_command_and_each_has_its_own(cli):
    for command in ("list", "check", "explain", "plot", "bench", "schema"):
        assert f" {command} " in cli.text("--help")
        assert f"optim-factory {command}" in cli.text(f"{command} -h")


@pytest.mark.parametrize(("kind", "name"), TYPES)
def test_list_gives_the_defaults_that_a_config_gets(cli, kind, name):
    (entry,) = cli.json(f"list {name} --json")
    loaded = dataclasses.asdict(getattr(load_config({f"{kind}_type": name}), kind))
    assert loaded.pop(f"{kind}_type") in (entry["name"], *entry["aliases"])
    assert {key: about["default"] for key, about in entry["keys"].items()} == as_json(loaded)
    assert entry["description"]
    assert all(about["description"] for about in entry["keys"].values())


def test_list_shows_only_the_named_types(cli):
    shown = " ".join(cli.text("list muon").split())
    assert "ns_steps: 5 Newton-Schulz iterations." in shown
    assert "per_head: false" in shown
    assert not any(other in shown for other in ("muon_lr", "max_grad_norm", "start_step"))
    assert "max_grad_norm: 1.0" in " ".join(cli.text("list muon --shared").split())
    assert len(cli.text("list lion").splitlines()) < 15
    assert "Did you mean 'muon'?" in cli.error("list moun")


def test_the_reference_has_one_row_for_an_inherited_key_and_names_it_under_each_type(cli):
    page = cli.text("list --markdown")
    for key in ("max_grad_norm", "ns_steps", "min_lr", "decay_end_step", "start_step"):
        assert page.count(f"\n| `{key}` |") == 1
    for kind, name in TYPES:
        (entry,) = cli.json(f"list {name} --json")
        shared, own = (
            page.partition(f"{title}\n")[2].partition("\n#")[0]
            for title in (f"The `{kind}` section", f"`{kind}_type: {entry['name']}`")
        )
        assert [key for key in entry["keys"] if f"`{key}`" not in shared + own] == []


@pytest.fixture(scope="module")
def validator():
    schema = as_json(json_schema())
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def test_the_command_prints_the_schema(cli, validator):
    assert cli.json("schema") == validator.schema


@pytest.mark.parametrize(("kind", "name"), TYPES)
def test_the_schema_takes_every_types_defaults_in_each_layout(validator, kind, name):
    whole = as_json(dataclasses.asdict(load_config({f"{kind}_type": name})))
    for layout in (whole, whole[kind], {"hyperparams": whole, "data": {"path": "x"}}):
        validator.validate(layout)


def test_the_schema_takes_the_examples_and_interpolations(validator):
    for path in (ROOT / "examples" / "configs").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    validator.validate({"optimizer": {"learning_rate": "${lr}", "betas": [0.9, "${b}"]}})
    validator.validate({"optimizer": {"ns_steps": 4}, "scheduler": "${preset}"})


@pytest.mark.parametrize("rule", ["muon", "dmuon"])
def test_the_schema_takes_a_recipe_as_written_and_as_saved(validator, rule):
    group = {"name": "a", "match": "h", "roles": ["head"], "betas": [0.8, 0.9], "momentum": 0.5}
    group["scheduler"] = {"scheduler_type": "linear", "num_warmup_steps": 5}
    group["scheduler"]["ramps"] = {"betas.0": [[0, 0.8], ["50%", 0.9]], "eps": None}
    splits = [{"match": "q", "per_head": True}, "auto"]
    written = {"optimizer_type": rule, "lr_groups": [group], "splits": splits}
    validator.validate(written | {"splits": "auto", "width": {"base": 2, "model": 8}})
    validator.validate(yaml.safe_load(to_yaml(written)))


@pytest.mark.parametrize(
    "optimizer",
    [
        {"optimizer_type": "moun"},
        {"lerning_rate": 0.1},
        {"optimizer_type": "muon", "lerning_rate": 0.1},
        {"learning_rate": -1},
        {"learning_rate": "fast"},
        {"precision": "double"},
        {"optimizer_type": "adamw", "betas": [0.9]},
        {"optimizer_type": "adamw", "betas": [0.9, 1]},
        {"optimizer_type": "muon", "ns_steps": 1.5},
        {"optimizer_type": "muon", "splits": [{"parts": 3}]},
        {"lr_groups": [{"name": "a", "include": "head"}]},
        {"optimizer_type": "adamw", "lr_groups": [{"name": "a", "match": "h", "momentum": 0.5}]},
        {"optimizer_type": "adamw", "lr_groups": [{"name": "a", "match": "h", "eps": -1}]},
        {"lr_groups": [{"name": "a", "match": "h", "scheduler": {"scheduler_type": "cosin"}}]},
        {"lr_groups": [{"name": "a", "roles": ["heads"]}]},
        {"optimizer_type": "muon", "splits": "atuo"},
        {"width": {"base": 256}},
        {"lr_groups": [{"name": "a", "match": "h", "scheduler": {"ramps": {"eps": [0, 1]}}}]},
        {"lr_groups": [{"name": "a", "match": "h", "scheduler": {"ramps": 3}}]},
    ],
)
def test_the_schema_refuses_what_the_loader_refuses(validator, optimizer):
    with pytest.raises(ConfigError):
        load_config({"optimizer": optimizer})
    assert not validator.is_valid({"optimizer": optimizer})
    assert not validator.is_valid({"hyperparams": {"optimizer": optimizer}})


def test_list_prints_where_the_output_is_not_unicode():
    result = CliRunner(charset="ascii").invoke(app, ["list"], catch_exceptions=False)
    assert (result.exit_code, "inverse_sqrt" in result.stdout) == (0, True)


def test_list_knows_another_packages_class(cli):
    assert "prodigyopt" in cli.text("list")
    assert "args: {}" in cli.text("list torch.optim.SGD")
    assert "Did you mean 'SGD'" in cli.error("list torch.optim.SGE")
    assert "no such optimizer" in cli.error("check optimizer.optimizer_type=adamw.")
