"""`state_dict` and `load_state_dict`. The checkpoint package says what they hold and allow."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factory import checkpoint
from optim_factory._compat import local
from optim_factory.checkpoint.settings import record_resume
from optim_factory.distributed.layouts import like
from optim_factory.optimizer.params.groups import write_settings
from optim_factory.optimizer.params.split_groups import name_pieces
from optim_factory.optimizer.params.table import ParamTable
from optim_factory.optimizer.state import tensors as state
from optim_factory.optimizer.state.blank import BlankTensor, is_blank
from optim_factory.optimizer.state.tensors import State
from optim_factory.optimizer.stateful import StatefulOptimizer


class SavingOptimizer(StatefulOptimizer):
    def state_dict(self) -> dict[str, Any]:
        """Plain data, in the format of docs/checkpoints.md. It involves no other rank."""
        is_allocated = self._is_allocated()
        table = self._bind(recheck=True) if is_allocated else self._new_table()
        self._follow_edits()
        self._averaged.start_late(vars(self)["state"])

        def finish(_: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
            if not is_allocated:
                packed["state"] |= dict(enumerate(self._blank_state(table)))
            finished = checkpoint.finish(packed, self._snapshot(table))
            if self._timeline.update:
                return finished
            optional = range(len(self.param_groups)) if self._options.resume_partial else ()
            return checkpoint.as_template(finished, optional, can_regroup=True)

        # As a hook, so that the users' own hooks see the finished checkpoint.
        with self.register_state_dict_post_hook(finish, prepend=True), self._packing(table):
            return super().state_dict()

    @contextlib.contextmanager
    def _packing(self, table: ParamTable) -> Iterator[None]:
        """torch cannot pack the state of a parameter that is in no group, so that steps aside."""
        held, ours = vars(self)["state"], {id(info.param) for info in table.params}
        strays = [key for key in held if isinstance(key, Tensor) and id(key) not in ours]
        aside = {param: held.pop(param) for param in strays}
        self._is_packing = not self._is_allocated()
        try:
            yield
        finally:
            self._is_packing = False
            held.update(aside)

    def _is_allocated(self) -> bool:
        return self._table is not None or bool(vars(self)["state"])

    def _blank_state(self, table: ParamTable) -> Iterator[State]:
        rules, meta = list(map(self._rules.of, self.param_groups)), torch.device("meta")
        for info in table.params:
            blanks: State = {}
            specs = self._specs(info, rules[info.group])
            for name in ("step", *specs) if self._needs_state(info) else ():
                whole = state.zeros(info, specs.get(name), meta)
                find = functools.partial(self._find_state, info.param, name)
                blanks[name] = like(BlankTensor(local(whole), info.device, find), whole)
            yield blanks

    def _find_state(self, param: Tensor, name: str, allocate: bool) -> Tensor | None:
        held = self.state if allocate and not self._is_allocated() else vars(self)["state"]
        return local(held[param][name]) if name in held.get(param, ()) else None

    def _snapshot(self, table: ParamTable) -> checkpoint.Live:
        return checkpoint.Live(
            self._rules,
            self._options,
            self._guard,
            self._timeline,
            self.param_groups,
            list(map(self._pieces.call_of, self.param_groups)),
            table.params,
            list(self._added),
            self._specs,
            self._watch.model,
            self._describe_views(),
            self._wrapping.fsdp1,
        )

    def _describe_views(self) -> dict[str, str]:
        return {name: checkpoint.describe_view(view) for name, view in self._views.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes.

        Args:
            state_dict: What `state_dict()` returned, here or on torch's AdamW, Adam or Muon.

        Raises:
            CheckpointError: The checkpoint does not fit. Nothing has changed.
        """
        with checkpoint.loading(self, state_dict) as given:
            table = self._bind() if self._is_allocated() else self._new_table()
            saved = checkpoint.read(given, live := self._snapshot(table))
            groups, views = list(self.param_groups), self._views
            try:
                new_groups, self._views = checkpoint.regroup(saved, live, views)
                if new_groups is not None:
                    self.param_groups[:] = new_groups
                    table = self._new_table()
                    saved = checkpoint.renumbered(saved, live.params, table.params)
                resumed = checkpoint.resume(saved, self._snapshot(table))
            except BaseException:
                self.param_groups[:], self._views = groups, views
                raise
            self._timeline.needs_rebase |= new_groups is not None
            self._go_on_from(resumed, table)
            name_pieces(self.param_groups, self._options, self._timeline)

    def _go_on_from(self, resumed: checkpoint.Resumed, table: ParamTable) -> None:
        write_settings(self.param_groups, [group.settings for group in resumed.groups])
        record_resume(self._timeline, self.param_groups, resumed.groups, resumed.precedence)
        self._pieces.restore(self.param_groups, resumed.calls)
        self._cycling.accept(self.param_groups)
        self._timeline.set_stages(resumed.stages)
        if resumed.added:
            self._rules.main.config = dataclasses.replace(self._rules.main.config, **resumed.added)
        self._options, self._guard.resumed_at = resumed.options, resumed.step
        self._guard.resume(resumed.progress)
        self._timeline.update = resumed.progress.get("update", resumed.step + self._guard.skipped)
        tensors = (value for source in resumed.state.values() for value in source.values())
        if self._is_allocated() or resumed.extras or not all(map(is_blank, tensors)):
            self._load_state(table, resumed.state)
            vars(self)["state"].update(copy.deepcopy(resumed.extras))

    def _load_state(self, table: ParamTable, sources: dict[str, State]) -> None:
        """Each parameter's old state goes before its new one comes, so memory never grows.

        Nothing is overwritten, since an earlier `state_dict()` may still hold it.
        """
        held, rules = vars(self)["state"], list(map(self._rules.of, self.param_groups))
        self._averaged.late = []
        for info in table.params:
            if (source := sources.get(info.name)) is None:
                continue
            specs = self._specs(info, rules[info.group])
            kept = state.already_loaded(held.pop(info.param, {}), source, specs)
            held[info.param] = state.make_state(info, specs, source, kept) if source else {}
            if source and state.AVERAGE in specs.keys() - source.keys():
                self._averaged.late.append(info.param)
        self._table = table
        self._bind(recheck=True)
