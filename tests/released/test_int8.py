"""The 8-bit state of commit a236ec6 is converted when it is opened, and its runs go on."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from optim_factory.optimizer.optimizer import RuleOptimizer
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, through_disk
from tests.released.int8 import FORMS, Int8Run
from tests.released.runs import STEPS
from tests.released.test_replanned import load_dcp, load_plain

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Settings differ")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    shutil.unpack_archive(Path(__file__).with_name("a236ec6-int8.zip"), folder)
    return folder


@pytest.fixture
def stored(folder):
    return torch.load(folder / "run.pt", weights_only=False)


def ending(run):
    return torch.cat([w.flatten() for w in zoo.weights(run.until(STEPS).model).values()])


def converted(stored, state_dtype="int8"):
    run = Int8Run(state_dtype=state_dtype, resume_settings="config")
    return load_plain(run, stored["checkpoint"])


@pytest.mark.parametrize("state_dtype", ["int8", "auto"])
def test_a_checkpoint_goes_on_to_within_a_rounding(stored, state_dtype):
    error = (ending(converted(stored, state_dtype)) - stored["end"]).norm()
    assert error < 0.015 * (stored["end"] - stored["start"]).norm()


def test_it_is_converted_once_and_the_callers_tensors_stay(stored):
    before = copy.deepcopy(stored["checkpoint"]["optimizer"]["state"])
    run = converted(stored)
    assert_same_bits(stored["checkpoint"]["optimizer"]["state"], before)
    saved = through_disk({name: part.state_dict() for name, part in run.parts().items()})
    assert_same_bits(ending(load_plain(Int8Run(), saved)), ending(run))


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_dcp_gives_the_same_bits(stored, folder, form, steps_before):
    run = Int8Run().until(steps_before)
    run.model.zero_grad()
    assert_same_bits(ending(load_dcp(run, folder / form, form)), ending(converted(stored)))


def sharded(folder, state_dtype):
    run = Int8Run(fully_shard, state_dtype=state_dtype, resume_settings="config")
    return ending(load_dcp(run, folder / "nested", "nested"))


@pytest.mark.parametrize("state_dtype", ["int8", "auto"])
def test_so_does_each_rank_under_fsdp2(stored, folder, state_dtype):
    for weights in world.run(2, sharded, folder, state_dtype):
        assert_same_bits(weights, ending(converted(stored, state_dtype)))


@pytest.mark.parametrize("copied", [lambda parts: parts, copy.deepcopy], ids=["as it is", "copied"])
def test_so_does_a_pickle(stored, copied):
    """It shares its tensors with the checkpoint in the same file."""
    expected = ending(converted(stored))
    vars(run := Int8Run()).update(copied(stored["pickles"]))
    assert_same_bits(ending(run), expected)


def test_so_does_a_pickle_in_torchs_older_file_format(stored, folder, tmp_path):
    """There the tensors are still empty while the optimizer is unpickled."""
    read, restore = [], RuleOptimizer.__setstate__
    with pytest.MonkeyPatch.context() as patch:  # It is written again with the attributes it had.
        patch.setattr(RuleOptimizer, "__setstate__", lambda *a: read.append(a[1]) or restore(*a))
        patch.setattr(RuleOptimizer, "__getstate__", lambda _: read[0])
        optimizer = torch.load(folder / "run.pt", weights_only=False)["pickles"]["optimizer"]
        torch.save(optimizer, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    optimizer = torch.load(tmp_path / "old.pt", weights_only=False)
    expected = stored["pickles"]["optimizer"].state_dict()["state"]
    assert_same_bits(optimizer.state_dict()["state"], expected)
