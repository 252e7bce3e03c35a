"""The `ds_` attributes, by which trainers recognise a parameter of stage 3."""

from collections.abc import Iterable
from enum import Enum
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from shardwise.deepspeed._namespace import refuse_others

__all__ = ["ZeroParamStatus"]
__getattr__ = refuse_others(__name__, GatheredParameters="zero", Init="zero")

# These are the contexts of `zero.Init` that this rank is in.
OPEN_INITS: list[object] = []

# Transformers swaps this, so that `zero.Init` spares `torch.arange`. Ours wraps no constructor.
zero_wrapper_for_fp_tensor_constructor = None

_ids = count()


class ZeroParamStatus(Enum):
    """A parameter's `ds_status` is always `NOT_AVAILABLE`, since gathering it again does no harm.

    Examples:
        >>> from shardwise.deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
        >>> ZeroParamStatus.NOT_AVAILABLE.value
        2
    """

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def mark_as_sharded(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        vars(parameter).setdefault("ds_id", next(_ids))
        vars(parameter).update(
            ds_numel=parameter.numel(),
            ds_shape=parameter.shape,
            ds_status=ZeroParamStatus.NOT_AVAILABLE,
            ds_active_sub_modules=set(),
            partition_numel=partial(int, -(-parameter.numel() // dist.get_world_size())),
            __getstate__=partial(_without_marks, vars(parameter)),
        )


def _without_marks(attributes: dict[str, Any]) -> dict[str, Any]:
    """`torch.load` would refuse a file that has them."""
    marks = ("ds_", "partition_numel", "__getstate__")
    return {name: value for name, value in attributes.items() if not name.startswith(marks)}
