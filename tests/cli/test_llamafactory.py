"""What the command decides before it imports LLaMA-Factory. tests/llamafactory has the runs."""

import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from optim_factory.cli.app import app
from optim_factory.integrations.llamafactory import load_job

THEIRS = """\
model_name_or_path: a/model
stage: sft
learning_rate: 1e-5
weight_decay: 0.1
lr_scheduler_type: cosine
warmup_ratio: 0.1
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "llamafactory", None)
    Path("sft.yaml").write_text(THEIRS)
    Path("muon.yaml").write_text("optimizer:\n  optimizer_type: muon\n")


@pytest.mark.filterwarnings("error")
def test_each_override_goes_to_its_owner_and_ours_are_on_top():
    overrides = ["optimizer.momentum=0.5", "learning_rate=2e-5", "stage=dpo", "seed=1"]
    job = load_job("sft.yaml", "muon.yaml", overrides=overrides)
    assert (job.stage, job.arguments["learning_rate"], job.arguments["seed"]) == ("dpo", 2e-5, 1)
    assert "optimizer" not in job.arguments
    optimizer = job.config.optimizer
    assert (optimizer.optimizer_type, optimizer.momentum) == ("muon", 0.5)
    assert (optimizer.learning_rate, optimizer.weight_decay, job.config.seed) == (2e-5, 0.1, 1)


def test_a_json_file_is_read_too():
    Path("sft.json").write_text('{"stage": "pt", "learning_rate": 1e-3}')
    job = load_job("sft.json")
    assert job.arguments == {"stage": "pt", "learning_rate": 1e-3}
    assert job.config.optimizer.learning_rate == 1e-3


def test_our_spelling_of_a_key_replaces_theirs():
    theirs = load_job("sft.yaml").config.scheduler
    assert (theirs.warmup_ratio, theirs.min_lr) == (0.1, 0)
    overrides = ["scheduler.num_warmup_steps=7", "scheduler.min_lr_ratio=0.2"]
    ours = load_job("sft.yaml", overrides=overrides).config.scheduler
    assert (ours.warmup_length(), ours.floor(), ours.min_lr) == (7, 0.2, None)


def test_our_files_take_only_the_settings_that_fit_their_optimizer():
    def config(*overrides):
        return load_job("sft.yaml", overrides=["adam_beta2=0.95", *overrides]).config

    assert config("optimizer.betas.0=0.5").optimizer.betas == (0.5, 0.95)
    assert config("optimizer.optimizer_type=lion").optimizer.betas == (0.9, 0.99)
    own = config("optimizer.optimizer_type=torch.optim.Adadelta")
    assert (own.optimizer.learning_rate, own.scheduler.scheduler_type) == (1, "constant")
    assert config("optim=sgd", "optimizer.momentum=0.5").optimizer.momentum == 0.5
    Path("seed.yaml").write_text("seed: 1")
    assert "Set the Trainer's seed to 1" in refusal("sft.yaml", "seed.yaml")


def test_its_stable_third_holds_where_the_file_names_no_finetuning_type():
    overrides = ["lr_scheduler_type=warmup_stable_decay", "lr_scheduler_kwargs.num_decay_steps=5"]
    assert load_job("sft.yaml", overrides=overrides).config.scheduler.stable_ratio == 1 / 3


def refusal(*words):
    result = CliRunner().invoke(app, ["llamafactory", "train", *words], catch_exceptions=False)
    assert result.exit_code == 1
    return result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sft.yaml"], "Run: pip install llamafactory"),
        (["absent.yaml"], "absent.yaml"),
        (["muon.yaml", "sft.yaml"], "Name LLaMA-Factory's file first"),
        (["sft.yaml", "sft.yaml"], "sft.yaml, line 1: model_name_or_path"),
        (["sft.yaml", "stage=ppo"], "stage = 'ppo': its loop is not the Trainer's"),
        (["sft.yaml", "stage=stf"], "no such stage. Use one of sft, pt, rm, dpo, kto"),
        (["sft.yaml", "use_galore=true"], "use_galore = True"),
        (["sft.yaml", "use_hyper_parallel=true"], "HyperParallel"),
        (["sft.yaml", "optim=ademamix"], "no such optimizer"),
        (["sft.yaml", "dataset=[a"], "cannot be read with the overrides"),
        (["sft.yaml", "optimizer.learning_rte=1"], "Did you mean 'learning_rate'?"),
        (["sft.yaml", "scheduler.num_warmup_steps=1", "scheduler.warmup_ratio=0.2"], "combined"),
    ],
)
def test_refusals(words, message):
    assert message in refusal(*words)


def test_a_near_miss_is_refused_until_it_is_ignored():
    assert "--ignore learning_rat" in refusal("sft.yaml", "learning_rat=1")
    job = load_job("sft.yaml", overrides=["learning_rat=1"], ignore=["learning_rat"])
    assert job.config == load_job("sft.yaml").config
    assert "stage = 'ppo'" in refusal(
        "sft.yaml", "learning_rat=1", "stage=ppo", "--ignore", "learning_rat"
    )


@pytest.mark.parametrize("variable", ["USE_RAY", "USE_MCA", "USE_KT", "USE_V1"])
def test_an_engine_that_would_drop_our_optimizer_is_refused(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    assert f"environment: {variable} = '1'" in refusal("sft.yaml")
