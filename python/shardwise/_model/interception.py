"""A parameter whose values are not there takes on a subclass, which sees every operator on it."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from shardwise._base import torch_compat

# These questions and this bookkeeping need no element.
_HARMLESS = re.compile(
    r"__dir__|__len__|dim|element_size|get_device|ndimension|nelement|numel|size|storage_offset"
    r"|stride|(empty|full|ones|zeros)_like|new_(empty|full|ones|zeros)|requires_grad_"
    r"|register_\w*hook|_?is_(?!nonzero|set_to)\w+|backward|grad"
    f"|{torch_compat.SHALLOW_COPY_CHECK}"
)
_VIEWS = frozenset(["H", "T", "data", "imag", "mH", "mT", "real", "__cuda_array_interface__"])


def name_if_it_needs_values(func: Callable[..., Any]) -> str | None:
    """Takes what `__torch_function__` is given. An attribute goes by its own name."""
    name = func.__name__
    if name not in ("__get__", "__set__", "__delete__"):
        return None if _HARMLESS.fullmatch(name) else name
    member = getattr(func, "__self__", None)
    name = getattr(member, "fget", member).__name__  # type: ignore[union-attr]
    return name if name in _VIEWS else None


def is_over_several(args: Any, kwargs: dict[str, Any]) -> bool:
    """For an operator on lists. Lists of different lengths are left for it to refuse."""
    if not args or not isinstance(args[0], list | tuple) or len(args[0]) < 2:
        return False
    lists = (value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple))
    return len(set(map(len, lists)) - {0}) == 1


def one_by_one(name: str, call: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """Runs such an operator as one `call(args, kwargs)` for each position of its lists."""
    count = len(args[0])

    def item_of(value: Any, position: int) -> Any:
        # A vector beside the lists has one scalar for each of their tensors.
        is_vector = isinstance(value, torch.Tensor) and value.dim() == 1
        is_listed = (is_vector or isinstance(value, list | tuple)) and len(value) == count
        return value[position : position + 1] if is_listed else value

    results = [
        call([item_of(v, at) for v in args], {key: item_of(v, at) for key, v in kwargs.items()})
        for at in range(count)
    ]
    if name.endswith("_"):
        return None if results[0] is None else args[0]
    return type(results[0])(item for result in results for item in result)


@cache
def subclass_of(plain: type, state: type) -> type:
    return type(
        state.__name__ + plain.__name__, (state, plain), {"plain_class": plain, "__slots__": ()}
    )


def set_class(tensor: torch.Tensor, state: type | None) -> None:
    """The tensor keeps its identity, hooks and attributes. With None it gets its own class back."""
    plain = getattr(type(tensor), "plain_class", type(tensor))
    tensor.__class__ = plain if state is None else subclass_of(plain, state)
