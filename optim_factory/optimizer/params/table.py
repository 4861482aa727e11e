"""An optimizer's parameters as they are now: their names, layouts and back ends."""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter, is_
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from optim_factory._compat import all_local, dtensor_grads, is_zero_tensor, local
from optim_factory.distributed import boxes, regions
from optim_factory.distributed.gradients import GradientPlacer
from optim_factory.distributed.layouts import is_dtensor
from optim_factory.distributed.rank_group import RankGroup
from optim_factory.distributed.wrapping import Wrapping, flattened
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.storage import WeightMemory
from optim_kernels.backends.portable.backend import Backend
from optim_kernels.ops.lists import as_range, partition, pick, where_none, without

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Group = dict[str, Any]

_GRAD = attrgetter("grad")


class Backends(dict[torch.device, Backend]):
    """The back end of each device, selected when it is first needed."""

    def __init__(self, select: Callable[[torch.device], Backend]) -> None:
        self._select = select

    def __missing__(self, device: torch.device) -> Backend:
        return self.setdefault(device, self._select(device))

    def kernels(self) -> dict[str, dict[str, int]]:
        ran: dict[str, dict[str, int]] = defaultdict(dict)
        for backend in self.values():
            for (operation, kernel), count in backend.ran.items():
                ran[operation][kernel] = ran[operation].get(kernel, 0) + count
        return dict(ran)


def make_table(
    groups: Sequence[Group],
    wrapping: Wrapping,
    backends: Backends,
    previous: ParamTable | None,
    offloads: bool,
) -> ParamTable:
    """The table of all parameters in `groups`. `offloads` is the option `offload_state`."""
    named = list(_named(groups, previous))
    params = {name: param for name, param, _ in named}
    if len(params) < len(named):
        raise ValueError("Two parameters have one name. Give each its own in `param_names`.")
    if len(set(map(id, params.values()))) < len(named):
        raise ValueError("A parameter is in the optimizer twice. Pass it once.")
    group, layouts = wrapping.locate(params)
    infos = []
    for name, param, index in named:
        layout, shape = layouts.get(name), tuple(param.shape)
        held = layout.region(group.rank()) if layout and group else regions.of(boxes.whole(shape))
        shape = shape if layout is None or layout.flattened is None else layout.flattened
        device = local(param).device
        is_offloaded = offloads and is_accelerator(device)
        infos.append(ParamInfo(name, param, index, device, shape, layout, held, is_offloaded))
    sizes = [len(each["params"]) for each in groups]
    return ParamTable(infos, range(len(infos)), sizes, group, wrapping, backends)


class ParamTable:
    """Facts about parameters, found without communication. Valid while it `matches`."""

    def __init__(
        self,
        params: list[ParamInfo],
        positions: Sequence[int],
        group_sizes: list[int],
        group: dist.ProcessGroup | None,
        wrapping: Wrapping,
        backends: Backends,
    ) -> None:
        self.params, self._tensors = params, [info.param for info in params]
        self.positions = positions
        """Each parameter's index among all of the optimizer's. See `subset`."""
        self._sizes, self._traits = group_sizes, list(map(_traits, self._tensors))
        self.empty = {i for i, param in enumerate(self._tensors) if not local(param).numel()}
        """The indices of the parameters of which this rank holds nothing."""
        self.by_group = _indices((info.group, info.device) for info in self.params)
        """(group, device) → the indices of its parameters."""
        self.by_replication = {
            key: without(indices, self.empty)
            for key, indices in _indices((p.device, p.replicas) for p in self.params).items()
        }
        """(device, replicas) → the indices of the parameters of which this rank holds something."""
        self.sharded = [i for i, p in enumerate(self.params) if p.layout and p.layout.cut_dims]
        """The indices of the parameters of which ranks hold different parts."""
        self.first_replicas = [
            i for i, p in enumerate(self.params) if group and p.is_first_replica(group.rank())
        ]
        """The indices of the parameters whose part on this rank counts in a sum over the ranks."""
        self.has_dtensors = any(map(is_dtensor, self._tensors))
        self.has_flat = any(info.is_flat for info in self.params)
        self.devices = list(dict.fromkeys(info.device for info in self.params))
        self.home = min(self.devices or [torch.device("cpu")], key=lambda d: d.type != "cpu")
        """Where the clip and the skip are decided: on the CPU if any parameter is there."""
        self.wide = torch.float64 if self.home.type in ("cpu", "cuda") else torch.float32
        """The widest floating-point dtype that `home` supports."""
        self.dtypes = {param.dtype for param in self._tensors}
        self.has_complex = any(dtype.is_complex for dtype in self.dtypes)
        self.ranks = RankGroup(group, self.home) if group else None
        """The ranks that step these same parameters."""
        self.norm_group = RankGroup(wrapping.norm_group, self.home) if wrapping.norm_group else None
        """The ranks that hold other parameters, and share only the gradient norm and the skip."""
        self.norm_copies = _shared_ranks(group, wrapping.norm_group)
        """How many ranks of `norm_group` are among `ranks`, and so contribute the same norm."""
        self.has_offloaded = any(info.is_offloaded for info in self.params)
        self.assumed_replicas = [
            i for i, p in enumerate(self.params) if p.layout and p.layout.assumed
        ]
        self._elsewhere = [index for index, info in enumerate(self.params) if info.is_elsewhere]
        self._backends, self._wrapping, self._group = backends, wrapping, group
        self._subsets: dict[tuple[int, ...], ParamTable] = {}
        self._placer = GradientPlacer(self._tensors)
        self.memory = WeightMemory(self.params, self.home)
        self.digest = digest(self.describe()) if group else 0

    def subset(self, indices: Sequence[int]) -> ParamTable:
        """A table of some of the parameters, which can take a step by themselves.

        Its `ranks` are None unless it has a parameter that other ranks hold too.
        """
        if (key := tuple(indices)) not in self._subsets:
            if len(self._subsets) > 2 * len(self.params):  # Which experts get gradients may vary.
                self._subsets.clear()
            params, positions = pick(self.params, key), pick(self.positions, key)
            group = self._group if any(info.layout for info in params) else None
            shared = self._sizes, group, self._wrapping, self._backends
            self._subsets[key] = ParamTable(params, positions, *shared)
        self._subsets[key].memory.suspects()  # Reads the weights' addresses anew.
        return self._subsets[key]

    def matches(self, groups: Sequence[Group]) -> bool:
        """False once a parameter is added, swapped, moved, cast, reshaped or resharded."""
        params = itertools.chain.from_iterable(group["params"] for group in groups)
        return (
            self._sizes == [len(group["params"]) for group in groups]
            and all(map(is_, params, self._tensors))
            and all(self._traits[i] == _traits(self._tensors[i]) for i in self.memory.suspects())
        )

    def weights(self) -> Sequence[Tensor]:
        """This rank's part of each parameter, as `matches` has just seen it."""
        return self.memory.described(
            all_local(self._tensors) if self.has_dtensors else self._tensors
        )

    def states(self, state: Mapping[Tensor, T]) -> list[T]:
        """Each parameter's state, in the table's order."""
        if len(state) == len(self._tensors) and all(map(is_, state, self._tensors)):
            return list(state.values())  # A look-up would hash the tensor, in Python.
        return list(map(state.__getitem__, self._tensors))

    def backend(self, device: torch.device) -> Backend:
        return self._backends[device]

    def gradients(self) -> list[Tensor | None]:
        """Each parameter's gradient, placed like the parameter."""
        if self.ranks:
            self._wrapping.refuse_join()
        grads = (
            dtensor_grads(self._tensors) if self.has_dtensors else list(map(_GRAD, self._tensors))
        )
        # FSDP1 gives no gradient where a rank holds no element, but the rank must take part.
        for index in self._elsewhere:
            param = self._tensors[index]
            grads[index] = param.detach() if param.requires_grad else None
        if self.has_dtensors:
            self._placer.place(grads)
        return grads

    def describe(self) -> dict[str, object]:
        """The facts about the shared parameters that must be equal on every rank."""
        shared = [(info, info.layout) for info in self.params if info.layout]
        layouts = {layout for _, layout in shared}
        digests = {layout: digest((layout.grid.ranks, layout.regions)) for layout in layouts}
        facts: dict[str, object] = {
            f"parameter {p.name}": (p.shape, p.param.dtype, f"group {p.group}", digests[layout])
            for p, layout in shared
        }
        return {**facts, "the order of the parameters": digest(list(facts))}

    def describe_gradients(self, grads: Sequence[Tensor | None] | None = None) -> dict[str, object]:
        """Which shared parameters lack a gradient. It is faster with the step's `grads`."""
        absent = self.params if grads is None else pick(self.params, where_none(grads))
        missing = [p.name for p in absent if p.layout and p.param.grad is None and not p.is_flat]
        return {"which parameters have no gradient": missing}


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _traits(param: Tensor) -> tuple[object, ...]:
    return type(param), param.dtype, param.device, param.shape, getattr(param, "placements", None)


def _indices(keys: Iterable[K]) -> dict[K, Sequence[int]]:
    return {key: as_range(indices) for key, indices in partition(list(keys)).items()}


def with_storage(grad: Tensor | None) -> Tensor | None:
    """Autograd may give a zero gradient without storage, which no kernel could read."""
    if grad is None or not is_zero_tensor(grad):
        return grad
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)


def real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers, which is how torch's optimizers step it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _shared_ranks(a: dist.ProcessGroup | None, b: dist.ProcessGroup | None) -> int:
    if a is None or b is None:
        return 1
    return len(set(dist.get_process_group_ranks(a)) & set(dist.get_process_group_ranks(b)))


def digest(facts: object) -> int:
    """A hash that is the same in every process, and exact in float32."""
    return zlib.crc32(repr(facts).encode()) & 0xFFFFFF


def _named(
    groups: Sequence[Group], previous: ParamTable | None
) -> Iterator[tuple[str, Tensor, int]]:
    """Yields (name, parameter, group). A parameter that replaces another takes over its name."""
    known = {id(info.param): info.name for info in previous.params} if previous else {}
    taken, position = set(known.values()), 0
    for index, group in enumerate(groups):
        params, given = group["params"], group.get("param_names")
        if len(params) == 1 < len(given or ()) and id(params[0]) not in known:
            raise flattened(f"group {index}")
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
