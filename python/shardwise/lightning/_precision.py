"""What Lightning's `precision` setting means for a model that is about to be sharded."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput


def param_dtype_of(plugin: Precision, keywords: Mapping[str, Any]) -> torch.dtype | None:
    """Raises if the plugin cannot be honoured. Autocast and its GradScaler stay Lightning's."""
    if isinstance(plugin, HalfPrecision):
        return torch.bfloat16 if plugin.precision == "bf16-true" else torch.float16
    if type(plugin) is not Precision and not isinstance(plugin, MixedPrecision):
        raise InvalidInput(
            f"ShardedStrategy cannot follow {type(plugin).__name__}; precision must be "
            "'32-true', 'bf16-mixed', '16-mixed', 'bf16-true' or '16-true'"
        )
    if getattr(plugin, "scaler", None) is not None and keywords.get("loss_scale") is not None:
        raise InvalidInput("precision='16-mixed' has a GradScaler already; leave loss_scale out")
    return None


def place(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """As `model.to`, but `shard` casts the weights, and gives memory to those that have none."""
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    _update_properties(model, device=device, dtype=dtype)
    if dtype is None:
        return
    # `shard` leaves a batch norm's weights in the dtype of its statistics.
    for module in (m for m in model.modules() if not torch_compat.is_batch_norm(m)):
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(module, name, buffer.to(dtype))
