"""An optimizer that only supplies settings, while a built-in rule does its maths on slices."""

import copy
from typing import Any

import torch

from shardwise._attachment import Attachment
from shardwise._compressed import adopt_scalars, send_masks
from shardwise._native import core
from shardwise._rules import AnyRule, clock_of, restore_group, settings_of, whole_state
from shardwise._tensors import ModelTensor
from shardwise._update import Closure, Update
from shardwise.optim._base import evaluate


class FusedUpdate(Update):
    def __init__(self, optimizer: torch.optim.Optimizer, rule: AnyRule) -> None:
        super().__init__(optimizer)
        self.rule = rule

    def updater(self) -> core.Updater:
        return core.built_in_updater(self.rule.name)

    def settings(self, groups: list[dict[str, Any]]) -> list[dict[str, float]]:
        return settings_of(self.rule, groups)

    def existing_state(self, entries: list[ModelTensor]) -> dict[str, core.TensorState]:
        states = {}
        for entry in entries:
            state = self.optimizer.state.get(entry.tensor, {})
            clock = clock_of(state, self.optimizer.param_groups[entry.group])
            if clock.updates > 0 or clock.steps > 0:
                states[entry.name] = whole_state(self.rule, entry.name, entry.tensor, state, clock)
        return states

    def take_over(self, attachment: Attachment) -> None:
        self.optimizer.state.clear()

    def step(self, attachment: Attachment, closure: Closure | None, micro_batches: int) -> Any:
        loss = evaluate(closure)
        if attachment.check(core.Call.step, micro_batches).finite:
            with attachment.writing_weights():
                attachment.engine.update()
        attachment.finish_step()
        return loss

    def load_state_dict(self, attachment: Attachment, state_dict: dict[str, Any]) -> None:
        pairs = zip(self.optimizer.param_groups, state_dict["param_groups"], strict=True)
        for group, saved in pairs:
            restore_group(group, copy.deepcopy(saved))


class CompressedUpdate(FusedUpdate):
    def take_over(self, attachment: Attachment) -> None:
        if self.optimizer.state:
            adopt_scalars(attachment.engine, attachment.trained, self.optimizer.state)
        vars(self.optimizer).pop("_worker", None)
        super().take_over(attachment)

    def step(self, attachment: Attachment, closure: Closure | None, micro_batches: int) -> Any:
        send_masks(attachment.engine, attachment.trained, self.optimizer.param_groups)
        return super().step(attachment, closure, micro_batches)
