"""The control is the bare schedulefree class in a plain Trainer, with its modes set by hand."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from optim_factory import load_config
from tests.integrations.support import toy
from tests.integrations.test_transformers import fresh_model, logged, trainer

schedulefree = pytest.importorskip("schedulefree")

NAME = "schedulefree.AdamWScheduleFree"
CONFIG = {"optimizer": {"optimizer_type": NAME}}


def arguments(folder="out", **changes):
    loop = {"max_steps": 8, "logging_steps": 1, "save_steps": 4, "max_grad_norm": 1e9}
    loop |= {"learning_rate": 0.03, "warmup_steps": 2}
    return TrainingArguments(
        folder, **loop | changes, use_cpu=True, disable_tqdm=True, report_to=[]
    )


def control(steps):
    """The trainer after so many steps, with the weights that are meant for evaluation."""
    schedule = {"lr_scheduler_type": "constant_with_warmup", "save_strategy": "no"}
    args, model = arguments("control", max_steps=steps, **schedule), fresh_model()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.03)
    plain = Trainer(model, args, train_dataset=toy.samples(), optimizers=(optimizer, None))
    plain.train()
    training = model.head.weight.clone()
    optimizer.eval()
    assert (training - model.head.weight).abs().max() > 1e-3, "The two modes must differ."
    return plain


def weights(trainer):
    return trainer.model.state_dict()


def test_the_model_ends_with_and_saves_the_evaluation_weights_and_resumes_exactly():
    ours, plain = trainer(CONFIG, arguments()), control(8)
    ours.train()
    assert logged(ours, "learning_rate") == pytest.approx(logged(plain, "learning_rate"))
    torch.testing.assert_close(weights(ours), weights(plain))
    torch.testing.assert_close(load_file("out/checkpoint-4/model.safetensors"), weights(control(4)))
    resumed = trainer(CONFIG, arguments("again"))
    resumed.train("out/checkpoint-4")
    torch.testing.assert_close(weights(resumed), weights(ours), rtol=0, atol=0)

    unsaved = trainer(CONFIG, arguments(save_strategy="no"))
    unsaved.train()
    torch.testing.assert_close(weights(unsaved), weights(plain))


def test_evaluation_sees_those_weights_and_the_best_model_is_loaded_whole():
    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    ours = trainer(CONFIG, arguments(max_steps=6, **best), eval_dataset=toy.samples())
    ours.train()
    plain = control(4)
    assert logged(ours, "eval_loss")[0] == pytest.approx(plain.evaluate(toy.samples())["eval_loss"])
    saved = load_file(f"{ours.state.best_model_checkpoint}/model.safetensors")
    torch.testing.assert_close(weights(ours), saved, rtol=0, atol=0)


def test_evaluating_an_average_leaves_the_training_as_it_is():
    cfg = {"optimizer": {"optimizer_type": NAME, "weight_average": {"decay": 0.5}}}
    args = arguments(eval_strategy="steps", eval_steps=3, save_strategy="no")
    ours = trainer(cfg, args, eval_dataset=toy.samples(), use_average=True)
    ours.train()
    torch.testing.assert_close(weights(ours), weights(control(8)))


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ({}, "constant"),
        ({"num_warmup_steps": 2, "num_training_steps": 9}, "constant"),
        ({"scheduler_type": "cosine"}, "cosine"),
        ({"min_lr_ratio": 0.5}, "cosine"),
    ],
)
def test_there_is_no_decay_unless_one_is_stated(scheduler, expected):
    cfg = load_config(CONFIG, {"scheduler": scheduler})
    assert cfg.scheduler.scheduler_type == load_config(cfg).scheduler.scheduler_type == expected


def test_the_trainer_follows_a_stated_schedule():
    cfg = CONFIG | {"scheduler": {"scheduler_type": "linear"}}
    ours = trainer(cfg, arguments(save_strategy="no"))
    ours.train()
    assert logged(ours, "learning_rate")[-1] < 0.01
