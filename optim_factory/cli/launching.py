"""Starts another program's training, in this process or under torchrun."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from optim_factory.cli.checking import rehearse
from optim_factory.cli.reporting import reported, require
from optim_factory.errors import CheckpointError, ConfigError
from optim_factory.integrations import llamafactory


def train_llamafactory(
    files: Sequence[str], overrides: Sequence[str], ignore: Sequence[str]
) -> None:
    """The first file is LLaMA-Factory's. A bad config fails before any rank or model starts."""
    with reported():
        job = llamafactory.load_job(*files, overrides=overrides, ignore=ignore)
        rehearse(job.config)
        require("llamafactory", "This command")
        options = llamafactory.torchrun_options()
    if options is not None:
        command = [sys.executable, "-m", "torch.distributed.run", *options]
        command += ["-m", "optim_factory.cli", "llamafactory", "train", *files, *overrides]
        command += [f"--ignore={name}" for name in ignore]
        # torchrun takes this process's place, so that a job scheduler's signals reach it.
        os.execve(sys.executable, command, llamafactory.rank_variables() | dict(os.environ))
    with reported(errors=(ConfigError, CheckpointError)):  # Any other needs its traceback.
        llamafactory.train(job)
