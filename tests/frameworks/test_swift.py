import pytest
from torch import nn

from optim_factory import ConfigError, explain, load_config
from tests.config.helpers import ignored, write
from tests.optimizer.support import net

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def script(folder, command):
    return load_config(write(folder, f"CUDA_VISIBLE_DEVICES=0 \\\n{command}\n", "run.sh"))


@pytest.mark.parametrize(
    ("command", "rate", "has_masters"),
    [
        ("swift sft --model m --deepspeed zero3", 1e-4, False),
        ("swift pt --model m --train_type full", 1e-5, False),
        ("swift rlhf --model m --learning_rate 0.5 --offload_optimizer true", 0.5, False),
        ("megatron sft --load m --no_save_optim true", 1e-5, True),
        ("megatron sft --load m --tuner_type lora --lr_warmup_fraction 0.1", 1e-4, True),
    ],
)
def test_the_command_brings_its_own_defaults(tmp_path, command, rate, has_masters):
    config = script(tmp_path, command)
    adamw, cosine = config.optimizer, config.scheduler
    assert (adamw.learning_rate, adamw.weight_decay, adamw.betas) == (rate, 0.1, (0.9, 0.95))
    assert (adamw.precision == "master") == has_masters
    assert (cosine.scheduler_type, cosine.min_lr) == ("cosine", 0)


def modules(*names):
    root = nn.Module()
    for name in names:
        parent = root
        *outer, last = name.split(".")
        for part in outer:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, nn.Linear(2, 2, bias=False))
    return root


RUN = {"model": "m", "tuner_type": "full", "learning_rate": 1, "vit_lr": 2, "aligner_lr": 3}


@pytest.mark.parametrize(
    "names",
    [
        ("model.language_model.up_proj", "model.visual.blocks", "model.visual.merger.mlp"),
        ("language_model.o_proj", "vision_tower.encoder", "multi_modal_projector.linear"),
        ("lm_head", "vision_model.encoder", "mlp1.fc"),
    ],
)
def test_the_towers_and_the_aligner_get_their_rates(names):
    params = explain(modules(*names), RUN).params
    assert [params[f"{name}.weight"].lr for name in names] == [1, 2, 3]


def test_a_tower_that_trains_has_to_be_found():
    with pytest.raises(ConfigError, match="matches no parameter"):
        explain(modules("llm", "eyes"), RUN | {"freeze_vit": False})


def test_megatrons_muon_rate_is_for_the_matrices_alone():
    run = {"model": "m", "tuner_type": "full", "lr": 1, "optimizer": "muon", "muon_lr": 2}
    found = {(param.algorithm, param.lr) for param in explain(net(), run).params.values()}
    assert found == {("muon", 2), ("adamw", 1)}


def test_lora_plus_and_muon():
    base = {"model": "m", "tuner_type": "lora"}
    assert load_config(base | {"lorap_lr_ratio": 16}).optimizer.lr_groups[0].lr == 16e-4
    assert load_config(base | {"optimizer": "muon"}).optimizer.ns_coefficients == "jordan"
    galore = base | {"optimizer": "galore"}
    assert ignored("optimizer", "no such optimizer", galore) == load_config(base)


@pytest.mark.parametrize("keys", [{"optimizer": "muon"}, {"lorap_lr_ratio": 16}])
def test_a_rate_that_its_optimizer_would_not_read_is_refused(keys):
    base = {"model": "m", "tuner_type": "lora"} | keys
    assert ignored("vit_lr", "has no effect", base | {"vit_lr": 1}) == load_config(base)


def test_under_ray_the_tuner_is_in_the_train_section():
    keys = {"model": "m", "rlhf_type": "gkd", "micro_batch_size": 1, "min_lr": 0}
    assert load_config(keys).optimizer.learning_rate == 1e-5
    assert load_config(keys | {"train": {"tuner_type": "lora"}}).optimizer.learning_rate == 1e-4
