"""The memory in which a unit's weights are whole. The engine says when."""

from collections.abc import Iterable
from typing import Any

from shardwise._base.native import core
from shardwise._base.torch_compat import is_dtensor, no_subclass_hooks
from shardwise._model.interception import set_class
from shardwise._model.stage3 import released, storage
from shardwise._model.stage3.casts import AutocastCopy, find_casts
from shardwise._model.stage3.weight import Weight


class UnitMemory(core.UnitMemory):
    def __init__(self, engine: core.Engine, units: list[list[Weight]]) -> None:
        super().__init__(engine.unsharder)
        self._engine, self.units = engine, units
        self._in_memory: set[int] = set()
        self._spares: storage.Spares = {}
        self._with_casts: set[int] = set()
        self.in_second_order_graphs: set[int] = set()
        """These units stay in memory for as long as any graph refers to them."""

    def memory(self, unit: int) -> list[Any]:
        self._in_memory.add(unit)
        spares, self._spares = self._spares, {}
        with no_subclass_hooks():
            return [weight.memory(spares) for weight in self.units[unit]]

    def release(self, unit: int) -> bool:
        if any(weight.views for weight in self.units[unit]):
            return False
        if unit in self.in_second_order_graphs and any(map(Weight.is_in_a_graph, self.units[unit])):
            return False
        self.in_second_order_graphs.discard(unit)
        self._in_memory.discard(unit)
        self._spares = {}
        with no_subclass_hooks():
            for weight in self.units[unit]:
                weight.release(self._spares)
        return True

    def set_readable(self, unit: int, readable: bool) -> None:
        state = released.Sharded if readable else released.Released
        for weight in self.units[unit]:
            weight.parameter.__class__ = weight.classes[state]
        for weight in self.units[unit] if readable else ():
            weight.begin_use()

    def edited(self, unit: int) -> list[int]:
        with no_subclass_hooks():
            return [
                n for n, weight in enumerate(self.units[unit]) if weight.collect_edits(self._engine)
            ]

    def mark_saved(self, unit: int, positions: Iterable[int]) -> None:
        with no_subclass_hooks():
            for position in positions:
                self.units[unit][position].mark_saved()

    def with_views(self) -> list[Weight]:
        return [weight for unit in self._in_memory for weight in self.units[unit] if weight.views]

    def check_views_soon(self) -> None:
        for weight in self.with_views():
            weight.check_views_soon()

    def note_outputs(self, unit: int, storages: set[int | None]) -> None:
        """Tensors on these storages outlive the unit's forward."""
        for weight in self.units[unit]:
            weight.is_shared |= weight.storage_id in storages

    def note_casts(self, units: list[int], nodes: set[Any], outputs: set[int | None]) -> None:
        for parameter, cast in find_casts(nodes):
            weight, key = released.weights.get(id(parameter)), storage.id_of(cast)
            is_theirs = any(weight in self.units[unit] for unit in units)
            if (
                weight
                and is_theirs
                and not is_dtensor(cast)
                and key not in outputs
                and key not in weight.casts
            ):
                weight.casts[key] = AutocastCopy(cast)
                self._with_casts.add(weight.unit)

    def take_units_with_casts(self) -> list[int]:
        units, self._with_casts = sorted(self._with_casts), set()
        return [unit for unit in units if any(w.has_casts() for w in self.units[unit])]

    def forget_casts(self, unit: int) -> None:
        for weight in self.units[unit]:
            weight.casts = {}

    def set_open(self, unit: int, is_open: bool) -> None:
        """In `gathered()` the weights are plain tensors, and what is taken there stays a copy."""
        for weight in self.units[unit]:
            weight.parameter.__class__ = weight.classes[released.Sharded]
            if is_open:
                set_class(weight.parameter, None)
            weight.is_shared = True

    def adopt_assignments(self, unit: int) -> None:
        for weight in self.units[unit]:
            weight.adopt_assignment(self._engine)
            weight.is_shared = True
