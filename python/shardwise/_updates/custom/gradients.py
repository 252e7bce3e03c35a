"""`p.grad` while a custom optimizer runs, and what the optimizer does to it."""

import warnings

import torch

from shardwise._grads.gradient import GradientPlaceholder


class OwnedGradients:
    """Of the parameters that this rank owns. With `outlasts`, the gradients are used again after
    the optimizer has run, so its edits of their values count too."""

    def __init__(self, parameters: dict[int, torch.Tensor], outlasts: bool) -> None:
        self._parameters, self.outlasts = parameters, outlasts
        # Copies, since an edit through `.data` leaves no other trace.
        self._given: dict[int, torch.Tensor | None] = {}

    def give(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        parameter = self._parameters[index]
        parameter.grad = gradient = gradient.view(parameter.shape)
        self._given[index] = _bits(gradient).clone() if self.outlasts else None
        return gradient

    def give_consumed(self, consumed: list[bool]) -> None:
        """In torch the last step's gradient is still there, and a method may test or clear it."""
        for index, parameter in self._parameters.items():
            if consumed[index] and index not in self._given:
                parameter.grad = GradientPlaceholder(parameter, self, index)
                self._given[index] = None

    def changes(self) -> dict[int, torch.Tensor | None]:
        """The new values of those that were edited, and None for those that were cleared."""
        changes: dict[int, torch.Tensor | None] = {}
        for index, parameter in self._parameters.items():
            gradient = parameter.grad
            if gradient is None and index in self._given:
                changes[index] = None
            if not self.outlasts or type(gradient) is not torch.Tensor:
                continue
            given = self._given.get(index)
            if given is None or not torch.equal(_bits(gradient), given):
                changes[index] = gradient.detach().to_dense().contiguous()
        return changes

    def set_to_zero(self, gradient: GradientPlaceholder) -> None:
        self._parameters[gradient.position].grad = torch.zeros_like(gradient)

    def rescale(self, gradient: GradientPlaceholder, factor: float) -> None:
        pass

    def limit(self, gradient: GradientPlaceholder, low: float, high: float) -> None:
        pass

    def norms(self, gradients: list[GradientPlaceholder], order: float) -> list[float]:
        return [self.whole(gradient).norm().item() for gradient in gradients]  # These are zeros.

    def whole(self, gradient: GradientPlaceholder) -> torch.Tensor:
        # An error here would stop the optimizer halfway, on the owners only.
        warnings.warn(
            "a method of the optimizer read p.grad after step(), which consumes gradients, and got "
            "zeros; call it before the step",
            RuntimeWarning,
            stacklevel=1,
        )
        gradient.memory = torch.zeros_like(self._parameters[gradient.position])
        return gradient.memory

    exact = whole

    def assign(self, gradient: GradientPlaceholder, values: torch.Tensor) -> None:
        self._parameters[gradient.position].grad = values

    def before_writing(self, gradient: GradientPlaceholder) -> None:
        pass

    def before_unscaling(self) -> None:
        pass

    def follow_parameter(self, gradient: GradientPlaceholder) -> None:
        pass


def _bits(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.detach().to_dense().contiguous().view(torch.int32)
