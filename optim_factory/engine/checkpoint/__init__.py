"""Writing checkpoints, and checking and reading them. docs/checkpoints.md gives the format."""

from optim_factory.engine.checkpoint.format import LIVE_RECORD, RECORD, Live, finish
from optim_factory.engine.checkpoint.resume import resume
from optim_factory.engine.checkpoint.torch_adam import TORCH_VARIANTS

__all__ = ["LIVE_RECORD", "RECORD", "TORCH_VARIANTS", "Live", "finish", "resume"]
