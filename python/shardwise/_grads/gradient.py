"""What stands in `p.grad`."""

from typing import Protocol

import torch

from shardwise._base import torch_compat
from shardwise._grads.placeholder import Placeholder


class GradientOwner(Protocol):
    """Has the methods of `Placeholder`, for the gradients that have no memory of their own."""

    def whole(self, gradient: "GradientPlaceholder") -> torch.Tensor: ...

    def exact(self, gradient: "GradientPlaceholder") -> torch.Tensor: ...

    def set_to_zero(self, gradient: "GradientPlaceholder") -> None: ...

    def rescale(self, gradient: "GradientPlaceholder", factor: float) -> None: ...

    def limit(self, gradient: "GradientPlaceholder", low: float, high: float) -> None: ...

    def norms(self, gradients: list["GradientPlaceholder"], order: float) -> list[float]: ...

    def before_writing(self, gradient: "GradientPlaceholder") -> None: ...

    def before_unscaling(self) -> None: ...

    def assign(self, gradient: "GradientPlaceholder", values: torch.Tensor) -> None: ...

    def follow_parameter(self, gradient: "GradientPlaceholder") -> None: ...


class GradientPlaceholder(Placeholder):
    """Stands for the gradient of the engine's tensor number `position`."""

    owner: GradientOwner
    memory: torch.Tensor | None = None
    """It has this once it is assigned to, or used while it is zero. It then counts as assigned."""

    def __init__(self, like: torch.Tensor, owner: GradientOwner, position: int) -> None:
        self.owner, self.position = owner, position

    def __repr__(self) -> str:  # type: ignore[override]
        # A debugger calls this on one rank, so it must not wait for the others.
        return f"<gradient of shape {list(self.shape)}, held by shardwise; clone() it to see it>"

    def whole(self) -> torch.Tensor:
        return self.owner.whole(self) if self.memory is None else self.memory

    def exact(self) -> torch.Tensor:
        return self.owner.exact(self) if self.memory is None else self.memory

    def set_to_zero(self) -> None:
        if self.memory is None:
            self.owner.set_to_zero(self)
        else:
            super().set_to_zero()

    def rescale(self, factor: float) -> None:
        if self.memory is None:
            self.owner.rescale(self, factor)
        else:
            super().rescale(factor)

    def limit(self, low: float, high: float) -> None:
        if self.memory is None:
            self.owner.limit(self, low, high)
        else:
            super().limit(low, high)

    def norms(self, placeholders: list["GradientPlaceholder"], order: float) -> list[float]:
        held = iter(self.owner.norms([p for p in placeholders if p.memory is None], order))
        plain = iter(super().norms([p for p in placeholders if p.memory is not None], order))
        return [next(held if p.memory is None else plain) for p in placeholders]

    def before_writing(self) -> None:
        self.owner.before_writing(self)

    def before_unscaling(self) -> None:
        self.owner.before_unscaling()

    def assign(self, values: torch.Tensor) -> None:
        self.owner.assign(self, values)

    def follow_parameter(self) -> None:
        self.owner.follow_parameter(self)


torch_compat.allow_foreach(GradientPlaceholder)
