"""Reads and writes what is sharded, whole and in fp32. Every rank must make each call."""

from collections.abc import Callable, Iterable

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._grads.gradient import GradientPlaceholder
from shardwise._grads.values import GradientValues
from shardwise._model.tensors import plain_name
from shardwise.deepspeed._engine import ENGINES, DeepSpeedEngine
from shardwise.deepspeed._job import from_all_ranks
from shardwise.optim._compressed import Compressed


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
    engine, _ = _locate(param)
    with engine._sharded.gathered([param]):
        weight = param.detach().to(torch.float32, copy=True)
    master = _engine_array(engine, param, "master")
    if master is None:
        return weight
    # Elsewhere the master has yet to follow its weight.
    return torch.where(master.to(param.dtype) == weight, master, weight)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Gathers a gradient in fp32, between `backward` and `step`. Every rank must call it.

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
    if isinstance(engine._sharded.unwrapped, Compressed):  # Its mean gradient is in no p.grad.
        return engine._sharded.full_gradients(micro_batches=engine._divisor).get(name)
    return None if param.grad is None else param.grad.float() / engine._divisor


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor:
    """Gathers one of a parameter's state tensors. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        optim_state_key: The tensor's name in the optimizer's state, such as `"exp_avg"`.

    Returns:
        The whole tensor. If each worker of a compressed optimizer has its own, it is this one's.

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
    whole = _engine_array(engine, param, optim_state_key)
    if whole is None:  # A custom optimizer has it whole, on the tensor's owner.
        require_unsplit(param, f"{optim_state_key!r}, which is not a built-in optimizer's state,")
        owned = engine._sharded.state.get(param, {}).get(optim_state_key)
        copies = from_all_ranks(owned.cpu() if isinstance(owned, torch.Tensor) else None)
        whole = next((copy.to(engine.device) for copy in copies if copy is not None), None)
    if whole is None:
        raise InvalidInput(f"the optimizer has no state {optim_state_key!r} for '{name}'")
    return whole


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets a weight, and its fp32 master if it has one. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        value: The new values, the same on every rank.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> deepspeed.utils.safe_set_full_fp32_param(model.bias, torch.ones(2))
    """
    require_unsplit(param, "safe_set_full_fp32_param")
    engine, name = _locate(param)
    values, runtime = _fitted(value, param, name), engine._sharded._runtime
    runtime.before_reading()
    with engine._sharded.gathered([param]), torch.no_grad():
        param.copy_(values)
    if param.dtype != torch.float32:
        core.adopt_masters(runtime.engine, {runtime.tensors.index_of(param): to_core(values)})


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replaces what `safe_get_full_grad` returns. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        value: The new values, the same on every rank.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> deepspeed.utils.safe_set_full_grad(model.bias, torch.ones(2))
    """
    require_unsplit(param, "safe_set_full_grad")
    engine, name = _locate(param)
    _require_uncompressed(engine, "gradients")
    if (gradient := param.grad) is None:
        raise InvalidInput(f"'{name}' has no gradient to set; call this between backward and step")
    values = _fitted(value, param, name) * engine._divisor
    if isinstance(gradient, GradientPlaceholder) and gradient.memory is None:
        assert isinstance(gradient.owner, GradientValues)
        gradient.owner.replace(gradient, values)
    else:
        gradient.copy_(values)


def safe_update_full_grad_vectorized(
    param_list: Iterable[torch.Tensor],
    update_func: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """Replaces gradients by a function of them. Every rank must call it.

    Args:
        param_list: Parameters. Those without a gradient are passed over.
        update_func: From a whole gradient and its parameter to the new gradient.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> deepspeed.utils.safe_update_full_grad_vectorized([model.bias], lambda g, p: g / 2)
    """
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Sets one of a parameter's state tensors. Every rank must call it.

    Args:
        param: A parameter of a model that was given to `initialize`.
        value: The new values, the same on every rank.
        optim_state_key: The tensor's name in the optimizer's state, such as `"exp_avg"`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
        >>> engine.step()
        >>> deepspeed.utils.safe_set_full_optimizer_state(model.bias, torch.ones(2), "exp_avg")
    """
    require_unsplit(param, "safe_set_full_optimizer_state")
    engine, name = _locate(param)
    _require_uncompressed(engine, "state")
    values = _fitted(value, safe_get_full_optimizer_state(param, optim_state_key), name)
    # A custom optimizer has it only on the tensor's owner.
    if (state := engine._sharded.state.get(param, {}).get(optim_state_key)) is not None:
        state.copy_(values)
    engine._sharded._watch.send_changes()


def _locate(parameter: torch.Tensor) -> tuple[DeepSpeedEngine, str]:
    engines = [e for e in ENGINES if parameter in e._names and e._sharded._abandon.alive]
    engine = max(engines, key=lambda engine: engine.optimizer is not None, default=None)
    if engine is None:
        raise InvalidInput("this is not a parameter of a model that was given to initialize()")
    return engine, plain_name(engine._names[parameter])


def require_unsplit(parameter: torch.Tensor, what: str) -> None:
    if _locate(parameter)[0]._groups.splits_model:
        raise InvalidInput(
            f"{what} cannot be used in a pipeline or with tensor parallelism; use "
            "zero.GatheredParameters for weights, and engine.optimizer for the rest"
        )


def _engine_array(engine: DeepSpeedEngine, param: torch.Tensor, array: str) -> torch.Tensor | None:
    runtime = engine._sharded._runtime
    engine._sharded._watch.send_changes()
    index = runtime.tensors.index_of(param)
    if array not in core.state_outline(runtime.engine)[index].arrays:
        return None
    whole: torch.Tensor = runtime.engine.state_reader.gather(index, array)
    return runtime.tensors.entry_of(param).shown(whole).to(engine.device)


def _fitted(value: torch.Tensor, like: torch.Tensor, name: str) -> torch.Tensor:
    """A copy in fp32. As in DeepSpeed, it may be given flat."""
    if not isinstance(value, torch.Tensor) or value.shape not in (like.shape, (like.numel(),)):
        given = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
        raise InvalidInput(f"'{name}' takes a tensor of shape {list(like.shape)}, not {given}")
    values = torch.empty(like.shape, dtype=torch.float32, device=like.device)
    return values.copy_(value.detach().reshape(like.shape))


def _require_uncompressed(engine: DeepSpeedEngine, what: str) -> None:
    if isinstance(engine._sharded.unwrapped, Compressed):
        raise InvalidInput(f"a 1-bit optimizer's {what} cannot be set: each worker has its own")
