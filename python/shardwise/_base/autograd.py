"""What the hooks need to know of a backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from shardwise._base import torch_compat
from shardwise._base.signals import uninterrupted

# Only the pass holds what is queued, so one that raises takes its entries with it.
_queued: WeakValueDictionary[Callable[[], None], Any] = WeakValueDictionary()


def current_backward() -> int | None:
    """A number for the pass under way. Each segment of reentrant checkpointing has its own."""
    task = torch_compat.current_graph_task()
    return None if task == -1 else task


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` once, after the pass under way and every pass that encloses it."""
    if not is_queued(callback):
        _queued[callback] = ending = partial(_ended, callback)
        torch_compat.queue_callback(ending)


def is_queued(callback: Callable[[], None]) -> bool:
    return callback in _queued


@uninterrupted
def _ended(callback: Callable[[], None]) -> None:
    del _queued[callback]
    outer = torch_compat.current_node()
    if outer is None:
        callback()
        return

    @uninterrupted
    def resume(*_: Any) -> None:
        handle.remove()
        after_backward(callback)

    handle = outer.register_hook(resume)


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether nothing else leads to its memory. Autograd may hand on a view of anyone's tensor."""
    # Memory that came from outside torch is not resizable.
    storage = tensor.untyped_storage()
    return torch_compat.count_owners(storage) == OWNERS_OF_A_NEW_TENSOR and storage.resizable()


_NEW_TENSOR = torch.empty(1, device="cpu")
OWNERS_OF_A_NEW_TENSOR = torch_compat.count_owners(_NEW_TENSOR.untyped_storage())


def will_reach(parameter: torch.Tensor, *, if_asked_for: bool = True) -> bool:
    """`if_asked_for` is the answer for an input of `autograd.grad`, which accumulates nothing."""
    with torch_compat.no_subclass_hooks():  # The weight may be released.
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    try:
        return torch_compat.will_execute(node)
    except RuntimeError:
        return if_asked_for
