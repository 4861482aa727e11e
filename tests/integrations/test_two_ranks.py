"""The trainers on two processes. One job runs every scenario, since starting it is the cost."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.integrations.support import (
    EXAMPLES,
    HALFWAY,
    UPDATES,
    assert_equals_torch_sgd,
    assert_resumed_exactly,
)
from tests.versions import needs


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("two_ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    variables["ACCELERATE_TORCH_DEVICE"] = "cpu"  # An older Trainer cannot load onto its `cpu:0`.
    job = subprocess.run(
        [*torchrun, "-m", "tests.integrations.two_ranks", out],
        cwd=EXAMPLES.parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert job.returncode == 0, job.stderr[-6000:]
    return [torch.load(out / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def assert_same_weights(run, other, tolerance=0):
    torch.testing.assert_close(run.weights, other.weights, rtol=0, atol=tolerance)


def matrices_orthogonalized(run):
    return sum(run.kernels["orthogonalize"].values())


@pytest.mark.parametrize("trainer", HALFWAY)
def test_they_follow_the_one_process_curve_and_clip_once(ranks, trainer):
    assert_equals_torch_sgd(*(runs[trainer, "sgd"] for runs in ranks))


@pytest.mark.parametrize("trainer", HALFWAY)
def test_they_share_muons_work_and_resume_exactly(ranks, trainer):
    for runs in ranks:
        whole, resumed = runs[trainer]
        assert_resumed_exactly(resumed, whole)
        assert_same_weights(whole, ranks[0][trainer][0])
        assert matrices_orthogonalized(whole) == UPDATES  # One of the toy's two in each update.


def test_an_optimizer_that_was_built_before_ddp_gives_the_same_weights(ranks):
    for runs in ranks:
        assert_same_weights(runs["at once"], runs["accelerate"][0], 1e-4)
        assert matrices_orthogonalized(runs["at once"]) == 2 * UPDATES


@needs("transformers", "5", "FSDP2 in the Trainer")
def test_the_trainer_under_fsdp2_equals_ddp_and_resumes_exactly(ranks):
    whole, resumed = ranks[0]["fsdp2"]
    assert_same_weights(whole, ranks[0]["transformers"][0], 1e-4)
    assert_same_weights(resumed, whole)


def test_lightning_trains_only_the_groups_once_the_rest_is_frozen(ranks):
    run = ranks[0]["frozen"]
    moved = [name for name, weight in run.weights.items() if not weight.equal(run.start[name])]
    assert moved == ["head.weight", "head.bias"]
    assert_same_weights(run, ranks[1]["frozen"])
