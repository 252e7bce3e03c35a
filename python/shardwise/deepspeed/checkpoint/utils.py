"""Prepares a `state_dict()` for a file."""

from typing import Any

import torch

from shardwise._base.torch_compat import tree_map_only
from shardwise.deepspeed._namespace import refuse_others

__all__ = ["clone_tensors_for_torch_save"]
__getattr__ = refuse_others(__name__)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies each tensor, so that a file gets none of the larger storage that it may be a view of.

    Args:
        item: A tensor, or lists, tuples and dicts with tensors in them.
        device: Where the copies go.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.checkpoint.utils import clone_tensors_for_torch_save
        >>> state = clone_tensors_for_torch_save({"head": torch.ones(100)[:2]})
        >>> state["head"].untyped_storage().nbytes()
        8
    """
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)
