import re
from pathlib import Path

import pytest

from optim_factory import load_config, save_config

FILES = {
    "native": "optimizer: {optimizer_type: muon, learning_rate: 3e-4}",
    "hf": "learning_rate: 3e-4\nlr_scheduler_type: cosine\nper_device_train_batch_size: 2",
    "archai": "optim: jitlamb\nlearning_rate: 3e-4\nlr_scheduler_min_lr: 1e-5",
    "mindspeed_mm": "training: {lr: 3e-4, lr_decay_style: cosine}",
}


@pytest.mark.parametrize("dialect", FILES)
def test_any_dialect_comes_out_as_native_yaml_that_loads_back(cli, dialect):
    Path("in.yaml").write_text(FILES[dialect])
    Path("out.yaml").write_text(cli.text("check in.yaml"))
    resolved = load_config("out.yaml", dialect="native")
    assert resolved == load_config("in.yaml", dialect=dialect)
    assert resolved.optimizer.learning_rate == 3e-4


def test_files_merge_in_order_and_overrides_come_last(cli):
    Path("a.yaml").write_text("seed: 1\nnum_epoch: 2\noptimizer: {eps: 0.5}")
    Path("lr=high.yaml").write_text("seed: 3\nnum_epoch: 4")
    cfg = cli.json("check seed=5 a.yaml lr=high.yaml --json")
    assert (cfg["seed"], cfg["num_epoch"], cfg["optimizer"]["eps"]) == (5, 4, 0.5)


def test_ignore_accepts_what_an_error_names(cli):
    flags = "-- --lr 0.5 --use-mup --qk-clip"
    assert "--ignore use_mup" in cli.error(f"check --ignore qk_clip {flags}")
    text = cli.text(f"check --strict --ignore qk_clip --ignore use_mup {flags}")
    assert "passed over: --qk-clip, --use-mup" in text


def test_a_launch_scripts_flags_follow_two_dashes(cli):
    cfg = cli.json("check --json seed=5 -- --lr 1e-3 --train-iters=100 --num-layers 2")
    assert (cfg["optimizer"]["learning_rate"], cfg["seed"]) == (1e-3, 5)
    assert cfg["scheduler"]["num_training_steps"] == 100


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("typo.yaml", "typo.yaml, line 2: optimizer.lerning_rate = 1"),
        ("typo.yaml", "Did you mean 'learning_rate'?"),
        ("missing.yaml", "missing.yaml"),
        (".", "error: "),
        ("seed=1 --dialect jax", "not a known choice"),
        ("scheduler.min_lr=1", "is above the learning rate"),
    ],
)
def test_an_error_is_one_line(cli, line, message):
    Path("typo.yaml").write_text("optimizer:\n  lerning_rate: 1")
    (error,) = cli.error(f"check {line}").splitlines()
    assert message in error


def test_a_warning_fails_only_a_strict_check(cli):
    Path("merges.yaml").write_text("optimizer:\n  <<: {eps: 0.1}\n  <<: {eps: 0.2}\n")
    line, message = "check merges.yaml", "line 3"
    result = cli(line)
    (warning,) = result.stderr.splitlines()
    assert (result.exit_code, cli(f"{line} --strict").exit_code) == (0, 1)
    assert warning.startswith("warning: ")
    assert message in warning


def test_a_missing_file_in_a_sweeps_folder_is_no_override(cli):
    assert "no such file" in cli.error("check runs/lr=0.1/config.yaml")


@pytest.mark.parametrize(("flag", "out"), [("--json", "out.json"), ("", "out.yaml")])
def test_a_literal_interpolation_sign_stays_text(cli, flag, out):
    Path("in.yaml").write_text(r"optimizer: {lr_groups: [{name: 'a\${x}', include: [w]}]}")
    Path(out).write_text(cli.text(f"check in.yaml {flag}"))
    save_config(load_config(out), out)
    assert load_config(out).optimizer.lr_groups[0].name == "a${x}"


def test_a_groups_schedule_is_checked_without_a_model(cli):
    group = "{name: late, match: head, start_step: 200, scheduler: {scheduler_type: linear}}"
    Path("a.yaml").write_text(f"optimizer: {{lr_groups: [{group}]}}")
    cli.text("check a.yaml --strict")
    assert "start_step" in cli.error("check a.yaml scheduler.num_training_steps=100")


def test_comments_account_for_every_key_and_an_unread_one_fails_a_strict_check(cli):
    line = "check optimizer.eps=0.5 -- --lr 0.5 --num-layers 2 --use-ema"
    result = cli(line)
    comments = " ".join(row for row in result.stdout.splitlines() if row.startswith("#"))
    read, defaulted, passed_over, ours = re.split(r"defaulted:|passed over:|own format", comments)
    assert "--lr=0.5" in read
    assert "--weight-decay=0.01" in defaulted
    assert "--num-layers, --use-ema" in passed_over
    assert "optimizer.eps" in ours
    assert "--use-ema is not read" in result.stderr
    assert cli(line.replace("check", "check --strict")).exit_code == 1


def test_comments_name_what_stands_beside_our_section(cli):
    Path("a.yaml").write_text("data: {root: here}\nhyperparams: {seed: 1}")
    text = cli.text("check a.yaml --strict")
    assert "read: seed" in text
    assert "passed over: data" in text
