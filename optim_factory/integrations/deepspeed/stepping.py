"""Steps DeepSpeed's tensors through views, so that a rule sees each parameter apart."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optim_factory._compat import unhooked
from optim_factory.distributed.wrapping import Wrapping
from optim_factory.integrations.deepspeed.partitions import Layout, named_tensors
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.params.groups import settings_of
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import RuleRun, Run
from optim_factory.optimizer.state.specs import State

States = Mapping[Tensor, State]


class _View(NamedTuple):
    """During a step, `param` shares its memory with `tensor[place]`."""

    name: str
    tensor: Tensor
    place: Any
    param: Tensor
    step: Tensor


class ViewStep:
    """An ordinary optimizer over views of the tensors of one `step()` call, and of their state.

    It holds the views only during a step, so that DeepSpeed frees whatever it offloads.
    """

    def __init__(self, run: RuleRun, layout: Layout, groups: Sequence[Group]) -> None:
        self._views: list[_View] = []
        inner_groups, flat, ranks = [], [], layout.replicas
        for group in groups:
            views = []
            for name, tensor in named_tensors(group, layout.is_flat):
                if partition := layout.partitions.get(id(tensor)):
                    ranks = partition.group
                    for member in partition.members:
                        place = partition.range_of(member)
                        views.append(_view(layout.names[id(member.param)], tensor, place))
                        flat.append((views[-1].param, member.shards))
                else:
                    views.append(_view(name, tensor, ...))
            names, params = [view.name for view in views], [view.param for view in views]
            matrices = [run.views[name] for name in names if name in run.views]
            lists = {"params": params, "param_names": names, "matrices": matrices}
            inner_groups.append(settings_of(group) | lists)
            self._views += views

        # DeepSpeed has clipped the gradients already, skips an overflow, and places the state.
        options = dataclasses.replace(
            run.options, max_grad_norm=0.0, skip_nonfinite=False, offload_state=False
        )
        replicated = tuple(view.param for view in self._views)
        inner = Run(run.rules, options, Wrapping(ranks, replicated=replicated, flat=tuple(flat)))
        inner.progress.newton_schulz = run.progress.newton_schulz  # Checkpoints record the outer.
        self.optimizer = RuleOptimizer(inner_groups, inner, run.rules.main.config.learning_rate)
        self.optimizer.state = self._held = defaultdict[Tensor, Any](dict)

    def take_settings(self, groups: Sequence[Group]) -> None:
        """Copies what a scheduler or the user has set, and refuses a key that no rule reads."""
        for ours, theirs in zip(self.optimizer.param_groups, groups, strict=True):
            ours.update({key: theirs[key] for key in theirs.keys() - {"params", "param_names"}})
        self.optimizer.optim_factory_run.rules.of_each(self.optimizer.param_groups)

    def run(self, states: States) -> None:
        try:
            for _, tensor, place, param, step in self._views:
                param.data = tensor.detach()[place]
                param.grad = tensor.grad[place]  # type: ignore[index]
                moments = {key: t[place] for key, t in states[tensor].items() if key != "step"}
                self._held[param] = moments | {"step": step.copy_(states[tensor]["step"])}
            unhooked(RuleOptimizer.step)(self.optimizer)
        finally:
            self._held.clear()
            for view in self._views:
                view.param.grad, view.param.data = None, view.param.new_empty(0)


def _view(name: str, tensor: Tensor, place: Any) -> _View:
    step = torch.zeros((), dtype=torch.int64, device=tensor.device)
    return _View(name, tensor, place, nn.Parameter(tensor.detach()[place]), step)
