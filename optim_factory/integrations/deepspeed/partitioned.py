"""The optimizer that DeepSpeed steps: one float32 partition at a time, clipped and unscaled."""

from __future__ import annotations

import copy
import dataclasses
import importlib.metadata
import json
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from optim_factory import plan as planning
from optim_factory._compat import load_with_hooks, run_step_hooks, unhooked, without_hooks
from optim_factory.checkpoint import record
from optim_factory.checkpoint.contents import SavedGroup
from optim_factory.checkpoint.settings import ResumedSettings
from optim_factory.config import TrainHyperParams, blame
from optim_factory.distributed.wrapping import Wrapping
from optim_factory.errors import CheckpointError, ConfigError
from optim_factory.factory import start_run
from optim_factory.integrations.deepspeed.partitions import (
    Partition,
    find_partitions,
    stepped_tensors,
)
from optim_factory.optimizer.grads.clipper import check_streak
from optim_factory.optimizer.optimizer import RuleOptimizer
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import RECORD, GroupRules, settings_of
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import RuleRun, Run
from optim_factory.optimizer.state import specs as states
from optim_factory.optimizer.state.int8 import flat_refusal
from optim_factory.registry import OPTIMIZERS
from optim_factory.rules.base import MatrixRule


class _Part(NamedTuple):
    """A parameter of an inner optimizer: a range of one of DeepSpeed's tensors, or all of it."""

    tensor: Tensor
    place: Any
    param: Tensor


class _Inner(NamedTuple):
    """The engine's optimizer for the tensors of one call."""

    optimizer: RuleOptimizer
    parts: list[_Part]
    memory: list[int]


class PartitionedOptimizer(Optimizer):
    """Keeps state shaped like DeepSpeed's tensors, as its checkpoints expect.

    The engine steps views of them, one for each of the model's parameters, so that a rule sees
    where each matrix lies. DeepSpeed clips, and skips overflows.
    """

    def __init__(self, template: RuleOptimizer, run: RuleRun) -> None:
        """`template` is an optimizer of the model's own parameters, which never steps."""
        self.optim_factory_run = run
        groups = [dict(group) for group in template.param_groups]
        self._write_records(groups)
        self._names = {
            id(p): n for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)
        }
        self._originals = [list(group["params"]) for group in groups]
        self._engine: weakref.ref[Any] | None = None
        self._partitions: dict[int, Partition] = {}
        self._replicas: dist.ProcessGroup | None = None
        self._inner: dict[tuple[int, ...], _Inner] = {}
        self._tensors_left = self._tensors_in_update = 0
        self._skipped_before: int | None = None
        """DeepSpeed's count of skips at the first forward pass after the last update."""
        super().__init__(groups, dict(template.defaults))
        self._all_groups = self.param_groups  # Under ZeRO 1 and 2, `step` sees one at a time.

    def _write_records(self, groups: Sequence[Group]) -> None:
        for group, fields in zip(groups, record.write(self.optim_factory_run, groups), strict=True):
            group[RECORD] = json.dumps(fields)

    @classmethod
    def of(
        cls, model: nn.Module, hyperparams: TrainHyperParams, is_flat: bool
    ) -> PartitionedOptimizer:
        config = copy.deepcopy(hyperparams.optimizer)
        with blame(hyperparams):
            plan = planning.make_plan(model, config)
            started = start_run(model, plan, hyperparams)
            template = OPTIMIZERS.builder(config.optimizer_type)(
                planning.param_groups(plan, model, started.planner.ramped_keys), config
            )
            if not isinstance(template, RuleOptimizer):
                raise ConfigError(
                    "is no rule, and might take DeepSpeed's flat partitions for weights",
                    fix="Use a rule, or pass the optimizer to deepspeed.initialize yourself.",
                    key="optimizer.optimizer_type",
                    value=config.optimizer_type,
                )
            if config.local_params:
                problem, fix = (
                    "DeepSpeed averages every gradient",
                    "Remove it, or use DDP or FSDP2.",
                )
                raise ConfigError(problem, fix=fix, key="optimizer.local_params")
            built, groups = template.optim_factory_run, template.param_groups
            run = Run(
                built.rules,
                started.options,
                planner=started.planner,
                progress=started.progress,
                start=started.start,
                views=built.views,
            )
            _refuse_recipes(run)
            if any(states.wants_int8(group, run.options) for group in groups):
                raise flat_refusal("DeepSpeed")
            assert run.start
            run.start.add_groups(groups)
            run.rules.check(run.options)
            for group in groups if is_flat else ():
                for name in group["param_names"]:
                    rule, shape = run.rules.of(group), plan.params[name].shape
                    specs = states.tensor_specs(
                        rule, shape, torch.float32, run.view(name), Options()
                    )
                    states.flat_specs(specs, rule, ())
        planning.freeze(plan, model)
        return cls(template, run)

    def bind(self, engine: Any) -> None:
        """Learns from the finished engine where the parameters lie."""
        if getattr(engine, "basic_optimizer", self) is not self:
            raise RuntimeError(
                "DeepSpeed's engine was made without this optimizer, as by evaluate() before "
                "train(). Evaluate with another Trainer, or set eval_on_start."
            )
        rule, stage = self.optim_factory_run.rules.main, engine.zero_optimization_stage()
        needs_shapes = isinstance(rule, MatrixRule) or bool(rule.passes())
        is_split = engine.mpu is not None or engine.autotp_size() > 1
        if needs_shapes and is_split:
            raise RuntimeError(
                f"{rule.name} needs whole parameters, which DeepSpeed's model parallelism "
                "hides. Use an elementwise rule such as adamw, or torch's tensor parallel."
            )
        try:
            tensors = stepped_tensors(engine)
            if not stage:  # One float32 copy of each parameter, in order.
                params = (param for group in self._originals for param in group)
                self._names |= {
                    id(t): self._names[id(p)] for t, p in zip(tensors, params, strict=True)
                }
            elif needs_shapes:
                self._partitions = {id(each.tensor): each for each in find_partitions(engine)}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"DeepSpeed {importlib.metadata.version('deepspeed')} does not lay out its "
                f"partitions as we know them ({error}), so {rule.name} cannot find its parameters. "
                "Install deepspeed==0.20.3, which is tested, or use FSDP2."
            ) from error
        self._replicas = None if stage or not needs_shapes else engine.data_parallel_group
        self._engine = weakref.ref(engine)
        self._tensors_left = self._tensors_in_update = len(tensors)
        self._set_clip()
        engine.register_forward_pre_hook(self._check_skips)

    def _check_skips(self, engine: Any, _: object) -> None:
        """Before a forward pass, since DeepSpeed calls no optimizer for a step that it skips."""
        if self._skipped_before is None:
            self._skipped_before = engine.skipped_steps
        check_streak(engine.skipped_steps - self._skipped_before, self.optim_factory_run.options)

    def _set_clip(self) -> None:
        """ZeRO 1 and 2 restore the limit of a checkpoint, and ZeRO 3 does not."""
        if self._engine and (engine := self._engine()):
            engine.optimizer.clip_grad = self.optim_factory_run.options.max_grad_norm

    @property
    def grad_norm(self) -> float | None:
        engine = self._engine() if self._engine else None
        norm = None if engine is None else engine.get_global_grad_norm()
        return None if norm is None else float(norm)

    @property
    def skipped_steps(self) -> int:
        return int(engine.skipped_steps) if self._engine and (engine := self._engine()) else 0

    @property
    def kernels(self) -> dict[str, dict[str, int]]:
        ran: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for inner in self._inner.values():
            for operation, counts in inner.optimizer.kernels.items():
                ran[operation].update(counts)
        return {operation: dict(counts) for operation, counts in ran.items()}

    @without_hooks
    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        groups = [group for group in self.param_groups if group["params"]]
        tensors = [tensor for group in groups for tensor in group["params"]]
        if self._engine is None:
            # Without ZeRO, DeepSpeed starts with a step on zeros, which would decay the weights.
            if any(tensor.grad is not None and tensor.grad.any() for tensor in tensors):
                raise RuntimeError("Start DeepSpeed with integrations.deepspeed.initialize.")
            return
        inner = self._inner_for(groups, tensors)
        for ours, theirs in zip(inner.optimizer.param_groups, groups, strict=True):
            ours.update({key: theirs[key] for key in theirs.keys() - {"params", "param_names"}})
        held = inner.optimizer.state
        for tensor, place, param in inner.parts:
            param.grad = tensor.grad[place]  # type: ignore[index]
            held[param]["step"].copy_(self.state[tensor]["step"])
        unhooked(RuleOptimizer.step)(inner.optimizer)
        for tensor in tensors:
            self.state[tensor]["step"] += 1
        inner.optimizer.zero_grad()
        self._tensors_left -= len(tensors)
        if self._tensors_left <= 0:
            self._end_update()

    def _end_update(self) -> None:
        """Runs the step hooks, once for each update and on all groups: a scheduler counts them."""
        self._tensors_left, self._skipped_before = self._tensors_in_update, None
        visible, self.param_groups = self.param_groups, self._all_groups
        try:
            run_step_hooks(self)
        finally:
            self.param_groups = visible

    def _inner_for(self, groups: Sequence[Group], tensors: Sequence[Tensor]) -> _Inner:
        """Made again whenever DeepSpeed has moved a tensor or its state."""
        for group in groups:
            for tensor in group["params"]:
                self._complete_state(tensor, group)
        memory = [each.data_ptr() for t in tensors for each in (t, *self.state[t].values())]
        key = tuple(map(id, tensors))
        if key not in self._inner or self._inner[key].memory != memory:
            self._inner[key] = self._make_inner(groups, memory)
        return self._inner[key]

    def _complete_state(self, tensor: Tensor, group: Group) -> None:
        view = self.optim_factory_run.views.get(
            self._names.get(id(tensor), ""), planning.MatrixView()
        )
        rule = self.optim_factory_run.rules.of(group)
        held = self.state[tensor]
        held.setdefault("step", torch.zeros((), dtype=torch.int64))
        for name, spec in states.tensor_specs(
            rule, tuple(tensor.shape), tensor.dtype, view, self.optim_factory_run.options
        ).items():
            if name not in held:
                held[name] = tensor.new_zeros(spec.shape, dtype=spec.dtype)

    def _make_inner(self, groups: Sequence[Group], memory: list[int]) -> _Inner:
        parts, inner_groups, flat, ranks = [], [], [], self._replicas
        for group in groups:
            names, own = [], []
            for tensor in group["params"]:
                if partition := self._partitions.get(id(tensor)):
                    ranks = partition.group
                    for piece in partition.pieces:
                        place = partition.range_of(piece)
                        own.append(_Part(tensor, place, nn.Parameter(tensor.detach()[place])))
                        names.append(self._names[id(piece.param)])
                        flat.append((own[-1].param, piece.shards))
                else:
                    own.append(_Part(tensor, ..., nn.Parameter(tensor.detach())))
                    names.append(self._names.get(id(tensor), f"{group['param_names'][0]} and on"))
            views = [
                self.optim_factory_run.views[name]
                for name in names
                if name in self.optim_factory_run.views
            ]
            settings = {**settings_of(group), "matrices": views, "param_names": names}
            inner_groups.append({**settings, "params": [part.param for part in own]})
            parts += own

        rule = self.optim_factory_run.rules.main
        options = dataclasses.replace(
            self.optim_factory_run.options, max_grad_norm=0.0, skip_nonfinite=False
        )
        wrapping = Wrapping(ranks, replicated=tuple(part.param for part in parts), flat=tuple(flat))
        run = Run(GroupRules(type(rule), rule.config), options, wrapping)
        optimizer = RuleOptimizer(inner_groups, run, self.defaults["lr"])
        optimizer.state = state = defaultdict[Tensor, Any](dict)
        for tensor, place, param in parts:
            held = {
                name: each[place] for name, each in self.state[tensor].items() if name != "step"
            }
            held["step"] = torch.zeros((), dtype=torch.int64, device=tensor.device)
            state[param] = held
        return _Inner(optimizer, parts, memory)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """By position, as DeepSpeed saves; the settings follow `resume_settings`."""
        load_with_hooks(self, state_dict, self._load)

    def _load(self, state_dict: dict[str, Any]) -> None:
        run, saved, live = self.optim_factory_run, state_dict["param_groups"], self.param_groups
        recorded = record.read(json.loads(group.get(RECORD, "{}")) for group in saved)
        was = [(recorded.algorithm, group.get("param_names")) for group in saved]
        if was != [
            (self.optim_factory_run.rules.main.name, group["param_names"]) for group in live
        ]:
            raise CheckpointError(
                "The checkpoint was written by another optimizer, or has other groups. Use the "
                "config that wrote it, or pass load_optimizer_states=False."
            )
        options = Options(**{k: v for k, v in recorded.options.items() if hasattr(Options, k)})
        settings = ResumedSettings(run, recorded._replace(options=options.saved()))
        for group, old, fields in zip(live, saved, recorded.groups, strict=True):
            theirs = SavedGroup(settings_of(old), fields.get("configured"))
            settings.add_group(group.get("name"), settings_of(group), [theirs])
        settings.report()
        settings.apply(live)
        self._write_records(live)
        for group, old in zip(live, saved, strict=True):
            for key, tensor in zip(old["params"], group["params"], strict=True):
                self.state.pop(tensor, None)
                self.state[tensor] = {
                    name: value.to("cpu" if name == "step" else tensor.device, copy=True)
                    for name, value in state_dict["state"].get(key, {}).items()
                }
        self._inner.clear()
        self._skipped_before = None
        self._set_clip()


def _refuse_recipes(run: RuleRun) -> None:
    """These need the norm or the model's own weights, and DeepSpeed keeps both to itself."""
    keys = ("clip_scope", "skip_spikes", "track_stats", "weight_average")
    given = [key for key in keys if getattr(run.options, key) != getattr(Options, key)]
    for key in ["lr_groups"] if run.progress.has_stages else given:
        what = "start_step and stop_step need" if key == "lr_groups" else "needs"
        raise ConfigError(
            f"{what} the whole step, and DeepSpeed clips, skips and gathers the weights by itself",
            fix="Remove it, or use DDP or FSDP2.",
            key=f"optimizer.{key}",
        )
