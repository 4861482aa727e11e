"""Argv lists, Hydra files, merge keys and objects: each is read, or told what was not."""

import warnings

import pytest

from optim_factory import load_config
from tests.config.helpers import ignored, refusal, write

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("rest", "name", "words"),
    [
        ("--swiglu optimizer.eps=0.02", "optimizer.eps", "optimizer.eps=0.02 is not a flag"),
        ("--seq-length 8 learning_rate=0.02", "learning_rate", "is not a flag"),
        ("--swiglu $OPTIMIZER_ARGS", "OPTIMIZER_ARGS", "is not expanded"),
        ("--swiglu $OPTIMIZER_ARGS --spec layers.py", "OPTIMIZER_ARGS", "is not expanded"),
        ("--swiglu ${OPTIMIZER[@]}", "OPTIMIZER", "is not expanded"),
        ('--swiglu "$@"', "@", "is not expanded"),
        ("--seq-length 8 ${MORE}", "MORE", "is not expanded"),
        ("--swiglu # --lr 0.02", "lr", "'# --lr 0.02' is taken for a comment"),
        ("--swiglu #--lr 0.02", "lr", "is taken for a comment"),
    ],
)
def test_a_word_after_an_unread_flag_is_not_swallowed(rest, name, words):
    config = ignored(name, words, f"--lr 0.5 {rest} --train-iters 9".split())
    assert config == load_config(["--lr 0.5 --train-iters 9"])


def test_a_comment_without_a_setting_may_still_hide_where_it_ends():
    with pytest.warns(UserWarning, match="is taken for a comment"):
        assert load_config(["#", "note", "--lr", "0.5"]).optimizer.learning_rate == 0.5


def test_lines_of_flags_may_have_comments_and_paths():
    lines = ["--lr 0.5 --save $DIR", "# --lr 0.02 --seed 1", "--swiglu # --lr 1\n--train-iters 9"]
    assert load_config(lines) == load_config(["--lr 0.5 --train-iters 9"])


GROUPS = {
    "optimizer/muon": "defaults: [base]\noptimizer_type: muon\nmomentum: 0.8",
    "optimizer/adamw": "optimizer_type: adamw",
    "optimizer/base": "learning_rate: 0.25",
    "scheduler/linear": "scheduler_type: linear",
    "experiment/long": "# @package _global_\ndefaults: [{override /optimizer: muon}]\nseed: 7",
    "common": "defaults: [{optimizer: muon}]\nnum_epoch: 3",
}


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [{optimizer: muon}, {scheduler: linear}, _self_]\noptimizer: {momentum: 0.5}",
        "defaults: [_self_, {optimizer: muon}]\noptimizer: {momentum: 0.5}",
        "defaults: [common, {optional scheduler: none}, {override hydra/job_logging: none}]",
        "defaults: [{optimizer: adamw}, {experiment: long}, {scheduler: null}]",
        "defaults: [{optimizer@hyperparams.optimizer: muon}, _self_]\nhyperparams: {seed: 1}",
        "defaults: [optimizer/muon]",
    ],
)
def test_a_defaults_list_is_composed_as_hydra_does(tmp_path, text):
    hydra = pytest.importorskip("hydra")
    for name, content in GROUPS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path, content, f"{name}.yaml")
    config = load_config(write(tmp_path, text))
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        node = _quietly(hydra.compose, "run")
    assert config == load_config(node)
    assert config.optimizer.optimizer_type == "muon"


def _quietly(call, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Hydra asks for `_self_`.
        return call(*arguments)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("optimizer: muonn", "muonn.yaml .* Did you mean 'muon'"),
        ("scheduler: stored", "stored.yaml under `defaults` is not found"),
        ("experiment: lomg", "Did you mean 'long'"),
    ],
)
def test_a_default_that_is_not_found_is_refused(tmp_path, entry, words):
    for name, content in GROUPS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path, content, f"{name}.yaml")
    path = write(tmp_path, f"defaults:\n  - {entry}\nhyperparams: {{seed: 1}}")
    assert ignored(entry.partition(":")[0], f"line 2: .*{words}", path).seed == 1


def test_a_default_about_other_things_may_be_in_hydras_store(tmp_path):
    path = write(tmp_path, "defaults:\n  - model: gpt\nhyperparams: {seed: 1}")
    with pytest.warns(UserWarning, match=r"line 2: .*gpt.yaml under `defaults` is not found"):
        assert load_config(path).seed == 1


def test_defaults_that_list_themselves_are_refused(tmp_path):
    assert "limit" in refusal(write(tmp_path, "defaults: [run, run]")).problem


def test_a_section_both_inside_and_beside_ours_is_named():
    inner = {"hyperparams": {"optimizer": {"learning_rate": 0.5}}}
    for beside in ({"weight_decay": 0.3}, {"name": "adam", "lr": 1}, "muon"):
        config = ignored("optimizer", "is outside hyperparams", inner | {"optimizer": beside})
        assert config == load_config(inner)
    referring = {"hyperparams": {"optimizer": "${optimizer}"}, "optimizer": {"weight_decay": 0.3}}
    assert load_config(referring).optimizer.weight_decay == 0.3


def test_a_second_merge_key_is_named_and_wins(tmp_path):
    text = (
        "a: &a {seed: 1, num_epoch: 5}\nb: &b {seed: 2}\n"
        "hyperparams:\n  <<: *a\n  <<: *b\n  batch_size_per_gpu: 3\n"
    )
    with pytest.warns(UserWarning, match="line 5: a second `<<` is merged over"):
        config = load_config(write(tmp_path, text))
    assert config == load_config({"seed": 2, "num_epoch": 5, "batch_size_per_gpu": 3})


def test_a_pydantic_model_is_read_with_its_extras():
    pydantic = pytest.importorskip("pydantic")

    class Training(pydantic.BaseModel, extra="allow"):
        lr: float = 0.5

    class Arguments(pydantic.BaseModel):
        training: Training

    arguments = Arguments(training=Training(train_iters=7))
    expected = load_config({"training": {"lr": 0.5, "train_iters": 7}})
    assert load_config(arguments) == load_config({"training": arguments.training}) == expected


@pytest.mark.parametrize("key", ["optimizer.betas.0", "optimizer.betas[0]"])
@pytest.mark.parametrize("source", [{}, {"optimizer": {"optimizer_type": "lion"}}])
def test_an_override_changes_one_item_of_a_default(key, source):
    second = load_config(source).optimizer.betas[1]
    assert load_config(source, overrides=[f"{key}=0.5"]).optimizer.betas == (0.5, second)
