"""A custom optimizer's state in the core's file mapping.

A storage moves there as a whole and stays the same object. So every tensor and view that has it
follows, wherever the optimizer keeps them, and all of them remain ordinary tensors.
"""

from collections import defaultdict
from collections.abc import Container, Iterable

import numpy as np
import torch

from shardwise._base import autograd, torch_compat
from shardwise._base import optimizer_introspection as introspection
from shardwise._base.heap import return_free_heap
from shardwise._base.native import core, to_core
from shardwise._model import param_registry

_HOLES_BYTES = 32 << 20


class StateOnDisk:
    def __init__(self, store: core.MappedStore) -> None:
        self.store = store
        self._freed_bytes = 0

    def is_in_memory(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether it is outside the file, though large enough to be worth a page."""
        is_large = storage.nbytes() >= core.SMALLEST_MAPPED_ARRAY
        return is_large and not self.store.holds(storage.data_ptr())

    def move(self, storage: torch.UntypedStorage) -> None:
        """No pointer to its old memory may be in use."""
        if self.is_in_memory(storage):
            copy = self.store.copy_of(to_core(_bytes_of(storage)))
            torch_compat.exchange_memory(storage, copy.untyped_storage())
            del copy  # It has the old memory now.
            # glibc would keep the holes that these leave in its heap, and rarely fill them again.
            self._freed_bytes += storage.nbytes()
            if self._freed_bytes >= _HOLES_BYTES:
                self._freed_bytes = 0
                return_free_heap()

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """Moves a tensor that is new, unless its memory is another library's."""
        if (storage := host_storage_of(tensor)) is not None and storage.resizable():
            self.move(storage)
        return tensor

    def give_back(self, weights: Iterable[torch.Tensor]) -> None:
        """An optimizer may have bound a weight to what had been moved, as in `p.data = ...`."""
        for storage in map(host_storage_of, weights):
            if storage is not None and self.store.holds(storage.data_ptr()):
                self.store.use([storage.data_ptr()])
                torch_compat.exchange_memory(storage, _bytes_of(storage).clone().untyped_storage())

    def settle(self, optimizer: torch.optim.Optimizer, skip: Container[int]) -> None:
        """Moves what the optimizer still has in memory, and evicts everything.

        The search does not enter the objects whose ids are in `skip`.
        """
        weights = storages_of_models()
        holders: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        storages: dict[int, torch.UntypedStorage] = {}
        for tensor in introspection.state_tensors(optimizer, skip):
            storage = host_storage_of(tensor)
            if storage is None or (key := torch_compat.storage_id(storage)) in weights:
                continue
            if self.is_in_memory(storage):
                storages[key] = storage
                base = torch_compat.base_of(tensor)
                holders[key] |= {id(t): t for t in (tensor, base) if t is not None}
        arrays = _addresses_of_arrays(optimizer, skip) if storages else []
        movable = [
            storage
            for key, storage in storages.items()
            if not any(0 <= at - storage.data_ptr() < storage.nbytes() for at in arrays)
            and (storage.resizable() or _is_private(storage, len(holders[key])))
        ]
        self.store.require_room(sum(storage.nbytes() for storage in movable))
        for storage in movable:
            self.move(storage)
        self.store.evict_all()
        return_free_heap()


def host_storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Returns None unless the tensor's values are in host memory, and may be read now."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch_compat.no_subclass_hooks():
        if not tensor.is_cpu:
            return None
        try:
            storage = tensor.untyped_storage()
            return storage if storage.data_ptr() else None
        except RuntimeError:  # It is sparse, or is guarded while its values are elsewhere.
            return None


def storages_of_models() -> set[int]:
    """Returns the ids of the storages that an engine has a pointer into, which must never move."""
    entries = (e for runtime in param_registry.open_optimizers for e in runtime.tensors.entries)
    with torch_compat.no_subclass_hooks():
        return {torch_compat.storage_id(entry.tensor.untyped_storage()) for entry in entries}


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _addresses_of_arrays(optimizer: torch.optim.Optimizer, skip: Container[int]) -> list[int]:
    items = introspection.reachable(optimizer, skip)
    return [item.ctypes.data for item in items if isinstance(item, np.ndarray)]


def _is_private(storage: torch.UntypedStorage, tensors: int) -> bool:
    """A storage that cannot be resized came from `torch.load` or the engine, or else shares its
    memory with NumPy or another process. That would not follow a move."""
    if storage.is_shared():
        return False
    return torch_compat.count_owners(storage) <= autograd.OWNERS_OF_A_NEW_TENSOR + tensors - 1
