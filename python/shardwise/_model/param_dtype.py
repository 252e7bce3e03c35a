"""`param_dtype`: the model computes in another dtype than that of the weights that it came with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import FLOATING


class Cast:
    """Converts a model's parameters in place, since the optimizer holds them."""

    def __init__(self, model: nn.Module, callables: Sequence[nn.Module], dtype: Any) -> None:
        """`callables` are the modules that the user gave, whose inputs are to be cast."""
        if dtype is not None and dtype not in FLOATING:
            raise InvalidInput(
                "param_dtype must be torch.bfloat16, torch.float16, torch.float32 or None, "
                f"but is {dtype!r}"
            )
        self.dtype: torch.dtype | None = dtype
        self._callables = callables
        # Batch norm needs its weights in the dtype of its statistics, and takes any input.
        norms = [m for m in model.modules() if torch_compat.is_batch_norm(m) and list(m.buffers())]
        kept = {parameter for norm in norms for parameter in norm.parameters()}
        self.dtypes_before: dict[torch.Tensor, torch.dtype] = {
            parameter: parameter.dtype
            for parameter in (model.parameters() if dtype else ())
            if parameter.dtype in FLOATING and parameter.dtype != dtype and parameter not in kept
        }
        self.originals: dict[torch.Tensor, torch.Tensor] = {}
        """The values from before `apply`, until someone takes them."""

    def apply(self, parameters: Sequence[torch.Tensor]) -> None:
        assert self.dtype is not None or not parameters
        for parameter in parameters:
            self.originals[parameter] = parameter.data
            set_values(parameter, parameter.data.to(self.dtype))

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for parameter, original in self.originals.items():
                set_values(parameter, original)
            raise

    def hook_inputs(self) -> list[RemovableHandle]:
        if self.dtype is None:
            return []
        hook = partial(_cast_inputs, self.dtype)
        return [
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            for module in self._callables
        ]


def set_values(parameter: torch.Tensor, values: torch.Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    parameter.data = values
    torch_compat.follow_dtensor(parameter, values)
    if gradient is not None:
        parameter.grad = gradient.to(values.dtype)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    # A copy of the model has this hook too, and may have been converted since.
    if not any(parameter.dtype == dtype for parameter in module.parameters()):
        return None
    return _cast(args, dtype), _cast(kwargs, dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """What has nothing to cast stays the same object, since a model may write to a cache in it."""
    leaves = torch_compat.tree_leaves(value)
    if not any(_needs_cast(leaf, dtype) for leaf in leaves):
        return value
    if type(value) in (tuple, list):
        return type(value)(_cast(item, dtype) for item in value)
    if type(value) is dict:
        return {key: _cast(item, dtype) for key, item in value.items()}
    return torch_compat.tree_map_only(
        torch.Tensor, lambda leaf: leaf.to(dtype) if _needs_cast(leaf, dtype) else leaf, value
    )


def _needs_cast(leaf: Any, dtype: torch.dtype) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.dtype != dtype
