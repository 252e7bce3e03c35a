"""Which parameters a sharded optimizer has hooked. A second one would never see a gradient."""

import gc
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor, wrapper_of

# By id: an entry keeps its tensor alive, so the id cannot be reused while it is listed.
_registered: WeakValueDictionary[int, ModelTensor] = WeakValueDictionary()
_scaled: WeakSet[ModelTensor] = WeakSet()
# These are the sharded optimizers of this process. Those with other ranks have a channel to them.
open_optimizers: WeakKeyDictionary[Any, core.ControlChannel | None] = WeakKeyDictionary()


def require_unregistered(entries: Iterable[ModelTensor]) -> None:
    if taken := _registered_among(entry.tensor for entry in entries):
        raise InvalidInput(
            f"parameter '{taken[0].name}' already belongs to a sharded optimizer; "
            "call close() on that one first"
        )


def check_sharing(
    model: Iterable[ModelTensor], channel: core.ControlChannel | None, *, scaled: bool
) -> None:
    """One backward pass may feed several optimizers. Only those of one channel serve each other."""
    others = _registered_among(entry.tensor for entry in model)
    for other in others:
        if scaled or other in _scaled:
            raise InvalidInput(
                f"another sharded optimizer trains '{other.name}' of this model, and two cannot "
                "share a loss scale; pass both optimizers to one shard(), in a list"
            )
    if channel is not None and _has_other_channel(channel):
        gc.collect()
    if channel is not None and _has_other_channel(channel):
        does = f"trains '{others[0].name}' of this model" if others else "is open in this process"
        warnings.warn(
            f"another sharded optimizer {does}, on other ranks or in a pipeline. All ranks must "
            "then run equally many backward passes, through the same parameters, or they wait for "
            "each other until the timeout. If yours may differ, pass both optimizers to one "
            "shard(), in a list",
            RuntimeWarning,
            stacklevel=4,
        )


def _has_other_channel(channel: core.ControlChannel) -> bool:
    return any(other not in (None, channel) for other in open_optimizers.values())


def _registered_among(tensors: Iterable[torch.Tensor]) -> list[ModelTensor]:
    keys = [id(tensor) for tensor in tensors if id(tensor) in _registered]
    if keys:
        gc.collect()  # Their optimizer may be unreachable, but part of a cycle with a scheduler.
    return [_registered[key] for key in keys if key in _registered]


def register(entry: ModelTensor, scaled: bool) -> None:
    _watch_for_wrappers()
    _registered[id(entry.tensor)] = entry
    if scaled:
        _scaled.add(entry)


@cache
def _watch_for_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_wrapper)


def _refuse_wrapper(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """Runs when a module becomes another's child, which is before DDP has touched a weight."""
    wrapper = wrapper_of(parent)
    if wrapper != "DistributedDataParallel" or child is None:
        return
    ignored = getattr(parent, "parameters_to_ignore", ())
    if taken := _registered_among(p for name, p in child.named_parameters() if name not in ignored):
        raise InvalidInput(
            f"{wrapper} cannot wrap a model that is already sharded: '{taken[0].name}' belongs to "
            "a sharded optimizer. shard() takes the place of DDP, so use the plain model"
        )


def unregister(entry: ModelTensor) -> None:
    _registered.pop(id(entry.tensor), None)


def mark_dropped(optimizer: torch.optim.Optimizer) -> None:
    """For one whose sharded form was dropped, along with the state."""
    optimizer.register_step_pre_hook(_refuse_step)


def require_not_dropped(optimizer: torch.optim.Optimizer) -> None:
    if _refuse_step in torch_compat.hooks_of(optimizer, "step_pre").values():
        raise InvalidInput(
            "this optimizer was sharded before, and what shard() returned was dropped with its "
            "state; build a new optimizer, and keep the result of shard()"
        )


def _refuse_step(*_: object) -> NoReturn:
    raise InvalidInput("this optimizer was sharded; keep and step what shard() returned")
