"""The step that every built-in rule shares: closure, global norm, skip or clip, update."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # Unlike the public one, it imports lazily.
from torch.profiler import record_function

from optim_factory.distributed.layouts import local
from optim_factory.optimizers.loss_scaling import read_loss_scale
from optim_factory.optimizers.roster import Group, Member, Roster
from optim_factory.optimizers.stateful import StatefulOptimizer
from optim_kernels.backend import Backend
from optim_kernels.operands import Gate, Slot
from optim_kernels.rules import Rule, Scalar

logger = logging.getLogger("optim_factory")

Gates = dict[torch.device, Gate]
Slots = list[tuple[Member, Slot]]


class Pipeline(StatefulOptimizer):
    """A subclass names its `moments` and returns its `rule`; all else is done here."""

    def rule(self, group: Group, lr: Scalar) -> Rule:
        raise NotImplementedError

    @property
    def grad_norm(self) -> float | None:
        """The last global norm before clipping; None where neither clipping nor skipping is on."""
        return self._guard.settled().norm

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a NaN or inf gradient."""
        return self._guard.settled().skipped

    @property
    def kernels(self) -> dict[str, dict[str, int]]:
        """Operation → kernel → how many tensors or matrices it has handled."""
        ran: dict[str, dict[str, int]] = defaultdict(dict)
        for backend in self._roster.backends.values() if self._roster else ():
            for (operation, kernel), count in backend.ran.items():
                ran[operation][kernel] = ran[operation].get(kernel, 0) + count
        return dict(ran)

    _step_supports_amp_scaling = True

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, **scaler: Any) -> Any:
        """Update the weights, and return what the closure returned. `p.grad` is only read."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        loss_scale = read_loss_scale(self, **scaler)
        with torch.no_grad():
            roster = self._bind()
            if roster.peers and not self._met_peers:
                self._meet_peers(roster)
            grads = self._gradients(roster)
            with record_function("optim_factory.norm"):
                gate = self._guard.decide(
                    roster, grads, self.param_groups, self._options, loss_scale
                )
            if gate is not None:
                with record_function("optim_factory.update"):
                    gates = {device: _moved(gate, device) for device in roster.devices}
                    self._update(roster, self._advance(roster, grads, gates), gates)
        return loss

    def _gradients(self, roster: Roster) -> list[Tensor | None]:
        grads = roster.gradients()
        self._watch.check(roster.members, grads)
        for member, grad in zip(roster.members, grads, strict=True):
            if grad is not None and grad.layout != torch.strided:
                raise TypeError(
                    f"The gradient of {member.name!r} is sparse. Make it dense: build its "
                    "embedding with sparse=False."
                )
        if roster.has_dtensors:
            return [None if grad is None else local(grad) for grad in grads]
        return grads

    def _advance(self, roster: Roster, grads: Sequence[Tensor | None], gates: Gates) -> Slots:
        """Count the step for each parameter that has a gradient, and return their slots."""
        try:
            slots = self._slots(roster, grads)
        except KeyError:  # The user has cleared some state, or switched momentum on.
            return self._advance(self._bind(recheck=True), grads, gates)
        for device, gate in gates.items():
            if steps := [slot.step for member, slot in slots if member.device == device]:
                roster.backend(device).advance(steps, gate)
        return slots

    def _slots(self, roster: Roster, grads: Sequence[Tensor | None]) -> Slots:
        names = [self.moments(group) for group in self.param_groups]
        state, noises, slots = vars(self)["state"], self._noise, []
        for member, grad in zip(roster.members, grads, strict=True):
            if grad is None:
                continue
            weight, held = member.param, state[member.param]
            if roster.has_dtensors:
                weight, held = local(weight), {name: local(each) for name, each in held.items()}
            moments = tuple(map(held.__getitem__, names[member.group]))
            master = held.get("remainder", held.get("master"))
            noise = noises.get(member.name) if noises else None
            slots.append((member, Slot(weight, grad, held["step"], moments, master, noise)))
        return slots

    def _update(self, roster: Roster, slots: Slots, gates: Gates) -> None:
        batches: dict[tuple[int, torch.device], list[Slot]] = defaultdict(list)
        for member, slot in slots:
            if slot.weight.numel():
                batches[member.group, member.device].append(slot)
        for (index, device), batch in batches.items():
            group = self.param_groups[index]
            rule = self.rule(group, rate(group, device))
            roster.backend(device).update(rule, batch, gates[device])

    def _meet_peers(self, roster: Roster) -> None:
        """Before the first step: compare the ranks, and settle on kernels that they all have."""
        assert roster.peers
        facts = {**self._describe(), **roster.describe(), **roster.describe_gradients()}
        roster.peers.agree(facts, "Give every rank the same config, model and gradients.")
        names = roster.peers.share(roster.backend(roster.home).name)
        if len(set(names)) > 1:
            logger.warning("The ranks have different kernels (%s): all use portable.", set(names))
            roster.backends.update({device: Backend(device) for device in roster.devices})
        self._met_peers = True

    def _describe(self) -> dict[str, object]:
        """What the ranks must agree on, beside their parameters and groups."""
        return {"the algorithm": self.algorithm, **self._options.effective()}


def rate(group: Group, device: torch.device) -> Scalar:
    """A group's lr: a float wherever reading it is free."""
    lr = group["lr"]
    if isinstance(lr, Tensor) and "cpu" not in (lr.device.type, device.type):
        return lr.to(device, torch.float32).reshape(())
    return float(lr)


def _moved(gate: Gate, device: torch.device) -> Gate:
    return Gate(*(None if scalar is None else scalar.to(device) for scalar in gate))
