"""Tensors that are views of one memory. The engine sees a strided one only as a copy."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from shardwise._errors import InvalidInput
from shardwise._tensors import ModelTensor


def require_disjoint(trained: Sequence[ModelTensor], others: Sequence[ModelTensor]) -> None:
    """Raises if one of `trained` has an element in common with another tensor among `others`."""
    by_storage = defaultdict(list)
    for entry in others:
        by_storage[_storage_of(entry)].append((entry, _span(entry.tensor)))
    for entry in trained:
        if not (storage := _storage_of(entry)):
            continue
        span = _span(entry.tensor)
        for other, theirs in by_storage[storage]:
            may_meet = other is not entry and span.start < theirs.stop and theirs.start < span.stop
            if may_meet and _meet(entry.tensor, other.tensor, max(span.stop, theirs.stop)):
                raise InvalidInput(
                    f"'{entry.name}' and '{other.name}' share memory; to tie weights, use one "
                    "parameter in both places, and transpose or slice it in the forward pass"
                )


def _storage_of(entry: ModelTensor) -> int:
    """0 for a tensor that has no memory."""
    is_empty = entry.is_sharded or entry.tensor.numel() == 0
    return 0 if is_empty else entry.tensor.untyped_storage().data_ptr()


def _span(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    first, size = int(tensor.storage_offset()), tensor.element_size()
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * size, (first + reach + 1) * size)


def _meet(first: torch.Tensor, second: torch.Tensor, length: int) -> bool:
    """Spans may overlap while elements do not, as with two blocks of columns of one matrix."""
    marks = torch.zeros(length, dtype=torch.bool, device="cpu")

    def marks_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [step * size for step in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*strides, 1), _span(tensor).start)

    marks_of(first).fill_(True)
    return bool(marks_of(second).any())
