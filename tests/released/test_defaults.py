"""A new default never alters a run of commit a236ec6."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.optimizer.support import through_disk
from tests.released.defaults import CASES, Defaulted
from tests.released.runs import STEPS
from tests.released.test_replanned import load_dcp, load_plain

# dmuon's stated keys had no effect in that release, and the load says so.
pytestmark = pytest.mark.filterwarnings(
    "error::optim_factory.OptimFactoryWarning",
    r"ignore:(?s)Settings differ.*1e-05 here",
    "ignore:torch.distributed is",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    shutil.unpack_archive(Path(__file__).with_name("a236ec6.zip"), folder)
    return folder


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    monkeypatch.setenv("OPTIM_KERNEL_ISA", "plain")
    return request.param


@pytest.fixture
def stored(folder, case):
    return torch.load(folder / "runs.pt", weights_only=False)[case]


def ends_as_released(run, stored):
    """To the bit in 16 bits. In float32, torch's kernels vary with the processor."""
    return torch.allclose(run.until(STEPS).weights(), stored["weights"], rtol=0, atol=1e-6)


def test_a_new_run_takes_the_new_default(case, stored):
    assert not ends_as_released(Defaulted(case), stored)


def test_a_saved_config_keeps_its_meaning(case, stored, folder):
    assert case == "AdamW" or ends_as_released(Defaulted(case, folder / f"{case}.yaml"), stored)


@pytest.mark.parametrize("source", ["as written", "saved", "pickled"])
def test_a_checkpoint_goes_on_as_it_was_through_two_resumes(case, stored, folder, source):
    config = {"saved": folder / f"{case}.yaml", "pickled": stored["pickles"]["config"]}.get(source)
    run = load_plain(Defaulted(case, config), stored["checkpoint"]).until(STEPS - 1)
    saved = through_disk({name: part.state_dict() for name, part in run.parts().items()})
    assert ends_as_released(load_plain(Defaulted(case, config), saved), stored)


def test_so_does_one_of_dcp(case, stored, folder):
    assert ends_as_released(load_dcp(Defaulted(case), folder / case, "nested"), stored)


def test_so_do_pickled_objects(case, stored):
    vars(run := Defaulted(case)).update(stored["pickles"])
    assert ends_as_released(load_plain(run, stored["checkpoint"]), stored)
