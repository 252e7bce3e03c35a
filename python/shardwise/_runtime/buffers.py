"""`broadcast_buffers`: rank 0's buffers go to all ranks once per step."""

import zlib

from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor, ModelTensors


class Buffers:
    """The model may replace its buffers at any time, so they are looked up for each step."""

    def __init__(self, tensors: ModelTensors, broadcasts: bool) -> None:
        self._tensors, self.broadcasts = tensors, broadcasts

    def signature(self) -> list[str]:
        """Returns what the ranks must agree on before `broadcast`."""
        if not self.broadcasts:
            return []
        forms = [(name, b.dtype, b.shape) for name, b in self._tensors.model.named_buffers()]
        checksum = zlib.crc32(repr(forms).encode())
        return [f"{len(forms)} buffers to broadcast, with names and shapes {checksum:x}"]

    def broadcast(self, engine: core.Engine) -> None:
        if self.broadcasts:
            broadcast_buffers(self._tensors, engine)


def broadcast_buffers(tensors: ModelTensors, engine: core.Engine) -> list[ModelTensor]:
    """Collective. A slice gets the values of the first rank that holds it."""
    buffers = tensors.model.named_buffers()
    entries = [ModelTensor(tensors.names.of(name), buffer.detach()) for name, buffer in buffers]
    engine.broadcast([entry.moved_memory() for entry in entries if not entry.split], root=0)
    if slices := [entry for entry in entries if entry.split]:
        indices = {entry.name: index for index, entry in enumerate(tensors.entries)}
        engine.broadcast_as_weights({indices[entry.name]: entry.moved_memory() for entry in slices})
    for entry in entries:
        entry.write_back()
    return entries
