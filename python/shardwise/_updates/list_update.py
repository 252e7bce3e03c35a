"""Runs a list of optimizers on one gradient, each in the way that suits it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor
from shardwise._runtime.runtime import Runtime
from shardwise._updates.custom import CustomUpdate
from shardwise._updates.optimizer_list import OptimizerList, join
from shardwise._updates.update import Closure, Update
from shardwise.optim._state_dict import Part


class ListUpdate(Update):
    optimizer: OptimizerList

    def __init__(self, optimizer: OptimizerList, members: list[Update]) -> None:
        super().__init__(optimizer)
        self._members = members
        ends = list(accumulate(len(member.optimizer.param_groups) for member in members[:-1]))
        for number, member in enumerate(members):
            member.number, member.first_group = number, [0, *ends][number]
            member.next_first_group = ends[number] if number < len(ends) else None
        self.updater()  # This refuses a member that cannot be in a list.

    @property
    def members(self) -> list[Update]:
        return self._members

    def prepare_owners(self, overlaps: bool) -> None:
        for member in self._members:
            member.prepare_owners(overlaps)

    def updater(self) -> core.Updater:
        return core.list_updater([member.updater() for member in self._members])

    def settings(self, groups: list[dict[str, Any]]) -> list[dict[str, float]]:
        wanted = set(map(id, groups))
        return [
            settings
            for member in self._members
            for settings in member.settings(
                [group for group in member.optimizer.param_groups if id(group) in wanted]
            )
        ]

    def existing_state(
        self, entries: list[ModelTensor], loaded: Part | None
    ) -> dict[str, core.TensorState]:
        states: dict[str, core.TensorState] = {}
        for member in self._members:
            states |= member.existing_state(
                [entry for entry in entries if member.has_group(entry.group)], loaded
            )
        return states

    def take_over(self, runtime: Runtime, loaded: Part | None = None) -> None:
        for member in self._members:
            member.take_over(runtime, loaded)

    def step(self, runtime: Runtime, closure: Closure | None, micro_batches: int) -> Any:
        for member in self._members if closure else ():
            if isinstance(member, CustomUpdate) and member.finding.reevaluates:
                raise InvalidInput(
                    f"{type(member.optimizer).__name__} evaluates its closure in the middle of its "
                    "step, so it cannot share a gradient with others; shard it by itself"
                )
        return super().step(runtime, closure, micro_batches)

    def _shares(self, state_dict: dict[str, Any]) -> list[tuple[Update, dict[str, Any]]]:
        return list(zip(self._members, self.optimizer.split(state_dict), strict=True))

    def load_state_dict(self, runtime: Runtime, state_dict: dict[str, Any], part: Part) -> None:
        for member, share in self._shares(state_dict):
            member.load_state_dict(runtime, share, part)

    def full_state_dict(self, runtime: Runtime) -> dict[str, Any]:
        return join([member.full_state_dict(runtime) for member in self._members])

    def state_in(self, runtime: Runtime, state_dict: dict[str, Any]) -> dict[str, core.TensorState]:
        states: dict[str, core.TensorState] = {}
        for member, share in self._shares(state_dict):
            states |= member.state_in(runtime, share)
        return states

    def check_loaded(
        self, runtime: Runtime, part: Part, state_dict: dict[str, Any] | None = None
    ) -> None:
        shares = self._shares(state_dict) if state_dict else [(m, None) for m in self._members]
        for member, share in shares:
            member.check_loaded(runtime, part, share)

    @contextmanager
    def owners_of(self, engine: core.Engine, part: Part) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self._members:
                stack.enter_context(member.owners_of(engine, part))
            yield

    def moved_owners(self, engine: core.Engine) -> dict[str, int]:
        return {name: n for m in self._members for name, n in m.moved_owners(engine).items()}

    def require_no_views_of(self, entries: list[ModelTensor]) -> None:
        for member in self._members:
            member.require_no_views_of(entries)

    def admit_new_group(self) -> None:
        self._members[-1].admit_new_group()

    def changed_options(self) -> list[str]:
        return [
            f"{line} of optimizer {member.number}"
            for member in self._members
            for line in member.changed_options()
        ]

    def send_state_edits(self) -> None:
        for member in self._members:
            member.send_state_edits()

    def follow_engine(self) -> None:
        for member in self._members:
            member.follow_engine()

    def exact_state(self) -> dict[str, Any]:
        return {key: value for m in self._members for key, value in m.exact_state().items()}

    def close(self) -> None:
        for member in self._members:
            member.close()

    def frontend_state_bytes(self) -> int:
        return sum(member.frontend_state_bytes() for member in self._members)
