import pytest
import torch

from optim_factory import MuonConfig, build_optimizer, load_config
from tests.config.helpers import rates_of
from tests.engine.support import net

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RUN = {"model": "m", "kernel_config": {"name": "auto"}, "micro_batch_size": 2, "max_steps": 5}


def test_with_an_optimizer_that_we_lack_it_loads_as_it_did_in_the_first_release_and_says_so():
    with pytest.warns(UserWarning, match="optim_config") as caught:
        config = load_config({"model": "m", "num_train_epochs": 1, "optim_config": {"name": "x"}})
    assert "read as hf, which is NOT" in str(caught[0].message)
    assert config.scheduler.scheduler_type == "linear"


def test_without_sections_it_is_torchs_adamw_at_a_constant_rate():
    config = load_config(RUN)
    assert rates_of(config, 5) == [1e-4] * 5
    (group,) = build_optimizer(net(), config).param_groups
    torchs = torch.optim.AdamW(net().parameters()).defaults
    assert all(group[key] == torchs[key] for key in ("betas", "eps", "weight_decay"))


def test_muon_has_its_own_defaults():
    config = load_config(RUN | {"optim_config": {"name": "muon", "momentum": 0.5}})
    assert config.optimizer == MuonConfig(weight_decay=0.1, momentum=0.5, ns_coefficients="jordan")


def test_muon_leaves_lora_to_adamw():
    sections = {"optim_config": {"name": "muon"}, "peft_config": {"name": "lora"}}
    assert load_config(RUN | sections).optimizer.muon_exclude == [".*lora"]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"optim_config": {"name": "muon", "lr": 0.5}}, "optim_config.lr"),
        ({"lr_scheduler_config": {"name": "cosine"}}, "lr_scheduler_config"),
    ],
)
def test_what_is_not_read_is_named(keys, name):
    with pytest.warns(UserWarning, match=f"{name} is not read"):
        load_config(RUN | keys)
