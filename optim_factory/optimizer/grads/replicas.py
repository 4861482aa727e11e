"""Checks that the copies of a parameter on different ranks are, and stay, equal."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from optim_factory._compat import local
from optim_factory.errors import listed, warn
from optim_factory.optimizer.params.param import ParamInfo
from optim_factory.optimizer.params.table import ParamTable

EVERY = 200
"""Steps between looks at a sample of every replicated weight."""
_SAMPLE = 256

_FIX = (
    "Wrap the model in DDP, with every parameter that will ever train requiring a gradient at that "
    "time; or start from equal weights and average the gradients. Name parameters that are meant "
    "to differ in `local_params`, and pass `norm_group` for pipeline stages. For a model of its "
    "own on each rank, use `optimizer_type: muon` and no `process_group`."
)


class ReplicaWatch:
    """Its checks are collectives that wait for the device."""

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
        tensors = {
            f"the {kind} of {info.name}": (tensor, info.layout)
            for info, grad in ((table.params[index], grads[index]) for index in new)
            for kind, tensor in (("weights", local(info.param)), ("gradients", grad))
            if info.layout and tensor is not None
        }
        assert table.ranks
        if differing := table.ranks.differing(tensors):
            raise _unequal(differing)
        self._checked.update(table.params[index].name for index in new)

    def check_now_and_then(self, table: ParamTable) -> None:
        self._steps += 1
        if self._steps % EVERY or not table.ranks:
            return
        copied = [info for info in table.params if info.replicas > 1 and info.param.requires_grad]
        samples = {info.name: (_sample(info), info.layout) for info in copied if info.layout}
        differing = table.ranks.differing(samples) if samples else []
        if assumed := [name for name in differing if samples[name][1].assumed]:
            raise _unequal([f"the weights of {name}" for name in assumed])
        if differing:  # Local SGD lets DDP's replicas drift on purpose.
            warn(f"The replicas of {listed(differing)} have drifted apart. {_FIX}")


def _sample(info: ParamInfo) -> Tensor:
    flat = local(info.param).detach().flatten()
    return flat[:: len(flat) // _SAMPLE + 1]


def _unequal(names: list[str]) -> RuntimeError:
    return RuntimeError(
        f"These differ between ranks that were taken for replicas: {listed(names)}. {_FIX}"
    )
