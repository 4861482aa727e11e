"""Telling whose settings a source holds, and what all dialects do alike."""

import argparse
import dataclasses
import re

import pytest

from optim_factory import ConfigError, build_optimizer, load_config, save_config
from tests.config.helpers import ignored, refusal, write
from tests.optimizer.support import net

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SOURCES = [
    ("hf", {"learning_rate": 0.5, "per_device_train_batch_size": 2, "optim": "sgd"}),
    ("hf", {"model_name_or_path": "m", "loraplus_lr_ratio": 4, "warmup_ratio": 0.1}),
    ("archai", {"optim": "sgd", "lr_scheduler_warmup_steps": 5}),
    ("mindspeed_mm", {"data": {"seed": 1}, "training": {"lr": 0.5, "lr_decay_style": "linear"}}),
    ("mindspeed_mm", {"lr": 0.5, "lr_warmup_ratio": 0.1, "train_iters": 9}),
    ("mindspeed", {"lr": 0.5, "lr_warmup_iters": 2, "train_iters": 9}),
    ("mindspeed", ["--lr", "0.5", "--train-iters", "9"]),
    ("hf", ["--learning_rate", "0.5", "--warmup_steps", "9"]),
    ("hf", {"finetuning_type": "full", "warmup_steps": 1, "tensor_model_parallel_size": 2}),
    ("archai", {"optim": "sgd", "lr_scheduler_min_lr": 0, "global_batch_size": 8, "fp16": False}),
    ("mindspeed_mm", {"lr": 0.5, "muon_momentum": 0.9, "train_iters": 9, "lr_min": 0}),
    ("mindspeed_mm", {"training": {"lr": 0.5, "train_iters": 9, "max_steps": None}}),
    ("mindspeed_llm", {"training": {"lr": 0.5, "max_steps": 9}}),
    ("mindspeed_llm", {"training": {"lr": 0.5, "stage": "pt"}}),
    ("mindspeed", {"MODEL_ARGS": {"--lr": 0.5, "--save": "${UNSET}"}}),
    ("mindspeed_mm_megatron", {"gpt_args": {"lr": 0.5}}),
    ("mindspeed_mm_megatron", ["--lr", "0.5", "--mm-model", "model.json"]),
    ("llamafactory_v1", {"model": "m", "dist_config": {"name": "fsdp2"}, "max_steps": 9}),
    ("swift", ["--model", "m", "--dataset", "d", "--learning_rate", "0.5"]),
    ("swift", {"model": "m", "tuner_type": "full"}),
    ("swift_megatron", {"model": "m", "tuner_type": "full", "lr": 0.5}),
    ("deepspeed", {"optimizer": {"type": "Adam", "params": {"lr": 0.5}}}),
    ("native", {"seed": 1, "optimizer": {"learning_rate": 0.5}}),
    ("native", {"training": {"train_iters": 9}, "hyperparams": {"seed": 1}}),
]


@pytest.mark.parametrize(("dialect", "source"), SOURCES)
def test_auto_finds_the_dialect_and_the_result_saves_as_our_own(tmp_path, dialect, source):
    config = load_config(source)
    assert config == load_config(source, dialect=dialect)
    save_config(config, tmp_path / "ours.yaml")
    assert load_config(tmp_path / "ours.yaml", dialect="native") == config


@pytest.mark.parametrize(
    ("source", "candidates"),
    [
        ({"optim": "sgd", "max_steps": 9}, "'archai' or 'hf'"),
        ({"lr": 0.5, "train_iters": 9}, "'mindspeed_mm' or 'mindspeed'"),
        ({"use_muon": True, "lr_scheduler_min_lr": 0}, "'archai' or 'hf'"),
        ({"learning_rate": 0.5, "weight_decay": 0}, "'archai' or 'hf'"),
    ],
)
def test_where_it_cannot_tell_it_names_the_candidates(source, candidates):
    assert f"dialect={candidates}" in refusal(source).fix


def test_the_command_settles_what_the_keys_leave_open(tmp_path):
    script = write(tmp_path, "llamafactory-cli train --learning_rate 0.5 --max_steps 9", "run.sh")
    assert load_config(script) == load_config({"learning_rate": 0.5, "max_steps": 9}, dialect="hf")


def test_an_unknown_dialect():
    assert "Did you mean 'mindspeed_mm'?" in refusal({}, dialect="mindspeed-mm").fix


def test_foreign_sources_merge_before_they_are_read_and_ours_after(tmp_path):
    base = write(tmp_path, "loraplus_lr_ratio: 4\nlearning_rate: 1e-4\n")
    ours = {"optimizer": {"precision": "master"}}
    config = load_config(base, {"learning_rate": 0.5}, ours, overrides=["optimizer.eps=1"])
    optimizer = config.optimizer
    assert (optimizer.lr_groups[0].lr, optimizer.precision, optimizer.eps) == (2, "master", 1)


def test_other_settings_are_not_even_evaluated(tmp_path):
    text = "use_muon: false\nout: ${oc.env:OF_UNSET}\ndata: ???\nlog: 1\nlog: 2\n"
    assert load_config(write(tmp_path, text)) == load_config({}, dialect="hf")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("use_muon: false\nlearning_rat: 1\n", "'learning_rate'"),
        ("use_muon: false\nWeight-Decay: 1\n", "'weight_decay'"),
        ("use_muon: false\nuse_galor: true\n", "'use_galore'"),
        ("use_muon: false\nlr: 1\n", "learning_rate"),
        ("training:\n  lr_warmup_ration: 1\n  train_iters: 5\n", "'lr_warmup_ratio'"),
    ],
)
def test_a_near_miss_is_refused_with_its_line(tmp_path, text, hint):
    name = text.split("\n")[1].partition(":")[0].strip()
    config = ignored(name, f"line 2: .* is not read .*{hint}", write(tmp_path, text))
    assert config.optimizer.learning_rate == 5e-5


def test_a_key_that_a_program_declares_is_no_near_miss():
    @dataclasses.dataclass
    class Arguments:
        learning_rate: float = 0.5
        learning_rates: str = "1,2"
        layer_decay: float = 0.9

    for source in (Arguments(), argparse.Namespace(**vars(Arguments()))):
        with pytest.warns(UserWarning, match="is not read by hf"):
            assert load_config(source, dialect="hf").optimizer.learning_rate == 0.5
    assert refusal(Arguments(), {"learning_rat": 1}, dialect="hf").key == "learning_rat"


OTHERS = {
    "axolotl": {"base_model": "m", "datasets": [], "learning_rate": 0.5, "num_train_epochs": 1},
    "torchtune": {"optimizer": {"_component_": "torch.optim.AdamW", "lr": 0.5}},
    "LitGPT": {"out_dir": "o", "train": {"lr_warmup_steps": 1}, "optimizer": "AdamW"},
    "LightningCLI": {"trainer": {}, "optimizer": {"class_path": "torch.optim.SGD"}},
    "verl": {"actor_rollout_ref": {"actor": {"optim": {"lr": 0.5}}}},
    "torchtitan": {"job": {"dump_folder": "o"}, "optimizer": {"name": "AdamW", "lr": 0.5}},
    "MMEngine": {"optim_wrapper": {"optimizer": {"type": "AdamW", "lr": 0.5}}},
    "NeMo": {"exp_manager": {}, "model": {"optim": {"lr": 0.5}}},
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_framework_without_a_dialect_is_named(name):
    assert f"is a config of {name}," in refusal(OTHERS[name]).problem
    with pytest.raises(ConfigError, match=f"is a config of {name},"):
        build_optimizer(net(), OTHERS[name])


def test_such_a_file_can_hold_our_section():
    source = {"base_model": "m", "datasets": [], "hyperparams": {"seed": 1}}
    assert load_config(source).seed == 1


HF = {"num_train_epochs": 2, "learning_rate": 0.5}
MM = {"training": {"lr": 0.5, "train_iters": 9}}


@pytest.mark.parametrize("foreign", [HF, MM, ["--lr", "0.5"]])
def test_a_later_source_of_top_level_keys_applies_to_the_translation(foreign):
    config = load_config(foreign, {"num_epoch": 7}, {"seed": 1})
    assert (config.num_epoch, config.seed, config.optimizer.learning_rate) == (7, 1, 0.5)


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        ((HF, {"layer_decay": 0.5}), "Set optimizer.layer_decay"),
        ((HF | {"num_epoch": 7},), "Set num_epoch"),
        ((["--lr", "0.5", "--optimizer-type", "muon"],), "Set optimizer.optimizer_type"),
        ((MM, {"lr": 0.25}), "Put it under training"),
        ((MM, {"precision": "master"}), "Set optimizer.precision"),
    ],
)
def test_a_key_in_a_place_where_it_is_not_read_is_refused(sources, words):
    assert re.search(f"is not read .* {words}.*ignore=", str(refusal(*sources)))


def test_a_translation_may_not_wipe_earlier_sources_with_its_defaults():
    ours = {"optimizer": {"optimizer_type": "muon", "learning_rate": 0.25}}
    error = refusal(ours, {"warmup_steps": 3})
    assert "resets optimizer.optimizer_type, optimizer.learning_rate" in error.problem
    written = {"warmup_steps": 3, "learning_rate": 5e-5}
    assert load_config({"optimizer": {"learning_rate": 1}}, written) == load_config(written)
    harmless = {"optimizer": {"learning_rate": 0.25, "layer_decay": 0.5}}
    assert load_config(harmless, HF).optimizer.learning_rate == 0.5
