"""Follows what a script does to the optimizer that was sharded, which it may still hold."""

import operator
import weakref
import zlib
from contextlib import suppress
from functools import partial
from typing import Any

from shardwise._base import torch_compat
from shardwise._base.errors import Error, InvalidInput
from shardwise._base.native import core
from shardwise._base.optimizer_introspection import optimizers_in
from shardwise._distributed.transport import deferring_errors
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update
from shardwise.optim import _state_dict


class OptimizerWatch:
    """Passes its settings, members and loaded state on to the engine, and completes its
    `state_dict`. It must not refer to the sharded optimizer, which could then never be dropped."""

    def __init__(self, update: Update, runtime: Runtime) -> None:
        self._update, self._runtime = update, runtime
        self._optimizers = optimizers_in(update.optimizer)
        self.members = [list(group["params"]) for group in update.optimizer.param_groups]
        self._part: dict[str, Any] | None = None
        # Functions, since a search of what the optimizer holds would follow a method to the model.
        self._handles = [
            handle
            for optimizer in self._optimizers
            if hasattr(optimizer, torch_compat.hook_table("state_dict_post"))
            for handle in (
                optimizer.register_state_dict_pre_hook(lambda _: self._before_state_dict()),
                optimizer.register_state_dict_post_hook(
                    lambda _, state: self._add_part(state), True
                ),
            )
        ]
        part = _state_dict.loaded_part(self._optimizers)
        _state_dict.drop_loaded_part(self._optimizers)
        update.take_over(runtime, part)

    def add_group(self, group: dict[str, Any]) -> None:
        self.members.append(list(group["params"]))
        self._update.take_over(self._runtime)

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._update.close()

    def send_changes(self) -> None:
        """For a collective call, which raises on every rank what cannot be followed."""
        engine, groups = self._runtime.engine, self._update.optimizer.param_groups
        with deferring_errors(engine, InvalidInput):
            signature = self._member_signature(groups)
            self._send_state()
            engine.set_groups(self._update.settings(groups))
            engine.set_frontend_signature(signature + self._update.changed_options())

    def state_dict(self) -> dict[str, Any]:
        self._part = self._pack()
        try:
            return {**self._update.optimizer.state_dict(), _state_dict.KEY: self._part}
        finally:
            self._part = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "param_groups" in state_dict:
            groups = self._update.optimizer.param_groups
            _state_dict.check_groups(groups, state_dict["param_groups"])
        part, own = _state_dict.split(state_dict)
        self._restore(part, own)
        self._update.load_state_dict(self._runtime, own, part)

    def follow_load(self) -> None:
        """A checkpoint has replaced all state, and so whatever was still to be sent."""
        _state_dict.drop_loaded_part(self._optimizers)
        self._update.follow_engine()

    def _send_state(self) -> None:
        if (part := _state_dict.loaded_part(self._optimizers)) is not None:
            # If it does not fit, it stays, and every step is refused until a load that does.
            self._restore(part)
            self._update.take_over(self._runtime, part)
        self._update.send_state_edits()

    def _restore(self, part: _state_dict.Part, state_dict: dict[str, Any] | None = None) -> None:
        local = _state_dict.unpack(part)
        self._update.check_loaded(self._runtime, part, state_dict)
        core.restore_local_state(self._runtime.engine, local)
        _state_dict.drop_loaded_part(self._optimizers)

    def _pack(self) -> dict[str, Any]:
        engine = self._runtime.engine
        self._send_state()
        engine.report_state_dict(core.StateDictUse.taken)
        part = _state_dict.pack(engine, partial(_report_pickling, weakref.ref(self._runtime)))
        part.update(self._update.exact_state())
        return part

    def _before_state_dict(self) -> None:
        if not self._runtime.hooks.suspended:
            self._send_state()
        self._update.before_state_dict()

    def _add_part(self, state_dict: dict[str, Any]) -> None:
        self._update.after_state_dict(state_dict)
        # An optimizer may take its own state_dict in the middle of a step.
        if not self._runtime.hooks.suspended:
            state_dict["param_groups"][0][_state_dict.KEY] = self._part or self._pack()

    def _member_signature(self, groups: list[dict[str, Any]]) -> list[str]:
        if len(groups) != len(self.members):
            raise InvalidInput(
                "parameter groups were added or removed behind the sharded optimizer's back; "
                "call add_param_group() on what shard() returned"
            )
        signature = []
        for number, (group, before) in enumerate(zip(groups, self.members, strict=True)):
            now = group["params"]
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                continue
            names = {id(entry.tensor): entry.name for _, entry in self._runtime.trained}
            names |= {id(p): "" for listed in self.members for p in listed if id(p) not in names}
            is_reordered = sorted(map(id, now)) == sorted(map(id, before))
            is_known = all(id(parameter) in names for parameter in now)
            if not is_reordered and not (is_known and self._update.is_custom):
                raise InvalidInput(
                    f"the parameters of group {number} were changed after shard(). To train more, "
                    "call add_param_group() on what shard() returned; to stop training one, call "
                    "requires_grad_(False) on it"
                )
            checksum = zlib.crc32("\n".join(names[id(parameter)] for parameter in now).encode())
            signature.append(
                f"a changed list of {len(now)} parameters in group {number} ({checksum:x})"
            )
        return signature


def _report_pickling(reference: "weakref.ref[Runtime]") -> None:
    if (runtime := reference()) is not None:
        with suppress(Error):  # It may have been closed.
            runtime.engine.report_state_dict(core.StateDictUse.pickled)
