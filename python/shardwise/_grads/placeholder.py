"""Tensors without storage, which stand where PyTorch keeps what the engine has taken."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NoReturn

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput

aten = torch.ops.aten

_NEEDS_NO_VALUES = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.new_zeros)


class Placeholder(torch.Tensor):
    """Turns PyTorch's operators into the few methods below, which can do without the elements.
    Every other operator runs on `whole()`."""

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    owner: Any = None
    """One call of `norms` gets placeholders of one owner."""

    def __new__(cls, like: torch.Tensor, *_: Any, **differences: Any) -> Any:
        """Takes the shape, dtype and device of `like`, except where `differences` has others."""
        options: dict[str, Any] = {"dtype": like.dtype, "device": like.device} | differences
        return torch_compat.make_wrapper_subclass(cls, like.shape, **options)

    def whole(self) -> torch.Tensor:
        """Returns a plain tensor with the values. An edit of it counts as one of this."""
        raise NotImplementedError

    def exact(self) -> torch.Tensor:
        """Returns the values with all the bits that the engine has. They must not be changed."""
        return self.whole()

    def set_to_zero(self) -> None:
        self.whole().zero_()

    def rescale(self, factor: float) -> None:
        self.whole().mul_(factor)

    def limit(self, low: float, high: float) -> None:
        self.whole().clamp_(low, high)

    def norms(self, placeholders: list[Any], order: float) -> list[float]:
        wholes = (placeholder.whole().float() for placeholder in placeholders)
        return [torch.linalg.vector_norm(whole, order).item() for whole in wholes]

    def before_writing(self) -> None:
        """Called before an operator writes to `whole()`."""

    def before_unscaling(self) -> None:
        """Raises if a `GradScaler` cannot work on it."""

    def follow_parameter(self) -> None:
        """Called when its module has been moved or converted."""

    def assign(self, values: torch.Tensor) -> None:
        self.whole().copy_(values)

    @property
    def source(self) -> "Placeholder":
        """The placeholder whose values this one shares."""
        return self

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if isinstance(values, Placeholder) and values.source is self.source:
            self.source.follow_parameter()
        else:
            self.source.assign(values)

    def share_memory_(self) -> "Placeholder":
        return self

    # These do not go through an operator.
    def numpy(self, *, force: bool = False) -> Any:
        return self.source.whole().numpy(force=force)

    def full_tensor(self) -> torch.Tensor:
        """As for a DTensor, whose gradient or state this may stand for."""
        return self.source.whole().clone()

    def to_local(self) -> NoReturn:
        raise InvalidInput("this stands for a whole tensor, and is no DTensor; use it as it is")

    def tolist(self) -> Any:
        return self.source.whole().tolist()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.source.whole().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.whole().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := _without_values(func, args, kwargs)) is not NotImplemented:
            return result
        for target in torch_compat.written_by(func, args, kwargs):
            if isinstance(target, Placeholder):
                target.source.before_writing()
            elif torch_compat.is_dtensor(target):
                raise InvalidInput(
                    "p.grad and the optimizer's state stand for whole tensors, so they cannot be "
                    "written into a DTensor; use distribute_tensor() on their full_tensor() first"
                )
        args, kwargs = torch_compat.tree_map_only(torch.Tensor, _as_whole, (args, kwargs))
        return func(*args, **kwargs)


class _Alias(Placeholder):
    """What `detach()` gives, and what a module that is being moved or converted gets."""

    def __init__(self, source: Placeholder, **_: Any) -> None:
        self._source = source

    @property
    def source(self) -> Placeholder:
        return self._source

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._source)


torch_compat.allow_foreach(_Alias)


def _as_whole(tensor: Any) -> Any:
    """An operator cannot mix plain tensors with DTensors, as `p.grad.add_(p)` would."""
    if torch_compat.is_dtensor(tensor):
        return torch_compat.arrived(tensor.full_tensor())
    return _plain(tensor)


def _without_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the operator's result, or NotImplemented if that takes the elements."""
    operator, first = func.overloadpacket, args[0]
    if operator in _EDITS_OF_LISTS and not kwargs:
        return _edit_each(_EDITS_OF_LISTS[operator], first, *args[1:])
    if operator is torch_compat.FOREACH_NORM:
        return _norms(*args, **kwargs)
    if operator is torch_compat.AMP_UNSCALE:
        return _unscale(*args, **kwargs)
    if not isinstance(first, Placeholder):
        return NotImplemented
    if operator in _EDITS and not kwargs:
        return first if _edit(_EDITS[operator], first.source, *args[1:]) else NotImplemented
    if operator is aten.linalg_vector_norm and "out" not in kwargs:
        return _norm(*args, **kwargs)
    if operator is aten.detach_:
        return first
    if operator in (aten.detach, aten.alias):
        return _Alias(first.source)
    if operator is torch_compat.TO_COPY and torch_compat.is_moving_module():
        blank = func(torch.empty(0, dtype=first.dtype, device=first.device), **kwargs)
        return _Alias(first.source, dtype=blank.dtype, device=blank.device)
    if operator is torch_compat.TO_COPY:
        return func(first.source.exact(), **{"dtype": first.dtype, "device": first.device} | kwargs)
    if operator in _NEEDS_NO_VALUES:
        blank = torch.empty((), dtype=first.dtype, device=first.device)
        return func(blank.expand(first.shape), *args[1:], **kwargs)
    return NotImplemented


def _is_number(operand: Any) -> bool:
    is_scalar = type(operand) is torch.Tensor and operand.dim() == 0 and not operand.is_complex()
    return is_scalar or isinstance(operand, int | float)


def _edit(name: str, target: Placeholder, *operands: Any) -> bool:
    """Does the operator of this name in place. Returns whether it could without the elements."""
    if not all(operand is None or _is_number(operand) for operand in operands):
        return False
    # A factor that was computed is 0 for an infinite gradient, which must not become finite.
    is_plain_zero = operands == (0,) and not isinstance(operands[0], torch.Tensor)
    if name == "zero_" or (name in ("mul_", "fill_") and is_plain_zero):
        target.set_to_zero()
    elif name == "mul_":
        target.rescale(float(operands[0]))
    elif name == "div_":
        divisor = float(operands[0])
        target.rescale(1 / divisor if divisor else math.copysign(math.inf, divisor))
    elif name.startswith("clamp"):
        low, high, *_ = (None, *operands) if name == "clamp_max_" else (*operands, None, None)
        limits = -math.inf if low is None else float(low), math.inf if high is None else float(high)
        if any(map(math.isnan, limits)):
            return False
        target.limit(*limits)
    else:
        return False
    return True


def _edit_each(name: str, tensors: Sequence[torch.Tensor], *operands: Any) -> None:
    # A clip passes one tensor for all, and each reading of it would wait for its device.
    if len(operands) == 1 and isinstance(operands[0], torch.Tensor):
        operands = (operands[0].cpu(),)
    for position, tensor in enumerate(tensors):
        own = [o[position] if isinstance(o, list | tuple) else o for o in operands]
        if not (isinstance(tensor, Placeholder) and _edit(name, tensor.source, *own)):
            getattr(tensor, name)(*own)


def _norms(
    tensors: Sequence[torch.Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[torch.Tensor]:
    """A placeholder's is in fp32 by default, as its sum is."""
    norms: list[torch.Tensor] = []
    for (owner, device), run in groupby(tensors, lambda t: (_owner_of(t), t.device)):
        if owner is None:
            norms += [torch.linalg.vector_norm(_plain(t), order, dtype=dtype) for t in run]
            continue
        sources = [t.source for t in run if isinstance(t, Placeholder)]
        values = sources[0].norms(sources, float(order))
        norms += torch.tensor(values, dtype=dtype or torch.float32, device=device).unbind()
    return norms


def _owner_of(tensor: torch.Tensor) -> Any:
    return tensor.source.owner if isinstance(tensor, Placeholder) else None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.source.whole() if isinstance(tensor, Placeholder) else tensor


def _norm(
    tensor: Placeholder,
    order: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    if dim and sorted(d + tensor.dim() * (d < 0) for d in dim) != list(range(tensor.dim())):
        return NotImplemented
    (norm,) = _norms([tensor], order, dtype)
    return norm.view([1] * tensor.dim()) if keepdim else norm


def _unscale(tensors: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    """A `GradScaler`'s check and division. A norm is finite just if all of its elements are."""
    placeholders = [tensor for tensor in tensors if isinstance(tensor, Placeholder)]
    if plain := [tensor for tensor in tensors if not isinstance(tensor, Placeholder)]:
        torch_compat.AMP_UNSCALE(plain, found_inf, factor)
    for placeholder in placeholders:
        placeholder.source.before_unscaling()
    found_inf.masked_fill_(~torch.stack(_norms(placeholders)).isfinite().all(), 1)
    _edit_each("mul_", placeholders, factor.reshape(()))


_NAMES = ("zero_", "fill_", "mul_", "div_", "clamp_", "clamp_min_", "clamp_max_")
_EDITS = {getattr(aten, name): name for name in _NAMES}
_EDITS_OF_LISTS = {form: name for name in _NAMES if (form := torch_compat.foreach_form_of(name))}
