"""Writing checkpoints, and checking and reading them. docs/checkpoints.md gives the format."""

from optim_factory.checkpoint.format import LIVE_RECORD, RECORD, Live, finish
from optim_factory.checkpoint.hooks import loading
from optim_factory.checkpoint.reading import read
from optim_factory.checkpoint.regroup import describe_view, regroup, renumbered
from optim_factory.checkpoint.resume import Resumed, resume
from optim_factory.checkpoint.template import as_template

__all__ = [
    "LIVE_RECORD",
    "RECORD",
    "Live",
    "Resumed",
    "as_template",
    "describe_view",
    "finish",
    "loading",
    "read",
    "regroup",
    "renumbered",
    "resume",
]
