"""The `hf` dialect against transformers itself."""

import pytest
import torch

from optim_factory import build_optimizer, build_scheduler, explain, load_config
from tests.config.helpers import close, evaluate, rates_of, refusal, run, sgd
from tests.versions import needs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*is not read", "ignore:Both num_training_steps")

RATE, T = 0.01, 37
SCHEDULES = [
    ("linear", {}),
    ("cosine", {}),
    ("cosine", {"num_cycles": 1.5}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("cosine_with_min_lr", {"min_lr": 1e-3}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.25, "num_cycles": 1}),
    *(
        pytest.param("cosine_warmup_with_min_lr", kwargs, marks=needs("transformers", "4.55", "it"))
        for kwargs in ({"min_lr": 1e-3}, {"min_lr_rate": 0.25, "warmup_lr_rate": 0.1})
    ),
    ("polynomial", {}),
    ("polynomial", {"power": 2.5, "lr_end": 1e-3}),
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("inverse_sqrt", {}),
    pytest.param(
        "inverse_sqrt", {"timescale": 3}, marks=needs("transformers", "5", "this argument")
    ),
    ("warmup_stable_decay", {"num_decay_steps": 9}),
    ("warmup_stable_decay", {"num_decay_steps": 9, "num_stable_steps": 4, "min_lr_ratio": 0.2}),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 9, "warmup_type": "cosine", "decay_type": "1-sqrt"},
    ),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 36, "warmup_type": "1-sqrt", "decay_type": "linear"},
    ),
]


def theirs(name, kwargs, warmup):
    return transformers.get_scheduler(name, sgd(RATE), warmup, T, kwargs)


def settings(name, kwargs, **keys):
    return {"learning_rate": RATE, "lr_scheduler_type": name, "lr_scheduler_kwargs": kwargs, **keys}


@pytest.mark.parametrize(("name", "kwargs"), SCHEDULES)
@pytest.mark.parametrize(
    ("keys", "warmup"),
    [
        ({}, 0),
        ({"warmup_steps": 6, "warmup_ratio": 0.5, "max_steps": T}, 6),
        ({"warmup_steps": 0.1}, 4),
        ({"warmup_steps": 0, "warmup_ratio": 0.2}, 8),
    ],
)
def test_schedules_equal_get_scheduler(name, kwargs, keys, warmup):
    ours = rates_of(load_config(settings(name, kwargs, **keys)), T + 1, num_training_steps=T)
    count = T + (name != "cosine_warmup_with_min_lr")  # That one rises again at the horizon.
    assert ours[:count] == close(run(theirs(name, kwargs, warmup), count))


def test_plateau_equals_get_scheduler():
    name, kwargs = "reduce_lr_on_plateau", {"patience": 1, "factor": 0.5, "min_lr": 2e-3}
    config, metrics = load_config(settings(name, kwargs, warmup_steps=5)), [3, 2, 2, 4] + [5] * 8
    ours = evaluate(build_scheduler(sgd(RATE), config), metrics)
    assert ours == close(evaluate(theirs(name, kwargs, 5), metrics))


@pytest.mark.parametrize("kwargs", [{}, {"num_decay_steps": 5}])
def test_llama_factory_holds_the_rate_for_a_third_of_the_run(kwargs):
    name = "warmup_stable_decay"
    config = load_config(
        settings(name, kwargs, finetuning_type="full", warmup_steps=4, max_steps=T)
    )
    filled = {"num_stable_steps": 11, "num_decay_steps": 22, **kwargs}
    expected = transformers.get_wsd_schedule(sgd(RATE), 4, **filled)
    assert rates_of(config, T + 1) == close(run(expected, T + 1))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, attention_bias=True)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=9, n_positions=4)
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(config)


def arguments(folder, **keys):
    return transformers.TrainingArguments(str(folder), use_cpu=True, report_to="none", **keys)


def test_the_defaults_are_those_of_training_arguments(tmp_path):
    assert load_config(arguments(tmp_path)) == load_config({}, dialect="hf")


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("optim", ["adamw_torch", "sgd", "adagrad", "adafactor", "rmsprop"])
def test_decay_groups_and_updates_equal_the_trainers(tmp_path, make, optim):
    keys = {"learning_rate": RATE, "weight_decay": 0.3, "adam_beta2": 0.9, "adam_epsilon": 1e-3}
    args, model, twin = arguments(tmp_path, optim=optim, **keys), make(), make()
    ours, trainers = (
        build_optimizer(model, args),
        transformers.Trainer(twin, args).create_optimizer(),
    )

    def decays(module, optimizer):
        found = {p: g["weight_decay"] for g in optimizer.param_groups for p in g["params"]}
        return {name: found[param] for name, param in module.named_parameters()}

    assert decays(model, ours) == decays(twin, trainers)
    for _ in range(3):
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            param.grad = torch.randn_like(param)
            other.grad = param.grad.clone()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), args.max_grad_norm)
        ours.step()
        trainers.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("optim", "rule", "state"),
    [
        ("paged_adamw_8bit", "adamw", "int8"),
        ("paged_adamw_32bit", "adamw", "auto"),
        ("paged_lion_8bit", "lion", "int8"),
        ("lion_8bit", "lion", "int8"),
        ("lion_32bit", "lion", "auto"),
    ],
)
def test_bitsandbytes_names_are_our_rules_with_the_trainers_betas(optim, rule, state):
    ours = load_config({"optim": optim, "adam_beta2": 0.5}).optimizer
    assert (ours.optimizer_type, ours.state_dtype, ours.betas) == (rule, state, (0.9, 0.5))
    assert ours.offload_state == optim.startswith("paged")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_plus_is_groups():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], bias="all")
    keys = {"loraplus_lr_ratio": 16, "learning_rate": RATE, "weight_decay": 0.1}
    plan = explain(peft.get_peft_model(llama(), lora), keys)
    expected = {
        "lora_A": (RATE, 0.1),
        "lora_B": (16 * RATE, 0.1),
        "lora_embedding_A": (RATE, 0.1),
        "lora_embedding_B": (1e-6, 0.1),
        "bias": (16 * RATE, 0),
    }
    found = {
        (part, (param.lr, param.weight_decay))
        for name, param in plan.params.items()
        for part in expected.keys() & name.split(".")
    }
    assert found == set(expected.items())


def test_use_muon():
    config = load_config({"use_muon": True, "learning_rate": RATE, "weight_decay": 0.1})
    muon, params = config.optimizer, explain(llama(), config).params.values()
    assert (muon.ns_coefficients, muon.matched_adamw_rms, muon.momentum) == ("jordan", 0.2, 0.95)
    assert {(p.algorithm, p.lr, p.weight_decay) for p in params} == {
        ("muon", RATE, 0.1),
        ("adamw", RATE, 0.1),
    }


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"optim": "ademamix"}, "optim", "@register_optimizer"),
        ({"use_galore": True}, "use_galore", "@register_optimizer"),
        ({"optim_args": "momentum=0.9"}, "optim_args", "lacks"),
        ({"use_muon": True, "loraplus_lr_ratio": 4}, "loraplus_lr_ratio", "use_muon"),
        ({"lr_scheduler_type": "greedy"}, "lr_scheduler_type", "@register_scheduler"),
        (settings("cosine", {"num_cycle": 1}), "lr_scheduler_kwargs.num_cycle", "'num_cycles'"),
        (settings("cosine", "{num_cycles: 1"), "lr_scheduler_kwargs", "JSON"),
        (settings("cosine_with_min_lr", {}), "lr_scheduler_kwargs", "min_lr_rate"),
        (settings("warmup_stable_decay", {"num_stable_steps": 1}), "lr_scheduler_kwargs", "decay"),
    ],
)
def test_what_we_lack_is_refused_by_name(keys, key, words):
    error = refusal(keys, dialect="hf")
    assert error.key == key
    assert words in str(error)
