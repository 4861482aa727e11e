"""Carries a run between transformers' own Trainer and `ConfiguredTrainer`, in both directions.

A plain Trainer's optimizer has two groups that name no parameters: with and without weight decay.
"""

from __future__ import annotations

import json
import math
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from optim_factory._compat import lambda_lr_state, rates_in
from optim_factory.checkpoint.contents import Saved
from optim_factory.checkpoint.reading import read_ours
from optim_factory.errors import CheckpointError, listed
from optim_factory.optimizer.params.groups import RECORD
from optim_factory.optimizer.params.torch_keys import SWITCHES
from optim_factory.optimizer.state.specs import AVERAGE
from optim_factory.plan import canonical_name
from optim_factory.schedules import Scheduler

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"
_SETTINGS = "lr", "initial_lr", "betas", "eps", "weight_decay"
_PLATEAU = {"best": "best", "misses": "num_bad_epochs", "cooldown_left": "cooldown_counter"}
"""Our name for each part of a plateau schedule's history, and torch's."""


class PlainGroups(NamedTuple):
    """The names of the parameters in each of a plain Trainer's groups, and its `learning_rate`."""

    names: tuple[list[str], list[str]]
    lr: float

    @classmethod
    def of(cls, trainer: Any, model: nn.Module) -> PlainGroups:
        decayed = set(trainer.get_decay_parameter_names(model))
        trained = [name for name, param in model.named_parameters() if param.requires_grad]
        names = [n for n in trained if n in decayed], [n for n in trained if n not in decayed]
        return cls(names, trainer.args.learning_rate)

    def name_params(self, _: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
        """A load hook that adds the names to a plain Trainer's groups, to pair parameters by."""
        groups = checkpoint.get("param_groups", ())
        sizes = [len(group.get("params", ())) for group in groups if "param_names" not in group]
        if len(groups) != 2 or sizes != list(map(len, self.names)):
            return None
        # torch's plateau schedule keeps no `initial_lr`.
        named = [
            {"initial_lr": self.lr, **group, "param_names": names}
            for group, names in zip(groups, self.names, strict=True)
        ]
        return {**checkpoint, "param_groups": named}


def load_schedule(scheduler: Scheduler, saved: dict[str, Any]) -> None:
    """Loads our own state or a plain Trainer's, which has a position but not the curve."""
    if _PLATEAU["misses"] in saved:
        saved = _from_torchs_plateau(scheduler, saved)
    with warnings.catch_warnings():  # Expected here. A jump in the learning rate still warns.
        warnings.filterwarnings("ignore", "This state is from one of torch's schedulers")
        scheduler.load_state_dict(saved)


def _from_torchs_plateau(scheduler: Scheduler, saved: dict[str, Any]) -> dict[str, Any]:
    lr, bases = rates_in(saved)[0], list(map(float, scheduler.base_lrs))
    history = {ours: saved.get(theirs, math.inf) for ours, theirs in _PLATEAU.items()}
    history["best"] = history["best"] if math.isfinite(history["best"]) else None
    history["scale"] = lr / bases[0] if bases[0] else 1.0
    packed, rates = scheduler.state_dict(), [(history["scale"] * base, base) for base in bases]
    details = json.loads(packed["details"]) | {"plateau": history, "rates": rates}
    # torch's schedule counts evaluations, so only the optimizer knows the number of updates.
    updates = max((int(s.get("step", 0)) for s in scheduler.optimizer.state.values()), default=0)
    return packed | {"step": updates, "details": json.dumps(details)}


def export(source: Path, target: Path, plain: PlainGroups, fused: bool, allow_loss: bool) -> None:
    """Copies a checkpoint's folder, with the optimizer and the schedule in torch's formats."""
    if not all((source / file).is_file() for file in (_OPTIMIZER, _SCHEDULER)):
        raise CheckpointError(
            f"{source} lacks {_OPTIMIZER} or {_SCHEDULER}. Give the folder of a checkpoint that "
            "was saved without FSDP, DeepSpeed and save_only_model."
        )
    packed, schedule = (
        torch.load(source / file, map_location="cpu", weights_only=True)
        for file in (_OPTIMIZER, _SCHEDULER)
    )
    saved = _read_adamw(packed)
    optimizer = _torch_adamw(saved, plain, fused)
    if not allow_loss and (lost := list(_losses(saved, schedule))):
        raise CheckpointError(
            f"A plain Trainer would go on from this checkpoint without {listed(lost, 9)}. Nothing "
            "was written. To accept that, pass allow_loss=True."
        )
    schedule = _torch_schedule(schedule, optimizer["param_groups"])
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(_OPTIMIZER, _SCHEDULER))
    torch.save(optimizer, target / _OPTIMIZER)
    torch.save(schedule, target / _SCHEDULER)


def _read_adamw(packed: Mapping[str, Any]) -> Saved:
    groups = packed["param_groups"]
    if not all("has_state" in group.get(RECORD, "") for group in groups):
        raise _unfit("no built-in rule wrote it")
    saved = read_ours(
        packed["state"], groups, [list(map(canonical_name, g["param_names"])) for g in groups]
    )
    if saved.record.algorithm not in ("adamw", "ema_adamw"):
        raise _unfit(f"its rule is {saved.record.algorithm}, not adamw")
    if saved.record.options.get("cautious_weight_decay"):
        raise _unfit("torch's AdamW has no cautious_weight_decay")
    for param in saved.params.values():
        if param.quantized:
            raise _unfit("torch's AdamW cannot read 8-bit state (state_dtype: int8)")
        if switch := next(filter(param.group.settings.get, SWITCHES), None):
            raise _unfit(f"the Trainer's AdamW has no {switch}")
    return saved


def _losses(saved: Saved, schedule: Mapping[str, Any]) -> Iterator[str]:
    """What shapes the rest of the run, or its result, and has no place in torch's formats."""
    held = [param.state for param in saved.params.values() if param.state]
    if any(AVERAGE in state for state in held):
        yield "the average of the weights"
    if any(state.keys() & {"master", "remainder"} for state in held):
        yield "the float32 master weights"
    elif saved.record.options["precision"] in ("auto", "stochastic") and any(
        state["exp_avg"].element_size() == 2 for state in held
    ):
        yield "stochastic rounding"
    if saved.record.options.get("skip_spikes"):
        yield "skip_spikes"
    yield from (f"the ramp of {key}" for key in saved.record.ramped)
    for name, (start, stop) in saved.record.stages.items():
        if stop is not None or (start or 0) > schedule["step"]:
            yield f"the {'start' if stop is None else 'stop'}_step of the group {name}"
    for name, group in json.loads(schedule["details"]).get("groups", {}).items():
        if group.get("scheduler"):
            yield f"the schedule of the group {name}"


def _torch_adamw(saved: Saved, plain: PlainGroups, fused: bool) -> dict[str, Any]:
    names = [list(map(canonical_name, group)) for group in plain.names]
    places = {name: index for index, name in enumerate(names[0] + names[1])}
    if strays := sorted(places.keys() ^ saved.params.keys()):
        raise _unfit(f"only one of it and the model trains {listed(strays)}")
    defaults = torch.optim.AdamW([torch.zeros(1)]).defaults | {"fused": fused or None}
    groups = []
    for group in names:
        found = [_settings(saved, name) for name in group or list(places)[:1]]
        if keys := [key for key in _SETTINGS if any(s[key] != found[0][key] for s in found)]:
            raise _unfit(f"the parameters of one of its two groups would differ in {listed(keys)}")
        groups.append(defaults | found[0] | {"params": [places[name] for name in group]})
    moments = {
        places[name]: {key: held[key] for key in ("exp_avg", "exp_avg_sq")}
        | {"step": held["step"].float()}
        for name, param in saved.params.items()
        if (held := param.state)
    }
    return {"state": moments, "param_groups": groups}


def _settings(saved: Saved, name: str) -> dict[str, Any]:
    return {key: saved.params[name].group.settings[key] for key in _SETTINGS}


def _torch_schedule(saved: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    history = json.loads(saved["details"]).get("plateau", {})
    known = {theirs: history[k] for k, theirs in _PLATEAU.items() if history.get(k) is not None}
    return lambda_lr_state(saved["step"], groups) | known


def _unfit(problem: str) -> CheckpointError:
    return CheckpointError(
        f"A plain Trainer cannot go on from this checkpoint: {problem}. Nothing was written. "
        "Its weights load with from_pretrained, to start a new optimizer."
    )
