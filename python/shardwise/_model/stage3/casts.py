"""The 16-bit copies that autocast makes of weights. Its cache and the graph would keep them all, so
they are freed with their unit, and made again when it is gathered."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._model.stage3 import storage


class AutocastCopy:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = tensor.data  # Autograd must not see the refill as a change.
        self._storage = tensor.untyped_storage()

    def is_needed(self) -> bool:
        # Two of the owners are the members of this object.
        return torch_compat.count_owners(self._storage) > 2

    def free(self) -> None:
        storage.free(self._storage)

    def refill(self, weight: torch.Tensor) -> None:
        if storage.allocate(self._storage, self._values.nbytes):
            with torch_compat.no_transforms():
                self._values.copy_(weight)


def find_casts(nodes: Iterable[Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields each converted parameter that the nodes have saved, and that conversion."""
    saved = [tensor for node in nodes for tensor in torch_compat.saved_by(node)]
    if not torch.is_grad_enabled() or any(tensor is torch_compat.PACKED for tensor in saved):
        # The graph does not lead to the casts, so only the cache has them.
        torch.clear_autocast_cache()
        return
    for tensor in saved:
        cast = tensor if (base := torch_compat.base_of(tensor)) is None else base
        node = cast.grad_fn
        if node is None or node.name() != torch_compat.CAST_NODE or torch_compat.version_of(cast):
            continue
        if (parameter := torch_compat.leaf_of(node.next_functions[0][0])) is not None:
            yield parameter, cast
