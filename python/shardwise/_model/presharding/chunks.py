"""Where a rank keeps its bytes of the presharded tensors: on a device, or in a scratch file."""

import weakref
from pathlib import Path
from typing import Protocol

import torch

from shardwise._base.errors import Error
from shardwise._base.native import core

Home = torch.device | Path
"""A path is a folder for scratch files."""

# A file is closed, and its space is free again, once its last chunk is gone.
_stores: weakref.WeakValueDictionary[Path, "_File"] = weakref.WeakValueDictionary()


class Chunk(Protocol):
    size: int

    def read(self) -> torch.Tensor:
        """The result must not be changed or kept. Raises Error if the bytes were lost."""


class InMemory:
    def __init__(self, values: torch.Tensor) -> None:
        self.size, self._values = len(values), values

    def read(self) -> torch.Tensor:
        return self._values


class _File:
    def __init__(self, folder: Path) -> None:
        self.store = core.Store.on_disk(folder)


class _OnDisk:
    def __init__(self, values: torch.Tensor, folder: Path) -> None:
        file = _stores.get(folder)
        if file is None or file.store.failure():
            file = _stores[folder] = _File(folder)
        self.size, self._file, self._array = len(values), file, file.store.create(len(values))
        weakref.finalize(self, file.store.destroy, self._array).atexit = False
        file.store.reserve()
        file.store.overwrite(self._array).copy_(values)

    def read(self) -> torch.Tensor:
        values: torch.Tensor = self._file.store.read(self._array)
        # A write that has failed since it was started shows here too.
        if failure := self._file.store.failure():
            raise Error(failure)
        return values


def keep(values: torch.Tensor, home: Home) -> Chunk:
    """Raises InvalidInput if a folder cannot be written, or has too little space."""
    return _OnDisk(values, home) if isinstance(home, Path) else InMemory(values.to(home))
