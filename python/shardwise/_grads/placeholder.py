"""Tensors without storage, which stand where PyTorch keeps what the engine has taken."""

from typing import Any, NoReturn, Protocol

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput

aten = torch.ops.aten

_NEEDS_NO_VALUES = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.new_zeros)


class Placeholder(torch.Tensor):
    """Scaling in place by a number needs no elements, and is passed on to the engine. Any use of
    the values raises, with the remedy."""

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    def __new__(cls, like: torch.Tensor, *_: Any, **differences: Any) -> Any:
        """Takes the shape, dtype and device of `like`, except where `differences` has others."""
        options: dict[str, Any] = {"dtype": like.dtype, "device": like.device} | differences
        return torch_compat.make_wrapper_subclass(cls, like.shape, **options)

    def rescale(self, factor: float) -> None:
        raise NotImplementedError

    def values_for(self, use: str) -> torch.Tensor:
        raise NotImplementedError

    def follow_parameter(self) -> None:
        """Called when its module has been moved or converted."""

    def converted(self, like: torch.Tensor) -> torch.Tensor:
        """Trainers move gradients and state with the model. The values stay where they are."""
        return self

    def assign(self, values: torch.Tensor) -> None:
        self.values_for("an assignment to its .data").data = values

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is self or (type(values) is _Converted and values.source is self):
            self.follow_parameter()
        else:
            self.assign(values)

    def share_memory_(self) -> "Placeholder":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_for("pickling").__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operation, first, kwargs = func.overloadpacket, args[0], kwargs or {}
        if operation is torch_compat.FOREACH_ZERO:
            for tensor in first:
                tensor.zero_()
            return None
        if isinstance(first, Placeholder):
            if operation is aten.detach_:
                return first
            if operation is torch_compat.TO_COPY:
                blank = torch.empty(0, dtype=first.dtype, device=first.device)
                return first.converted(func(blank, **kwargs))
            if operation in _NEEDS_NO_VALUES:
                blank = torch.empty((), dtype=first.dtype, device=first.device)
                return func(blank.expand(first.shape), *args[1:], **kwargs)
            if not kwargs and (factor := _factor_of(operation, args[1:])) is not None:
                first.rescale(factor)
                return first
        args, kwargs = torch_compat.tree_map_only(
            Placeholder, lambda p: p.values_for(str(func)), (args, kwargs)
        )
        return func(*args, **kwargs)


def _factor_of(operation: Any, operands: tuple[Any, ...]) -> float | None:
    if operation is aten.zero_:
        return 0.0
    if len(operands) != 1 or not isinstance(operands[0], int | float):
        return None
    if operation is aten.mul_ or (operation is aten.fill_ and operands[0] == 0):
        return operands[0]
    if operation is aten.div_ and operands[0] != 0:
        return 1 / operands[0]
    return None


class GradientOwner(Protocol):
    def rescale(self, placeholder: "GradientPlaceholder", factor: float) -> None: ...

    def give_values(self, placeholder: "GradientPlaceholder") -> None: ...

    def assign(self, placeholder: "GradientPlaceholder", values: torch.Tensor) -> bool: ...

    def follow_parameter(self, placeholder: "GradientPlaceholder") -> None: ...


class GradientPlaceholder(Placeholder):
    """In `p.grad`. With None in its place, `clip_grad_norm_` would report 0 and clip nothing."""

    memory: torch.Tensor | None = None

    def __init__(self, like: torch.Tensor, owner: GradientOwner, position: int) -> None:
        self._owner, self.position = owner, position

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of shape {list(self.shape)}, held by shardwise>"

    def rescale(self, factor: float) -> None:
        if self.memory is None:
            self._owner.rescale(self, factor)
        elif factor == 0:
            self.memory.zero_()
        else:
            self.memory.mul_(factor)

    def follow_parameter(self) -> None:
        self._owner.follow_parameter(self)

    def converted(self, like: torch.Tensor) -> torch.Tensor:
        if self.memory is not None:
            return self.memory.to(like, copy=True)
        is_alike = (like.dtype, like.device) == (self.dtype, self.device)
        return self if is_alike else _Converted(self, dtype=like.dtype, device=like.device)

    def assign(self, values: torch.Tensor) -> None:
        if not self._owner.assign(self, values):
            super().assign(values)

    def values_for(self, use: str) -> torch.Tensor:
        if self.memory is None:
            self._owner.give_values(self)
        if self.memory is not None:
            return self.memory
        raise InvalidInput(
            f"p.grad was used by {use}, but after shard() gradients are summed across ranks and "
            "are not in p.grad. To clip, pass clip_norm= to shard() and read "
            "opt.last_step.grad_norm. In place of GradScaler, pass loss_scale='dynamic' and call "
            "opt.scale(loss).backward(). To look at gradients, call opt.full_gradients() before "
            "the step. To step, use the optimizer that shard() returned"
        )


class _Converted(Placeholder):
    """A gradient's copy in another dtype or on another device. It is either zero or unreadable."""

    def __init__(self, source: GradientPlaceholder, **_: Any) -> None:
        self.source = source

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.source)

    def rescale(self, factor: float) -> None:
        pass

    def values_for(self, use: str) -> torch.Tensor:
        return self.source.values_for(use).to(self.device, self.dtype)


class StatePlaceholder(Placeholder):
    """In `opt.state[p]` of a built-in rule. The engine applies `factor` at its next call."""

    factor: float = 1

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<optimizer state of shape {list(self.shape)}, held by shardwise>"

    def rescale(self, factor: float) -> None:
        self.factor = self.factor * factor if factor else 0

    def values_for(self, use: str) -> NoReturn:
        raise InvalidInput(
            f"a tensor in opt.state was used by {use}, but its values are spread over the ranks. "
            "It can be zeroed, multiplied by a number, replaced or removed. To get the values, "
            "call opt.save() and export the checkpoint"
        )
