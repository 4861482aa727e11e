import pytest
import torch

from optim_factory import MuonConfig, build_optimizer, load_config
from tests.config.helpers import ignored, rates_of
from tests.optimizer.support import net

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RUN = {"model": "m", "kernel_config": {"name": "auto"}, "micro_batch_size": 2, "max_steps": 5}


def test_an_optimizer_that_we_lack_is_refused():
    run = {"model": "m", "num_train_epochs": 1, "optim_config": {"name": "soap"}}
    config = ignored("optim_config.name", "'soap': optim-factory has no such optimizer", run)
    assert config.optimizer.optimizer_type == "adamw"
    assert config.scheduler.scheduler_type == "constant"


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
def test_what_is_not_read_is_refused(keys, name):
    assert rates_of(ignored(name, f"{name} = ", RUN | keys), 5) == [1e-4] * 5
