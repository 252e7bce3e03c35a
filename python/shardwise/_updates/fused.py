"""An optimizer that only supplies settings, while a built-in rule does its maths on shards."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._distributed.transport import deferring_errors
from shardwise._model.tensors import ModelTensor
from shardwise._runtime.runtime import Runtime
from shardwise._runtime.step import take_step, writing_weights
from shardwise._updates.state_view import StateView, check_stubs
from shardwise._updates.update import Closure, Update
from shardwise.optim._base import evaluate
from shardwise.optim._lookahead import Lookahead
from shardwise.optim._rules import AnyRule, full_state, restore_group, settings_of, step_counts_of
from shardwise.optim._single_rank import adopt_scalars, send_masks
from shardwise.optim._state_dict import Part


class FusedUpdate(Update):
    def __init__(self, optimizer: torch.optim.Optimizer, rule: AnyRule) -> None:
        super().__init__(optimizer)
        self.rule = rule
        self._view: StateView | None = None
        self._was_filled = False

    def updater(self) -> core.Updater:
        return core.built_in_updater(self.rule.name)

    def settings(self, groups: list[dict[str, Any]]) -> list[dict[str, float]]:
        return settings_of(self.rule, groups)

    def existing_state(
        self, entries: list[ModelTensor], loaded: Part | None
    ) -> dict[str, core.TensorState]:
        check_stubs(self.rule.state, entries, self.optimizer.state, loaded)
        states = {}
        for entry in () if loaded else entries:
            state = self.optimizer.state.get(entry.tensor, {})
            counts = step_counts_of(state, self.optimizer.param_groups[entry.group])
            if counts.updates > 0 or counts.steps > 0:
                states[entry.name] = full_state(self.rule, entry.name, entry.tensor, state, counts)
        return states

    def take_over(self, runtime: Runtime, loaded: Part | None = None) -> None:
        if self._view is None:
            holder = self.optimizer
            holder = holder.optimizer if isinstance(holder, Lookahead) else holder
            self._view = StateView(holder, runtime, self.rule.state)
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
        check_stubs(self.rule.state, [entry for _, entry in runtime.trained], table, part)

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

    def step(self, runtime: Runtime, closure: Closure | None, micro_batches: int) -> Any:
        def apply(_status: core.GradStatus) -> None:
            with writing_weights(runtime):
                runtime.engine.apply_step()
            self.follow_engine()

        loss = evaluate(closure)
        take_step(runtime, micro_batches, apply)
        return loss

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
