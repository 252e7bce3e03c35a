"""An optimizer that only supplies settings, while a built-in rule does its maths on shards."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._distributed.transport import deferring_errors
from shardwise._model.tensors import ModelTensor
from shardwise._runtime.runtime import Runtime
from shardwise._updates.state_view import StateView, check_stubs
from shardwise._updates.update import Closure, Update
from shardwise.optim._base import BuiltIn
from shardwise.optim._lookahead import Lookahead
from shardwise.optim._muon_groups import notes_on
from shardwise.optim._rules import (
    MASTER,
    MUON,
    AnyRule,
    full_state,
    restore_group,
    settings_of,
    step_counts_of,
    updater_of,
)
from shardwise.optim._single_rank import adopt_scalars, send_masks
from shardwise.optim._state_dict import Part

# A rule's other arrays may come into use only later.
_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "sum"}


class FusedUpdate(Update):
    def __init__(self, optimizer: torch.optim.Optimizer, rule: AnyRule) -> None:
        super().__init__(optimizer)
        self.rule = rule
        self._view: StateView | None = None
        self._was_filled = False

    def updater(self) -> core.Updater:
        return updater_of(self.rule)

    def settings(self, groups: list[dict[str, Any]]) -> list[dict[str, float]]:
        return settings_of(self.rule, groups)

    def notes(self, runtime: Runtime) -> list[str]:
        is_muon = self.rule.name == MUON
        return notes_on(runtime.tensors.model, self.optimizer.param_groups) if is_muon else []

    def existing_state(
        self, entries: list[ModelTensor], loaded: Part | None
    ) -> dict[str, core.TensorState]:
        check_stubs(self.rule.state, entries, self.optimizer.state, loaded)
        if loaded:
            return {}
        return self._states_of(entries, self.optimizer.state, self.optimizer.param_groups)

    def _states_of(
        self, entries: list[ModelTensor], table: dict[Any, Any], groups: list[dict[str, Any]]
    ) -> dict[str, core.TensorState]:
        states = {}
        for entry in entries:
            state = table.get(entry.tensor, {})
            counts = step_counts_of(state, groups[entry.group - self.first_group])
            if "lookahead_slow" not in self.rule.state:
                # Compact state takes its noise from the steps, and torch counts only updates.
                counts = core.StepCounts(counts.updates, counts.updates, 0)
            if counts.updates > 0 or counts.steps > 0:
                own = {key: entry.own_part(value) for key, value in state.items()}
                states[entry.name] = full_state(self.rule, entry.name, entry.local, own, counts)
        return states

    def state_in(self, runtime: Runtime, state_dict: dict[str, Any]) -> dict[str, core.TensorState]:
        table, outline = self._table_of(state_dict), core.state_outline(runtime.engine)
        entries = [entry for _, entry in self.trained(runtime)]
        check_stubs(self.rule.state, entries, table, None)
        for index, entry in self.trained(runtime):
            state = table.get(entry.tensor, {})
            given = {k for k, v in state.items() if isinstance(v, torch.Tensor) and k != "step"}
            needed = set(outline[index].arrays) & _MOMENTS
            if given - {MASTER, *self.rule.state} or (given - {MASTER} and needed - given):
                kept = sorted(needed) or self.rule.state
                raise InvalidInput(
                    f"this state comes from another optimizer: '{entry.name}' has "
                    f"{sorted(given)}, but {self.rule.name} keeps {kept}"
                )
            if given and not outline[index].is_placed:
                raise InvalidInput(
                    f"this state has values for '{entry.name}', which was frozen here from the "
                    "start. Have it trainable when shard() runs, or load the state before shard()"
                )
        return self._states_of(entries, table, state_dict["param_groups"])

    def full_state_dict(self, runtime: Runtime) -> dict[str, Any]:
        numbers = count()
        groups = [
            copy.deepcopy({key: value for key, value in group.items() if key != "params"})
            | {"params": [next(numbers) for _ in group["params"]]}
            for group in self.optimizer.param_groups
        ]
        state_dict: dict[str, Any] = {"state": {}, "param_groups": groups}
        number_of = {parameter: number for number, parameter in self._numbered(state_dict)}
        outline, reader = core.state_outline(runtime.engine), runtime.engine.state_reader
        holder = self._holder()
        for index, entry in self.trained(runtime):
            counts, group = outline[index].counts, groups[entry.group - self.first_group]
            state: dict[str, Any] = {}
            if not isinstance(holder, torch.optim.SGD) or "lookahead_k" in group:
                state["step"] = torch.tensor(float(counts.updates))
            if "lookahead_k" in group:
                group["lookahead_step"], state["lookahead_syncs"] = counts.steps, counts.syncs
            for array in outline[index].arrays if counts.updates else ():
                # Only our own classes keep a master in their state, and slow weights come later.
                is_left_out = array == MASTER and not isinstance(holder, BuiltIn)
                if not is_left_out and (array != "lookahead_slow" or counts.syncs):
                    state[array] = reader.gather(index, array).cpu().view(entry.whole_shape)
            if counts.updates and state:
                state_dict["state"][number_of[entry.tensor]] = state
        state_dict["state"] = dict(sorted(state_dict["state"].items()))
        return state_dict

    def _holder(self) -> torch.optim.Optimizer:
        return self.optimizer.optimizer if isinstance(self.optimizer, Lookahead) else self.optimizer

    def take_over(self, runtime: Runtime, loaded: Part | None = None) -> None:
        if self._view is None:
            holder = self._holder()
            self._view = StateView(holder, runtime, partial(self.trained, runtime), self.rule.state)
            if loaded is None:
                holder.state.clear()
                self._view.install()
        if loaded is not None:
            self._view.empty()
            with deferring_errors(runtime.engine, InvalidInput):
                self._view.send_edits(is_loaded=True)  # The user may have edited what was loaded.

    def check_loaded(
        self, runtime: Runtime, part: Part, state_dict: dict[str, Any] | None = None
    ) -> None:
        table = self.optimizer.state if state_dict is None else self._table_of(state_dict)
        check_stubs(self.rule.state, [entry for _, entry in self.trained(runtime)], table, part)

    def _numbered(self, state_dict: dict[str, Any]) -> Iterator[tuple[Any, torch.Tensor]]:
        for saved, group in zip(
            state_dict["param_groups"], self.optimizer.param_groups, strict=True
        ):
            yield from zip(saved["params"], group["params"], strict=True)

    def _table_of(self, state_dict: dict[str, Any]) -> dict[Any, Any]:
        states = state_dict.get("state", {})
        return {p: states[number] for number, p in self._numbered(state_dict) if number in states}

    def send_state_edits(self) -> None:
        if self._view is not None:
            self._view.send_edits()

    def follow_engine(self) -> None:
        if self._view is not None:
            self._view.install()
            self._view.refresh()

    def before_state_dict(self) -> None:
        self._was_filled = self._view is not None and self._view.is_filled

    def after_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._view is None:
            return
        stubs = self._view.stubs()
        state_dict["state"] |= {n: stubs[p] for n, p in self._numbered(state_dict) if p in stubs}
        if not self._was_filled:
            self._view.empty()

    def close(self) -> None:
        if self._view is not None:
            self._view.replace({})
        self._view = None

    def load_state_dict(self, runtime: Runtime, state_dict: dict[str, Any], part: Part) -> None:
        pairs = zip(self.optimizer.param_groups, state_dict["param_groups"], strict=True)
        for group, saved in pairs:
            restore_group(group, copy.deepcopy(saved))
        self.follow_engine()
        # Before parts had a signature, "state" was always empty.
        if self._view is not None and part.get("signature") and "state" in state_dict:
            self._view.replace(self._table_of(state_dict))
            self._view.send_edits(is_loaded=True)


class CompressedUpdate(FusedUpdate):
    def take_over(self, runtime: Runtime, loaded: Part | None = None) -> None:
        if self._view is None and loaded is None and self.optimizer.state:
            adopt_scalars(runtime.engine, runtime.trained, self.optimizer.state)
        vars(self.optimizer).pop("_engine", None)
        super().take_over(runtime, loaded)

    def step(self, runtime: Runtime, closure: Closure | None, micro_batches: int) -> Any:
        send_masks(runtime.engine, runtime.trained, self.optimizer.param_groups)
        return super().step(runtime, closure, micro_batches)

    def full_state_dict(self, runtime: Runtime) -> dict[str, Any]:
        raise InvalidInput(
            "a compressed optimizer has no full_state_dict(), since each of its workers has "
            "errors of its own to feed back; use save()"
        )

    def load_state_dict(self, runtime: Runtime, state_dict: dict[str, Any], part: Part) -> None:
        super().load_state_dict(runtime, state_dict, part)
        if not part:
            table = state_dict["state"] | self._table_of(state_dict)
            adopt_scalars(runtime.engine, runtime.trained, table)


class NoUpdate(FusedUpdate):
    """A model that is sharded but not trained has a rule without any groups."""

    def __init__(self) -> None:
        optimizer = torch.optim.SGD([{"params": []}])
        optimizer.param_groups.clear()
        super().__init__(optimizer, core.Rule.named("sgd"))

    def step(self, runtime: Runtime, closure: Closure | None, micro_batches: int) -> Any:
        raise InvalidInput("this model was sharded without an optimizer, so it cannot be stepped")

    def admit_new_group(self) -> None:
        raise InvalidInput("this model was sharded without an optimizer, so it can have no groups")
