"""Streams whose copies happen only once something waits for them, so that a missing wait shows."""

import contextlib
import types
import weakref
from collections import Counter, deque
from unittest import mock

import torch

from optim_factory.optimizer.params import table
from optim_factory.optimizer.step import offload


class Stream:
    def __init__(self, traffic):
        self.traffic, self.queue, self.done, self.follows_kernels = traffic, deque(), 0, False

    def wait_stream(self, other):
        self.follows_kernels = other is self.traffic.kernels

    def record_event(self):
        return Event(self, self.done + len(self.queue))

    def wait_event(self, event):
        event.complete()
        self.traffic.counts["device waits"] += 1
        if event.stream is self.traffic.uploads and event.stream.queue:
            self.traffic.counts["kernels beside an upload"] += 1


class Event:
    def __init__(self, stream, position):
        self.stream, self.position = stream, position

    def complete(self):
        while self.stream.done < self.position:
            target, source = self.stream.queue.popleft()
            target.copy_(source, non_blocking=True)
            self.stream.done += 1

    def synchronize(self):
        self.complete()
        self.stream.traffic.counts["host waits"] += 1


class Traffic:
    """The device's module, as `offload_state` uses it. `peak` is the most state on the device."""

    def __init__(self):
        self.kernels, self.uploads, self.counts = Stream(self), None, Counter()
        self.held = self.peak = 0
        self._pinned = weakref.WeakSet()

    def pin(self, tensor):
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def is_pinned(self, tensor):
        return type(tensor) is torch.Tensor and tensor.untyped_storage() in self._pinned

    @contextlib.contextmanager
    def on_stream(self, stream):
        def copy_(target, source, non_blocking):
            assert non_blocking
            assert self.is_pinned(source) != self.is_pinned(target)
            direction = "up" if self.is_pinned(source) else "down"
            self.counts.update({f"copies {direction}": 1, f"bytes {direction}": source.nbytes})
            stream.queue.append((target, source))
            target.fill_(77)
            if direction == "up":
                self.uploads = stream
                self._hold(target.nbytes)
                weakref.finalize(target, self._hold, -target.nbytes)

        assert stream.follows_kernels
        with mock.patch.object(torch.Tensor, "copy_", copy_):
            yield
        stream.follows_kernels = False

    def _hold(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)


@contextlib.contextmanager
def simulated(limit, on_the_cpu=False):
    """With `on_the_cpu`, the CPU counts as an accelerator, so that its C kernels and gloo run."""
    traffic = Traffic()
    module = types.SimpleNamespace(
        Stream=lambda device: Stream(traffic),
        stream=traffic.on_stream,
        current_stream=lambda device: traffic.kernels,
    )
    is_accelerator = (lambda device: device.type == "cpu") if on_the_cpu else table.is_accelerator
    with (
        mock.patch.multiple(offload, DEVICE_BYTES=limit, get_device_module=lambda device: module),
        mock.patch.object(table, "is_accelerator", is_accelerator),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: traffic.pin(tensor)),
        mock.patch.object(torch.Tensor, "is_pinned", lambda tensor: traffic.is_pinned(tensor)),
    ):
        yield traffic
