"""Parameter groups, for a model whose every parameter is data-parallel."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._namespace import refuse_others

__all__ = ["is_moe_param", "split_params_into_different_moe_groups_for_optimizer"]
__getattr__ = refuse_others(__name__)


def is_moe_param(param: torch.Tensor) -> bool:
    """Returns whether a parameter is marked as one that the ranks must not average.

    Args:
        param: Any parameter.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.moe.utils import is_moe_param
        >>> is_moe_param(torch.nn.Linear(4, 2).weight)
        False
    """
    return not getattr(param, "allreduce", True)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Sequence[dict[str, Any]], max_group_size: float = 178956971
) -> list[dict[str, Any]]:
    """Returns the groups as a list, since no parameter needs a group of its own.

    Args:
        param_groups: A parameter group, or several.
        max_group_size: Has no effect, since it limits only groups of experts.

    Raises:
        InvalidInput: A parameter is marked for expert parallelism.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.moe import utils
        >>> group = {"params": torch.nn.Linear(4, 2).parameters(), "name": "all"}
        >>> len(utils.split_params_into_different_moe_groups_for_optimizer(group))
        1
    """
    given = [param_groups] if isinstance(param_groups, dict) else list(param_groups)
    if not all(isinstance(group, dict) and "params" in group for group in given):
        raise InvalidInput("param_groups must be a dict with 'params', or a list of such dicts")
    groups = [group | {"params": list(group["params"])} for group in given]
    if any(is_moe_param(parameter) for group in groups for parameter in group["params"]):
        raise InvalidInput(
            "a parameter has allreduce=False, but this layer has no expert parallelism; let stage "
            "3 shard the experts, or make them DTensors and use shardwise.shard"
        )
    return groups
