"""`overlap_step`: a weight that is still on its way makes its first use wait."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise._base import autograd, torch_compat
from shardwise._base.errors import Error
from shardwise._base.native import core
from shardwise._base.signals import uninterrupted
from shardwise._model.interception import name_if_it_needs_values, set_class
from shardwise._model.parallel.splits import has_split
from shardwise._model.tensors import ModelTensor, ModelTensors

_UNSEEN = (
    "with overlap_step, a weight that was still on its way was read by what is no operator, such "
    "as torch.tensor(p), torch.func or an extension. Pass p.detach(), or shard with "
    "overlap_step=False"
)

# The key is the id of a parameter that is in flight.
_owners: dict[int, "StepOverlap"] = {}
_lock = threading.RLock()


class InFlight:
    """A parameter has this class from the step until its first use."""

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
        if not _wait_for(torch_compat.tree_leaves((args, kwargs))):
            _wait_for_all()
        return func(*args, **kwargs)

    # These wait for all, so that a copy of the model gets none of the hooks.
    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        _wait_for_all(self)
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        _wait_for_all(self)
        return self.__reduce_ex__(protocol)


class StepOverlap:
    def __init__(self, engine: core.Engine, tensors: ModelTensors) -> None:
        self._engine, self._tensors = engine, tensors
        self._offloads = core.offloads(engine)
        self._in_flight: dict[int, torch.Tensor] = {}
        self._modules = [m for m in tensors.model.modules() if torch_compat.own_parameters(m)]
        self._hooks: list[RemovableHandle] = []
        device = tensors.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def updating(self, trained: list[tuple[int, ModelTensor]]) -> Iterator[None]:
        """Surrounds the engine's update, which on a GPU goes to a stream of its own."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with self._on_own_stream():
            yield
        with _lock:
            if torch_compat.has_compiled():  # A wait would break a compiled graph.
                self._engine.wait_for_weights()
                return
            for index, entry in trained:
                self._guard_or_wait(index, entry.tensor)
            # An extension's kernel reads its module's weights without any operator.
            self._hooks = [
                module.register_forward_pre_hook(_before_forward, prepend=True)
                for module in self._modules
            ]

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _guard_or_wait(self, index: int, parameter: torch.Tensor) -> None:
        storage = parameter.untyped_storage()
        has_view = torch_compat.count_owners(storage) > autograd.OWNERS_OF_A_NEW_TENSOR
        # Of a weight that is not contiguous, the engine has updated a copy.
        if has_view or not parameter.is_contiguous():
            self._engine.wait_for_weight(index)
            return
        self._in_flight[index], _owners[id(parameter)] = parameter, self
        set_class(parameter, InFlight)
        torch_compat.forbid_access(storage, _UNSEEN)

    def wait_for(self, parameter: torch.Tensor) -> None:
        index = self._tensors.index_of(parameter)
        if self._offloads:
            with self._on_own_stream():
                self._engine.update_weight(index)
        self._engine.wait_for_weight(index)
        self._let_go([index])

    def wait_for_all(self) -> None:
        with _lock:
            if self._in_flight:  # After a failed step this would raise, and so keep a load out.
                self._engine.wait_for_weights()
            self._let_go(list(self._in_flight))

    def close(self) -> None:
        with _lock:
            with suppress(Error):  # The optimizer's own `close` has raised this already.
                self._engine.wait_for_weights()
            self._let_go(list(self._in_flight))

    def _let_go(self, indices: list[int]) -> None:
        for parameter in map(self._in_flight.pop, indices):
            with torch_compat.no_subclass_hooks():
                torch_compat.allow_access(parameter.untyped_storage())
            del _owners[id(parameter)]
            set_class(parameter, None)
        while self._hooks and not self._in_flight:
            self._hooks.pop().remove()


def obstacle_in(model: nn.Module) -> str | None:
    """Returns why this model's uses of its weights cannot be guarded, if they cannot."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return "TorchScript reads weights without running any hook"
    for name, parameter in model.named_parameters():
        if has_split(parameter):
            return f"'{name}' is split over ranks, and a use of its local tensor cannot be seen"
    return (
        None if torch_compat.can_forbid_access() else "this build of PyTorch cannot guard weights"
    )


@torch_compat.outside_compile
@uninterrupted
def _wait_for(values: Iterable[Any]) -> bool:
    """Returns whether any of them was in flight."""
    with _lock:
        parameters: list[Any] = [value for value in values if isinstance(value, InFlight)]
        for parameter in parameters:
            if owner := _owners.get(id(parameter)):
                owner.wait_for(parameter)
            else:  # It is listed twice, or was made as `type(weight)(...)`.
                set_class(parameter, None)
    return bool(parameters)


@uninterrupted
def _wait_for_all(*more: Any) -> None:
    with _lock:
        for owner in set(_owners.values()):
            owner.wait_for_all()
        _wait_for(more)


def _before_forward(module: nn.Module, _inputs: Any) -> None:
    _wait_for(torch_compat.own_parameters(module).values())


# A child, such as a data loader's worker, has no connections to wait on.
os.register_at_fork(before=lambda: _owners and _wait_for_all())
