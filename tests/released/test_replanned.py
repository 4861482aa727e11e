"""Where a correction moves a parameter, a run of commit 4223888 goes on as it began."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

from tests.distributed import world, zoo
from tests.optimizer.support import through_disk
from tests.released.record import dcp_state
from tests.released.replanned import CASES, FORMS, Replanned
from tests.released.runs import STEPS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEPT = "goes on with the checkpoint's"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replanned")
    shutil.unpack_archive(Path(__file__).with_name("4223888-replanned.zip"), folder)
    return folder


def stored(folder, case):
    """The checkpoint, and the weights that the release ended with."""
    return torch.load(folder / "runs.pt", weights_only=True)[case]


def assert_as_released(weights, folder, case):
    # Newton-Schulz in float32 is good to about 1e-3 of an update.
    torch.testing.assert_close(weights, stored(folder, case)[1], rtol=0, atol=2e-5)


def load_plain(run, saved):
    for name, part in run.parts().items():
        part.load_state_dict(saved[name])
    return run


def load_dcp(run, path, form):
    state = dcp_state(run, form)
    dcp.load(state, checkpoint_id=path)
    if form == "bare":
        return load_plain(run, state)
    given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(run.model, run.optimizer, **given)
    run.scheduler.load_state_dict(state["scheduler"])
    return run


@pytest.mark.parametrize("case", CASES)
def test_a_new_run_takes_the_correction(folder, case):
    assert (Replanned(case).until(STEPS).weights() - stored(folder, case)[1]).abs().max() > 1e-3


@pytest.mark.parametrize("case", CASES)
def test_a_plain_checkpoint_keeps_its_plan_through_two_resumes(folder, case):
    with pytest.warns(UserWarning, match=KEPT):
        run = load_plain(Replanned(case), stored(folder, case)[0]).until(STEPS - 1)
    saved = through_disk({name: part.state_dict() for name, part in run.parts().items()})
    assert_as_released(load_plain(Replanned(case), saved).until(STEPS).weights(), folder, case)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_a_dcp_checkpoint_keeps_its_plan_through_two_resumes(folder, tmp_path, case, form):
    with pytest.warns(UserWarning, match=KEPT):
        run = load_dcp(Replanned(case), folder / f"{case} {form}", form).until(STEPS - 1)
    dcp.save(dcp_state(run, form), checkpoint_id=tmp_path)
    run = load_dcp(Replanned(case), tmp_path, form).until(STEPS)
    assert_as_released(run.weights(), folder, case)


def test_under_the_configs_settings_the_routing_is_still_kept(folder):
    case = "a head leaves Muon"
    run = Replanned(case, resume_settings="config", learning_rate=0.03)
    load_plain(run, stored(folder, case)[0])
    (group,) = (g for g in run.optimizer.param_groups if "conv_out.weight" in g["param_names"])
    assert (group["algorithm"], group["initial_lr"]) == ("muon", 0.03)


def resumed_under_fsdp2(folder, case):
    run = Replanned(case, lambda model: zoo.fully_shard(model, mesh=zoo.line()))
    load_dcp(run, folder / f"{case} nested", "nested").until(STEPS)
    return torch.cat([weight.flatten() for weight in zoo.weights(run.model).values()])


def test_it_is_kept_on_several_ranks_too(folder):
    for weights in world.run(2, resumed_under_fsdp2, folder, "depths change too"):
        assert_as_released(weights, folder, "depths change too")
