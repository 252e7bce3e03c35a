"""Module hooks that tell the engine when a unit's forward and backward begin and end."""

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.autograd import after_backward, current_backward
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._base.signals import uninterrupted, uninterrupted_context
from shardwise._distributed.transport import deferring_errors
from shardwise._model.released import Released, set_readable, unshardings, why_released
from shardwise._model.stage3.memory import UnitMemory
from shardwise._model.stage3.units import Units
from shardwise._model.tensors import ModelTensor, ModelTensors

Parameters = torch.Tensor | nn.Module | Iterable[torch.Tensor | nn.Module]


class _Hook:
    """Runs outside compiled graphs. In a copy of the model, which is not sharded, it is idle."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = torch.compiler.disable(call) if call else None

    def __call__(self, *arguments: Any) -> None:
        if self._call is not None:
            self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


@dataclass
class _Forward:
    """A call of a module. Torch runs no hook for one that ends in KeyboardInterrupt or SystemExit,
    so only the stack can tell that it is over."""

    module: nn.Module
    first_node: int
    frame: FrameType | None
    thread: int
    entered: list[int] = field(default_factory=list)

    def is_over(self) -> bool:
        is_here = self.thread == threading.get_ident()
        frame = sys._getframe() if is_here else sys._current_frames().get(self.thread)
        while frame is not self.frame and frame is not None:
            frame = frame.f_back
        return frame is not self.frame


def _frame_of_module_call() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not torch_compat.MODULE_CALL:
        frame = frame.f_back
    return frame


class Unsharding:
    def __init__(self, engine: core.Engine, tensors: ModelTensors, units: Units) -> None:
        self._engine, self._unsharder = engine, engine.unsharder
        self._units = units
        entries = [[tensors.entry_of(p) for p in unit.parameters] for unit in units.all]
        for entry in (entry for unit in entries for entry in unit):
            entry.become_sharded()
        self._memory = UnitMemory(engine, entries)
        self._running: list[_Forward] = []
        self._open: list[int] = []
        self._backward: int | None = None
        self.is_abandoned = False
        unshardings.update({id(parameter): self for parameter in units.of})
        self._handles = []
        for module, needed in units.units_by_module().items():
            self._handles += [
                module.register_forward_pre_hook(_Hook(partial(self._enter, needed)), prepend=True),
                module.register_forward_hook(_Hook(self._leave), always_call=True),
            ]

    def units_of(self, chosen: Parameters | None) -> list[int]:
        if chosen is None:
            return list(range(len(self._units.all)))
        found = (self._units.of.get(parameter) for parameter in parameters_in(chosen))
        return sorted({unit for unit in found if unit is not None})

    @uninterrupted_context
    def opened(self, units: list[int]) -> Iterator[None]:
        """Collective, and so is leaving it."""
        self._leave_interrupted()
        self._unsharder.open(units, self._memory)
        self._open += units
        try:
            yield
        finally:
            if self._handles:
                del self._open[len(self._open) - len(units) :]
                try:
                    self._keep(units)
                finally:
                    self._unsharder.close(units, self._memory)

    def keep_edits(self) -> None:
        """Collective. Brings the shards up to date with the units that are open."""
        self._leave_interrupted()
        if self._open:
            self._keep(sorted(set(self._open)))

    @uninterrupted
    def release_idle(self) -> None:
        self._leave_interrupted()
        self._backward = None
        self._unsharder.release_idle(self._memory)

    @contextmanager
    def unguarded(self, entries: list[tuple[int, ModelTensor]]) -> Iterator[None]:
        """For a block that points the parameters at other memory, and back again."""
        guarded = [entry.tensor for _, entry in entries if isinstance(entry.tensor, Released)]
        for parameter in guarded:
            set_readable(parameter, True)
        try:
            yield
        finally:
            for parameter in guarded:
                set_readable(parameter, False)

    def restore_weights(self) -> None:
        """Collective. Makes all weights whole for good."""
        self.keep_edits()
        self._unsharder.open(self.units_of(None), self._memory)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for parameter in self._units.of:
            del unshardings[id(parameter)]

    def _keep(self, units: list[int]) -> None:
        for unit in units:
            with deferring_errors(self._engine, InvalidInput):
                self._memory.accept_edits(unit)
        self._unsharder.keep(units, self._memory)

    def _leave_interrupted(self) -> None:
        while self._running and self._running[-1].is_over():
            for unit in reversed(self._running.pop().entered):
                self._unsharder.leave_forward(unit, False, self._memory)

    @uninterrupted
    def _enter(self, needed: list[int], module: nn.Module, _inputs: Any) -> None:
        self._leave_interrupted()
        recomputing = current_backward() is not None
        if not recomputing and self._backward is not None:  # That pass ended in an error.
            self.release_idle()
        running = {unit for forward in self._running for unit in forward.entered}
        first_node = torch_compat.next_sequence_number()
        forward = _Forward(module, first_node, _frame_of_module_call(), threading.get_ident())
        self._running.append(forward)
        for unit in needed:
            if unit not in running:
                self._unsharder.enter_forward(unit, recomputing, self._memory)
                forward.entered.append(unit)

    @uninterrupted
    def _leave(self, module: nn.Module, _inputs: Any, output: Any) -> None:
        self._leave_interrupted()
        # This also runs if another hook raised before ours ran.
        if not self._running or self._running[-1].module is not module:
            return
        forward = self._running.pop()
        entered, first_node = forward.entered, forward.first_node
        if not entered:
            return
        outputs = list(_tensors_in(output))
        nodes = _nodes_since(first_node, outputs)
        for unit in reversed(entered):
            self._memory.notice_views(unit, outputs)
            enclosing = self._unsharder.leave_forward(unit, bool(nodes), self._memory)
            for node in nodes:
                # One node may end several nested forwards. The outer ones' backwards begin first.
                if self not in node.metadata:
                    entered = node.metadata.setdefault(self, [])
                    node.register_prehook(partial(self._before_backward, entered))
                node.metadata[self].insert(0, (unit, enclosing))

    @uninterrupted
    def _before_backward(self, entered: list[tuple[int, list[int]]], _gradients: Any) -> None:
        if not self._handles:
            return
        if self._backward != (task := current_backward()):
            self._backward = task
            after_backward(self.release_idle)
        for unit, enclosing in entered:
            self._unsharder.enter_backward(unit, enclosing, self._memory)


def unsharding_of(parameter: torch.Tensor) -> Unsharding | None:
    """None unless it is sharded at stage 3."""
    unsharding: Unsharding | None = unshardings.get(id(parameter))
    return unsharding


def abandoned_in(model: nn.Module) -> list[Unsharding]:
    """Those that outlived their optimizers. Raises for any other weight that is not whole."""
    if any(map(unsharding_of, model.parameters())):
        gc.collect()  # The optimizer may be unreachable, but part of a cycle with a scheduler.
    abandoned: dict[Unsharding, None] = {}
    for name, parameter in model.named_parameters():
        if (unsharding := unsharding_of(parameter)) is None:
            if isinstance(parameter, Released):
                raise InvalidInput(f"'{name}' cannot be sharded: {why_released(parameter)}")
        elif unsharding.is_abandoned:
            abandoned[unsharding] = None
        else:
            raise InvalidInput(
                f"'{name}' already belongs to a sharded optimizer at stage 3; "
                "call close() on that one first"
            )
    return list(abandoned)


def parameters_in(chosen: Parameters) -> list[torch.Tensor]:
    items = [chosen] if isinstance(chosen, torch.Tensor | nn.Module) else chosen
    parameters: list[torch.Tensor] = []
    for item in items if isinstance(items, Iterable) else [items]:
        if not isinstance(item, torch.Tensor | nn.Module):
            raise InvalidInput(f"gathered() takes parameters or modules, not {type(item).__name__}")
        parameters += item.parameters() if isinstance(item, nn.Module) else [item]
    return parameters


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, Released):
        return
    if isinstance(output, torch.Tensor):
        yield output
        return
    items: Iterable[Any] = ()
    if isinstance(output, Mapping):
        items = output.values()
    elif isinstance(output, list | tuple):
        items = output
    elif is_dataclass(output):
        items = (getattr(output, member.name, None) for member in fields(output))
    elif isinstance(output, torch.distributions.Distribution):
        items = vars(output).values()
    elif hasattr(output, "__dict__") and not isinstance(output, nn.Module):
        items = (item for item in vars(output).values() if isinstance(item, torch.Tensor))
    for item in items:
        yield from _tensors_in(item)


def _nodes_since(first: int, outputs: list[torch.Tensor]) -> set[Any]:
    """Where the backward pass will enter the module. Inputs that it only passed on do not count.

    A view that is later changed in place loses its node, and its base's takes over.
    """
    tensors = (*outputs, *map(torch_compat.base_of, outputs))
    nodes = (t.grad_fn for t in tensors if t is not None and t.grad_fn is not None)
    return {node for node in nodes if torch_compat.sequence_number_of(node) >= first}
