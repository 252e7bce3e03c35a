"""What an optimizer holds, wherever it keeps it. Wrappers nest, and few keep all in `state`."""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from shardwise._base import torch_compat

# Shared by the whole process, so what they lead to is not the optimizer's.
OPAQUE = type | ModuleType | FunctionType | Logger


def reachable(root: object, skip: Container[int] = ()) -> Iterator[Any]:
    """`root`, and all that its containers and attributes lead to, once each. `skip` holds ids."""
    seen = {id(root): root}
    waiting = deque([root])
    while waiting:
        item = waiting.popleft()
        yield item
        for child in _children(item):
            if id(child) not in seen and id(child) not in skip:
                seen[id(child)] = child
                waiting.append(child)


def _children(item: object) -> list[Any]:
    if isinstance(item, torch.Tensor | OPAQUE):
        return []
    if isinstance(item, MethodType):
        return [item.__self__]
    children = list(getattr(item, "__dict__", {}).values())
    if isinstance(item, Mapping):
        children += [*item.keys(), *item.values()]
    elif isinstance(item, list | tuple | set | frozenset | deque):
        children += item
    return children


def optimizers_in(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """Returns the optimizer and those that it wraps."""
    return [item for item in reachable(optimizer) if isinstance(item, torch.optim.Optimizer)]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_tensors(
    optimizer: torch.optim.Optimizer, skip: Container[int] = ()
) -> list[torch.Tensor]:
    """The tensors that it holds, but for those of a model. A wrapper gives those inside it."""
    items = list(reachable(optimizer, skip))
    foreign = {id(parameter) for parameter in parameters_of(optimizer)}
    for item in items:
        if isinstance(item, torch.nn.Module):
            foreign.update(map(id, (*item.parameters(False), *item.buffers(False))))
    own = (item for item in items if isinstance(item, torch.Tensor) and id(item) not in foreign)
    return list({id(plain): plain for tensor in own for plain in plain_tensors(tensor)}.values())


def plain_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensor, or those that a wrapper has its data in."""
    if not torch_compat.is_wrapper(tensor):
        return [tensor]
    names, _ = torch_compat.flatten_wrapper(tensor)
    inner = (getattr(tensor, name) for name in names)
    return [plain for i in inner if isinstance(i, torch.Tensor) for plain in plain_tensors(i)]


def storage_of(tensor: torch.Tensor) -> int | None:
    """The same for tensors that share memory, even while a sharded weight has none."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.numel() == 0:
        return None
    if torch_compat.is_wrapper(tensor):
        return None
    with torch_compat.no_subclass_hooks():
        storage = tensor.untyped_storage()
    has_memory = storage.nbytes() and not tensor.is_meta
    return storage.data_ptr() if has_memory else torch_compat.storage_id(storage)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    weights = {None, *map(storage_of, parameters_of(optimizer))}
    own = {storage_of(tensor): tensor for tensor in state_tensors(optimizer)}
    return sum(t.untyped_storage().nbytes() for key, t in own.items() if key not in weights)


def per_parameter_tables(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    """The `state` of the optimizer and of those inside it, once each."""
    states = (getattr(item, "state", None) for item in optimizers_in(optimizer))
    return list({id(state): state for state in states if isinstance(state, dict)}.values())


def drop_state(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> None:
    """Frees what it keeps for `parameters`, for which it will never get a gradient."""
    for table in per_parameter_tables(optimizer):
        for parameter in parameters:
            table.pop(parameter, None)
