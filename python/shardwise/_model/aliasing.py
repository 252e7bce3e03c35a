"""Tensors that are views of one memory. The engine sees a strided one only as a copy."""

from collections.abc import Sequence

import torch

from shardwise._base.errors import InvalidInput
from shardwise._model.tensors import ModelTensor


def require_disjoint(trained: Sequence[ModelTensor], others: Sequence[ModelTensor]) -> None:
    """Raises if one of `trained` has an element in common with another tensor among `others`."""
    is_trained = set(trained)
    in_memory = (e for e in dict.fromkeys([*trained, *others]) if _has_memory(e))
    spans = sorted(((_span(e.local), e) for e in in_memory), key=lambda pair: pair[0].start)
    open_spans: list[tuple[range, ModelTensor]] = []
    for span, entry in spans:
        open_spans = [pair for pair in open_spans if pair[0].stop > span.start]
        for _, other in open_spans:
            if is_trained & {entry, other} and _overlap(other.local, entry.local):
                raise InvalidInput(
                    f"'{other.name}' and '{entry.name}' share memory; to tie weights, "
                    "use one parameter in both places, and transpose or slice it in forward"
                )
        open_spans.append((span, entry))


def _has_memory(entry: ModelTensor) -> bool:
    if entry.is_sharded or entry.local.numel() == 0:
        return False
    return entry.local.untyped_storage().data_ptr() != 0


def _span(tensor: torch.Tensor) -> range:
    """The addresses from its first element to its last."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size())


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Spans may overlap while elements do not, as with two blocks of columns of one matrix."""
    start = first.data_ptr()
    length = max(_span(first).stop, _span(second).stop) - start
    marks = torch.zeros(length, dtype=torch.bool, device="cpu")

    def marks_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [step * size for step in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.data_ptr() - start)

    marks_of(first).fill_(True)
    return bool(marks_of(second).any())
