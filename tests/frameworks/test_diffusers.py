"""diffusers' scripts. Their schedules have the formulas of transformers'."""

import pytest

from optim_factory import AdamWConfig, load_config
from tests.config.helpers import close, ignored, rates_of, refusal, run, sgd, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLAGS = "--pretrained_model_name_or_path=m --learning_rate=0.5 --max_train_steps=30"


@pytest.mark.parametrize(
    ("name", "flag", "kwargs"),
    [
        *((name, "", {}) for name in ("constant", "constant_with_warmup", "linear", "cosine")),
        ("cosine_with_restarts", "--lr_num_cycles 3", {"num_cycles": 3}),
        ("polynomial", "--lr_power 2", {"power": 2}),
    ],
)
def test_the_rate_at_every_update(name, flag, kwargs):
    get_scheduler = pytest.importorskip("transformers").get_scheduler
    config = load_config(f"{FLAGS} --lr_scheduler {name} --lr_warmup_steps 4 {flag}".split())
    assert rates_of(config, 30) == close(run(get_scheduler(name, sgd(0.5), 4, 30, kwargs), 30))


@pytest.mark.parametrize(
    ("program", "flag", "decay"),
    [
        ("train_text_to_image", "", 0.01),
        ("train_dreambooth_lora", "", 0.01),
        ("train_dreambooth_lora_sd3", "", 1e-4),
        ("train_dreambooth_flux", "--adam_weight_decay 0.01", 0.01),
    ],
)
def test_the_default_decay_goes_by_the_program(tmp_path, program, flag, decay):
    script = write(tmp_path, f"accelerate launch ./{program}.py {FLAGS} {flag}", "run.sh")
    expected = AdamWConfig(learning_rate=0.5, betas=(0.9, 0.999), weight_decay=decay)
    assert load_config(script).optimizer == expected


def test_what_is_not_followed_is_named():
    assert refusal(f"{FLAGS} --optimizer prodigy".split()).key == "optimizer"
    plain = load_config(FLAGS.split())
    assert ignored("scale_lr", "--scale_lr", f"{FLAGS} --scale_lr".split()) == plain
    flags = f"{FLAGS} --text_encoder_lr 0.25"
    assert load_config(flags.split()) == plain
    assert ignored("text_encoder_lr", "a group", f"{flags} --train_text_encoder".split()) == plain
