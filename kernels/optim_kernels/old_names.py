# mypy: ignore-errors
"""Keeps former names importable until their last users have switched."""

import sys

from optim_kernels import backends, errors, ops, selection
from optim_kernels.backends import cpu, metadata, portable
from optim_kernels.backends.cpu import library
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.newton_schulz import iteration
from optim_kernels.ops import chunks, columns, lists, operands, precision, quantization, updates

for package, name, module in [
    (backends, "selection", selection),
    (portable, "trust_ratio", updates),
    (ops, "pieces", chunks),
    (ops, "sums", precision),
]:
    sys.modules[f"{package.__name__}.{name}"] = module
    setattr(package, name, module)
assert errors.OptimFactoryWarning is selection.OptimFactoryWarning
cpu.instruction_sets = library.instruction_sets
iteration.Recipe, iteration.make_recipe = iteration.NewtonSchulz, iteration.NewtonSchulz.of
vars(columns).update(
    read=metadata.read, is_plain=operands.is_plain, _native_reader=metadata.native_reader
)
operands.cut, operands.chunks, chunks.pieces = chunks.cut, lists.batched, chunks.chunks_of
quantization.PIECE_ELEMENTS = chunks.PIECE_ELEMENTS = quantization.CHUNK_ELEMENTS
Backend.piece_elements = property(
    lambda self: self.chunk_elements, lambda self, value: setattr(self, "chunk_elements", value)
)
