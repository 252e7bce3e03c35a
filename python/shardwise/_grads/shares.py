"""What this rank adds to the gradient of a model that is split. See [Note: split tensors]."""

from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor


class Share:
    def __init__(
        self, engine: core.Engine, index: int, entry: ModelTensor, members: list[int]
    ) -> None:
        """`members` are the pipeline stage's ranks in the job."""
        self._entry = entry
        self._first = members[engine.first_with_same_data(index)]
        is_first = self._first == members[core.place_of(engine).rank]
        self._sends: dict[tuple[int, ...], bool] = {(): is_first}

    def of(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """Returns a plain tensor, or None if another rank has the same gradient and sends it."""
        entry, partial = self._entry, tuple[int, ...]()
        if torch_compat.is_dtensor(gradient):
            gradient, partial = self._local_of(gradient)
        elif entry.is_dtensor:
            gradient = entry.own_part(gradient)
        if partial not in self._sends:
            assert entry.on_mesh is not None
            self._sends[partial] = self._first in entry.on_mesh.ranks_along(partial)
        return gradient if self._sends[partial] else None

    def _local_of(self, gradient: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
        """Also returns the axes along which the ranks have parts of a sum."""
        entry = self._entry
        weight: Any = entry.tensor
        if not entry.is_dtensor or gradient.device_mesh != weight.device_mesh:
            raise InvalidInput(f"the gradient of '{entry.name}' is on another mesh than its weight")
        wanted, partial, divisor = list(weight.placements), [], 1
        for axis, placement in enumerate(gradient.placements):
            if not placement.is_partial() or not wanted[axis].is_replicate():
                continue
            if placement.reduce_op not in ("sum", "avg"):
                raise InvalidInput(
                    f"the gradient of '{entry.name}' is {placement!r}, but only 'sum' and 'avg' "
                    "can be added up"
                )
            # The engine adds these in fp32, which a redistribution would do in the weight's dtype.
            wanted[axis] = placement
            partial.append(axis)
            divisor *= gradient.device_mesh.size(axis) if placement.reduce_op == "avg" else 1
        if tuple(wanted) != gradient.placements:
            gradient = gradient.detach().redistribute(placements=wanted)
        local = torch_compat.arrived(torch_compat.local_of(gradient))
        return local / divisor if divisor > 1 else local, tuple(partial)
