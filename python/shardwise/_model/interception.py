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


@cache
def subclass_of(plain: type, state: type) -> type:
    return type(
        state.__name__ + plain.__name__, (state, plain), {"plain_class": plain, "__slots__": ()}
    )


def set_class(tensor: torch.Tensor, state: type | None) -> None:
    """The tensor keeps its identity, hooks and attributes. With None it gets its own class back."""
    plain = getattr(type(tensor), "plain_class", type(tensor))
    tensor.__class__ = plain if state is None else subclass_of(plain, state)
