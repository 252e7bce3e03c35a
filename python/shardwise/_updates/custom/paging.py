"""Keeps only a few of a custom optimizer's tensors in memory while its code runs.

Each of its calls of PyTorch tells the store which tensors are needed now. No result depends on
that: what is not seen here is read by the kernel, and stays in memory until the step ends.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwise._base import torch_compat
from shardwise._base.native import core
from shardwise._base.optimizer_introspection import plain_tensors
from shardwise._model.interception import is_over_several, name_if_it_needs_values, one_by_one
from shardwise._updates.custom.disk import StateOnDisk, host_storage_of, storages_of_models

# New tensors may take this many times the largest of them, which is room for the temporaries.
_NEW_TENSORS = 4
# After these, somebody may have a pointer, so the memory must be where it will stay.
_EXPORTS = frozenset(["data_ptr", "numpy", "__array__", "__dlpack__", "untyped_storage"])
_SET_DATA = vars(torch_compat.TENSOR_BASE)["data"].__set__


class Paging(TorchFunctionMode):
    """Unlike a dispatch mode, this does not make operators choose other algorithms.

    New state cannot be told from a temporary when it is made. So new tensors start in memory, and
    those that are still alive once the optimizer has moved on to others go to the disk.
    """

    def __init__(self, disk: StateOnDisk, least_resident: int) -> None:
        super().__init__()
        self.is_paused = False
        self._disk, self._least_resident = disk, least_resident
        self._weights = storages_of_models()
        # These are the new storages by id, with the one that was used longest ago first.
        self._new: OrderedDict[int, weakref.ref[torch.UntypedStorage]] = OrderedDict()
        self._unchecked_bytes = 0

    def resume(self) -> None:
        """In a pause the engine may have taken pointers into any tensor that is alive."""
        self.is_paused, self._weights = False, storages_of_models()
        self._new.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__", ""):
            if func == _SET_DATA:
                self._note_rebinding(*args)
            return func(*args, **kwargs)
        is_loop = name.startswith(torch_compat.LIST_OPERATORS) and is_over_several(args, kwargs)
        # On the CPU such an operator is a loop over its lists, so this gives the same bits.
        if is_loop and all(isinstance(t, torch.Tensor) and t.is_cpu for t in args[0]):
            return one_by_one(name, partial(self._call, func), args, kwargs)
        return self._call(func, args, kwargs)

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = _storages_in((args, tuple(kwargs.values())))
        # A failure must not be raised from a call such as the one that ends `no_grad`.
        if inputs and name_if_it_needs_values(func) is not None:
            for key in inputs.keys() & self._new.keys():
                self._new.move_to_end(key)
                if func.__name__ in _EXPORTS:
                    self._disk.move(inputs[key])
            self._disk.store.use([storage.data_ptr() for storage in inputs.values()])
        result = func(*args, **kwargs)
        for key, storage in _storages_in([result]).items():
            is_known = key in inputs or key in self._weights
            if not is_known and storage.resizable() and self._disk.is_in_memory(storage):
                self._new[key] = weakref.ref(storage)
                self._new.move_to_end(key)
                self._unchecked_bytes += storage.nbytes()
        # Without this, many small tensors would each pay for a pass over all the others.
        if self._unchecked_bytes > self._least_resident // 16:
            self._spill()
        return result

    def _spill(self) -> None:
        self._unchecked_bytes = 0
        alive = {}
        for key, reference in list(self._new.items()):
            storage = reference()
            if storage is not None and storage.resizable() and self._disk.is_in_memory(storage):
                alive[key] = storage
            else:
                del self._new[key]
        sizes = [storage.nbytes() for storage in alive.values()]
        limit = max(self._least_resident // 2, _NEW_TENSORS * max(sizes, default=0))
        excess = sum(sizes) - limit
        for key, storage in alive.items():
            if excess <= 0:
                break
            excess -= storage.nbytes()
            del self._new[key]
            self._disk.move(storage)

    def _note_rebinding(self, target: torch.Tensor, values: object) -> None:
        """What takes the place of a weight would only have to come back from the disk."""
        if _storages_in([target]).keys() & self._weights:
            for key in _storages_in([values]):
                self._weights.add(key)
                self._new.pop(key, None)


def _storages_in(values: Iterable[Any]) -> dict[int, torch.UntypedStorage]:
    storages = map(host_storage_of, _tensors_in(values))
    return {
        torch_compat.storage_id(storage): storage
        for storage in storages
        if storage is not None and storage.nbytes() >= core.SMALLEST_MAPPED_ARRAY
    }


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield from plain_tensors(value)
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
