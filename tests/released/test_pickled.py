"""What commit a236ec6 pickled opens and goes on, wherever its classes have moved since."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from optim_factory import explain, load_config
from tests.released import pickled
from tests.released.runs import Run, model_of

pytestmark = pytest.mark.filterwarnings("error::optim_factory.OptimFactoryWarning")
COPIES = [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setenv("OPTIM_KERNEL_ISA", "plain")
    return torch.load(Path(__file__).with_name("a236ec6-pickles.pt"), weights_only=False)


@pytest.mark.parametrize("copied", COPIES, ids=["as it is", "copied", "pickled again"])
@pytest.mark.parametrize("case", pickled.CASES)
def test_a_run_goes_on(stored, case, copied):
    run = Run.__new__(Run)
    vars(run).update(copied(stored["runs"][case]))
    assert run.optimizer.skipped_steps == 1
    torch.testing.assert_close(pickled.outcome(run), stored["outcomes"][case], rtol=0, atol=1e-5)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    run.scheduler.load_state_dict(run.scheduler.state_dict())


def test_configs_keep_their_types_and_values(stored):
    now = pickled.configs()
    for name, config in stored["configs"].items():
        loaded = load_config(config)
        assert loaded.scheduler == now[name].scheduler
        assert type(loaded.optimizer) is type(now[name].optimizer)
        assert loaded.optimizer.learning_rate == now[name].optimizer.learning_rate


def test_a_plan_prints_as_a_new_one(stored):
    assert str(stored["plan"]) == str(explain(model_of(), pickled.run_of("muon").config))


def test_a_plateau_remembers_its_losses(stored):
    scheduler = stored["plateau"]
    (before,) = scheduler.get_last_lr()
    scheduler.step(2.0)
    assert scheduler.get_last_lr() == [pytest.approx(before / 10)]
