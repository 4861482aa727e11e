"""What is not read is told, and what does not matter raises no alarm."""

import pickle
import warnings

import pytest

from optim_factory import load_config
from optim_factory.config.provenance import stated_keys
from tests.config.helpers import ignored, rates_of, refusal, write


def warnings_of(*sources, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_config(*sources, **options)
    return [str(warning.message) for warning in caught]


SUSPECTS = """use-ema o2-optimizer lr-warmup-style
    lr-decay-tokens grad-clip-value clip-threshold swa-start exp-avg-dtype outer-momentum
    embedding-weight-decay peak-rate quant-states moe-router-skip-muon"""
HARMLESS = """use-distributed-optimizer no-load-optim no-save-optim optimizer-cpu-offload
    swap-optimizer swap-optimizer-times override-opt_param-scheduler optimization-level
    use-checkpoint-opt_param-scheduler overlap-param-gather-with-optimizer-step schedules-method
    log-learning-rate-to-tensorboard ddp-average-in-collective cuda-graph-warmup-steps
    ft-num-warmup-iters moe-router-bias-update-rate eval-global-batch-size adlr-autoresume
    qk-clip-alpha muon-tp-mode use-precision-aware-optimizer enable-dummy-optimizer dpo-beta
    num-distributed-optimizer-instances clip-ratio sample-rate noise-scheduler width
    adv-clip-max student-schedule muon-ns-batch-size"""


@pytest.mark.parametrize("flag", SUSPECTS.split())
def test_a_flag_that_sounds_important_gets_one_warning(flag):
    (message,) = warnings_of(["--lr", "0.5", f"--{flag}", "1"])
    assert f"--{flag} is not read" in message


@pytest.mark.parametrize(
    "flag",
    [
        "--use-mup",
        "--muon-lr 1",
        "--lr-mult-router 9",
        "--lu-lora-final-layer-index 3",
        "--start-weight-decay 1",
        "--step-batch-size-schedule 0:8",
        "--lr-decay-stile cosine",
    ],
)
def test_a_flag_that_is_known_to_matter_is_refused_until_it_is_ignored(flag):
    flags, written = ["--lr 0.5 --train-iters 9"], flag.split()[0]
    config = ignored(written[2:].replace("-", "_"), written, [*flags, flag])
    assert config == load_config([*flags, flag], ignore=written) == load_config(flags)
    assert refusal([*flags, flag], ignore=["another"])


def test_ignore_silences_a_warning_and_drops_no_key_that_is_read():
    flags = ["--lr 0.5 --use-ema"]
    assert warnings_of(flags, ignore=["use_ema"]) == []
    assert load_config(flags, ignore=["use_ema", "lr"]).optimizer.learning_rate == 0.5


def test_megatron_without_a_16_bit_flag_leaves_the_precision_open():
    assert "precision" not in stated_keys(load_config(["--lr 0.5"]).optimizer)


def test_one_of_our_keys_as_a_flag_is_named():
    (message,) = warnings_of(["--lr", "0.5", "--optimizer.learning_rate", "1"])
    assert "--optimizer.learning-rate is not read" in message


def test_flags_about_other_things_get_none():
    flags = [word for flag in HARMLESS.split() for word in (f"--{flag}", "1")]
    assert warnings_of(["--lr", "0.5", "--exp-avg-dtype", "fp32", *flags]) == []


OURS = {"hyperparams": {"seed": 1}}


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ({"model_name_or_path": "m", "args2": {"learning_rate": 0.5}}, "args2.learning_rate"),
        (
            {"training": {"lr": 0.5}, "stages": [{"a": {"weightDecay": 1}}]},
            "stages.0.a.weightDecay",
        ),
        ({"training": {"lr": 0.5, "ema": {"decay": 0.9, "warmup": 5}}}, "training.ema"),
        (OURS | {"model": {"use_ema": True}}, "model.use_ema"),
    ],
)
def test_at_any_depth(source, key):
    (message,) = warnings_of(source)
    assert f": {key} is " in message


@pytest.mark.parametrize(
    "text",
    [
        "model: {use_ema: false, ema: {enable: false, decay: 0.9}}\nhyperparams: {seed: 1}",
        "lr: 0.5\nhyperparams: {optimizer: {learning_rate: '${lr}'}}",
        "BASE_LR: &lr 0.5\ntraining: {lr: *lr}",
        "shared: &s {weight_decay: 0}\nhyperparams: {optimizer: {<<: *s}}",
        "optimizer_name: &n muon\nhyperparams: {optimizer: {optimizer_type: *n}}",
        "warmup: &w 5\na: &a {num_warmup_steps: *w}\nhyperparams: {scheduler: *a}",
        "a: &a {lr: 1}\nb: &b {weight_decay: 0}\ntraining: {<<: [*a, *b]}",
        "training: {lr: 0.5, grad_norm_skip_threshold: .inf}",
        "training: {lr: 0.5}\nmodel: {clip_skip: 2, diffusion: {scheduler: ddpm}}",
    ],
)
def test_keys_that_are_off_or_referred_to_get_none(tmp_path, text):
    assert warnings_of(write(tmp_path, text)) == []


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (
            "shared: &s {weight_decay: 0}\nother: {<<: *s, x: 1}\ntraining: {lr: 1}",
            "shared.weight_decay",
        ),
        ("shared: &s {use_ema: true}\ntraining: {<<: *s, lr: 1}", "training.use_ema"),
    ],
)
def test_an_anchor_does_not_hide_an_unread_key(tmp_path, text, key):
    assert f": {key} is not read" in warnings_of(write(tmp_path, text))[0]


@pytest.mark.parametrize("dialect", ["hf", "archai", "mindspeed", "swift", "mindspeed_llm"])
def test_a_dialect_that_finds_nothing_says_so(dialect):
    (message,) = warnings_of({"seed": 1, "output": "out", "bf16": True}, dialect=dialect)
    assert "finds none of its settings" in message


def test_a_dialect_that_does_not_fit_says_so():
    (message,) = warnings_of({"model": "m", "tuner_type": "lora", "max_steps": 5}, dialect="hf")
    assert "looks like swift's" in message


@pytest.mark.parametrize("source", [{"fp16": True}, {"micro_batch_size": 2}])
def test_no_error_suggests_a_dialect_that_would_give_defaults(source):
    assert "dialect=" not in str(refusal(source))


MM = {"lr": 0.5, "lr_decay_style": "cosine", "lr_decay_ratio": 0.5, "lr_warmup_ratio": 0.1}
ARCHAI = {"lr_scheduler_warmup_steps": 2}


@pytest.mark.parametrize(
    ("default", "given"),
    [
        ({"training": MM}, {"training": MM | {"train_iters": 20}}),
        (ARCHAI, ARCHAI | {"max_steps": 20}),
    ],
)
def test_a_default_horizon_gives_way_to_the_callers(default, given):
    expected = rates_of(load_config(given), 20, num_training_steps=9)
    config = pickle.loads(pickle.dumps(load_config(default)))
    assert rates_of(config, 20, num_training_steps=20) == expected
    assert rates_of(config, 20) != expected


def test_a_horizon_from_an_override_is_no_default():
    config = load_config(ARCHAI, overrides=["scheduler.num_training_steps=40000"])
    assert rates_of(config, 9, num_training_steps=9) == rates_of(config, 9)
