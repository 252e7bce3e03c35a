"""While a custom optimizer runs, a DTensor stands for a plain tensor of the whole shape."""

import torch

from shardwise._base import torch_compat


class Whole(torch.Tensor):
    """An object can only take on a class that has the same slots."""

    __slots__ = torch_compat.DTENSOR_SLOTS
    __torch_function__ = torch_compat.NO_TORCH_FUNCTION


def make_whole(parameter: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, type]:
    """Turns a DTensor into a plain tensor in place, since an optimizer knows it by its identity.
    The result is for `undo_whole`."""
    parked, kind = values.detach().requires_grad_(parameter.requires_grad), type(parameter)
    torch_compat.swap_tensor_impl(parameter, parked)
    parameter.__class__ = Whole
    return parked, kind


def undo_whole(parameter: torch.Tensor, parked: torch.Tensor, kind: type) -> torch.Tensor:
    """Returns the values that it had as a plain tensor."""
    parameter.__class__ = kind
    torch_compat.swap_tensor_impl(parameter, parked)
    return parked.detach()
