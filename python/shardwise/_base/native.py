"""The C++ core, and how tensors get into it."""

import gc
import os
from typing import Any

import torch  # First, so that the core binds to the OpenMP runtime that torch has loaded.
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from shardwise import _core as core

__all__ = ["FLOATING", "HALF", "core", "to_core", "to_core_for_call"]

OLDEST_TORCH = (2, 8)

# Only two numbers count, so that a vendor's "2.8.0a0" is 2.8.
if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
    raise ImportError(
        f"shardwise needs PyTorch {'.'.join(map(str, OLDEST_TORCH))} or later, but this is "
        f"{torch.__version__}; upgrade it with `pip install --upgrade torch`"
    )

# A forked child, such as a DataLoader's worker, that collected a dropped engine would wait for
# threads that have not come along, and close what it shares with its parent.
os.register_at_fork(after_in_child=gc.freeze)

HALF = (torch.bfloat16, torch.float16)
FLOATING = (torch.float32, *HALF)


def to_core(tensor: torch.Tensor) -> Any:
    """A contiguous tensor's memory, for one use by the core. Other dtypes go as bytes."""
    if tensor.dtype not in FLOATING:
        tensor = tensor.detach().reshape(-1).view(torch.uint8)
    return to_dlpack(tensor)


def _current_stream(device: int) -> int:
    stream: int = torch.cuda.current_stream(device).cuda_stream
    return stream


def _allocate(device: int, size: int) -> Any:
    return to_dlpack(torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device)))


# Kernels run in order with the model's, and their memory comes from torch's cache.
core.set_cuda_frontend(stream=_current_stream, allocate=_allocate)


def to_core_for_call(tensors: list[torch.Tensor | None]) -> list[Any]:
    """For a call that is done with them when it returns. A recent PyTorch needs no `to_core`."""
    if type(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule":
        return tensors
    return [None if tensor is None else to_core(tensor) for tensor in tensors]
