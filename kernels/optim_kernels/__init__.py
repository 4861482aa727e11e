"""Optimizer kernels: tensors in, tensors out. Only the names exported here are public."""

from optim_kernels.api import orthogonalize
from optim_kernels.errors import BackendUnavailable

__all__ = ["BackendUnavailable", "orthogonalize"]
