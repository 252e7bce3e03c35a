"""Frees and refills a storage in place, since autograd has saved views of it."""

import torch

from shardwise._base import torch_compat
from shardwise._base.heap import ALWAYS_MAPPED
from shardwise._base.native import core, to_core

_UNFORESEEN = (
    "a sharded weight was read where stage 3 cannot see it: through a view that outlived its "
    "unit's forward, by what is no operator, or in a part of the graph that the unit did not "
    "return. Do this inside `with opt.gathered():`, on every rank"
)


# The CPU memory of the last unit goes to the next, by size. Back on the heap, activations
# would cut it up, and the heap would grow with every unit.
Spares = dict[int, list[torch.UntypedStorage]]
_SMALL = 1 << 16


def free(storage: torch.UntypedStorage, spares: Spares | None = None) -> None:
    size = storage.nbytes()
    is_on_heap = _SMALL < size < ALWAYS_MAPPED and storage.device.type == "cpu"
    if spares is not None and is_on_heap and torch_compat.swap_memory:
        spares.setdefault(size, []).append(torch.UntypedStorage(0, device="cpu"))
        torch_compat.swap_memory(spares[size][-1], storage)
    storage.resize_(0)
    torch_compat.forbid_access(storage, _UNFORESEEN)


def allocate(storage: torch.UntypedStorage, size: int, spares: Spares | None = None) -> bool:
    """Returns whether it had been freed."""
    if storage.nbytes() > 0:
        return False
    torch_compat.allow_access(storage)
    if spares and spares.get(size) and torch_compat.swap_memory:
        torch_compat.swap_memory(storage, spares[size].pop())
    else:
        storage.resize_(size)
    return True


def id_of(tensor: torch.Tensor) -> int | None:
    tensor = torch_compat.local_of(tensor)
    has_one = torch_compat.has_storage(tensor) and not torch_compat.is_transformed(tensor)
    return torch_compat.storage_id(tensor.untyped_storage()) if has_one else None


def digest_of(tensor: torch.Tensor) -> int:
    """Returns a hash of its bits."""
    with torch_compat.no_transforms():
        return core.digest_of(to_core(tensor.detach().cpu().contiguous()))
