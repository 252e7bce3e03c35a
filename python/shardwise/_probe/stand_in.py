"""A copy of an optimizer that works on small tensors, and shares nothing with the original."""

import copy
import math
from collections import OrderedDict
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.native import HALF
from shardwise._base.optimizer_introspection import (
    optimizers_in,
    parameters_of,
    per_parameter_tables,
    reachable,
)

_LARGEST_COPY = 1 << 20
# Optimizers commonly factor or project from a side of 128 on, and quantize from 4096 elements.
_LARGE_ELEMENTS = 1 << 17
_LARGE_SIDE = 512


class CannotCopy(Exception):
    """The message completes 'the optimizer ...'."""


def _small_shape(shape: torch.Size) -> tuple[int, ...]:
    """With as many dimensions, which keep their order by size."""
    return tuple(n if n <= 8 else min(n, 2 * math.ceil(math.log2(n)) + 2) for n in shape)


def _large_shape(shape: torch.Size) -> tuple[int, ...]:
    """The shape itself, or with its longest sides halved until a step on it is quick."""
    sides = list(shape)
    while math.prod(sides) > _LARGE_ELEMENTS or max(sides, default=0) > _LARGE_SIDE:
        sides[sides.index(max(sides))] //= 2
    return tuple(sides)


def make_stand_in(
    optimizer: torch.optim.Optimizer,
    keep_state: bool,
    large: Iterable[int] = (),
    on_meta: bool = False,
) -> torch.optim.Optimizer:
    """With `keep_state`, state that is shaped like a parameter is cut down with it.

    The parameters at the positions in `large` are cut down less, or not at all. With `on_meta`,
    nothing is cut down, and only scalars keep their values.
    """
    copies: dict[int, Any] = {}
    parameters, tables = parameters_of(optimizer), per_parameter_tables(optimizer)
    if not keep_state:
        for table in tables:
            copies[id(table)] = copy.copy(table)
            copies[id(table)].clear()
    shapes = {p.shape for p in parameters}
    spared = [(p, [table.get(p) for table in tables]) for p in (parameters[i] for i in large)]
    large_ids = {id(item) for item in reachable(spared) if isinstance(item, torch.Tensor)}
    inner = optimizers_in(optimizer)
    # Optimizer's own way of being copied drops every attribute that a subclass adds.
    copies.update({id(item): object.__new__(type(item)) for item in inner})
    attributes = [_own_attributes(item) for item in inner]

    for item in reachable(attributes, skip=copies):
        if isinstance(item, torch.Tensor) and on_meta:
            has_shape = isinstance(item, torch.nn.Parameter) or item.numel() > 1
            values = torch.empty(item.shape, dtype=item.dtype, device="meta")
            copies[id(item)] = _in_place_of(
                item, values if has_shape else torch_compat.local_of(item).detach().cpu()
            )
        elif isinstance(item, torch.Tensor):
            cut = _large_shape if id(item) in large_ids else _small_shape
            follows = isinstance(item, torch.nn.Parameter) or item.shape in shapes
            copies[id(item)] = _corner(item, cut(item.shape) if follows else item.shape)
        elif isinstance(item, FunctionType) and _captures_live_state(item):
            raise CannotCopy(f"holds a function, {item.__qualname__}, that is tied to its tensors")
    for item, own in zip(inner, attributes, strict=True):
        vars(copies[id(item)]).update(copy.deepcopy(own, copies))
    stand_in: torch.optim.Optimizer = copies[id(optimizer)]
    return stand_in


def _own_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Without hooks and a scheduler's patch of `step`, which belong to the original alone."""
    own = dict(vars(optimizer))
    if torch_compat.is_schedulers_patch(own.get("step")):
        del own["step"]
    for name in own:
        if torch_compat.is_hook_table(name):
            own[name] = OrderedDict()
    return own


def _corner(tensor: torch.Tensor, shape: Iterable[int]) -> torch.Tensor:
    if torch_compat.is_dtensor(tensor):  # Cutting it would take the other ranks.
        values = torch_compat.local_of(tensor).new_zeros(()).expand(tuple(shape))
    else:
        values = tensor.detach()[tuple(slice(n) for n in shape)]
    if values.numel() > _LARGEST_COPY:
        raise CannotCopy(f"holds a large tensor of shape {list(tensor.shape)}")
    if values.is_meta:
        values = torch.zeros_like(values, device="cpu")
    return _in_place_of(tensor, values)


def _in_place_of(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    values = values.clone(memory_format=torch.contiguous_format)
    if values.dtype in HALF:
        values = values.float()
    small = torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values
    # Some optimizers are told what to do by attributes of the parameters.
    vars(small).update(vars(tensor))
    return small.requires_grad_(tensor.requires_grad)


def _captures_live_state(function: FunctionType) -> bool:
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    live = torch.Tensor | torch.optim.Optimizer
    return any(isinstance(item, live) for item in reachable(captured))
