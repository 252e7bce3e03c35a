"""`overlap_step`: a weight that is still on its way makes its first use wait."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from shardwise._base import autograd, torch_compat
from shardwise._base.errors import Error
from shardwise._base.native import core
from shardwise._base.signals import uninterrupted
from shardwise._model.interception import name_if_it_needs_values, set_class
from shardwise._model.tensors import ModelTensor, ModelTensors

# The key is the id of a parameter that is pending. A hook that referred to its `PendingWeights`
# would keep the model from being copied.
_owners: dict[int, "PendingWeights"] = {}
_open: "WeakSet[PendingWeights]" = WeakSet()


class Pending:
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
        if operands := _pending_among(torch_compat.tree_leaves((args, kwargs))):
            _wait_for(operands)
        else:  # It is in a container that cannot be looked into.
            _wait_for_all()
        return func(*args, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        _wait_for([self])
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        _wait_for([self])
        return self.__reduce_ex__(protocol)


class PendingWeights:
    def __init__(self, engine: core.Engine, tensors: ModelTensors) -> None:
        self._engine, self._tensors = engine, tensors
        self._pending: dict[int, torch.Tensor] = {}
        self._fewest_owners: dict[int, int] = {}
        self.is_compiled = False
        """A wait would break the compiled graph, so then the step waits for every weight."""
        _open.add(self)
        device = tensors.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # An extension's kernel reads its module's weights without any operator.
        self._handles = [
            module.register_forward_pre_hook(_before_forward, prepend=True)
            for module in tensors.model.modules()
            if module is tensors.model or torch_compat.own_parameters(module)
        ]

    @contextmanager
    def updating(self, trained: list[tuple[int, ModelTensor]]) -> Iterator[None]:
        """Surrounds the engine's update, which on a GPU goes to a stream of its own."""
        if self._stream is None:
            yield
        else:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            with torch.cuda.stream(self._stream):
                yield
        for index, entry in trained:
            if not self.is_compiled and self._can_guard(index, entry.tensor):
                self._pending[index] = entry.tensor
                _owners[id(entry.tensor)] = self
                set_class(entry.tensor, Pending)
            else:
                self._engine.wait_for_weight(index)

    def _can_guard(self, index: int, parameter: torch.Tensor) -> bool:
        """A view would show half-arrived values, and the engine has a copy of a strided weight."""
        storage = parameter.untyped_storage()
        owners = torch_compat.count_owners(storage)
        if storage.nbytes() == parameter.nbytes:
            usual = autograd.OWNERS_OF_A_NEW_TENSOR
        else:  # Other weights have the same storage, as those that are mapped from a file do.
            usual = self._fewest_owners[index] = min(self._fewest_owners.get(index, owners), owners)
        return owners <= usual and parameter.is_contiguous()

    def wait_for(self, parameter: torch.Tensor) -> None:
        index = self._tensors.index_of(parameter)
        self._engine.wait_for_weight(index)
        self._let_go(index)

    def wait_for_all(self) -> None:
        self._engine.wait_for_weights()
        for index in list(self._pending):
            self._let_go(index)

    def close(self) -> None:
        with suppress(Error):  # The optimizer's own `close` has raised this already.
            self._engine.wait_for_weights()
        for index in list(self._pending):
            self._let_go(index)
        while self._handles:
            self._handles.pop().remove()

    def _let_go(self, index: int) -> None:
        parameter = self._pending.pop(index)
        del _owners[id(parameter)]
        set_class(parameter, None)


def obstacle_in(model: nn.Module) -> str | None:
    """Returns why this model's uses of its weights cannot be seen, if they cannot."""
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
    return "TorchScript reads weights without running any hook" if is_scripted else None


def _pending_among(values: Any) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, Pending)]  # type: ignore[misc]


@torch_compat.outside_compile
@uninterrupted
def _wait_for(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        if owner := _owners.get(id(parameter)):
            owner.wait_for(parameter)
        else:  # It has just arrived, or was made as `type(weight)(...)`.
            set_class(parameter, None)


@torch_compat.outside_compile
@uninterrupted
def _wait_for_all() -> None:
    for owner in set(_owners.values()):
        owner.wait_for_all()


@torch_compat.run_while_compiling
def _note_compiling() -> None:
    for pending in _open:
        pending.is_compiled = True


def _before_forward(module: nn.Module, _inputs: Any) -> None:
    if torch.compiler.is_compiling():
        _note_compiling()
        if _owners:
            _wait_for_all()
    elif _owners and (own := _pending_among(torch_compat.own_parameters(module).values())):
        _wait_for(own)
