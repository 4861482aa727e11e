"""Starts another program's training, in this process or under torchrun."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from optim_factory.cli.checking import rehearse
from optim_factory.cli.reporting import CommandError, reported, require
from optim_factory.config.sources import read_source
from optim_factory.errors import CheckpointError, ConfigError
from optim_factory.integrations import llamafactory
from optim_factory.integrations.adapting import replaced, split_overrides

_TRAINING_ERRORS = ConfigError, CheckpointError  # Any other needs its traceback.


def train_llamafactory(
    files: Sequence[str], overrides: Sequence[str], ignore: Sequence[str], imports: Sequence[str]
) -> None:
    """The first file is LLaMA-Factory's. A bad config fails before any rank or model starts."""
    with reported():
        job = llamafactory.load_job(*files, overrides=overrides, ignore=ignore)
        rehearse(job.config)
        require("llamafactory", "This command")
        options = llamafactory.torchrun_options()
    if options is not None:
        command = [sys.executable, "-m", "torch.distributed.run", *options]
        command += ["-m", "optim_factory.cli", *(f"--import={name}" for name in imports)]
        command += ["llamafactory", "train", *files, *overrides]
        command += [f"--ignore={name}" for name in ignore]
        # torchrun takes this process's place, so that a job scheduler's signals reach it.
        os.execve(sys.executable, command, llamafactory.rank_variables() | dict(os.environ))
    with reported(errors=_TRAINING_ERRORS):
        llamafactory.train(job)


def train_rank(
    command: str, words: Sequence[str], optim_config: str | None, ignore: Sequence[str]
) -> None:
    """Runs one rank of `wall-x` or `mindspeed-mm`. `words` are its arguments, and our overrides."""
    overrides, theirs = split_overrides(words)
    with reported():
        if optim_config is not None:
            read_source(optim_config)  # Fails before the framework's slow import.
        if "LOCAL_RANK" not in os.environ:
            raise CommandError(
                "This command is one rank of a run. Start it with torchrun, in place of the "
                "framework's training script:\n"
                f"  torchrun --nproc-per-node 8 -m optim_factory.cli {command} ..."
            )
    with reported(errors=(ImportError,)):
        module = importlib.import_module(f"optim_factory.integrations.{command.replace('-', '_')}")
    argv = [f"optim-factory {command}", *theirs]
    with reported(errors=_TRAINING_ERRORS), replaced(sys, "argv", argv):
        module.main(optim_config=optim_config, overrides=overrides, ignore=ignore)
