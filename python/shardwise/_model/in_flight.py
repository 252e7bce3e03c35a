"""With `overlap_step`, a weight or a gradient that is still on its way makes its first use wait."""

import copy
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.signals import uninterrupted
from shardwise._model.interception import name_if_it_needs_values, set_class

# The key is the id of a tensor that is in flight.
_owners: dict[int, "Arrivals"] = {}
lock = threading.RLock()


class InFlight:
    """A tensor has this class until its first use."""

    __slots__ = ()

    @classmethod
    @torch_compat.outside_compile
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_if_it_needs_values(func) is None:
            with torch_compat.no_subclass_hooks():
                return func(*args, **kwargs)
        # If there is none to be found, it is in a container that cannot be looked into.
        if not wait_for(torch_compat.tree_leaves((args, kwargs))):
            _wait_for_all()
        return func(*args, **kwargs)

    # These wait for all, so that a copy of the model gets none of the hooks.
    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        _wait_for_all(self)
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        _wait_for_all(self)
        return self.__reduce_ex__(protocol)


class Arrivals:
    """Guards the tensors of one update. A read that is no operator raises with `unseen`."""

    def __init__(self, unseen: str) -> None:
        self._unseen = unseen
        self._guarded: dict[int, tuple[torch.Tensor, torch.UntypedStorage, Callable[[], None]]] = {}

    def guard(self, tensor: torch.Tensor, wait: Callable[[], None]) -> None:
        with lock:
            storage = tensor.untyped_storage()
            self._guarded[id(tensor)], _owners[id(tensor)] = (tensor, storage, wait), self
            set_class(tensor, InFlight)
            torch_compat.forbid_access(storage, self._unseen)

    def wait_for(self, key: int) -> None:
        *_, wait = self._guarded[key]
        wait()
        self._let_go([key])

    def wait_for_all(self) -> None:
        for key in list(self._guarded):
            self.wait_for(key)

    def let_all_go(self) -> None:
        with lock:
            self._let_go(list(self._guarded))

    def _let_go(self, keys: list[int]) -> None:
        for key in keys:
            tensor, storage, _ = self._guarded.pop(key)
            del _owners[key]
            torch_compat.allow_access(storage)
            set_class(tensor, None)


@torch_compat.outside_compile
@uninterrupted
def wait_for(values: Iterable[Any]) -> bool:
    """Returns whether any of them was in flight."""
    with lock:
        tensors: list[Any] = [value for value in values if isinstance(value, InFlight)]
        for tensor in tensors:
            if owner := _owners.get(id(tensor)):
                owner.wait_for(id(tensor))
            else:  # It is listed twice, or was made as `type(weight)(...)`.
                set_class(tensor, None)
    return bool(tensors)


@uninterrupted
def _wait_for_all(*more: Any) -> None:
    with lock:
        for owner in set(_owners.values()):
            owner.wait_for_all()
        wait_for(more)


# A child, such as a data loader's worker, has no connections to wait on.
os.register_at_fork(before=lambda: _owners and _wait_for_all())
