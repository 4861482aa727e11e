"""A run as the data in an optimizer's pickle or copy.

It names no class but those that users pickle anyway, a config's and a plan's, and a plug-in's rule.
So the optimizer's own classes can change without a migration.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from optim_factory.checkpoint import migrations
from optim_factory.distributed.wrapping import Wrapping
from optim_factory.optimizer.options import Options
from optim_factory.optimizer.params.groups import RECORD, GroupRules
from optim_factory.optimizer.params.planner import Planner
from optim_factory.optimizer.params.table import Group
from optim_factory.optimizer.progress import Progress
from optim_factory.optimizer.run import AnyRun, Run
from optim_factory.optimizer.run_start import RunStart
from optim_factory.plan import MatrixView
from optim_factory.rules.base import Rule


def pickled_run(run: AnyRun, groups: Sequence[Group]) -> dict[str, Any]:
    """The entry to add to what torch's `__getstate__` returns."""
    progress, planner = run.progress, run.planner
    progress.require_whole()
    stored = {
        "rule_config": run.rules and run.rules.main.config,
        "options": dataclasses.asdict(run.options),
        "wrapping": run.wrapping,
        "config": planner.config,
        "schedules": planner.schedules,
        "plans": planner.plans,
        "ramped": planner.ramped,
        "stages": progress.stages,
        "progress": progress.saved() | {"spikes": progress.spikes.saved()},
        "grad_norm": progress.grad_norm,
        "resumed_at": progress.resumed_at,
        "start": run.start and dataclasses.asdict(run.start),
        "views": {name: dataclasses.astuple(view) for name, view in run.views.items()},
        "calls": list(map(run.edits.call_of, groups)),
        "must_rebase": run.must_rebase,
        "average_decays": run.average_decays,
    }
    return {RECORD: stored}


def unpickled_run(
    state: dict[str, Any], rule: type[Rule] | None
) -> tuple[Run[Any], dict[str, Any]]:
    """The run, and the rest of `state`. Another package's optimizer has no `rule`."""
    state = dict(state if RECORD in state else migrations.upgraded_pickle(state, rule))
    stored = state.pop(RECORD)
    progress = Progress(stored["stages"])
    progress.resume(stored["progress"], stored["resumed_at"])
    progress.grad_norm = stored["grad_norm"]
    run = Run(
        GroupRules(rule, stored["rule_config"]) if rule else None,
        Options(**stored["options"]),
        Wrapping.restored(stored["wrapping"]),
        Planner(stored["config"], None, stored["plans"], stored["ramped"]),
        progress,
        stored["start"] and RunStart(**stored["start"]),
        {name: MatrixView(*view) for name, view in stored["views"].items()},
        must_rebase=stored["must_rebase"],
        average_decays=dict(stored.get("average_decays", {})),
    )
    run.planner.schedules = stored["schedules"]
    run.edits.restore(state["param_groups"], stored["calls"])
    return run, state
