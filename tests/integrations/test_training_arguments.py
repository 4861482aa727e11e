"""A config over `TrainingArguments`. The controls are the plain Trainer and torch's optimizers."""

import dataclasses
import types

import pytest
import torch
from transformers import Trainer, TrainingArguments
from transformers.hyperparameter_search import ALL_HYPERPARAMETER_SEARCH_BACKENDS
from transformers.trainer_utils import HPSearchBackend

from optim_factory import ConfigError, MuonConfig, load_config, save_config
from optim_factory.integrations.transformers import ConfiguredTrainer
from tests.integrations.support import toy, watch
from tests.integrations.test_transformers import fresh_model, trainer

pytestmark = pytest.mark.filterwarnings("error::optim_factory.errors.OptimFactoryWarning")

ADAM = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-2}  # That eps shows the clip.
ALL = {"learning_rate": 0.01, "weight_decay": 0.5, "max_grad_norm": 7.0, "warmup_steps": 2, **ADAM}


def arguments(cls=TrainingArguments, **changes):
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    return cls("out", **{"max_steps": 8} | changes, **quiet)


def plain(args, **more):
    return Trainer(fresh_model(), args, train_dataset=toy.samples(), **more)


def assert_same_run(ours, control):
    assert ours.rates == pytest.approx(control.rates)
    torch.testing.assert_close(ours.weights, control.weights)


def optimizer_keys(keys, **changes):
    return trainer({"optimizer": keys}, arguments(**ALL | changes)).optim_config.optimizer


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"learning_rate": 3e-6},
        ALL,
        ALL | {"max_steps": -1, "num_train_epochs": 0.5, "lr_scheduler_type": "cosine"},
        ALL | {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2.0}},
        ALL | {"optim": "sgd"},
        ALL | {"optim": "adafactor"},
    ],
    ids=["defaults", "3e-6", "all", "epochs", "kwargs", "sgd", "adafactor"],
)
def test_an_empty_config_trains_as_the_plain_trainer(changes):
    args = arguments(**changes)
    assert_same_run(watch(trainer({}, args).train), watch(plain(args).train))


@pytest.mark.parametrize(
    ("section", "keys", "changes", "same"),
    [
        ("optimizer", {"learning_rate": 1e-4}, {}, {"learning_rate": 1e-4}),
        ("optimizer", {"max_grad_norm": 2.0}, {}, {"max_grad_norm": 2.0}),
        ("optimizer", {"max_grad_norm": 0}, {}, {"max_grad_norm": 0}),
        ("optimizer", {}, {"max_grad_norm": 0}, {"max_grad_norm": 1.0}),
        ("optimizer", {"optimizer_type": "adamw"}, {"optim": "sgd"}, {}),
        ("optimizer", {"optimizer_type": "adamw"}, {"optim": "ademamix", "optim_args": "a=1"}, {}),
        ("optimizer", {"optimizer_type": "sgd"}, {}, {"optim": "sgd"}),
        ("optimizer", {"optimizer_type": "adagrad"}, {}, {"optim": "adagrad"}),
        ("optimizer", {"optimizer_type": "torch.optim.AdamW"}, {}, {}),
        ("scheduler", {"scheduler_type": "linear"}, {"lr_scheduler_type": "constant"}, {}),
        (
            "scheduler",
            {"scheduler_type": "linear"},
            {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"last": 1}},
            {},
        ),
        ("scheduler", {"warmup_ratio": 0.5, "lr_start": 0}, {}, {"warmup_steps": 4}),
        (
            "scheduler",
            {"scheduler_type": "cosine"},
            {},
            {
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
            },
        ),
        (
            "scheduler",
            {"scheduler_type": "cosine"},
            {"lr_scheduler_type": "cosine"},
            {"lr_scheduler_type": "cosine"},
        ),
    ],
)
def test_a_stated_key_holds_and_all_others_are_the_arguments(section, keys, changes, same):
    ours = trainer({section: keys}, arguments(**ALL | changes))
    assert_same_run(watch(ours.train), watch(plain(arguments(**ALL | same)).train))


def test_a_stated_warm_up_starts_as_it_does_without_the_trainer():
    ours = trainer({"scheduler": {"num_warmup_steps": 3}}, arguments(**ALL))
    assert watch(ours.train).rates[:4] == pytest.approx([0.0025, 0.005, 0.0075, 0.01])


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"optim": "ademamix"}, "optimizer.optimizer_type"),
        ({"optim_args": "rank=4"}, "optimizer.optimizer_type"),
        ({"lr_scheduler_kwargs": {"last": 1}}, "scheduler.scheduler_type"),
    ],
)
def test_a_choice_that_we_lack_is_refused_where_the_config_makes_none(changes, key):
    with pytest.raises(ConfigError, match=f"TrainingArguments: {next(iter(changes))}.* with {key}"):
        trainer({}, arguments(**changes))


@pytest.mark.parametrize(
    ("rule", "betas", "eps"),
    [
        ("muon", (0.8, 0.9), 1e-2),
        ("ema_adamw", (0.8, 0.9), 1e-2),
        ("lamb", (0.8, 0.9), 1e-6),
        ("lion", (0.9, 0.99), None),
        ("adafactor", None, (None, 1e-3)),
        ("torch.optim.NAdam", (0.8, 0.9), 1e-2),
        ("torch.optim.RMSprop", None, 1e-8),
        ("torch.optim.Rprop", None, None),
        ("pytorch_optimizer.Lion", (0.9, 0.99), None),
    ],
)
def test_adams_betas_and_eps_go_only_to_adam(rule, betas, eps):
    pytest.importorskip(rule.rpartition(".")[0] or "torch")
    ours = trainer({"optimizer": {"optimizer_type": rule}}, arguments(**ALL))
    group = ours.create_optimizer().param_groups[-1]
    assert (group["lr"], group.get("betas"), group.get("eps")) == (0.01, betas, eps)


def test_a_classs_own_args_hold():
    args = {"betas": [0.5, 0.6], "weight_decay": 0.2}
    keys = optimizer_keys({"optimizer_type": "torch.optim.AdamW", "args": args})
    assert keys.args == {"betas": (0.5, 0.6), "weight_decay": 0.2, "eps": 1e-2}


def test_8_bit_state_outlasts_a_change_of_rule():
    assert optimizer_keys({"optimizer_type": "muon"}, optim="adamw_8bit").state_dtype == "int8"
    other = optimizer_keys({"optimizer_type": "torch.optim.Adam"}, optim="adamw_8bit")
    assert other.state_dtype == "auto"


@pytest.mark.parametrize(("keys", "rate"), [({}, 0.01), ({"muon_lr": 0.03}, 0.03)])
def test_dmuon_takes_the_arguments_where_it_has_no_key_of_its_own(keys, rate):
    ours = trainer({"optimizer": {"optimizer_type": "dmuon", **keys}}, arguments(**ALL))
    groups = ours.create_optimizer().param_groups
    settings = [(g["algorithm"], g["lr"], g["weight_decay"]) for g in groups]
    assert settings == [("muon", rate, 0.5), ("adamw", 0.01, 0.5), ("adamw", 0.01, 0)]
    assert (groups[-1]["betas"], groups[-1]["eps"]) == ((0.8, 0.9), 1e-2)


@pytest.mark.parametrize(
    "name", ["torch.optim.Adadelta", "pytorch_optimizer.Prodigy", "prodigyopt.Prodigy"]
)
def test_a_class_that_sets_its_own_learning_rate_runs_as_it_does_alone(name, caplog):
    module, _, member = name.rpartition(".")
    cls = getattr(pytest.importorskip(module), member)
    args = arguments(learning_rate=3e-6, warmup_steps=2, max_grad_norm=1e9)
    ours = watch(trainer({"optimizer": {"optimizer_type": name}}, args).train)
    assert f"learning_rate is not used, since {name} does not take it" in caplog.text
    control = plain(arguments(lr_scheduler_type="constant", max_grad_norm=1e9))
    control.optimizer = cls(control.model.parameters())
    assert_same_run(ours, watch(control.train))


def test_such_a_class_follows_a_stated_schedule():
    cfg = {"optimizer": {"optimizer_type": "torch.optim.Adadelta"}}
    ours = trainer(cfg | {"scheduler": {"scheduler_type": "linear"}}, arguments(max_steps=4))
    assert watch(ours.train).rates == [1, 0.75, 0.5, 0.25]


def test_an_overruled_argument_is_logged(caplog):
    trainer({"optimizer": {"learning_rate": 0.02, "weight_decay": 0.5}}, arguments(**ALL)).train()
    (line,) = [record.message for record in caplog.records if record.name == "optim_factory"]
    assert "learning_rate is not used, since optim_config sets learning_rate" in line


def test_a_second_training_keeps_the_clip_and_the_moments():
    args = arguments(**ALL)
    ours, control = trainer({}, args), plain(args)
    for _ in range(2):
        assert_same_run(watch(ours.train), watch(control.train))
    assert args.max_grad_norm == 7.0


def test_it_keeps_the_moments_also_where_an_argument_has_changed():
    ours, control = trainer({}, arguments(**ALL)), plain(arguments(**ALL))
    for each in (ours, control):
        each.train()
        each.args.max_grad_norm = 2.0
    assert_same_run(watch(ours.train), watch(control.train))
    ours.optimizer = torch.optim.SGD(ours.model.parameters())
    with pytest.raises(ValueError, match="Pass no others"):
        ours.train()


def test_an_edit_states_the_keys_that_it_assigns_and_no_others():
    ours = trainer({"optimizer": {"eps": 0.5}}, args := arguments(**ALL))
    ours.optim_config.optimizer = MuonConfig(momentum=0.8)
    group = ours.create_optimizer().param_groups[0]
    assert (group["lr"], group["momentum"], group["eps"]) == (0.01, 0.8, 1e-2)
    ours.optim_config.optimizer.learning_rate, args.learning_rate = 0.01, 1e-5
    assert max(watch(ours.train).rates) == 0.01


def test_options_of_the_very_type_that_the_config_states_are_not_dropped():
    args = arguments(optim="sgd", optim_args="momentum=0.9")
    with pytest.raises(ConfigError, match=r"optim_args.*write its settings in optim_config"):
        trainer({"optimizer": {"optimizer_type": "sgd"}}, args)


def test_dmuon_with_both_of_its_learning_rates_takes_none_from_the_arguments():
    keys = {"optimizer_type": "dmuon", "muon_lr": 0.02, "adamw_lr": 1e-3}
    assert optimizer_keys(keys, learning_rate=1e-5).learning_rate == 1e-4


def test_the_clip_is_given_back_after_a_failure():
    ours = trainer({}, arguments(**ALL))
    ours.training_step = None
    with pytest.raises(TypeError):
        ours.train()
    assert ours.args.max_grad_norm == 7.0


def test_each_training_reads_the_arguments_and_the_config_anew():
    args = arguments(**ALL, lr_scheduler_type="constant")
    ours = trainer({}, args)
    assert (ours.optim_config.optimizer.learning_rate, ours.optim_config.seed) == (0.01, 42)

    def rate():
        (used,) = set(watch(ours.train).rates)
        assert ours.optim_config.optimizer.learning_rate == used
        return used

    assert rate() == 0.01
    args.learning_rate = 0.02
    assert rate() == 0.02
    ours.optim_config.optimizer.learning_rate = 0.03
    args.learning_rate, args.weight_decay = 0.04, 0.25
    assert (rate(), rate(), ours.optimizer.param_groups[0]["weight_decay"]) == (0.03, 0.03, 0.25)
    ours.optim_config = {"optimizer": {"optimizer_type": "sgd"}}
    assert (rate(), ours.optim_config.optimizer.optimizer_type) == (0.04, "sgd")


@dataclasses.dataclass
class FineTuningArguments(TrainingArguments):
    max_length: int = 1024
    beta: float = 0.1
    learning_rates: str = "none"
    vision_lr: float | None = None


def test_a_subclass_of_the_arguments_is_read_and_its_own_learning_rate_reported():
    args = arguments(FineTuningArguments, **ALL, max_length=8, beta=0.5)
    assert_same_run(watch(trainer({}, args).train), watch(plain(args).train))
    with pytest.warns(UserWarning, match="does not read vision_lr of FineTuningArguments"):
        trainer({}, arguments(FineTuningArguments, vision_lr=1e-6)).train()


def test_a_trainers_own_weight_decay_exemptions_must_be_in_the_config():
    class DecaysAll(ConfiguredTrainer):
        def get_decay_parameter_names(self, model):
            return [name for name, _ in model.named_parameters()]

    with pytest.raises(ConfigError, match=r"get_decay_parameter_names is not followed.*bias"):
        trainer({}, arguments(**ALL), DecaysAll).train()
    cfg = {"optimizer": {"no_decay_norms_and_biases": False}}
    groups = trainer(cfg, arguments(**ALL), DecaysAll).create_optimizer().param_groups
    assert [group["weight_decay"] for group in groups] == [0.5]


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("num_epoch", "num_train_epochs"),
        ("batch_size_per_gpu", "per_device_train_batch_size"),
        ("gradient_accumulation_steps", "gradient_accumulation_steps"),
        ("seed", "seed"),
    ],
)
def test_a_loop_key_must_be_the_trainers(key, name):
    with pytest.raises(ConfigError, match=f"{key} = 2: .*Set the Trainer's {name} to 2"):
        trainer({key: 2}, arguments())
    assert getattr(trainer({key: 2}, arguments(**{name: 2})).optim_config, key) == 2


def test_loop_keys_that_nobody_chose_are_no_error():
    trainer(load_config({"optim": "sgd"}, dialect="hf"), arguments(seed=1))
    save_config({}, "saved.yaml")
    assert trainer("saved.yaml", arguments()).optim_config.optimizer.learning_rate == 1e-4
    save_config({"num_epoch": 2}, "saved.yaml")
    with pytest.warns(UserWarning, match="num_epoch = 2: the Trainer runs with"):
        trainer("saved.yaml", arguments())


class Trial(int):
    """Its number, with what the Trainer reads of one of Optuna's."""

    params = number = None


def search(cfg, hp_space, monkeypatch, backend="optuna"):
    """The runs of the trials 1 and 2. Other back ends than Optuna hand over the arguments."""
    runs = []

    def run(searcher, *_):
        for trial in map(Trial, (1, 2)):
            given = trial if backend == "optuna" else hp_space(searcher, trial)
            runs.append(watch(searcher.train, None, given))

    stand_in = types.SimpleNamespace(ensure_available=lambda: None, run=run)
    backends = ALL_HYPERPARAMETER_SEARCH_BACKENDS
    monkeypatch.setitem(backends, HPSearchBackend(backend), lambda: stand_in)
    # These two import the back end's package.
    monkeypatch.setattr(Trainer, "_get_output_dir", lambda *_, **__: "out")
    for module in ("trainer", "integrations"):
        monkeypatch.setattr(f"transformers.{module}.hp_params", lambda _: {}, raising=False)
    keys = {"args": arguments(**ALL), "model_init": fresh_model, "train_dataset": toy.samples()}
    searcher = Trainer(**keys) if cfg is None else ConfiguredTrainer(**keys, optim_config=cfg)
    searcher.hyperparameter_search(lambda trial: hp_space(searcher, trial), backend=backend)
    return runs


@pytest.mark.parametrize("backend", ["optuna", "wandb"])
def test_a_search_runs_the_plain_trainers_trials(backend, monkeypatch):
    def space(_, trial):
        return {"learning_rate": 0.01 * trial, "max_grad_norm": 2.0 * trial, "warmup_steps": trial}

    ours, control = (search(cfg, space, monkeypatch, backend) for cfg in ({}, None))
    assert [max(run.rates) for run in ours] == [0.01, 0.02]
    for pair in zip(ours, control, strict=True):
        assert_same_run(*pair)


@pytest.mark.parametrize(
    ("cfg", "name", "reason"),
    [
        ({"optimizer": {"learning_rate": 0.01}}, "learning_rate", "sets learning_rate"),
        ({"optimizer": {"optimizer_type": "dmuon", "muon_lr": 0.1}}, "learning_rate", "muon_lr"),
        ({"optimizer": {"optimizer_type": "torch.optim.Adadelta"}}, "learning_rate", "not take"),
        ({"scheduler": {"warmup_ratio": 0.1}}, "warmup_steps", "sets warmup_ratio"),
        ({"seed": 42}, "seed", "sets seed"),
        (
            {"optimizer": {"lr_groups": [{"name": "all", "match": ".*", "lr": 1}]}},
            "learning_rate",
            "its own lr",
        ),
    ],
)
def test_a_search_over_an_argument_without_effect_is_refused(cfg, name, reason, monkeypatch):
    with pytest.raises(ConfigError, match=f"hyperparameter_search: {name}: .*{reason}"):
        search(cfg, lambda _, trial: {name: trial}, monkeypatch)


def test_a_search_can_vary_a_key_of_the_config(monkeypatch):
    def space(searcher, trial):
        searcher.optim_config.scheduler.peak_scale = float(trial)
        return {}

    assert [max(run.rates) for run in search({}, space, monkeypatch)] == [0.01, 0.02]
