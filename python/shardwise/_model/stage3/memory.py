"""The memory in which a unit's weights are whole. The engine says when."""

from collections.abc import Iterable
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.torch_compat import has_storage, no_subclass_hooks, storage_id, version_of
from shardwise._model import released
from shardwise._model.tensors import ModelTensor

# An edit through `.data` shows only in the values, and reading them all every time would be slow.
# The period is prime, so that the checks do not fall into step with the forward and the backward.
_ALWAYS_CHECKED, _CHECK_PERIOD = 4, 61
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Weight:
    """A parameter on a storage of our own. Autograd saves views of that storage in the forward and
    reads them in the backward, so it is resized rather than replaced."""

    def __init__(self, entry: ModelTensor) -> None:
        self.name, self.parameter = entry.name, entry.tensor
        self._version, self._uses = 0, 0
        self._checksum: str | None = None
        self._move_out()
        released.free(self.storage)
        released.set_readable(self.parameter, False)

    def _move_out(self) -> None:
        with no_subclass_hooks():
            self.values = torch.empty_like(self.parameter, memory_format=torch.contiguous_format)
            self.parameter.data = self.values
        self.storage = self.values.untyped_storage()
        self.is_shared = False

    def memory(self) -> Any:
        if self.storage.nbytes() == 0:
            released.allocate(self.storage, self.values.nbytes)
        return to_core(self.values)

    def release(self) -> None:
        # Who has a view keeps the old storage. NumPy's views make one fixed in size.
        if self.is_shared or not self.storage.resizable():
            self._move_out()
        released.free(self.storage)

    def _take_assigned(self) -> torch.Tensor | None:
        """After `p.data = ...`, points the parameter at our storage again."""
        parameter, values = self.parameter, self.values
        if parameter.is_set_to(values) and parameter.dtype == values.dtype:
            return None
        assigned, parameter.data = parameter.data, values
        return assigned

    def begin_use(self) -> None:
        self._uses += 1
        is_checked = self._uses <= _ALWAYS_CHECKED or self._uses % _CHECK_PERIOD == 0
        self._version = version_of(self.parameter)
        self._checksum = self._sums() if is_checked else None

    def end_use(self) -> bool:
        """Undoes an assignment to `.data`, and returns whether the weight had been changed."""
        assigned = self._take_assigned()
        if assigned is not None and not torch.equal(assigned.to(self.values.device), self.values):
            return True
        if self._checksum is not None and self._checksum != self._sums():
            return True
        return version_of(self.parameter) != self._version

    def accept_edits(self) -> None:
        self.is_shared = True
        self._version, self._checksum = version_of(self.parameter), None

    def _sums(self) -> str:
        """Of the bits and of the values: flipping signs may change only the second."""
        with torch.no_grad():
            integers = _INTEGERS[min(self.values.element_size(), 8)]
            bits = self.values.view(-1).view(integers).sum(dtype=integers)
            return f"{bits.item()} {self.values.sum().item() if bits.itemsize > 1 else 0}"

    def adopt_assignment(self) -> None:
        values = self.values
        if (assigned := self._take_assigned()) is None:
            return
        if (assigned.shape, assigned.dtype) != (values.shape, values.dtype):
            raise InvalidInput(
                f"'{self.name}' changed its shape or dtype after it was sharded, which was undone"
            )
        values.copy_(assigned)


class UnitMemory(core.UnitMemory):
    def __init__(self, engine: core.Engine, units: Iterable[list[ModelTensor]]) -> None:
        super().__init__()
        self._engine = engine
        self._units = [[_Weight(entry) for entry in entries] for entries in units]

    def memory(self, unit: int) -> list[Any]:
        with torch.inference_mode(False):
            return [weight.memory() for weight in self._units[unit]]

    def release(self, unit: int) -> None:
        with torch.inference_mode(False):
            for weight in self._units[unit]:
                weight.release()

    def set_readable(self, unit: int, readable: bool) -> None:
        for weight in self._units[unit]:
            if readable:
                released.set_readable(weight.parameter, True)
                weight.begin_use()
                continue
            if weight.end_use():
                # Not an error of the gradient, so zero_grad must not clear it.
                self._engine.defer_error(
                    f"'{weight.name}' was changed during a forward or backward pass, and stage 3 "
                    "has lost that change; change it inside `with opt.gathered():`, or use stage 2"
                )
            released.set_readable(weight.parameter, False)

    def notice_views(self, unit: int, tensors: Iterable[torch.Tensor]) -> None:
        """Spares the storages that any of `tensors`, which outlive the unit's forward, lie on."""
        storages = {storage_id(t.untyped_storage()) for t in tensors if has_storage(t)}
        for weight in self._units[unit]:
            weight.is_shared |= storage_id(weight.storage) in storages

    def accept_edits(self, unit: int) -> None:
        """For a unit that the user has open, and may have kept views of."""
        for weight in self._units[unit]:
            weight.accept_edits()
        for weight in self._units[unit]:
            weight.adopt_assignment()
