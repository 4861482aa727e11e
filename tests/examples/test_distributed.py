import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.versions import GLOO_AVERAGES

ROOT = Path(__file__).parents[2]


def torchrun(size, *args):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [*launcher, *loopback, *map(str, args)]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def train(size, wrapper, until, out):
    flags = "--wrapper", wrapper, "--until", until, "--out", out
    return parse(torchrun(size, "examples/distributed.py", *flags))


def parse(printed):
    start, loss, norm = re.search(r"(?s)at step (\d+).*loss (\S+), .*norm (\S+)", printed).groups()
    return int(start), (float(loss), float(norm))


def test_it_resumes_on_another_world_size_and_wrapper(tmp_path):
    wrapper = "fsdp2" if GLOO_AVERAGES else "ddp"
    _, (first_loss, _) = train(2, wrapper, 3, tmp_path / "run")
    start, resumed = train(1, "ddp", 6, tmp_path / "run")
    _, uninterrupted = train(2, "ddp", 6, tmp_path / "whole")
    assert start == 3
    assert resumed == pytest.approx(uninterrupted, rel=1e-3)
    assert resumed[0] < first_loss


@pytest.mark.stacks
def test_zero3_resumes_and_equals_ddp(tmp_path):
    for until in (3, 6):
        printed = torchrun(2, "examples/zero3.py", "--until", until, "--out", tmp_path / "zero")
    start, outcome = parse(printed)
    assert start == 3
    assert outcome == pytest.approx(train(2, "ddp", 6, tmp_path / "ddp")[1], rel=1e-3)
