"""What holds under every trainer, shown on the examples."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch

from tests.integrations.support import (
    EXAMPLES,
    HALFWAY,
    SGD,
    UPDATES,
    assert_equals_torch_sgd,
    assert_resumed_exactly,
    config,
    example,
    loss_of,
    run_script,
    watch,
)

pytestmark = pytest.mark.parametrize("trainer", HALFWAY)


def test_it_follows_the_curve_and_clips_once(trainer, tmp_path):
    assert_equals_torch_sgd(watch(example(trainer).train, config(*SGD), tmp_path))


@pytest.mark.parametrize("rule", ["muon", "adamw"])
def test_the_script_learns_and_resumes_exactly(trainer, rule, recwarn):
    choice = f"optimizer.optimizer_type={rule}"
    whole = run_script(trainer, choice, "--out", "whole")
    assert loss_of(whole.weights) < loss_of(whole.start) / 3
    resumed = run_script(trainer, choice, "--resume", f"whole/{HALFWAY[trainer]}")
    assert_resumed_exactly(resumed, whole)
    ours = "optim_factory|optim_config|schedule|clip"
    assert not [w.message for w in recwarn if re.search(ours, f"{w.filename} {w.message}")]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("two_ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    job = subprocess.run(
        [*torchrun, "-m", "tests.integrations.two_ranks", out],
        cwd=EXAMPLES.parent,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert job.returncode == 0, job.stderr[-6000:]
    return [torch.load(out / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def test_two_processes_do_what_one_does(trainer, two_ranks):
    assert_equals_torch_sgd(*(runs[trainer, "sgd"] for runs in two_ranks))
    wholes = [runs[trainer, "whole"] for runs in two_ranks]
    for runs, whole in zip(two_ranks, wholes, strict=True):
        assert_resumed_exactly(runs[trainer, "resumed"], whole)
        torch.testing.assert_close(whole.weights, wholes[0].weights, rtol=0, atol=0)
    # The toy has two hidden matrices, and each rank takes one.
    assert [sum(run.kernels["orthogonalize"].values()) for run in wholes] == [UPDATES, UPDATES]
