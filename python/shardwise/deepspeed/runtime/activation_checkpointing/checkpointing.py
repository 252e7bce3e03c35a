"""Activation checkpointing, on `torch.utils.checkpoint`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._config import Config
from shardwise.deepspeed._config.source import Source
from shardwise.deepspeed._namespace import refuse_others

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]
__getattr__ = refuse_others(__name__)

_settings: dict[str, bool] = {}


def configure(
    mpu_: Any,
    deepspeed_config: Source | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Sets where `checkpoint` keeps its inputs, in this process.

    Args:
        mpu_: Has no effect, since each tensor-parallel rank keeps its inputs whole.
        deepspeed_config: A config, for its `activation_checkpointing.cpu_checkpointing`.
        partition_activations: Has no effect, for that reason. With an `mpu_` it is refused.
        contiguous_checkpointing: Has no effect, since it is for partitioned activations.
        num_checkpoints: Has no effect, for the same reason.
        checkpoint_in_cpu: Whether the inputs wait for the backward pass in host memory. It
            overrides the config.
        synchronize: Has no effect.
        profile: Has no effect. Use `torch.profiler`.

    Examples:
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.checkpointing.configure(None, checkpoint_in_cpu=False)
    """
    if mpu_ is not None and partition_activations:
        raise InvalidInput(
            "partition_activations is not supported: each tensor-parallel rank keeps its inputs "
            "whole. Turn it off, and for less memory on the GPU pass checkpoint_in_cpu"
        )
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        checkpoint_in_cpu = Config(deepspeed_config)["activation_checkpointing.cpu_checkpointing"]
    _settings["in_cpu"] = bool(checkpoint_in_cpu)


def is_configured() -> bool:
    """Returns whether `configure` was called. `checkpoint` works without it.

    Examples:
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.checkpointing.configure(None)
        >>> deepspeed.checkpointing.is_configured()
        True
    """
    return bool(_settings)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function without keeping its activations, and again in the backward pass.

    Args:
        function: A module, or any function of tensors.
        *args: Its arguments.
        **kwargs: Its keywords.

    Returns:
        Its result. As in DeepSpeed, a list becomes a tuple, and a lone item comes by itself.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.checkpointing.checkpoint(torch.nn.Linear(4, 2), torch.ones(4)).shape
        torch.Size([2])
    """
    # As arguments, the keywords' tensors go to the host too, and none is taken for one of torch's.
    run = partial(_call, function, len(args), list(kwargs))
    with torch.autograd.graph.save_on_cpu() if _settings.get("in_cpu") else nullcontext():
        result = torch.utils.checkpoint.checkpoint(
            run, *args, *kwargs.values(), use_reentrant=False
        )
    if not isinstance(result, list | tuple):
        return result
    return result[0] if len(result) == 1 else tuple(result)


non_reentrant_checkpoint = checkpoint


def _call(function: Callable[..., Any], positional: int, names: list[str], *values: Any) -> Any:
    return function(*values[:positional], **dict(zip(names, values[positional:], strict=True)))


def reset() -> None:
    """Does nothing, since `checkpoint` has no buffers to free.

    Examples:
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.checkpointing.reset()
    """
