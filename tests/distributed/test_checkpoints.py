import datetime
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from optim_factory import CheckpointError, build_optimizer, build_scheduler
from tests.distributed import world, zoo
from tests.optimizer.support import assert_same_bits, through_disk
from tests.versions import is_before

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

COSINE = {"scheduler_type": "cosine", "num_training_steps": 6}
MASTER = {"rule": "muon", "dtype": torch.bfloat16, "precision": "master"}
NEVER_USED = ["wide.weight", "conv.bias"]


class Run:
    def __init__(self, layout, keys):
        self.model, self.optimizer = zoo.start(layout, **keys)
        self.scheduler = build_scheduler(self.optimizer, COSINE)

    def until(self, stop):
        for step in range(self.scheduler.last_epoch, stop):
            zoo.train(self.model, self.optimizer, [step], without=NEVER_USED)
            self.scheduler.step()
        return zoo.weights(self.model)

    def state_dict(self, options=None):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state, options=None):
        set_model_state_dict(self.model, state["model"], options=options)
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"], options=options)
        self.scheduler.load_state_dict(state["scheduler"])


def save_midway(layout, keys, folder):
    run = Run(layout, keys)
    run.state_dict()  # Before the first step, where torch's own optimizers take a step.
    run.until(2)
    dcp.save({"run": run}, checkpoint_id=folder)
    return run.until(4)


def resume(layout, keys, folder):
    run = Run(layout, keys)
    zoo.set_gradients(run.model, 99)  # With gradients about, DCP restores nothing of lazy state.
    dcp.load({"run": run}, checkpoint_id=folder)
    assert run.scheduler.last_epoch == 2
    return run.until(4)


def on(size, function, *args):
    return world.run(size, function, *args)[0] if size > 1 else function(*args)


@pytest.mark.parametrize(
    ("saver", "loaders", "keys"),
    [
        (("fsdp2", 4), [("fsdp2", 3), ("ddp", 2), (None, 1)], {"rule": "muon"}),
        (("fsdp2 over tp", 4), [("hsdp", 4), (None, 1)], MASTER),
        (("ddp", 2), [("mixed", 4)], {"rule": "ema_adamw"}),
        ((None, 1), [("tp", 2), ("fsdp2 over tp", 4)], MASTER),
        (("fsdp2", 3), [("tp", 2), (None, 1)], {"rule": "lion"}),
        (("fsdp2", 4), [("fsdp2 by columns", 3), ("tp", 2), (None, 1)], {"rule": "adafactor"}),
        (("fsdp2 over tp", 4), [("fsdp2", 3), ("ddp", 2), (None, 1)], {"rule": "adafactor"}),
        (("fsdp2", 4), [("fsdp2 over tp", 4), ("tp", 2), (None, 1)], {"rule": "normuon"}),
    ],
)
def test_dcp_resumes_on_other_ranks_and_under_other_wrappers(tmp_path, saver, loaders, keys):
    alone = Run(None, keys).until(4)
    tolerance = {"rtol": 2**-7 if keys is MASTER else 0, "atol": 2e-6}
    torch.testing.assert_close(
        on(saver[1], save_midway, saver[0], keys, tmp_path), alone, **tolerance
    )
    for layout, size in loaders:
        torch.testing.assert_close(on(size, resume, layout, keys, tmp_path), alone, **tolerance)


def each_way_to_resume(keys, folder):
    uninterrupted = save_midway("hsdp", keys, folder)
    assert_same_bits(resume("hsdp", keys, folder), uninterrupted)

    run = Run("hsdp", keys)
    run.until(2)
    shards = through_disk(run.optimizer.state_dict())
    on_rank_0 = run.state_dict(StateDictOptions(full_state_dict=True, cpu_offload=True))
    everywhere = through_disk(run.state_dict(StateDictOptions(full_state_dict=True)))
    for state, broadcast in ((on_rank_0, True), (everywhere, False)):
        resumed = Run("hsdp", keys)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        resumed.load_state_dict(state, options)
        assert_same_bits(resumed.until(4), uninterrupted)

    run.optimizer.load_state_dict(shards)
    assert_same_bits(run.until(4), uninterrupted)
    by_rank = [None] * 4
    dist.all_gather_object(by_rank, shards)
    with pytest.raises(CheckpointError, match="not this rank's shard"):
        run.optimizer.load_state_dict(by_rank[dist.get_rank() ^ 1])
    with pytest.raises(CheckpointError, match="not this rank's shard"):
        Run("fsdp2", keys).optimizer.load_state_dict(shards)


@pytest.mark.parametrize(
    "keys",
    [MASTER, {**MASTER, "precision": "stochastic"}, {"rule": "adafactor"}, {"rule": "normuon"}],
)
def test_sharded_full_and_per_rank_checkpoints_resume_to_the_same_bits(tmp_path, keys):
    world.run(4, each_way_to_resume, keys, tmp_path)


def switch_from_torch():
    model, twin = zoo.fsdp2(zoo.zoo()), zoo.fsdp2(zoo.zoo())
    theirs, reader = (
        torch.optim.AdamW(each.parameters(), 0.01, (0.9, 0.98), weight_decay=0.1)
        for each in (model, twin)
    )
    zoo.train(model, theirs, range(2))
    zoo.train(twin, reader, range(2))
    ours = build_optimizer(twin, zoo.section("adamw", max_grad_norm=0))
    ours.load_state_dict(reader.state_dict())
    zoo.train(model, theirs, [2])
    zoo.train(twin, ours, [2])
    torch.testing.assert_close(zoo.weights(twin), zoo.weights(model), rtol=0, atol=1e-6)


def test_a_sharded_run_switches_from_torchs_adamw():
    world.run(2, switch_from_torch)


def rank_0_saves(path):
    run, resumed = Run("ddp", MASTER), Run("ddp", MASTER)
    run.until(2)
    if dist.get_rank() == 0:
        with mock.patch("optim_factory.distributed.rank_group.dist", None):
            parts = run.model, run.optimizer, run.scheduler
            torch.save([part.state_dict() for part in parts], path)
    dist.barrier()
    parts = resumed.model, resumed.optimizer, resumed.scheduler
    for part, saved in zip(parts, torch.load(path, weights_only=True), strict=True):
        part.load_state_dict(saved)
    assert_same_bits(resumed.until(4), run.until(4))


def test_under_ddp_rank_0_alone_saves_all_the_state(tmp_path):
    world.run(3, rank_0_saves, tmp_path / "rank0.pt")
    alone = Run(None, MASTER).optimizer
    alone.load_state_dict(torch.load(tmp_path / "rank0.pt", weights_only=True)[1])
    assert {int(state["step"]) for state in alone.state.values()} == {0, 2}


def one_rank_fails(folder, how):
    run = Run("fsdp2", MASTER)
    run.until(2)
    dcp.save({"run": run}, checkpoint_id=folder)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
    if dist.get_rank() == 1:
        if how == "freezes":
            time.sleep(3)
        os.kill(os.getpid(), signal.SIGKILL)
    zoo.train(run.model, run.optimizer, [2])


@pytest.mark.parametrize(("how", "message"), [("dies", "peer"), ("freezes", "Timed out")])
def test_a_lost_rank_is_an_error_for_the_others_and_the_checkpoint_resumes(tmp_path, how, message):
    if how == "freezes" and is_before("torch", "2.8"):
        pytest.skip("this torch cannot shorten the timeout of all of gloo's collectives")
    first, lost, last = world.launch(3, one_rank_fails, tmp_path, how)
    assert lost is None
    assert isinstance(first, RuntimeError)
    assert isinstance(last, RuntimeError)
    assert message in f"{first} {last}"
    alone = Run(None, MASTER).until(4)
    torch.testing.assert_close(on(2, resume, "fsdp2", MASTER, tmp_path), alone, rtol=2**-7, atol=0)
