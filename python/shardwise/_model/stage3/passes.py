"""Tells the engine when a unit's forward and backward begin and end."""

import sys
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.autograd import after_backward, current_backward, will_reach
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._base.signals import uninterrupted, uninterrupted_context
from shardwise._model.stage3 import graph, storage
from shardwise._model.stage3.memory import UnitMemory
from shardwise._model.stage3.released import Sharded
from shardwise._model.stage3.units import ROOT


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


# Each pair is a unit that a node needs, and the units that must stay gathered beside it.
_Needs = list[tuple[int, list[int]]]


class Passes:
    def __init__(self, engine: core.Engine, memory: UnitMemory, device: torch.device) -> None:
        self.unsharder, self._memory, self._device = engine.unsharder, memory, device.type
        self._running: list[_Forward] = []
        self._outer_calls = 0
        self._backward: int | None = None
        # The user's process groups had run this many collectives when the pass began.
        self._collectives = 0
        # These units have recorded operators whose results they did not return.
        self._with_later_nodes: _Needs = []
        self.not_run = set(range(len(memory.units)))
        """These units have had no use since the last backward pass."""
        self._has_warned = self.is_closed = self.is_stepping = False

    @property
    def is_in_pass(self) -> bool:
        return bool(self._running) or self._outer_calls > 0 or self._backward is not None

    @uninterrupted
    def before_module(self, needed: list[int], module: nn.Module, _inputs: Any) -> None:
        self._catch_up()
        if not self.is_in_pass:
            self._memory.check_views_soon()
            self._collectives = torch_compat.count_collectives()
        running = {unit for forward in self._running for unit in forward.entered}
        first_node = torch_compat.next_sequence_number()
        forward = _Forward(module, first_node, _frame_of_module_call(), threading.get_ident())
        self.unsharder.begin_forward()
        self._running.append(forward)
        for unit in needed:
            if unit not in running:
                self.unsharder.enter(unit, on_demand=False)
                forward.entered.append(unit)

    @uninterrupted
    def after_module(
        self, parts: list[nn.Module], module: nn.Module, _inputs: Any, output: Any
    ) -> None:
        """`parts` are the module, and what lies in it but in no further unit."""
        self.leave_interrupted()
        # This also runs if another hook raised before ours ran.
        if not self._running or self._running[-1].module is not module:
            return
        forward, has_graph = self._running.pop(), False
        try:
            if forward.entered:
                has_graph = self._leave_module(forward, output, parts)
        finally:
            if not self._running:
                self._look_for_collectives()
            self.unsharder.end_forward(has_graph)

    def _look_for_collectives(self) -> None:
        if torch_compat.count_collectives() != self._collectives:
            self.unsharder.note_own_collectives()

    @uninterrupted_context
    def as_one_forward(self) -> Iterator[None]:
        """Surrounds many calls of the model. A rank that makes fewer then serves the others."""
        self._catch_up()
        self._memory.check_views_soon()
        self._collectives = torch_compat.count_collectives()
        self.unsharder.begin_forward()
        self._outer_calls += 1
        end = self.unsharder.abandon_forward
        try:
            yield
            end = partial(self.unsharder.end_forward, expects_backward=False)
        finally:
            self._outer_calls -= 1
            self.leave_interrupted()
            end()

    def before_use(self, name: str) -> None:
        if self.is_stepping:
            raise InvalidInput(
                f"the optimizer read '{name}', which is not among its parameters and is sharded"
            )
        self._catch_up()

    @contextmanager
    def using(self, units: list[int], outputs: list[torch.Tensor]) -> Iterator[None]:
        """Surrounds a use that no hook has foreseen. The block must add to `outputs`."""
        first_node, entered = torch_compat.next_sequence_number(), []
        try:
            for unit in units:
                self.unsharder.enter(unit, on_demand=True)
                entered.append(unit)
            yield
        finally:
            # The next operator may well use the same unit.
            self._leave(entered, self._inspect(entered, first_node, outputs)[0], stays=True)
        if not self._has_warned and self.unsharder.gathers_much_on_demand():
            self._has_warned = True
            warnings.warn(
                "much of stage 3's traffic is for weights that are used outside their unit's "
                "forward. To gather them once for many uses, put those in `with opt.gathered():`",
                RuntimeWarning,
                stacklevel=1,
            )

    def _leave_module(self, forward: _Forward, output: Any, parts: list[nn.Module]) -> bool:
        """Returns whether a backward pass may follow."""
        entered, first_node = forward.entered, forward.first_node
        outputs = graph.tensors_in(output) + graph.tensors_kept_on(parts)
        nodes, storages = self._inspect(entered, first_node, outputs)
        # An autograd.Function takes a sequence number even where it records nothing.
        has_later_nodes = torch.is_grad_enabled() and graph.has_later_nodes(first_node, nodes)
        # The user's hook may have kept any inner result for a loss.
        if entered != [ROOT] and any(map(torch_compat.has_foreign_forward_hooks, parts[1:])):
            nodes = graph.all_nodes_since(first_node, nodes)
        for unit in entered:
            self._memory.note_outputs(unit, storages)
        has_graph = bool(nodes) or has_later_nodes
        needs = self._leave(entered, nodes, stays=has_graph)
        if has_later_nodes and self._backward is None:
            self._with_later_nodes += [need for need in needs if need not in self._with_later_nodes]
        return has_graph

    def _inspect(
        self, entered: list[int], first_node: int, outputs: list[torch.Tensor]
    ) -> tuple[set[Any], set[int | None]]:
        """Returns the outputs' nodes and storages, and notes the casts that led to them."""
        outputs = [tensor for tensor in outputs if not isinstance(tensor, Sharded)]
        nodes, storages = graph.nodes_since(first_node, outputs), set(map(storage.id_of, outputs))
        # The root stays in memory until the backward pass.
        if entered != [ROOT] and torch.is_autocast_enabled(self._device):
            self._memory.note_casts(entered, graph.all_nodes_since(first_node, nodes), storages)
        return nodes, storages

    def _leave(self, entered: list[int], nodes: set[Any], stays: bool) -> _Needs:
        needs = [(unit, self.unsharder.leave(unit, stays)) for unit in reversed(entered)][::-1]
        self.not_run.difference_update(entered)
        if nodes:
            self._hook(nodes, needs)
        return needs

    def _hook(self, nodes: set[Any], needs: _Needs) -> None:
        # No hook can be put on the nodes that an earlier unit kept to itself. They run after these.
        for unit, enclosing in self._with_later_nodes:
            needs = [*needs, (unit, enclosing + [other for other, _ in needs])]
        self._with_later_nodes = []
        for node in nodes:
            if self not in node.metadata:
                node.metadata[self] = []
                node.register_prehook(partial(self._before_node, node.metadata[self]))
            # One node may end several nested forwards. The outer ones' backwards begin first.
            node.metadata[self][:0] = needs

    @uninterrupted
    def _before_node(self, needs: _Needs, _gradients: Any) -> None:
        if self.is_closed:
            return
        self._follow_backward()
        # If they displaced each other, every node would cost an exchange with the other ranks.
        together = [unit for unit, _ in needs]
        for unit, enclosing in needs:
            self.unsharder.enter_backward(unit, enclosing + together)
            # Under create_graph, this pass saves the weights in nodes that have no hooks.
            if torch.is_grad_enabled():
                self._memory.in_second_order_graphs.add(unit)

    def _catch_up(self) -> None:
        self.leave_interrupted()
        self._follow_backward()

    def _follow_backward(self) -> None:
        task = current_backward()
        if task is None and self._backward is not None:  # That pass ended in an error.
            self.release_idle()
        elif task != self._backward:
            # Each segment of reentrant checkpointing is a task of its own, within the same pass.
            if self._backward is None:
                self._collectives = torch_compat.count_collectives()
                self.unsharder.begin_backward(self._units_reached())
            self._backward = task
            after_backward(self._after_backward)

    def _units_reached(self) -> int:
        """Returns a digest of the units that the backward pass under way will give gradients."""
        with torch_compat.no_subclass_hooks():
            reached = bytes(
                any(
                    weight.parameter.requires_grad
                    and will_reach(weight.parameter, if_asked_for=False)
                    for weight in unit
                )
                for unit in self._memory.units
            )
        return zlib.crc32(reached)

    @uninterrupted
    def _after_backward(self) -> None:
        if not self.is_closed:
            self._forget_backward()
            self._look_for_collectives()
            self.unsharder.end_backward()

    @uninterrupted
    def release_idle(self) -> None:
        self._forget_backward()
        self.unsharder.release_idle()

    def _forget_backward(self) -> None:
        self.leave_interrupted()
        self._backward, self._with_later_nodes = None, []
        self.not_run = set(range(len(self._memory.units)))
        self._memory.check_views_soon()

    def leave_interrupted(self) -> None:
        while self._running and self._running[-1].is_over():
            self.unsharder.abandon_forward()
            for unit in reversed(self._running.pop().entered):
                self.unsharder.leave(unit, stays=False)
