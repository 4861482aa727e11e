import runpy
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    PreTrainedTokenizerFast,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
)

from optim_factory import build_optimizer, build_scheduler
from optim_factory.integrations.transformers import ConfiguredTrainer
from tests.integrations.support import (
    EXAMPLES,
    SGD,
    UPDATES,
    assert_equals_torch_sgd,
    config,
    cosine,
    toy,
    watch,
)
from tests.versions import is_before


def arguments(cls=TrainingArguments, **changes):
    loop = {"num_train_epochs": 4, "gradient_accumulation_steps": 2, "logging_steps": 1}
    return cls("out", **loop | changes, save_strategy="no", use_cpu=True, disable_tqdm=True)


def fresh_model():
    torch.manual_seed(0)
    return toy.Regressor()


def trainer(cfg, args=None, cls=ConfiguredTrainer, **more):
    return cls(
        fresh_model(), args or arguments(), train_dataset=toy.samples(), optim_config=cfg, **more
    )


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def plain_trainer(**changes):
    model, cfg = fresh_model(), config(*SGD)
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, num_training_steps=UPDATES)
    args = arguments(**changes)
    return Trainer(model, args, train_dataset=toy.samples(), optimizers=(optimizer, scheduler))


def test_the_two_plain_calls_work_once_the_trainers_clipping_is_off():
    assert_equals_torch_sgd(watch(plain_trainer(max_grad_norm=0).train))


def test_a_plain_trainers_own_clipping_is_reported_once():
    with pytest.warns(UserWarning, match="clipped to 1, so max_grad_norm = 8 has no") as caught:
        plain_trainer().train()
    assert sum("clipped" in str(warning.message) for warning in caught) == 1


def test_it_logs_the_rates_and_norms_that_a_plain_trainer_does():
    # An older Trainer logs a norm only where it clips.
    limit = 1e9 if is_before("transformers", "5.6") else 0
    ours, plain = trainer(config(*SGD)), plain_trainer(max_grad_norm=limit)
    ours.train()
    plain.train()
    ahead = is_before("transformers", "4.51")  # It logs the next update's rate.
    rates = [cosine(t + ahead) for t in range(UPDATES)]
    assert logged(ours, "learning_rate") == pytest.approx(rates)
    assert logged(ours, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=1e-5)


def test_training_arguments_as_the_config_give_what_the_trainer_gives_alone():
    args = arguments(learning_rate=0.01, weight_decay=0.1, warmup_steps=5, max_grad_norm=7.0)
    ours = watch(trainer(args, args).train)
    assert args.max_grad_norm == 7.0
    theirs = watch(Trainer(fresh_model(), args, train_dataset=toy.samples()).train)
    assert ours.rates == pytest.approx(theirs.rates)
    torch.testing.assert_close(ours.weights, theirs.weights)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_file_merges_over_training_arguments(tmp_path):
    (tmp_path / "muon.yaml").write_text("optimizer: {optimizer_type: muon}")
    args = arguments(learning_rate=0.01, weight_decay=0.1)
    optimizer = trainer("muon.yaml", args).create_optimizer()
    settings = [(g["algorithm"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups]
    assert settings == [("muon", 0.01, 0.1), ("adamw", 0.01, 0.1), ("adamw", 0.01, 0)]


def test_model_init_gets_a_new_optimizer_for_each_run():
    ours = ConfiguredTrainer(
        args=arguments(),
        model_init=fresh_model,
        train_dataset=toy.samples(),
        optim_config=config(*SGD),
    )
    ours.train()
    assert_equals_torch_sgd(watch(ours.train))


def test_a_second_run_starts_the_schedule_again():
    ours = trainer(config())
    assert watch(ours.train).rates == watch(ours.train).rates


def test_it_combines_with_another_trainer():
    class Both(ConfiguredTrainer, Seq2SeqTrainer):
        pass

    both = trainer(config(*SGD), arguments(Seq2SeqTrainingArguments), Both)
    assert_equals_torch_sgd(watch(both.train))


def test_a_plateau_schedule_follows_the_evaluations():
    schedule = {"scheduler_type": "reduce_on_plateau", "patience": 0, "threshold": 1, "factor": 0.5}
    cfg = {"optimizer": {"learning_rate": 0.01}, "scheduler": schedule}
    args = arguments(eval_strategy="epoch", metric_for_best_model="loss")
    run = watch(trainer(cfg, args, eval_dataset=toy.samples()).train)
    assert run.rates == [0.01] * 16 + [0.005] * 8 + [0.0025] * 8


def test_a_horizon_that_is_not_the_runs_length_is_reported():
    with pytest.warns(UserWarning, match="spans 100 updates, and the Trainer will take 32"):
        run = watch(trainer(config("scheduler.num_training_steps=100")).train)
    assert run.rates == pytest.approx([cosine(t, 100) for t in range(UPDATES)])


def test_a_second_optimizer_is_refused():
    with pytest.raises(ValueError, match="Pass no others"):
        trainer(config(), optimizer_cls_and_kwargs=(torch.optim.SGD, {}))
    ours = trainer(config())
    ours.optimizer = torch.optim.SGD(ours.model.parameters())
    with pytest.raises(ValueError, match="Pass no others"):
        ours.train()


def test_without_transformers_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers accelerate"):
        runpy.run_path(sys.modules[ConfiguredTrainer.__module__].__file__)


@pytest.fixture
def finetune():
    """The example's `main`, and in `tiny` a byte-level GPT-2 for it."""
    letters = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    AutoModelForCausalLM.from_config(GPT2Config(**sizes)).save_pretrained("tiny")
    return runpy.run_path(str(EXAMPLES / "finetune.py"))["main"]


def test_the_fine_tune_lowers_the_held_out_loss(finetune, capsys):
    finetune(["--model", "tiny", "--out", "tuned", "optimizer.learning_rate=0.02"])
    before, _, after = capsys.readouterr().out.split("Held-out loss:")[1].split()[:3]
    assert float(after.rstrip(".")) < float(before) - 1.5
    assert AutoModelForCausalLM.from_pretrained("tuned").config.n_embd == 32


def test_in_bfloat16_the_fine_tune_keeps_up_with_float32(finetune, capsys):
    """Most updates are too small for rounding to nearest."""

    def gain(*words):
        small = "optimizer.optimizer_type=adamw", "optimizer.learning_rate=3e-5"
        finetune(["--model", "tiny", "--seed", "1", *small, *words])
        output = capsys.readouterr().out
        assert "Kernels: {'norm'" in output
        before, _, after = output.split("Held-out loss:")[1].split()[:3]
        return float(before) - float(after.rstrip("."))

    full, half = gain(), ["--dtype", "bfloat16"]
    assert gain(*half) == pytest.approx(full, rel=0.2)
    assert gain(*half, "optimizer.precision=native") < 0.7 * full


def test_the_fine_tune_refuses_a_short_text(finetune, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(SystemExit):
        finetune(["--model", "tiny", "--text", "short.txt"])
    assert "needs 4096" in capsys.readouterr().err
