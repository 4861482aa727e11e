"""MindSpeed-MM's examples with a loop of their own."""

import pytest

from optim_factory import load_config
from tests.config.helpers import close, rates_of, wave, write

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def load(tmp_path):
    return lambda text, **options: load_config(
        write(tmp_path, f"torchrun {text}", "run.sh"), **options
    )


def assert_decays_everything(optimizer, decay):
    assert (optimizer.optimizer_type, optimizer.weight_decay) == ("adamw", decay)
    assert not optimizer.no_decay_1d
    assert not optimizer.no_decay_norms_and_biases


@pytest.mark.parametrize("dialect", ["auto", "mindspeed"])
@pytest.mark.parametrize("program", ["a/finetune_ocr.py", "finetune_ocr2.py", "finetune_vl.py"])
@pytest.mark.parametrize(("flag", "warmup"), [("", 2), ("--warmup-ratio 0.3", 7)])
def test_the_finetuners_follow_a_cosine(load, program, flag, warmup, dialect):
    flags = f"--lr 0.5 --train-iters 25 --global-batch-size 4 --clip-grad 0 {flag}"
    config = load(f"{program} {flags}", dialect=dialect)
    shares = [t / warmup if t < warmup else wave((t - warmup) / (25 - warmup)) for t in range(25)]
    assert rates_of(config, 25) == close(0.5 * share for share in shares)
    assert_decays_everything(config.optimizer, 0.01)
    assert config.optimizer.max_grad_norm == 0


def test_a_megatron_program_of_the_same_name_stays_megatrons(load):
    config = load("finetune_vl.py --lr 0.5 --train-iters 9 --lr-decay-style linear")
    assert config.scheduler.scheduler_type == "linear"


def test_the_image_generator_warms_up_and_holds(load):
    config = load(
        "finetune_t2i.py --learning_rate 0.5 --clip_grad 3 --beta2 0.9 --weight_decay 0.2"
    )
    assert rates_of(config, 15) == close(0.5 * min(t / 10, 1) for t in range(15))
    assert_decays_everything(config.optimizer, 0.2)
    assert (config.optimizer.betas, config.optimizer.max_grad_norm) == ((0.9, 0.9), 3)


def test_dancegrpo_holds_its_rate_past_its_rounds(load):
    flags = "--mm-model m.json --lr 0.5 --train-iters 3 --lr_warmup_steps 2 --weight-decay 0.2"
    others = "--train_sp_batch_size 1 --clip_range 0.1 --adv_clip_max 2"
    config = load(f"posttrain_flux_dancegrpo.py {flags} {others}")
    assert rates_of(config, 6) == close([0, 0.25, 0.5, 0.5, 0.5, 0.5])
    assert_decays_everything(config.optimizer, 0.2)
    assert (config.optimizer.max_grad_norm, config.scheduler.num_training_steps) == (2, 10**6)
