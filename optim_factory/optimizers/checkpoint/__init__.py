"""Writing checkpoints, and checking and reading them. docs/checkpoints.md gives the format."""

from optim_factory.optimizers.checkpoint.format import LIVE_RECORD, RECORD, Live, finish
from optim_factory.optimizers.checkpoint.resume import resume

__all__ = ["LIVE_RECORD", "RECORD", "Live", "finish", "resume"]
