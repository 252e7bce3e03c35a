"""Runs an elementwise edit, such as the update of a running average, on each rank's shards."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from shardwise._base import torch_compat
from shardwise._base.native import core
from shardwise._model.stage3.storage import digest_of

if TYPE_CHECKING:
    from shardwise._model.stage3.weight import Weight

_ELEMENTWISE = frozenset(
    [
        "add_",
        "addcdiv_",
        "addcmul_",
        "clamp_",
        "clamp_max_",
        "clamp_min_",
        "copy_",
        "div_",
        "fill_",
        "lerp_",
        "mul_",
        "sub_",
        "zero_",
    ]
)


def try_on_shards(
    name: str, func: Callable[..., Any], args: Any, kwargs: Any, weights: dict[int, "Weight"]
) -> bool:
    """Returns whether it has made the call. `weights` has the released operands, by their ids."""
    if name.removeprefix(torch_compat.FOREACH) not in _ELEMENTWISE or not args:
        return False
    operands = torch_compat.tree_leaves((args, kwargs))
    target = operands[0]
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    if not _can_run_on_pieces(target, tensors, weights):
        return False
    if (pieces := _equal_pieces(weights)) is None:
        return False
    others = [tensor for tensor in tensors if id(tensor) not in weights]

    # With the same operands on every rank, the result is what rank 0 would get by itself.
    def describe(operand: Any) -> Any:
        if id(operand) in weights:
            return weights[id(operand)].name
        return digest_of(operand) if isinstance(operand, torch.Tensor) else operand

    unsharder = weights[id(target)].require_passes().unsharder
    if not unsharder.agree_on_shard_edit(repr([name, *kwargs, *map(describe, operands)])):
        return False

    unsharders = {key: weight.require_passes().unsharder for key, weight in weights.items()}
    for piece in pieces:
        # A part may be a buffer on its way to disk, so only one of each operand is held at a time.
        parts = {
            key: unsharders[key].open_piece(weight.index, piece, writes=key == id(target))
            for key, weight in weights.items()
        }
        end = piece.begin + piece.size
        parts |= {id(t): t.reshape(-1)[piece.begin : end] if t.dim() else t for t in others}
        _call_with(parts, func, args, kwargs)
    unsharder.end_shard_edit(list(unsharders.values()))
    torch.autograd.graph.increment_version(target)
    return True


def _can_run_on_pieces(
    target: Any, tensors: list[torch.Tensor], weights: dict[int, "Weight"]
) -> bool:
    if id(target) not in weights or weights[id(target)].has_casts():
        return False
    if any(weight.is_split for weight in weights.values()):  # Ranks differ in the other operands.
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False

    def fits(tensor: torch.Tensor) -> bool:
        if (weight := weights.get(id(tensor))) is not None:
            # An alias may have been transposed or reshaped in place.
            return tensor.is_contiguous() and tensor.shape == weight.values.shape == target.shape
        has_values = torch_compat.has_storage(tensor) and not tensor.is_meta
        return has_values and (tensor.dim() == 0 or tensor.shape == target.shape)

    return all(map(fits, tensors))


def _call_with(parts: dict[int, Any], func: Callable[..., Any], args: Any, kwargs: Any) -> None:
    args, kwargs = torch_compat.tree_map_only(torch.Tensor, lambda t: parts[id(t)], (args, kwargs))
    func(*args, **kwargs)


def _equal_pieces(weights: dict[int, "Weight"]) -> list[core.Range] | None:
    """Returns the elements that this rank holds of each, if those are the same."""
    cuts = {}
    for weight in weights.values():
        if (found := weight.require_passes().unsharder.idle_pieces(weight.index)) is None:
            return None
        cuts[tuple((piece.begin, piece.size) for piece in found)] = found
    return cuts.popitem()[1] if len(cuts) == 1 else None
