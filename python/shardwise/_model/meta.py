"""A model that was built on the meta device gets its memory and its first values here."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import state_tensors
from shardwise._model import libraries
from shardwise._model.interception import set_class
from shardwise._model.parallel.splits import with_local
from shardwise._model.stage3 import released
from shardwise._model.stage3.units import Units
from shardwise._model.tensors import plain_name

InitFn = Callable[[nn.Module], object]
Opener = Callable[[nn.Module], AbstractContextManager[object]]


class MetaTensors:
    """Those of a model's parameters and buffers that had no values when `shard` was called."""

    def __init__(self, model: nn.Module, init_fn: InitFn | None) -> None:
        self._model, self._init_fn = model, init_fn
        named = (*model.named_parameters(), *model.named_buffers())
        self._names = {tensor: plain_name(name) for name, tensor in named if tensor.is_meta}
        self._device = next((t.device for _, t in named if not t.is_meta), None)
        self._empty = set(self._names)
        self._filled_early: set[torch.Tensor] = set()
        if init_fn is not None and not callable(init_fn):
            raise InvalidInput(f"init_fn must be a function of a module, but is {init_fn!r}")
        if init_fn is not None and not self._names:
            raise InvalidInput("init_fn is for a model on the meta device, but this has its values")

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor in self._names and tensor not in self._filled_early

    def include(self, parameters: Collection[torch.Tensor]) -> None:
        """Moves these to the meta device. Their values are elsewhere, and will be read later."""
        for name, parameter in self._model.named_parameters():
            if parameter in parameters:
                self._names[parameter] = plain_name(name)
                _return_to_meta(parameter)

    @property
    def needs_init_fn(self) -> bool:
        return self._init_fn is not None and bool(self._empty)

    def awaiting_load(self) -> list[torch.Tensor]:
        return [] if self._init_fn else [t for t in self._names if t in self._empty]

    def fill_what_no_file_holds(self, stored: Collection[torch.Tensor] | None) -> None:
        """The `stored` tensors will be read later. Without any, `init_fn` or a load fills all."""
        self._empty.difference_update(stored or ())
        if stored is None and self._init_fn is not None:
            return
        initialisers = list(libraries.initialisers(self._model))
        initialisers += libraries.lora_initialisers(self._model) if stored else ()
        for tensors, initialise in initialisers:
            if self._empty.issuperset(tensors):
                self._initialise_early(tensors, initialise)
        if self._init_fn is None:
            self._require_all_in_checkpoints()

    def _initialise_early(self, tensors: list[torch.Tensor], initialise: Callable[[], Any]) -> None:
        for tensor in tensors:
            self._allocate(tensor, is_sharded=False)
        with torch.no_grad():
            _mark_unfilled(tensors)
            initialise()
        for tensor in tensors:
            if _is_unfilled(tensor):
                _return_to_meta(tensor)
            else:
                self._empty.remove(tensor)
                self._filled_early.add(tensor)

    def require_no_state(self, optimizer: torch.optim.Optimizer) -> None:
        if any(tensor.is_meta for tensor in state_tensors(optimizer)):
            raise InvalidInput(
                f"{type(optimizer).__name__} makes its state when it is built, so it cannot start "
                "on the meta device; use a model with values, or the same rule from shardwise.optim"
            )

    def allocate(self, units: Units | None) -> None:
        """In place, since the optimizer holds the parameters. Sharded ones get no memory yet."""
        for tensor in filter(self.__contains__, self._names):
            self._allocate(tensor, is_sharded=units is not None and tensor in units.of)

    def _allocate(self, tensor: torch.Tensor, is_sharded: bool) -> None:
        device = self._device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        real = torch.empty(torch_compat.local_of(tensor).shape, dtype=tensor.dtype, device=device)
        if is_sharded:
            real.untyped_storage().resize_(0)
        else:
            real.zero_()
        _swap(tensor, real)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Puts the tensors back on the meta device, or a next try would take them for filled."""
        try:
            yield
        except BaseException:
            for tensor in self._names:
                _return_to_meta(tensor)
            raise

    def fill(self, opened: Opener = nullcontext) -> None:
        """As `model.apply(init_fn)`. A module's weights are whole inside `opened(module)`."""
        if self._init_fn is not None and self._empty:
            with torch.no_grad():
                self._apply(self._init_fn, self._model, opened, set(self._empty))

    def _apply(
        self, init_fn: InitFn, module: nn.Module, opened: Opener, empty: set[torch.Tensor]
    ) -> None:
        is_for_all = len(self._empty) == len(self._names)
        if not is_for_all and self._empty.isdisjoint((*module.parameters(), *module.buffers())):
            return
        with opened(module), self._required(module, empty):
            for child in module.children():
                self._apply(init_fn, child, opened, empty)
            init_fn(module)

    @contextmanager
    def _required(self, module: nn.Module, empty: set[torch.Tensor]) -> Iterator[None]:
        """Of the tensors within that have just become readable, the block must fill all."""
        inside = (*module.parameters(), *module.buffers())
        fresh = [t for t in inside if t in empty and not isinstance(t, released.Released)]
        empty.difference_update(fresh)
        _mark_unfilled(fresh)
        yield
        present = {*module.parameters(), *module.buffers()}
        for tensor in fresh:
            name = self._names[tensor]
            if tensor not in present and isinstance(tensor, nn.Parameter):
                raise InvalidInput(f"init_fn replaced the parameter '{name}'; fill it in place")
            if tensor in present and _is_unfilled(tensor):
                raise InvalidInput(
                    f"init_fn left '{name}' without values. It is called on every module, "
                    "children first, and must fill all parameters and buffers"
                )

    def _require_all_in_checkpoints(self) -> None:
        for module in self._model.modules():
            for name in torch_compat.non_persistent(module):
                buffer = torch_compat.own_buffers(module).get(name)
                if buffer is not None and buffer in self._empty:
                    raise InvalidInput(
                        f"the buffer '{self._names[buffer]}' is on the meta device, and is in no "
                        "checkpoint; pass an init_fn, or build that buffer on a real device"
                    )


class LoadGuard:
    """Refuses to run a model until a checkpoint, or the user, has filled what had no values."""

    MESSAGE = (
        "the model was built on the meta device and has no values yet; "
        "call opt.load() first, or pass weights or init_fn to shard()"
    )

    def __init__(self, model: nn.Module, empty: Iterable[torch.Tensor]) -> None:
        self._versions = [(tensor, torch_compat.version_of(tensor)) for tensor in empty]
        modules = model.modules() if self._versions else ()
        self._handles = [m.register_forward_pre_hook(self._check, prepend=True) for m in modules]

    def is_active(self) -> bool:
        if not self.unfilled():
            self.disable()
        return bool(self._handles)

    def unfilled(self) -> set[torch.Tensor]:
        return {t for t, version in self._versions if torch_compat.version_of(t) == version}

    def disable(self) -> None:
        self._versions.clear()
        while self._handles:
            self._handles.pop().remove()

    def close(self) -> None:
        """What was never filled must not pass for zeros once the guard is gone."""
        for tensor in self.unfilled():
            _return_to_meta(tensor)
        self.disable()

    def _check(self, *_: Any) -> None:
        if self.is_active():
            raise InvalidInput(self.MESSAGE)


def _mark_unfilled(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_floating_point():
            torch_compat.local_of(tensor).fill_(math.nan)


def _is_unfilled(tensor: torch.Tensor) -> bool:
    return bool(torch_compat.local_of(tensor).isnan().any())


def _return_to_meta(tensor: torch.Tensor) -> None:
    set_class(tensor, None)
    _swap(tensor, torch.empty_like(torch_compat.local_of(tensor), device="meta"))


def _swap(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    """`swap_tensors` refuses while anything refers to the tensor, as a traceback or an RNN does."""
    placed = with_local(tensor, memory)
    torch_compat.swap_tensor_impl(tensor, placed.requires_grad_(tensor.requires_grad))
    torch_compat.follow_dtensor(tensor, placed)
    # The hooks are still listed, but neither they nor later ones would fire.
    for name in torch_compat.TENSOR_HOOKS:
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)
