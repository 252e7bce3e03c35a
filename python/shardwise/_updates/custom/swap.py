"""What a custom optimizer finds in its parameters while its own code runs.

It keeps its own parameter objects, so nothing inside it has to be re-keyed, however it refers to
them. A 16-bit one that this rank owns has its fp32 master as `.data`. With a GPU model and offload,
every parameter has host memory as `.data`. A split one is a plain tensor of the whole shape.
"""

from contextlib import ExitStack
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor
from shardwise._runtime.runtime import Runtime


class Swap:
    def __init__(self) -> None:
        # By index, these are what the parameters had before.
        self._weights: dict[int, torch.Tensor] = {}
        self._dtensors: dict[int, tuple[torch.Tensor, type]] = {}
        self._mastered: list[int] = []
        self._unguarded = ExitStack()

    def apply(
        self, runtime: Runtime, trained: list[tuple[int, ModelTensor]], masters: list[Any]
    ) -> None:
        if runtime.unsharding:
            self._unguarded.enter_context(runtime.unsharding.unguarded(trained))
        self._mastered = [index for index, _ in trained if masters[index] is not None]
        on_host = core.offloads(runtime.engine)
        others = [entry for index, entry in trained if masters[index] is None]
        blanks = _blanks([e for e in others if e.is_sharded or e.split or on_host], on_host)
        for index, entry in trained:
            values = blanks.get(entry.name) if masters[index] is None else masters[index]
            if entry.is_dtensor:
                whole = entry.local if values is None else values.view(entry.whole_shape)
                self._dtensors[index] = _make_plain(entry.tensor, whole)
            elif values is not None:
                self._weights[index] = entry.tensor.data
                entry.tensor.data = values.view(entry.whole_shape)

    def undo(self, runtime: Runtime) -> dict[int, torch.Tensor]:
        """Returns the masters by index. The optimizer may have bound them to other memory."""
        swapped = {}
        with self._unguarded:
            for index, weight in self._weights.items():
                parameter = runtime.tensors.entries[index].tensor
                swapped[index], parameter.data = parameter.data, weight
            for index, (parked, kind) in self._dtensors.items():
                parameter = runtime.tensors.entries[index].tensor
                parameter.__class__ = kind
                torch_compat.swap_tensor_impl(parameter, parked)
                swapped[index] = parked.detach()
        self._weights.clear()
        self._dtensors.clear()
        return {index: swapped[index] for index in self._mastered if index in swapped}


class Whole(torch.Tensor):
    """An object can only take on a class that has the same slots."""

    __slots__ = torch_compat.DTENSOR_SLOTS
    __torch_function__ = torch_compat.NO_TORCH_FUNCTION


def _make_plain(parameter: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, type]:
    """Turns a DTensor into a plain tensor in place. Returns what it was, and its class."""
    parked, kind = values.detach().requires_grad_(parameter.requires_grad), type(parameter)
    torch_compat.swap_tensor_impl(parameter, parked)
    parameter.__class__ = Whole
    return parked, kind


def _blanks(entries: list[ModelTensor], on_host: bool) -> dict[str, torch.Tensor]:
    """Zeros in one shared buffer, for weights that are out of reach and that this rank does not
    own. An optimizer may touch those, but the probe has shown that their values do not matter."""
    if not entries:
        return {}
    sizes = {e.name: e.whole_shape.numel() * e.tensor.element_size() for e in entries}
    device = torch.device("cpu") if on_host else entries[0].tensor.device
    buffer = torch.zeros(max(sizes.values()), dtype=torch.uint8, device=device)
    return {e.name: buffer[: sizes[e.name]].view(e.tensor.dtype) for e in entries}
