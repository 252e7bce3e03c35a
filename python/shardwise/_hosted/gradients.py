"""`p.grad` while a user's optimizer runs, and what the optimizer does to it."""

from typing import Any

import torch

from shardwise._native import lend
from shardwise._placeholder import GradientPlaceholder


class LentGradients:
    """Of the parameters that this rank owns. With `outlasts`, the gradients are used again after
    the optimizer has run, so its edits of their values count too."""

    def __init__(self, parameters: dict[int, torch.Tensor], outlasts: bool) -> None:
        self._parameters, self.outlasts = parameters, outlasts
        self._fingerprints: dict[int, int | None] = {}

    def give(self, index: int, gradient: torch.Tensor) -> None:
        parameter = self._parameters[index]
        parameter.grad = gradient = gradient.view(parameter.shape)
        self._fingerprints[index] = _fingerprint(gradient) if self.outlasts else None

    def give_consumed(self, consumed: list[bool]) -> None:
        """In torch the last step's gradient is still there, and a method may test or clear it."""
        for index, parameter in self._parameters.items():
            if consumed[index] and index not in self._fingerprints:
                parameter.grad = GradientPlaceholder(parameter, self, index)
                self._fingerprints[index] = None

    def changes(self) -> dict[int, Any]:
        """The new values of those that were edited, and None for those that were cleared."""
        changes: dict[int, Any] = {}
        for index, parameter in self._parameters.items():
            gradient = parameter.grad
            if gradient is None and index in self._fingerprints:
                changes[index] = None
            if not self.outlasts or type(gradient) is not torch.Tensor:
                continue
            if _fingerprint(gradient) != self._fingerprints.get(index):
                changes[index] = lend(gradient.detach().to_dense().contiguous())
        return changes

    def rescale(self, placeholder: GradientPlaceholder, factor: float) -> None:
        if factor == 0:
            self._parameters[placeholder.position].grad = torch.zeros_like(placeholder)

    def give_values(self, placeholder: GradientPlaceholder) -> None:
        pass

    def follow_parameter(self, placeholder: GradientPlaceholder) -> None:
        pass


def _fingerprint(gradient: torch.Tensor) -> int:
    """Changes with an edit, which the version alone does not after one through `.data`."""
    bits = gradient.detach().to_dense().contiguous().view(torch.int32).flatten()
    return hash((gradient._version, bits.sum().item(), bits[::2].sum().item()))
