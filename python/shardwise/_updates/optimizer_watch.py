"""Follows what a script does to the optimizer that was sharded, which it may still hold."""

import operator
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardwise._base import torch_compat
from shardwise._base.errors import Error, InvalidInput
from shardwise._base.native import core
from shardwise._base.optimizer_introspection import optimizers_in, parameters_of
from shardwise._distributed.transport import deferring_errors
from shardwise._grads.gradient import GradientPlaceholder
from shardwise._grads.values import GradientValues
from shardwise._model import param_registry
from shardwise._model.aliasing import require_disjoint
from shardwise._model.tensors import ModelTensor, note_overwritten
from shardwise._runtime.runtime import Runtime
from shardwise._updates import full_state
from shardwise._updates.custom import whole_state
from shardwise._updates.update import Update
from shardwise.optim import _state_dict


class OptimizerWatch:
    """Passes its settings, members and loaded state on to the engine, and completes its
    `state_dict`. It must not refer to the sharded optimizer, which could then never be dropped."""

    def __init__(self, update: Update, runtime: Runtime) -> None:
        self._update, self._runtime = update, runtime
        self._optimizers = optimizers_in(update.optimizer)
        self._members = [list(group["params"]) for group in update.optimizer.param_groups]
        self._part: dict[str, Any] | None = None
        self._is_plain = False
        self._handles = [
            handle
            for member in update.members
            for optimizer in optimizers_in(member.optimizer)
            if hasattr(optimizer, torch_compat.hook_table("state_dict_post"))
            for handle in self._hook(optimizer, member)
        ]
        runtime.engine.state_reader.set_custom_state(partial(_custom_state, weakref.ref(self)))
        part = _state_dict.loaded_part(self._optimizers)
        _state_dict.drop_loaded_part(self._optimizers)
        update.take_over(runtime, part)

    def _hook(self, optimizer: torch.optim.Optimizer, member: Update) -> list[RemovableHandle]:
        # Functions, since a search of what the optimizer holds would follow a method to the model.
        return [
            optimizer.register_step_pre_hook(_refuse_own_step),
            optimizer.register_state_dict_pre_hook(lambda _: self._before_state_dict(member)),
            optimizer.register_state_dict_post_hook(
                lambda _, state: self._add_part(member, state), True
            ),
        ]

    def add_group(self, param_group: dict[str, Any]) -> None:
        """Collective. A group that any rank refuses is taken out of the optimizer again."""
        update, runtime, number = self._update, self._runtime, len(self._members)
        engine, optimizer = runtime.engine, update.optimizer
        entries: list[ModelTensor] = []
        settings, parameters = {}, []
        with deferring_errors(engine):
            optimizer.add_param_group(param_group)
            entries = runtime.tensors.members(optimizer.param_groups[number], number)
            param_registry.require_unregistered(entries)
            require_disjoint(entries, [*entries, *(e for _, e in runtime.trained)])
            update.admit_new_group()
            settings = update.settings(optimizer.param_groups[number:])[0]
            parameters = [entry.describe(number) for entry in entries]
        try:
            engine.set_groups(update.settings(optimizer.param_groups[:number]))
            runtime.hooks.collect_assigned_grads()
            engine.add_group(settings, parameters)
            note_overwritten(entries)
        except InvalidInput:
            last = update.members[-1]
            del last.optimizer.param_groups[number - last.first_group :]
            for entry in entries:
                entry.forget_memory()
            raise
        runtime.tensors.add(entries, number)
        runtime.watch_new_parameters()
        self._members.append(list(optimizer.param_groups[number]["params"]))
        update.take_over(runtime)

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
            signature += self._runtime.buffers.signature()
            engine.set_frontend_signature(signature + self._update.changed_options())

    def state_dict(self) -> dict[str, Any]:
        self._part = self._pack()
        try:
            return {**self._update.optimizer.state_dict(), _state_dict.KEY: self._part}
        finally:
            self._part = None

    def full_state_dict(self) -> dict[str, Any]:
        self._send_state()
        with self._plain_state_dicts():
            return full_state.gather(self._update, self._runtime)

    def custom_state(self, number: int) -> bytes:
        with self._plain_state_dicts():
            return whole_state.serialize(self._update.members[number], self._runtime)

    @contextmanager
    def _plain_state_dicts(self) -> Iterator[None]:
        before, self._is_plain = self._is_plain, True
        try:
            yield
        finally:
            self._is_plain = before

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "param_groups" in state_dict:
            groups = self._update.optimizer.param_groups
            _state_dict.check_groups(groups, state_dict["param_groups"])
        part, own = _state_dict.split(state_dict)
        if part is None:
            full_state.load(self._update, self._runtime, own)
            _state_dict.drop_loaded_part(self._optimizers)
        else:
            self._restore(part, own)
            self._update.load_state_dict(self._runtime, own, part)

    def follow_load(self) -> None:
        """A checkpoint has replaced all state, and so whatever was still to be sent."""
        _state_dict.drop_loaded_part(self._optimizers)
        self._update.follow_engine()

    def _send_state(self) -> None:
        self._runtime.masters.send_loaded()
        if (part := _state_dict.loaded_part(self._optimizers)) is not None:
            # If it does not fit, it stays, and every step is refused until a load that does.
            self._restore(part)
            self._update.take_over(self._runtime, part)
        self._update.send_state_edits()

    def _restore(self, part: _state_dict.Part, state_dict: dict[str, Any] | None = None) -> None:
        local = _state_dict.unpack(part)
        self._update.check_loaded(self._runtime, part, state_dict)
        with self._update.owners_of(self._runtime.engine, part):
            core.restore_local_state(self._runtime.engine, local)
        _state_dict.drop_loaded_part(self._optimizers)

    def _pack(self) -> dict[str, Any]:
        engine = self._runtime.engine
        self._runtime.wait_for_step()
        self._send_state()
        engine.report_state_dict(core.StateDictUse.taken)
        part = _state_dict.pack(engine, partial(_report_pickling, weakref.ref(self._runtime)))
        part.update(self._update.exact_state())
        if moved := self._update.moved_owners(engine):
            part[_state_dict.MOVED_OWNERS] = moved
        return part

    def _before_state_dict(self, member: Update) -> None:
        if self._is_plain:
            return
        if not self._runtime.hooks.suspended:
            self._send_state()
        member.before_state_dict()

    def _add_part(self, member: Update, state_dict: dict[str, Any]) -> None:
        if self._is_plain:
            return
        member.after_state_dict(state_dict)
        # An optimizer may take its own state_dict in the middle of a step.
        if not self._runtime.hooks.suspended:
            state_dict["param_groups"][0][_state_dict.KEY] = self._part or self._pack()

    def _member_signature(self, groups: list[dict[str, Any]]) -> list[str]:
        if len(groups) != len(self._members):
            raise InvalidInput(
                "parameter groups were added or removed behind the sharded optimizer's back; "
                "call add_param_group() on what shard() returned"
            )
        signature = []
        for number, (group, before) in enumerate(zip(groups, self._members, strict=True)):
            now = group["params"]
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                continue
            names = {id(entry.tensor): entry.name for _, entry in self._runtime.trained}
            names |= {id(p): "" for listed in self._members for p in listed if id(p) not in names}
            is_reordered = sorted(map(id, now)) == sorted(map(id, before))
            is_known = all(id(parameter) in names for parameter in now)
            owner = next(member for member in self._update.members if member.has_group(number))
            own = {id(entry.tensor) for _, entry in owner.trained(self._runtime)}
            is_own = all(id(parameter) in own or not names.get(id(parameter)) for parameter in now)
            if not is_reordered and not (is_known and is_own and owner.is_custom):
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


def take_step_hooks(optimizers: list[torch.optim.Optimizer]) -> dict[str, Any]:
    """They move to the wrapper, where they see whole weights, and fire once on every rank."""
    hooks = {}
    for event in ("step_pre", "step_post"):
        # The first table stays the same object, so that its handles can still remove their hooks.
        first, *others = (torch_compat.hooks_of(optimizer, event) for optimizer in optimizers)
        for table in others:
            first.update(table)
        hooks[torch_compat.hook_table(event)] = first
        for optimizer in optimizers:
            setattr(optimizer, torch_compat.hook_table(event), OrderedDict())
    return hooks


def _report_pickling(reference: "weakref.ref[Runtime]") -> None:
    if (runtime := reference()) is not None:
        with suppress(Error):  # It may have been closed.
            runtime.engine.report_state_dict(core.StateDictUse.pickled)


def _custom_state(reference: "weakref.ref[OptimizerWatch]", number: int) -> bytes:
    watch = reference()
    assert watch is not None
    return watch.custom_state(number)


def _refuse_own_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """It would gather every gradient, and start its state anew. While shardwise runs it, its
    gradients are plain tensors."""
    for parameter in parameters_of(optimizer):
        gradient = parameter.grad
        if type(gradient) is GradientPlaceholder and isinstance(gradient.owner, GradientValues):
            raise InvalidInput("this optimizer was sharded; call step() on what shard() returned")
