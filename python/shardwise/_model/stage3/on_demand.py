"""Runs an operator on released weights, as a forward of its own in which their units are whole."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from shardwise._base import torch_compat
from shardwise._base.signals import uninterrupted
from shardwise._model.interception import is_over_several, one_by_one
from shardwise._model.stage3 import storage
from shardwise._model.stage3.graph import tensors_in
from shardwise._model.stage3.shard_edits import try_on_shards

if TYPE_CHECKING:
    from shardwise._model.stage3.passes import Passes
    from shardwise._model.stage3.weight import Weight

Operands = list[tuple[torch.Tensor, "Weight"]]

# What these return leads to the memory, and nothing shows when it is no longer in use.
_POINTERS = frozenset(["__cuda_array_interface__", "data_ptr", "storage", "untyped_storage"])


@uninterrupted
def run(
    name: str, func: Callable[..., Any], args: Any, kwargs: Any, find: Callable[[Any], Operands]
) -> Any:
    """`find` returns the released tensors among some arguments, each with its weight."""
    if name.startswith(torch_compat.FOREACH) and is_over_several(args, kwargs):
        # A list of all parameters would otherwise make the model whole.
        return one_by_one(name, partial(run, name, func, find=find), args, kwargs)
    operands = find((args, kwargs))
    for _, weight in operands:
        weight.require_passes().before_use(weight.name)
    if try_on_shards(name, func, args, kwargs, {id(tensor): w for tensor, w in operands}):
        return args[0]

    missing = list(dict.fromkeys(weight for _, weight in operands if not weight.is_readable))
    units: dict[Passes, list[int]] = {}
    for weight in missing:
        units.setdefault(weight.require_passes(), []).append(weight.unit)
    outputs: list[torch.Tensor] = []
    with ExitStack() as stack:
        for passes, needed in units.items():
            stack.enter_context(passes.using(sorted(set(needed)), outputs))
        owners = [weight.count_owners() for weight in missing]
        with ExitStack() as aliases:
            for tensor, weight in operands:
                if tensor is not weight.parameter:
                    aliases.enter_context(weight.exposing(tensor))
            result = func(*args, **kwargs)
        given = {id(tensor) for tensor, _ in operands}
        outputs += (tensor for tensor in tensors_in(result) if id(tensor) not in given)
        # A collective may go on writing after it has returned.
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        for weight, before in zip(missing, owners, strict=True):
            _note_views(weight, before, outputs, is_collective or name in _POINTERS)
    return result


def _note_views(weight: "Weight", owners: int, outputs: list[torch.Tensor], pointer: bool) -> None:
    with torch_compat.no_subclass_hooks():
        views = [output for output in outputs if storage.id_of(output) == weight.storage_id]
    # A NumPy array is no tensor, but it counts as an owner.
    if views or pointer or (weight.count_owners() > owners and not outputs):
        in_pass = weight.require_passes().is_in_pass
        weight.note_views(views, owners, has_pointer=pointer, in_pass=in_pass)
