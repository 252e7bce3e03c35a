"""`broadcast_buffers`: rank 0's buffers go to all ranks once per step."""

import zlib

from torch import nn

from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor


class Buffers:
    """The model may replace its buffers at any time, so they are looked up for each step."""

    def __init__(self, model: nn.Module, broadcasts: bool) -> None:
        self._model, self.broadcasts = model, broadcasts

    def signature(self) -> list[str]:
        """Returns what the ranks must agree on before `broadcast`."""
        if not self.broadcasts:
            return []
        forms = [(name, b.dtype, b.shape) for name, b in self._model.named_buffers()]
        checksum = zlib.crc32(repr(forms).encode())
        return [f"{len(forms)} buffers to broadcast, with names and shapes {checksum:x}"]

    def broadcast(self, engine: core.Engine) -> None:
        if self.broadcasts:
            broadcast_buffers(self._model, engine)


def broadcast_buffers(model: nn.Module, engine: core.Engine) -> list[ModelTensor]:
    """Collective. Returns those that got rank 0's values, which are all but the split ones."""
    entries = [ModelTensor(name, buffer.detach()) for name, buffer in model.named_buffers()]
    entries = [entry for entry in entries if not entry.split]
    engine.broadcast([entry.moved_memory() for entry in entries], root=0)
    for entry in entries:
        entry.write_back()
    return entries
