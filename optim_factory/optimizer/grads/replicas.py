"""Checks that the copies of a parameter on different ranks are equal, and stay so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from optim_factory._compat import local
from optim_factory.distributed.layouts import Layout
from optim_factory.errors import listed, warn
from optim_factory.optimizer.params.table import ParamTable

EVERY = 200
"""Steps between comparisons of a sample of every replicated weight."""
_SAMPLE_SIZE = 256
_TOLERANCE = 1e-3  # Gradients that each replica computed for itself may differ by rounding.

_FIX = (
    "Wrap the model in DDP, with every parameter that will ever train requiring a gradient at that "
    "time; or start from equal weights and average the gradients. Name parameters that are meant "
    "to differ in `local_params`, and pass `norm_group` for pipeline stages. For a model of its "
    "own on each rank, use `optimizer_type: muon` and no `process_group`."
)


class ReplicaWatch:
    """Each check is a collective, and waits for the device."""

    def __init__(self) -> None:
        self._checked: set[str] = set()
        self._steps = 0

    def unchecked(self, table: ParamTable, grads: Sequence[Tensor | None]) -> list[int]:
        """The parameters that no wrapper keeps equal, and that now get their first gradient."""
        assumed = (index for index in table.assumed_replicas if grads[index] is not None)
        return [index for index in assumed if table.params[index].name not in self._checked]

    def check_first(
        self, table: ParamTable, grads: Sequence[Tensor | None], new: list[int]
    ) -> None:
        """Compares the whole weights and gradients of the parameters that `unchecked` gave."""
        tensors = {
            f"the {kind} of {info.name}": (tensor, info.layout)
            for info, grad in ((table.params[index], grads[index]) for index in new)
            for kind, tensor in (("weights", local(info.param)), ("gradients", grad))
            if info.layout and tensor is not None
        }
        if differing := _differing(tensors, table):
            raise _unequal(differing)
        self._checked.update(table.params[index].name for index in new)

    def check_now_and_then(self, table: ParamTable) -> None:
        self._steps += 1
        if self._steps % EVERY:
            return
        copied = [info for info in table.params if info.replicas > 1 and info.param.requires_grad]
        samples = {info.name: (_sample(info.param), info.layout) for info in copied if info.layout}
        differing = _differing(samples, table)
        if assumed := [name for name in differing if samples[name][1].assumed]:
            raise _unequal([f"the weights of {name}" for name in assumed])
        if differing:  # Local SGD lets DDP's replicas drift on purpose.
            warn(f"The replicas of {listed(differing)} have drifted apart. {_FIX}")


def _differing(tensors: Mapping[str, tuple[Tensor, Layout]], table: ParamTable) -> list[str]:
    """The names of the tensors that are not equal among their replicas."""
    if not (tensors and (ranks := table.ranks)):
        return []
    own = torch.cat([_checksum(tensor).to(ranks.device) for tensor, _ in tensors.values()])
    sums, differing = ranks.gather(own).cpu().view(ranks.size, -1, 2), []
    for index, (name, (_, layout)) in enumerate(tensors.items()):
        copies = sums[:, index][torch.tensor(layout.grid.ranks, device="cpu")]
        if ((copies - copies[0]).norm(dim=-1) > _TOLERANCE * copies[0, :, 0]).any():
            differing.append(name)
    return differing


def _checksum(tensor: Tensor) -> Tensor:
    """The norm, and a dot product that also depends on the elements' signs and order."""
    flat = tensor.detach().flatten().float()
    probe = torch.arange(len(flat), device=flat.device).remainder_(1021).float().sin_()
    return torch.stack([flat.norm(), (flat * probe).sum()])


def _sample(param: Tensor) -> Tensor:
    flat = local(param).detach().flatten()
    return flat[:: len(flat) // _SAMPLE_SIZE + 1]


def _unequal(names: list[str]) -> RuntimeError:
    return RuntimeError(
        f"These differ between ranks that were taken for replicas: {listed(names)}. {_FIX}"
    )
