"""Makes the state that a custom optimizer already has suit the weights that it will be given."""

from typing import Any

import torch
from torch.optim import Optimizer

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import HALF
from shardwise._base.optimizer_introspection import per_parameter_tables, state_tensors, storage_of
from shardwise._model.tensors import ModelTensor
from shardwise._probe.numbers import numbers_of


def refuse_views(optimizer: Optimizer, entries: list[ModelTensor], why: str) -> None:
    """Raises if the state shares memory with one of `entries`, whose name goes into `why`."""
    names = {storage_of(entry.local): entry.name for entry in entries}
    for storage in map(storage_of, state_tensors(optimizer)):
        if storage and storage in names:
            kind = type(optimizer).__name__
            raise InvalidInput(f"{kind} keeps a view of the {why.format(names[storage])}")


def join(optimizer: Optimizer, entries: list[ModelTensor]) -> None:
    """Collective. Makes the state of split weights whole."""
    placed = [entry for entry in entries if entry.on_mesh]
    refuse_views(optimizer, placed, "split weight '{}', so it cannot be given the whole tensor")
    for table in per_parameter_tables(optimizer):
        for entry in placed:
            state: Any = table.get(entry.tensor)
            for key, value in state.items() if isinstance(state, dict) else ():
                if torch_compat.is_dtensor(value):
                    state[key] = torch_compat.arrived(value.full_tensor())
                elif getattr(value, "shape", None) == entry.local.shape != entry.whole_shape:
                    raise InvalidInput(
                        f"{type(optimizer).__name__} already has state for a slice of "
                        f"'{entry.name}', but must see the whole tensor; use the same rule from "
                        "shardwise.optim"
                    )


def move_to_host(optimizer: Optimizer, entries: list[ModelTensor]) -> None:
    why = "weight '{}', so it cannot run on a copy in host memory; leave out offload"
    refuse_views(optimizer, entries, why)
    for tensor in state_tensors(optimizer):
        tensor.data = tensor.data.cpu()


def widen(optimizer: Optimizer) -> None:
    """State that was made in the weights' dtype must match their masters."""
    for tensor in state_tensors(optimizer):
        if tensor.dtype in HALF:
            tensor.data = tensor.data.float()


def in_fp32(optimizer: Optimizer) -> dict[str, torch.Tensor]:
    """Returns its fp32 state, for `undo_rounding`."""
    return {path: t for path, t in _by_path(optimizer).items() if t.dtype == torch.float32}


def undo_rounding(optimizer: Optimizer, exact: dict[str, torch.Tensor]) -> None:
    """torch loads state in its parameter's dtype. What is unchanged gets its bits back."""
    for path, tensor in _by_path(optimizer).items():
        saved = exact.get(path) if tensor.dtype in HALF else None
        if saved is not None and torch.equal(saved.to(tensor), tensor):
            tensor.data = saved.to(tensor.device, copy=True)


def _by_path(optimizer: Optimizer) -> dict[str, torch.Tensor]:
    return {
        repr(path): value
        for path, number in numbers_of(optimizer).items()
        if "state" in path and type(value := number.holder[number.key]) is torch.Tensor
    }
