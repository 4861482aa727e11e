"""The bytes that torch's operators read and write, and the most scratch memory alive at once."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WRITE_ONLY = {"copy_", "fill_", "zero_"}
_SHAPE_ONLY = {"empty", "empty_like", "new_empty", "new_full", "new_ones", "new_zeros"}


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _bytes(tree):
    """A broadcast dimension is read once. To read every other element moves those between too."""
    once = (t[tuple(slice(None if s else 1) for s in t.stride())] for t in _tensors(tree))
    return sum(t.nbytes * (2 if t.stride()[-1:] == (2,) else 1) for t in once)


class Traffic(TorchDispatchMode):
    """Each operator reads its inputs once and writes its outputs once: no cache is assumed."""

    def __init__(self):
        super().__init__()
        self.moved = self.scratch = self.waits = self._alive = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keys=None):
        keys = keys or {}
        if torch.Tag.data_dependent_output in operator.tags:
            self.waits += 1
            if arguments[0].is_meta:
                return False
        result = operator(*arguments, **keys)
        if not operator.is_view:
            self.moved += self._moved(operator.__name__.partition(".")[0], arguments, keys, result)
            self._note_scratch(operator, arguments, keys, result)
        return result

    def _moved(self, name, arguments, keys, result):
        if name.startswith("_fused_adam"):
            weights, grads, *moments = arguments[:4]
            writes_grads = keys.get("grad_scale") is not None
            return 2 * _bytes([weights, moments]) + (1 + writes_grads) * _bytes(grads)
        read = arguments[name in _WRITE_ONLY | _SHAPE_ONLY :]
        return _bytes(read) + _bytes(arguments[0] if result is None else result)

    def _note_scratch(self, operator, arguments, keys, result):
        inputs = _tensors((arguments, keys))
        for tensor in _tensors(result):
            if not any(tensor is each for each in inputs):
                self._alive += tensor.nbytes
                weakref.finalize(tensor.untyped_storage(), self._free, tensor.nbytes)
        hidden = 0
        if "norm" in operator.__name__:  # It may copy its input to the dtype of its result.
            wide = _tensors(result)[0].dtype
            hidden = max(t.numel() * wide.itemsize * (t.dtype != wide) for t in inputs)
        self.scratch = max(self.scratch, self._alive + hidden)

    def _free(self, size):
        self._alive -= size
