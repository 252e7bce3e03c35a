"""Whole fp32 copies of what is sharded, for debugging. Every rank must make each call."""

import torch

from shardwise._base.errors import InvalidInput
from shardwise._model.tensors import plain_name
from shardwise.deepspeed._engine import ENGINES, DeepSpeedEngine
from shardwise.deepspeed._job import from_all_ranks
from shardwise.deepspeed._namespace import refuse_others

__all__ = ["safe_get_full_fp32_param", "safe_get_full_grad", "safe_get_full_optimizer_state"]
__getattr__ = refuse_others(__name__)


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    """Gathers a weight in fp32. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.

    Returns:
        A copy of the whole weight. For a 16-bit weight that is its fp32 master.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> deepspeed.utils.safe_get_full_fp32_param(model.weight).shape
        torch.Size([2, 4])
    """
    engine, name = _locate(param)
    with engine._sharded.gathered([param]):
        weight = param.detach().to(torch.float32, copy=True)
    master = None if param.dtype == torch.float32 else _whole_array(engine, name, param, "master")
    if master is None:
        return weight
    # Elsewhere the master has yet to follow its weight.
    return torch.where(master.to(param.dtype) == weight, master, weight)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Gathers a gradient in fp32, between `backward` and `step`. Every rank must call it.

    The first call after a backward pass gathers all gradients, and keeps them until the next pass.

    Args:
        param: A parameter of a model that was given to `initialize`.

    Returns:
        The whole gradient so far, unscaled and not yet clipped, or `None` if there is none.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> deepspeed.utils.safe_get_full_grad(model.bias).tolist()
        [8.0, 8.0]
    """
    engine, name = _locate(param)
    if engine._full_gradients is None:
        engine._full_gradients = engine._sharded.full_gradients(micro_batches=engine._divisor)
    return engine._full_gradients.get(name)


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor:
    """Gathers one of a parameter's state tensors. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        optim_state_key: The tensor's name in the optimizer's state, such as `"exp_avg"`.

    Returns:
        The whole tensor. If each worker of a compressed optimizer has its own, it is the first's.

    Raises:
        InvalidInput: The optimizer has no such state for this parameter.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> engine.step()
        >>> deepspeed.utils.safe_get_full_optimizer_state(model.weight, "exp_avg").shape
        torch.Size([2, 4])
    """
    engine, name = _locate(param)
    whole = _whole_array(engine, name, param, optim_state_key)
    if whole is None:  # A custom optimizer has it whole, on the tensor's owner.
        owned = engine._sharded.state.get(param, {}).get(optim_state_key)
        copies = from_all_ranks(owned.cpu() if isinstance(owned, torch.Tensor) else None)
        whole = next((copy.to(engine.device) for copy in copies if copy is not None), None)
    if whole is None:
        raise InvalidInput(f"the optimizer has no state {optim_state_key!r} for '{name}'")
    return whole


def _locate(parameter: torch.Tensor) -> tuple[DeepSpeedEngine, str]:
    engine = next((engine for engine in ENGINES if parameter in engine._names), None)
    if engine is None:
        raise InvalidInput("this is not a parameter of a model that was given to initialize()")
    return engine, plain_name(engine._names[parameter])


def _whole_array(
    engine: DeepSpeedEngine, name: str, like: torch.Tensor, array: str
) -> torch.Tensor | None:
    tensors = engine._sharded.state_dict()["shardwise"]["tensors"]
    runs = tensors.get(name, {}).get("arrays", {}).get(array)
    # A copy, since a view would be pickled with all of its bucket.
    mine = None if runs is None else {at: run.to("cpu", copy=True) for at, run in runs.items()}
    shares = [share for share in from_all_ranks(mine) if share is not None]
    if not shares:
        return None
    whole = torch.zeros(like.numel(), dtype=torch.float32)
    for share in reversed(shares):
        for begin, run in share.items():
            whole[begin : begin + run.numel()] = run
    return whole.view(like.shape).to(engine.device)
