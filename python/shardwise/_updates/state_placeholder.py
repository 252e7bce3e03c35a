"""What stands for an array in `opt.state[p]` of a built-in rule."""

from typing import Any

import torch

from shardwise._grads.gathered import Gathered
from shardwise._grads.placeholder import Placeholder


class StatePlaceholder(Placeholder):
    """It stands for `factor` times the `replacement`, or else times the engine's array. The engine
    gets both at its next call."""

    factor: float = 1
    replacement: torch.Tensor | None = None

    def __init__(
        self,
        like: torch.Tensor,
        gathered: Gathered["StatePlaceholder"],
        position: int,
        array: str,
        **_: Any,
    ) -> None:
        self._gathered, self.position, self.array = gathered, position, array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<state of shape {list(self.shape)}, held by shardwise; clone() it to see it>"

    def whole(self) -> torch.Tensor:
        return self._gathered.of(self)

    def set_to_zero(self) -> None:
        self._gathered.edit(self, lambda: self.replace(None, factor=0), torch.zeros_like)

    def rescale(self, factor: float) -> None:
        def in_engine() -> None:
            self.factor *= factor

        self._gathered.edit(self, in_engine, lambda exact: exact * factor)

    def replace(self, values: torch.Tensor | None, factor: float = 1) -> None:
        self.replacement, self.factor = values, factor
