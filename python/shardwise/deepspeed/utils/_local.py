"""A rank's part of a tensor, as DeepSpeed's stage 3 cuts it: flat, and padded to equal sizes.

shardwise's own shards are cut elsewhere, so each call goes through the whole tensor.
"""

import torch
import torch.distributed as dist

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._job import from_all_ranks
from shardwise.deepspeed.utils import _whole


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor:
    """Returns a copy of this rank's part of a weight, in fp32. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> deepspeed.utils.safe_get_local_fp32_param(model.weight).shape
        torch.Size([8])
    """
    _whole.require_unsplit(param, "safe_get_local_fp32_param")
    return _part(_whole.safe_get_full_fp32_param(param))


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Returns a copy of this rank's part of a gradient, or `None`. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> deepspeed.utils.safe_get_local_grad(model.bias).tolist()
        [8.0, 8.0]
    """
    _whole.require_unsplit(param, "safe_get_local_grad")
    gradient = _whole.safe_get_full_grad(param)
    return None if gradient is None else _part(gradient)


def safe_get_local_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor:
    """Returns a copy of this rank's part of a state tensor. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        optim_state_key: The tensor's name in the optimizer's state, such as `"exp_avg"`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> engine.step()
        >>> deepspeed.utils.safe_get_local_optimizer_state(model.weight, "exp_avg").shape
        torch.Size([8])
    """
    _whole.require_unsplit(param, "safe_get_local_optimizer_state")
    return _part(_whole.safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets this rank's part of a weight and of its master. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        value: The new values of this rank's part.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> deepspeed.utils.safe_set_local_fp32_param(model.bias, torch.ones(2))
    """
    _whole.require_unsplit(param, "safe_set_local_fp32_param")
    _whole.safe_set_full_fp32_param(param, _joined(value, param))


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets this rank's part of a gradient. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        value: The new values of this rank's part.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> deepspeed.utils.safe_set_local_grad(model.bias, torch.ones(2))
    """
    _whole.require_unsplit(param, "safe_set_local_grad")
    _whole.safe_set_full_grad(param, _joined(value, param))


def safe_set_local_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Sets this rank's part of a state tensor. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        value: The new values of this rank's part.
        optim_state_key: The tensor's name in the optimizer's state, such as `"exp_avg"`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> engine.step()
        >>> deepspeed.utils.safe_set_local_optimizer_state(model.bias, torch.ones(2), "exp_avg")
    """
    _whole.require_unsplit(param, "safe_set_local_optimizer_state")
    whole = _joined(value, _whole.safe_get_full_optimizer_state(param, optim_state_key))
    _whole.safe_set_full_optimizer_state(param, whole, optim_state_key)


def _size(whole: torch.Tensor) -> int:
    return -(-whole.numel() // dist.get_world_size())


def _part(whole: torch.Tensor) -> torch.Tensor:
    size = _size(whole)
    values = whole.flatten()[dist.get_rank() * size :][:size]
    return torch.cat([values, values.new_zeros(size - len(values))])


def _joined(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Checks after gathering, so that all ranks raise."""
    is_tensor = isinstance(part, torch.Tensor)
    parts = from_all_ranks(part.detach().flatten().to("cpu", copy=True) if is_tensor else None)
    for rank, given in enumerate(parts):
        if given is None or len(given) != _size(like):
            raise InvalidInput(f"rank {rank}'s value must be a tensor of {_size(like)} elements")
    return torch.cat(parts)[: like.numel()]
