"""An optimizer's parameters as they are now: their names, layouts and back ends."""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_factory.distributed import boxes
from optim_factory.distributed.boxes import Box
from optim_factory.distributed.gradients import Placer
from optim_factory.distributed.layouts import Layout, is_dtensor, local
from optim_factory.distributed.peers import Peers
from optim_factory.distributed.wrapping import WHAT_WORKS, Wrapping
from optim_kernels.backend import Backend

Group = dict[str, Any]


class Member(NamedTuple):
    name: str
    param: Tensor
    group: int
    device: torch.device
    shape: tuple[int, ...]
    layout: Layout | None
    """None where no other rank holds any of it."""
    box: Box
    """The part that this rank holds."""

    @property
    def replicas(self) -> int:
        return self.layout.grid.replicas if self.layout else 1


class Roster:
    """Made without communication, and made again whenever it no longer `matches` the groups."""

    def __init__(
        self,
        groups: Sequence[Group],
        wrapping: Wrapping,
        select: Callable[[torch.device], Backend],
        previous: Roster | None,
    ) -> None:
        self._signature = list(_signature(groups))
        named = list(_named(groups, previous))
        params = {name: param for name, param, _ in named}
        if len(params) < len(named):
            raise ValueError("Two parameters have one name. Give each its own in `param_names`.")
        group, layouts = wrapping.locate(params)
        self.members = []
        for name, param, index in named:
            layout, shape = layouts.get(name), tuple(param.shape)
            box = layout.box(group.rank()) if layout and group else boxes.whole(shape)
            device = local(param).device
            self.members.append(Member(name, param, index, device, shape, layout, box))
        self.by_replication: dict[tuple[torch.device, int], list[int]] = defaultdict(list)
        """(device, replicas) → the indices of the members of which this rank holds something."""
        for index, member in enumerate(self.members):
            if local(member.param).numel():
                self.by_replication[member.device, member.replicas].append(index)
        self.has_dtensors = any(map(is_dtensor, params.values()))
        self.devices = list(dict.fromkeys(member.device for member in self.members))
        # A step that touches the CPU has to wait for its decision anyway, so it is made there.
        self.home = min(self.devices or [torch.device("cpu")], key=lambda d: d.type != "cpu")
        self.peers = Peers(group, self.home) if group else None
        self.backends: dict[torch.device, Backend] = dict(previous.backends) if previous else {}
        self._select, self._wrapping = select, wrapping
        self._placer = Placer(list(params.values()))
        self.digest = digest(self.describe()) if group else 0

    def matches(self, groups: Sequence[Group]) -> bool:
        """False once a parameter is added, swapped, moved, cast or reshaped."""
        return all(
            itertools.starmap(eq, itertools.zip_longest(self._signature, _signature(groups)))
        )

    def backend(self, device: torch.device) -> Backend:
        if device not in self.backends:
            self.backends[device] = self._select(device)
        return self.backends[device]

    def gradients(self) -> list[Tensor | None]:
        """Each member's gradient, placed like the parameter."""
        if self.peers:
            self._wrapping.refuse_join()
        grads = [member.param.grad for member in self.members]
        if self.has_dtensors:
            self._placer.place(grads)
        return grads

    def describe(self) -> dict[str, object]:
        """What every rank must see alike."""
        shared = [(member, member.layout) for member in self.members if member.layout]
        layouts = {layout for _, layout in shared}
        digests = {layout: digest((layout.grid.ranks, layout.boxes)) for layout in layouts}
        facts: dict[str, object] = {
            f"parameter {m.name}": (m.shape, m.param.dtype, f"group {m.group}", digests[layout])
            for m, layout in shared
        }
        return {**facts, "the order of the parameters": digest(list(facts))}

    def describe_gradients(self) -> dict[str, object]:
        missing = [m.name for m in self.members if m.layout and m.param.grad is None]
        return {"which parameters have no gradient": missing}


def digest(facts: object) -> int:
    """A hash that is the same in every process, and exact in float32."""
    return zlib.crc32(repr(facts).encode()) & 0xFFFFFF


def _signature(groups: Sequence[Group]) -> Iterator[object]:
    """Lazy, because thousands of new tuples at each step would set off the garbage collector."""
    for group in groups:
        yield len(group["params"])
        for param in group["params"]:
            yield id(param), type(param), param.dtype, param.device, param.shape


def _named(groups: Sequence[Group], previous: Roster | None) -> Iterator[tuple[str, Tensor, int]]:
    """A parameter keeps its name; one that was swapped in takes that of its place."""
    known = {id(member.param): member.name for member in previous.members} if previous else {}
    taken, position = set(known.values()), 0
    for index, group in enumerate(groups):
        params, given = group["params"], group.get("param_names")
        if len(params) == 1 < len(given or ()) and id(params[0]) not in known:
            raise ValueError(f"Group {index} was flattened, as DeepSpeed ZeRO does. {WHAT_WORKS}")
        aligned = given is not None and len(given) == len(params)
        names = []
        for place, param in enumerate(params):
            while not aligned and given is not None and f"#{position}" in taken:
                position += 1
            fresh = given[place] if given and aligned else f"#{position}"
            names.append(known.get(id(param), fresh) if given is not None else fresh)
            position += 1
            yield names[-1], param, index
        if given is not None:
            group["param_names"] = names
