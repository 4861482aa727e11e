import dataclasses
import json

import pytest
import yaml

from optim_factory import AdamWConfig, CosineSchedulerConfig, load_config
from optim_factory.config import TrainHyperParams, files
from tests.config.helpers import refusal, write

CLEAN = """\
# 学习率
optimizer:
  optimizer_type: adamw
  learning_rate: 0.0003  # 峰值
  betas: [0.9, 0.95]
  fused: false
  layer_decay: null
scheduler:
  scheduler_type: cosine
  num_training_steps: 10000
"""
EXPECTED = TrainHyperParams(
    optimizer=AdamWConfig(learning_rate=3e-4, betas=(0.9, 0.95), fused=False),
    scheduler=CosineSchedulerConfig(num_training_steps=10_000),
)


@pytest.fixture(autouse=True, params=["CSafeLoader", "SafeLoader"])
def _both_parsers(request, monkeypatch):
    monkeypatch.setattr(files, "_PARSER", getattr(yaml, request.param, yaml.SafeLoader))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "gbk"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    assert load_config(write(tmp_path, CLEAN.replace("\n", newline).encode(encoding))) == EXPECTED


def test_a_windows_1252_comment(tmp_path):
    assert load_config(write(tmp_path, "seed: 3  # “café”\n".encode("cp1252"))).seed == 3


def test_gbk_is_read_and_a_windows_1252_value_is_refused_only_if_it_is_used(tmp_path):
    text = "title: 视觉\nhyperparams:\n  optimizer:\n    no_decay_params: [NAME]\n"
    gbk = write(tmp_path, text.replace("NAME", "视觉").encode("gbk"))
    assert load_config(gbk).optimizer.no_decay_params == ["视觉"]
    text = text.replace("视觉", "café")
    assert load_config(write(tmp_path, text.encode("cp1252"))).optimizer.no_decay_params == ["NAME"]
    error = refusal(path := write(tmp_path, text.replace("NAME", "é").encode("cp1252")))
    assert (error.source, error.problem) == (f"{path}, line 4", "a value is not UTF-8 text")


def test_a_truncated_utf_16_file_is_named(tmp_path):
    assert "truncated" in refusal(write(tmp_path, CLEAN.encode("utf-16")[:-1])).problem


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("0.0003", "3e-4"),
        ("0.0003", "'3E-4'"),
        ("0.0003", ".0003"),
        ("0.0003", "!!float 3e-4"),
        ("0.0003", "${oc.env:OF_RATE}"),
        ("[0.9, 0.95]", "(0.9, 0.95)"),
        ("[0.9, 0.95]", "${oc.env:OF_BETAS}"),
        ("[0.9, 0.95]", "!!python/tuple [0.9, 0.95]"),
        ("null", "None"),
        ("null", "~"),
        ("null", ""),
        ("false", "False"),
        ("false", "no"),
        ("false", "'false'"),
        ("10000", "1e4"),
        ("10000", "10_000"),
        ("10000", "10000.0"),
        ("10000", "010000"),
        ("adamw", "AdamW"),
        ("adamw", "ａｄａｍｗ"),
        ("cosine", "Cosine"),
        ("# 学习率", "---"),
    ],
)
def test_spellings_give_what_the_clean_file_gives(tmp_path, monkeypatch, clean, typed):
    monkeypatch.setenv("OF_RATE", "3e-4")
    monkeypatch.setenv("OF_BETAS", "[0.9,0.95]")
    assert load_config(write(tmp_path, CLEAN.replace(clean, typed))) == EXPECTED


@pytest.mark.parametrize("indent", [None, "\t"])
def test_json(tmp_path, indent):
    data = {"note": "\U0001f600 \\ud83d", "hyperparams": dataclasses.asdict(EXPECTED)}
    assert load_config(write(tmp_path, json.dumps(data, indent=indent), "run.json")) == EXPECTED


def test_anchors_merge_keys_and_a_redefined_anchor(tmp_path):
    text = (
        "a: &rate 1\nb: &rate 0.5\nshared: &shared {eps: 0.25, weight_decay: 1}\n"
        "hyperparams:\n  optimizer:\n    weight_decay: 0\n    <<: *shared\n"
        "    learning_rate: *rate\n"
    )
    config = load_config(write(tmp_path, text))
    assert config.optimizer == AdamWConfig(learning_rate=0.5, eps=0.25, weight_decay=0)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("optimizer:\n\teps: 1\n", 2, "a tab"),
        ("optimizer:\n  fused: no\n\teps: 1\n", 3, "a tab"),
        ("optimizer:\n\xa0\xa0eps: 1\n", 2, "non-breaking"),
        ("optimizer:\n  eps: 1\n  fused: no\n  eps: 2\n", 4, "repeats the key on line 2"),
        ("optimizer: {eps: 1}\noptimizer: {fused: no}\n", 2, "repeats the key on line 1"),
        ('{"seed": 1,\n "seed": 2}', 2, "repeats the key on line 1"),
        ("training:\n  lr: 1\n  lr: 2\n", 3, "repeats the key on line 2"),
        ("lr:0.1\n", 1, "a colon and a space"),
        ("optimizer:\n  lr:0.1\n", 2, "a colon and a space"),
        ("optimizer:\n  lr:0.1\n  eps: 1\n", 2, "a colon and a space"),
        ("optimizer:\n  eps: 1\n  lr:0.1\n", 3, "a colon and a space"),
        ("optimizer:\n  eps: 1\n  lr：0.1\n  fused: no\n", 3, "a colon and a space"),
        ("training: {seed: 1, lr:0.1}\n", 1, "a colon and a space"),
        ("optimizer:\n  learning_rate: 0,001\n", 2, "a comma in a number"),
        ("training: {lr: 0,001}\n", 1, "a comma splits a number"),
        ("scheduler:\n  num_training_steps: 10,000\n", 2, "a comma in a number"),
        ("scheduler:\n  num_training_steps: 10.000\n", 2, "ambiguous"),
        ('optimizer:\n  lr_scaling_plan:\n  - match: "\\bbias"\n', 3, "single quotes"),
        ('optimizer:\n  lr_scaling_plan:\n  - match: "h\\.\\d"\n', 3, "single quotes"),
        ("optimizer:\n  no_decay_params:\n  - *bias\n", 3, "in quotes"),
        ("```yaml\nseed: 1\n```\n", 1, "Markdown"),
        ("seed: 1\n---\nseed: 2\n", 3, "a second YAML document"),
        ("seed: 1\nnum_epoch: \x01\n", 2, "not text"),
        ("seed: 1\n  num_epoch: 2\n", 2, "not valid YAML"),
    ],
)
def test_what_is_ambiguous_gets_the_line_and_the_cause(tmp_path, text, line, cause):
    error = refusal(path := write(tmp_path, text))
    assert error.source == f"{path}, line {line}"
    assert cause in str(error)


def test_a_later_source_does_not_hide_a_repeated_section(tmp_path):
    path = write(tmp_path, "optimizer: {eps: 1}\noptimizer: {fused: no}\n")
    assert "repeats" in str(refusal(path, {"optimizer": {"learning_rate": 1}}))
    assert "repeats" in str(refusal(path, overrides=["optimizer.learning_rate=1"]))


def test_broken_json_gets_its_line(tmp_path):
    path = write(tmp_path, '{\n// rate\n"seed": 1}', "run.json")
    assert refusal(path).source == f"{path}, line 2"


@pytest.mark.parametrize("text", ["", "\n# nothing\n", "---\n", "{}"])
def test_an_empty_file(tmp_path, text):
    assert str(refusal(path := write(tmp_path, text))).startswith(f"{path}: the file is empty")


def test_a_missing_file_a_folder_and_a_list(tmp_path):
    assert "expected keys and values" in str(refusal(write(tmp_path, "- seed: 1\n")))
    assert "no such file. Did you mean 'run.yaml'?" in str(refusal(tmp_path / "run.yml"))
    assert refusal(tmp_path).source == str(tmp_path)
