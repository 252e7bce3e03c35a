"""Lowers the peak that a tied embedding sets at the end of a language model's backward pass.

There, the gradients of its two uses exist together, and they are often the model's largest tensors.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise._base.heap import ALWAYS_MAPPED, return_free_heap
from shardwise._base.torch_compat import TRANSPOSE_NODE, has_storage, leaf_of
from shardwise._model.tensors import own_weight


def lower_tied_peaks(model: nn.Module) -> list[RemovableHandle]:
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    handles = []
    for module in model.modules():
        if (weight := own_weight(module)) is None or uses[id(weight)] < 2:
            continue
        if isinstance(module, nn.Linear):
            handles.append(module.register_forward_hook(_after_linear))
        is_large = weight.is_cpu and weight.nbytes >= ALWAYS_MAPPED
        if isinstance(module, nn.Embedding) and is_large:
            handles.append(module.register_forward_hook(_after_embedding))
    return handles


def _after_embedding(_module: nn.Module, _inputs: Any, output: Any) -> None:
    """When backward reaches it the activations are freed, but malloc still holds their memory."""
    if not torch.compiler.is_compiling() and getattr(output, "grad_fn", None) is not None:
        output.grad_fn.register_prehook(return_free_heap)


def _after_linear(module: nn.Module, _inputs: Any, output: Any) -> None:
    """Autograd adds the two gradients in place unless the first is a view, as a transpose is."""
    if torch.compiler.is_compiling() or getattr(output, "grad_fn", None) is None:
        return
    # The transpose is an input of the product, which a reshape and a bias may follow.
    nodes = [output.grad_fn]
    for _ in range(3):
        nodes = [child for node in nodes for child, _ in node.next_functions if child is not None]
        for node in nodes:
            is_transpose = node.name() == TRANSPOSE_NODE
            if is_transpose and leaf_of(node.next_functions[0][0]) is own_weight(module):
                node.register_hook(_without_base)
                return


def _without_base(gradients: tuple[Any, ...], _incoming: Any) -> tuple[torch.Tensor] | None:
    (gradient,) = gradients
    # Batched gradients have no storage, and .data crashes on them.
    plain = type(gradient) is torch.Tensor and has_storage(gradient)
    return (gradient.data,) if plain and not torch.is_grad_enabled() else None
