"""What a parameter is while its unit is not gathered: it has a shape and a dtype, but no values."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput

_REMEDY = (
    "at stage 3 a weight is whole only in the forward and backward of its own unit. "
    "Use it inside `with opt.gathered():`, on every rank"
)
_ABANDONED = (
    "its stage-3 optimizer was dropped without close(), and the values are still spread over the "
    "ranks. To get them back, shard() the model again on every rank, and close() the result"
)
_DISCARDED = (
    "its values were freed when its stage-3 optimizer was closed without keeping the weights. "
    "Build the model anew, and load a checkpoint"
)

# What has each sharded parameter's values, by its id. It keeps the parameter alive.
unshardings: WeakValueDictionary[int, Any] = WeakValueDictionary()

# Questions and bookkeeping that need no element.
_HARMLESS = re.compile(
    r"__dir__|__len__|dim|element_size|get_device|ndimension|nelement|numel|size|storage_offset"
    r"|stride|(empty|full|ones|zeros)_like|new_(empty|full|ones|tensor|zeros)|requires_grad_"
    r"|register_\w*hook|_?is_(?!nonzero|set_to)\w+|backward|grad"
    f"|{torch_compat.SHALLOW_COPY_CHECK}"
)
_VIEWS = frozenset(["data", "H", "T", "imag", "mH", "mT", "real", "__cuda_array_interface__"])
_CONVERSIONS = frozenset(["bfloat16", "cpu", "cuda", "float", "half", "to"])


class Released:
    """Mixed into a parameter's class, which keeps its identity, hooks and attributes."""

    __slots__ = ()
    readable_class: ClassVar[type]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        with torch_compat.no_subclass_hooks():
            if name in ("__get__", "__set__", "__delete__"):
                member = getattr(func, "__self__", None)
                name = getattr(member, "fget", member).__name__  # type: ignore[union-attr]
                if name not in _VIEWS or (len(args) == 2 and args[0] is args[1]):
                    return func(*args, **kwargs)
            elif _HARMLESS.fullmatch(name):
                return func(*args, **kwargs)
            elif name in _CONVERSIONS and args:
                # Trainers move a model to where it is already.
                probe = args[0].new_empty(0)
                if func(probe, *args[1:], **kwargs) is probe:
                    return args[0]
        operands = torch_compat.tree_leaves((args, kwargs))
        weight = next((operand for operand in operands if isinstance(operand, Released)), None)
        raise InvalidInput(f"a sharded weight was used by {name}, but {why_released(weight)}")

    def __repr__(self: Any) -> str:
        return f"<{self.dtype} parameter of shape {list(self.shape)}, sharded by shardwise>"


def why_released(parameter: object) -> str:
    """The cause and the remedy."""
    if (unsharding := unshardings.get(id(parameter))) is None:
        return _DISCARDED
    return _ABANDONED if unsharding.is_abandoned else _REMEDY


@cache
def _released_class(readable: type) -> type:
    members = {"readable_class": readable, "__slots__": ()}
    return type(f"Released{readable.__name__}", (Released, readable), members)


def set_readable(parameter: torch.Tensor, readable: bool) -> None:
    kind: Any = type(parameter)
    if issubclass(kind, Released) == readable:
        parameter.__class__ = kind.readable_class if readable else _released_class(kind)


def free(storage: torch.UntypedStorage) -> None:
    storage.resize_(0)
    # Views, and what autograd has saved, share the storage but not the class.
    torch_compat.forbid_access(
        storage, f"a sharded weight was read through a view or by autograd, but {_REMEDY}"
    )


def allocate(storage: torch.UntypedStorage, size: int) -> None:
    torch_compat.allow_access(storage)
    storage.resize_(size)
