"""Averages, statistics and stages under `ConfiguredTrainer`."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments

from optim_factory import ConfigError
from tests.integrations.support import SGD, UPDATES, config, loss_of, toy, watch
from tests.integrations.test_transformers import fresh_model, logged, trainer

DECAY = 0.9
AVERAGED = {
    "muon": [f"optimizer.weight_average.decay={DECAY}"],
    "torch_sgd": ["optimizer.optimizer_type=torch_sgd", f"optimizer.weight_average.decay={DECAY}"],
    "ema_adamw": ["optimizer.optimizer_type=ema_adamw", f"optimizer.ema_decay={DECAY}"],
}


def arguments(out="out", **changes):
    loop = {"num_train_epochs": 4, "gradient_accumulation_steps": 2, "logging_steps": 1}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    return TrainingArguments(out, **loop | {"save_strategy": "epoch"} | changes, **quiet)


class History(TrainerCallback):
    """The weights after each update, and their average in float64."""

    def __init__(self):
        self.weights = [fresh_model().double().state_dict()]
        self.averages = self.weights.copy()

    def on_step_end(self, args, state, control, model, **_):
        decay = min(DECAY, (1 + state.global_step) / (10 + state.global_step))
        self.weights.append(now := {name: w.double() for name, w in model.state_dict().items()})
        self.averages.append({n: now[n].lerp(old, decay) for n, old in self.averages[-1].items()})


def averaging(rule="ema_adamw", use_average=True, **changes):
    history, args = History(), arguments(eval_strategy="epoch", **changes)
    more = {"eval_dataset": toy.samples(), "callbacks": [history]}
    return trainer(config(*AVERAGED[rule]), args, use_average=use_average, **more), history


def saved(folder):
    return load_file(f"{folder}/model.safetensors")


def assert_close(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), check_dtype=False, rtol=0, atol=1e-6)


@pytest.mark.parametrize("rule", AVERAGED)
def test_the_average_is_evaluated_and_saved_and_checkpoints_keep_the_live_weights(rule, torch_sgd):
    ours, history = averaging(rule, eval_on_start=True)
    ours.train()
    losses = [loss_of(average) for average in history.averages[::8]]
    assert logged(ours, "eval_loss") == pytest.approx(losses, rel=1e-4)
    assert ours.predict(toy.samples()).metrics["test_loss"] == pytest.approx(losses[-1], rel=1e-4)
    ours.save_model("final")
    assert_close(saved("final"), history.averages[-1])
    assert_close(saved("out/checkpoint-16"), history.weights[16])
    assert_close(ours.model.state_dict(), history.weights[-1])

    resumed, _ = averaging(rule, eval_on_start=True)
    resumed.train("out/checkpoint-16")
    assert logged(resumed, "eval_loss")[-3:] == pytest.approx(losses[2:], rel=1e-4)
    resumed.save_model("resumed")
    torch.testing.assert_close(saved("resumed"), saved("final"), rtol=0, atol=0)


@pytest.mark.parametrize("rule", AVERAGED)
def test_before_a_training_the_average_must_be_loaded(rule, torch_sgd):
    trained, history = averaging(rule, max_steps=8)
    trained.train()
    ours, _ = averaging(rule)
    ours.model.load_state_dict(saved("out/checkpoint-8"))
    for _ in ("without an optimizer", "with a new one"):
        for call in (ours.evaluate, lambda: ours.predict(toy.samples()), ours.save_model):
            with pytest.raises(RuntimeError, match=r"no average of the weights.*optimizer\.pt"):
                call()
        optimizer = ours.create_optimizer()
    optimizer.load_state_dict(torch.load("out/checkpoint-8/optimizer.pt"))
    assert ours.evaluate()["eval_loss"] == pytest.approx(loss_of(history.averages[8]), rel=1e-4)
    ours.save_model("final")
    assert_close(saved("final"), history.averages[8])


def test_by_default_the_live_weights_are_used_and_they_are_the_same():
    (plain, live), (ours, history) = averaging(use_average=False), averaging()
    ours.train()
    plain.train()
    torch.testing.assert_close(history.weights, live.weights, rtol=0, atol=0)
    assert logged(plain, "eval_loss")[-1] == pytest.approx(loss_of(live.weights[-1]), rel=1e-4)
    plain.save_model("final")
    assert_close(saved("final"), live.weights[-1])


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_the_average_that_had_the_best_metric(save_only_model):
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}  # Not the last, that is.
    ours, history = averaging(load_best_model_at_end=True, save_only_model=save_only_model, **worst)
    ours.train()
    assert ours.state.best_model_checkpoint.endswith("checkpoint-8")
    assert ours.evaluate()["eval_loss"] == pytest.approx(ours.state.best_metric)
    ours.save_model("final")
    for weights in (ours.model.state_dict(), saved("final")):
        assert_close(weights, history.averages[8])


def test_the_hub_gets_the_average():
    ours, history = averaging()
    ours.train()
    ours.hub_model_id = "not/sent"
    with mock.patch.object(Trainer, "push_to_hub", lambda t: t.save_model(_internal_call=True)):
        ours.push_to_hub()
    assert_close(saved("out"), history.averages[-1])


def test_an_average_that_is_not_kept_is_refused():
    with pytest.raises(ConfigError, match=r"use_average.*Set optimizer\.weight_average"):
        trainer(config(), use_average=True).train()


@pytest.mark.parametrize("rule", [SGD, ["optimizer.optimizer_type=torch_sgd"]])
def test_each_groups_norms_are_logged(rule, torch_sgd):
    history, head = History(), "optimizer.lr_groups=[{name: head, lr: 0.01, include: [head]}]"
    cfg = config(*rule, head, "optimizer.track_stats=true", "optimizer.max_grad_norm=0")
    ours = trainer(cfg, callbacks=[history])
    ours.train()
    heads = torch.stack([torch.cat([w["head.weight"][0], w["head.bias"]]) for w in history.weights])
    assert logged(ours, "stats_update") == list(range(1, UPDATES + 1))
    assert logged(ours, "update_norm/head") == pytest.approx(
        heads.diff(dim=0).norm(dim=1), rel=1e-3
    )
    assert logged(ours, "weight_norm/head") == pytest.approx(heads[1:].norm(dim=1), rel=1e-5)
    assert all(map(float.__lt__, logged(ours, "grad_norm/head"), logged(ours, "grad_norm")))


@pytest.mark.parametrize(("period", "count"), [(0, 0), (8, UPDATES // 8)])
def test_norms_are_logged_once_for_each_measured_update(period, count):
    ours = trainer(config(f"optimizer.track_stats={period}"))
    ours.train()
    assert len(logged(ours, "stats_update")) == len(set(logged(ours, "stats_update"))) == count


@pytest.mark.filterwarnings("error:(Settings differ|The schedule)")
def test_a_staged_recipe_resumes_before_at_and_after_the_thaw():
    schedule = "scheduler: {scheduler_type: linear, num_warmup_steps: 4}"
    group = f"{{name: body, match: hidden, lr_scale: 0.1, start_step: 16, {schedule}}}"
    cfg, history = config(f"optimizer.lr_groups=[{group}]"), History()
    whole = watch(trainer(cfg, arguments("whole"), callbacks=[history]).train)
    body = [weights["hidden.2.weight"] for weights in history.weights]
    assert [torch.equal(each, body[0]) for each in body] == [True] * 17 + [False] * 16
    for step in (8, 16, 24):
        resumed = watch(trainer(cfg, arguments()).train, f"whole/checkpoint-{step}")
        assert resumed.rates == whole.rates[step:]
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
