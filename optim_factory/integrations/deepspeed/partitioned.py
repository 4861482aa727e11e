"""The optimizer that DeepSpeed steps, once it has clipped and unscaled the gradients."""

from __future__ import annotations

import json
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory._compat import load_with_hooks, run_step_hooks, without_hooks
from optim_factory.checkpoint import record
from optim_factory.checkpoint.contents import SavedGroup
from optim_factory.checkpoint.settings import ResumedSettings
from optim_factory.errors import CheckpointError, as_lines
from optim_factory.integrations.deepspeed.partitions import Layout, find_layout, named_tensors
from optim_factory.integrations.deepspeed.stepping import ViewStep
from optim_factory.optimizer.grads.clipper import check_streak
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import RECORD, settings_of
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.run import RuleRun
from optim_factory.optimizer.state.specs import Specs, State, tensor_specs

_FIX = "Use the config that wrote it, or pass load_optimizer_states=False."


class PartitionedOptimizer(Optimizer):
    """Keeps state shaped like DeepSpeed's tensors, as DeepSpeed's checkpoints expect.

    DeepSpeed replaces each group's parameters: under ZeRO (`is_flat`) by flat partitions, and
    otherwise by float32 copies. Under ZeRO it calls `step()` several times for one update.
    """

    def __init__(self, groups: list[Group], defaults: Group, run: RuleRun, is_flat: bool) -> None:
        self.optim_factory_run, self._is_flat = run, is_flat
        self._names = {id(p): name for g in groups for name, p in named_tensors(g, is_flat=False)}
        self._engine: weakref.ref[Any] | None = None
        self._layout: Layout | None = None
        self._steps: dict[tuple[int, ...], ViewStep] = {}
        self._stepped: set[int] = set()
        """The ids of the tensors that the current update has stepped so far."""
        self._skipped_before: int | None = None
        """DeepSpeed's count of skips at the first forward pass after the last update."""
        super().__init__(groups, defaults)
        self._all_groups = self.param_groups  # ZeRO 1 and 2 show `step` one group at a time.
        if run.start:
            run.start.add_groups(groups)

    def bind(self, engine: Any) -> None:
        """Learns from DeepSpeed's finished engine where the parameters lie."""
        if getattr(engine, "basic_optimizer", self) is not self:
            raise RuntimeError(
                "DeepSpeed's engine was made without this optimizer, as by evaluate() before "
                "train(). Evaluate with another Trainer, or set eval_on_start."
            )
        self._layout = find_layout(engine, self.optim_factory_run.rules.main, self._names)
        self._engine = weakref.ref(engine)
        self._set_clip_and_skip()
        # The engine of a pipeline runs its module without running its own hooks.
        called = engine.module if engine.pipeline_parallelism else engine
        called.register_forward_pre_hook(self._check_skips)

    def _live_engine(self) -> Any:
        return self._engine() if self._engine else None

    def _check_skips(self, *_: object) -> None:
        """Runs before a forward pass, since DeepSpeed does not call `step()` when it skips."""
        if self._skipped_before is None:
            self._skipped_before = self.skipped_steps
        check_streak(self.skipped_steps - self._skipped_before, self.optim_factory_run.options)

    def _set_clip_and_skip(self) -> None:
        """ZeRO 1 and 2 restore a checkpoint's `max_grad_norm`, and ZeRO 3 does not."""
        if engine := self._live_engine():
            zero, options = engine.optimizer, self.optim_factory_run.options
            zero.clip_grad = options.max_grad_norm
            # In float32, DeepSpeed otherwise finds a NaN only through the norm.
            if options.skip_nonfinite and not getattr(zero, "compute_grad_norm", True):
                zero.check_grad_overflow = True

    @property
    def grad_norm(self) -> float | None:
        norm = engine.get_global_grad_norm() if (engine := self._live_engine()) else None
        return None if norm is None else float(norm)

    @property
    def skipped_steps(self) -> int:
        return int(engine.skipped_steps) if (engine := self._live_engine()) else 0

    @property
    def kernels(self) -> dict[str, dict[str, int]]:
        ran: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for step in self._steps.values():
            for operation, counts in step.optimizer.kernels.items():
                ran[operation].update(counts)
        return {operation: dict(counts) for operation, counts in ran.items()}

    @without_hooks
    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        run, groups = self.optim_factory_run, [g for g in self.param_groups if g["params"]]
        tensors = [tensor for group in groups for tensor in group["params"]]
        if self._layout is None:
            # Without ZeRO, DeepSpeed starts with a step on zeros, which would decay the weights.
            if any(tensor.grad is not None and tensor.grad.any() for tensor in tensors):
                raise RuntimeError("Start DeepSpeed with integrations.deepspeed.initialize.")
            return
        key = tuple(map(id, tensors))
        self._require_whole(was_cut_short=not self._stepped.isdisjoint(key))
        self._complete_state(groups)
        if key not in self._steps:
            self._steps[key] = ViewStep(run, self._layout, groups)
        self._steps[key].take_settings(groups)
        with run.progress.changing("step()"):
            self._steps[key].run(self.state)
            for tensor in tensors:
                self.state[tensor]["step"] += 1
            self._stepped.update(key)
        if len(self._stepped) >= self._layout.tensor_count:
            self._end_update()

    def _require_whole(self, was_cut_short: bool) -> None:
        """An update can also be stopped between two of DeepSpeed's calls of `step()`."""
        progress = self.optim_factory_run.progress
        if was_cut_short:
            progress.unfinished = progress.unfinished or "step()"
        progress.require_whole()

    def _end_update(self) -> None:
        """Runs the step hooks once for each update, with all groups: a scheduler counts them."""
        self.optim_factory_run.progress.update += 1
        self._stepped, self._skipped_before = set(), None
        visible, self.param_groups = self.param_groups, self._all_groups
        try:
            run_step_hooks(self)
        finally:
            self.param_groups = visible

    def _specs(self, group: Group) -> Iterator[tuple[str, Tensor, Specs]]:
        run = self.optim_factory_run
        rule = run.rules.of(group)
        for name, tensor in named_tensors(group, self._is_flat):
            shape, view = tuple(tensor.shape), run.view(name)
            yield name, tensor, tensor_specs(rule, shape, tensor.dtype, view, run.options)

    def _complete_state(self, groups: Sequence[Group]) -> None:
        for group in groups:
            for _, tensor, specs in self._specs(group):
                held = self.state[tensor]
                held.setdefault("step", torch.zeros((), dtype=torch.int64))
                for key, spec in specs.items():
                    if key not in held:
                        held[key] = tensor.new_zeros(spec.shape, dtype=spec.dtype)

    def state_dict(self) -> dict[str, Any]:
        self._require_whole(was_cut_short=bool(self._stepped))
        if any(self.state.values()):  # A ramp may have raised SGD's momentum from 0 since the step.
            self._complete_state(self.param_groups)
        packed = super().state_dict()
        groups = packed["param_groups"]
        for group, fields in zip(groups, record.write(self.optim_factory_run, groups), strict=True):
            group[RECORD] = json.dumps(fields)
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Pairs tensors by position, as DeepSpeed saves. The settings follow `resume_settings`."""
        load_with_hooks(self, state_dict, self._load)

    def _load(self, packed: dict[str, Any]) -> None:
        run, saved, live = self.optim_factory_run, packed["param_groups"], self.param_groups
        recorded = record.read(json.loads(group.get(RECORD, "{}")) for group in saved)
        theirs, ours = (
            [(g.get("param_names"), len(g["params"])) for g in s] for s in (saved, live)
        )
        if recorded.algorithm != run.rules.main.name or theirs != ours:
            raise CheckpointError(
                f"The checkpoint was written by another optimizer, or has other groups. {_FIX}"
            )
        # An option that is newer than the checkpoint had its default there.
        options = {**Options().saved(), **recorded.options}
        settings = ResumedSettings(run, recorded._replace(options=options))
        states, problems = dict[Tensor, State](), list[str]()
        for group, old, fields in zip(live, saved, recorded.groups, strict=True):
            was = SavedGroup(settings_of(old), fields.get("configured"))
            settings.add_group(group.get("name"), settings_of(group), [was])
            expected = self._specs(group | was.settings)
            for key, (name, tensor, specs) in zip(old["params"], expected, strict=True):
                states[tensor] = packed["state"].get(key, {})
                misfits = _misfits(states[tensor], specs, is_complete=recorded.config is not None)
                problems += (f"{name}: {misfit}" for misfit in misfits)
        if problems:
            raise CheckpointError(
                f"The checkpoint does not fit, and nothing was loaded:{as_lines(problems)}\n{_FIX}"
            )
        steps = max((int(state["step"]) for state in states.values() if state), default=0)
        settings.report()

        with run.progress.changing("load_state_dict()"):
            settings.apply(live)
            run.progress.resume(recorded.progress, steps)
            self._steps, self._stepped, self._skipped_before = {}, set(), None
            for tensor, state in states.items():
                self.state.pop(tensor, None)  # Frees the old state before the copy is made.
                self.state[tensor] = {
                    key: value.to("cpu" if key == "step" else tensor.device, copy=True)
                    for key, value in state.items()
                }
            self._set_clip_and_skip()


def _misfits(state: State, specs: Specs, is_complete: bool) -> Iterator[str]:
    """What is wrong with one tensor's saved state, which is empty before the first step.

    Formats 1 to 3 are not complete: they lack a moment that no step had needed yet.
    """
    shapes = {"step": (), **{key: spec.shape for key, spec in specs.items()}}
    if state and (missing := sorted({"step", *(specs if is_complete else ())} - state.keys())):
        yield f"its state lacks {', '.join(missing)}"
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta:
            yield f"its {key} is not a tensor with data"
        elif key in shapes and value.shape != shapes[key]:
            yield f"its {key} has the shape {tuple(value.shape)}, not {shapes[key]}"
