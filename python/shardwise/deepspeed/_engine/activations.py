"""What one pipeline stage hands to the next, in the form that torch's schedules send.

Not every supported torch lets a tensor without a gradient pass between stages. So integers and
booleans travel as the bits of float32 tensors, and every tensor that is sent gets a gradient back.
"""

from dataclasses import dataclass
from typing import Any

import torch

from shardwise._base.errors import InvalidInput

Activation = torch.Tensor | tuple[torch.Tensor, ...]
_WORD = torch.float32


def members(activation: Activation) -> tuple[torch.Tensor, ...]:
    return activation if isinstance(activation, tuple) else (activation,)


def as_activation(value: Any, what: str) -> Activation:
    """A list becomes a tuple, since a DataLoader makes lists of tuples."""
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if items and all(isinstance(item, torch.Tensor) for item in items):
        return value if isinstance(value, torch.Tensor) else items
    found = ", ".join(type(item).__name__ for item in items) or "empty"
    raise InvalidInput(f"{what} must be a tensor or a tuple of tensors, but is ({found})")


def _has_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@dataclass(frozen=True)
class Shapes:
    """All that a stage must know of an activation before it arrives."""

    tensors: tuple[tuple[torch.Size, torch.dtype], ...]
    is_tuple: bool

    @staticmethod
    def of(activation: Activation) -> "Shapes":
        tensors = tuple((tensor.shape, tensor.dtype) for tensor in members(activation))
        return Shapes(tensors, isinstance(activation, tuple))

    def __str__(self) -> str:
        return ", ".join(f"{dtype}{list(shape)}" for shape, dtype in self.tensors)

    def packed(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Returns empty tensors like those of `pack`."""
        return tuple(
            torch.empty(shape, dtype=dtype, device=device, requires_grad=True)
            if _has_gradient(dtype)
            else torch.empty(_words(shape, dtype), dtype=_WORD, device=device, requires_grad=True)
            for shape, dtype in self.tensors
        )


def _words(shape: torch.Size, dtype: torch.dtype) -> int:
    return -(-shape.numel() * dtype.itemsize // _WORD.itemsize)


def pack(activation: Activation) -> tuple[torch.Tensor, ...]:
    def packed(tensor: torch.Tensor) -> torch.Tensor:
        if not _has_gradient(tensor.dtype):
            words = tensor.new_zeros(_words(tensor.shape, tensor.dtype), dtype=_WORD)
            _inside(words, tensor.shape, tensor.dtype).copy_(tensor)
            tensor = words
        tensor = tensor.contiguous()
        return tensor if tensor.requires_grad else tensor.detach().requires_grad_()

    return tuple(map(packed, members(activation)))


def unpack(received: tuple[torch.Tensor, ...], shapes: Shapes) -> Activation:
    tensors: tuple[torch.Tensor, ...] = _Unpack.apply(shapes, *received)
    return tensors if shapes.is_tuple else tensors[0]


def _inside(words: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return words.view(torch.uint8)[: shape.numel() * dtype.itemsize].view(dtype).view(shape)


class _Unpack(torch.autograd.Function):
    """It copies, since the stage's first layer may work in place."""

    @staticmethod
    def forward(ctx: Any, shapes: Shapes, *received: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.shapes = shapes
        return tuple(
            (tensor if _has_gradient(dtype) else _inside(tensor, shape, dtype)).clone()
            for tensor, (shape, dtype) in zip(received, shapes.tensors, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(
            gradient.contiguous()
            if _has_gradient(dtype)
            else gradient.new_zeros(_words(shape, dtype), dtype=_WORD)
            for gradient, (shape, dtype) in zip(gradients, ctx.shapes.tensors, strict=True)
        )
