"""A model's weights out and in, at any stage, with one unit whole at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.files import replacing
from shardwise._base.native import core
from shardwise._base.torch_compat import EXTRA_STATE_SUFFIX, local_of
from shardwise._checkpoint.encoding.attachments import dtype_name, read_tensor
from shardwise._distributed.transport import deferring_errors
from shardwise._model.parallel.splits import split_of
from shardwise._model.stage3.unsharding import Unsharding, unsharding_of
from shardwise._model.tensors import plain_name
from shardwise._runtime.runtime import Runtime


def _each_unsharded(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Each is whole until the next is asked for."""
    by_unit: dict[tuple[Unsharding, int], list[torch.Tensor]] = {}
    for tensor in tensors:
        if unsharding := unsharding_of(tensor):
            by_unit.setdefault((unsharding, unsharding.units_of(tensor)[0]), []).append(tensor)
        else:
            yield tensor
    for (unsharding, unit), parameters in by_unit.items():
        with unsharding.opened([unit]):
            yield from parameters


def full_state_dict(model: nn.Module, wanted_here: bool, *, frozen: bool = True) -> dict[str, Any]:
    """Collective. The parameters are copies on the CPU, and tied ones stay tied."""
    copies = {}
    for weight in _each_unsharded(p for p in model.parameters() if frozen or p.requires_grad):
        if wanted_here:
            copies[weight] = weight.detach().to("cpu", copy=True)
    if not wanted_here:
        return {}
    return {
        name: copies[value] if isinstance(value, nn.Parameter) else value
        for name, value in model.state_dict(keep_vars=True).items()
        if not isinstance(value, nn.Parameter) or value in copies
    }


@contextmanager
def serving_reads(runtime: Runtime) -> Iterator[None]:
    """Collective. A rank that is done with the block serves the others, and learns their errors."""
    assert runtime.unsharding is not None
    with deferring_errors(runtime.engine):
        yield
    with runtime.unsharding.opened([]):
        pass


def write_model_file(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Holds one unit at a time."""
    entries = [core.FileEntry(name, dtype_name(t.dtype), t.shape) for name, t in tensors.items()]
    header, entries = core.lay_out_file(entries)
    with replacing(path) as file:
        file.write(header)
        for entry in entries:
            values = tensors[entry.name].detach().to("cpu", copy=True)
            file.write(values.reshape(-1).view(torch.uint8).numpy().data)


def read_weights(model: nn.Module, checkpoint: core.Checkpoint, *, strict: bool) -> None:
    """Collective. Nothing changes unless all parameters and buffers fit and are undamaged."""
    first_names: dict[torch.Tensor, str] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and not name.endswith(EXTRA_STATE_SUFFIX):
            first_names.setdefault(value, plain_name(name))
    tensors = {name: tensor for tensor, name in first_names.items()}
    saved = {tensor.name for tensor in checkpoint.manifest.tensors}
    mismatch = f"the checkpoint at '{checkpoint.folder}' is of another model"
    if strict and (differing := sorted(saved ^ tensors.keys())):
        raise InvalidInput(f"{mismatch}: only one of them has '{differing[0]}'")

    keys = {tensor: f"weight/{name}" for name, tensor in tensors.items() if name in saved}
    if not keys:
        raise InvalidInput(f"{mismatch}: they have no tensor in common")
    for tensor, key in keys.items():
        ours = list(split.shape if (split := split_of(key, tensor)) else tensor.shape)
        if (shape := list(checkpoint.array(key).shape)) != ours:
            raise InvalidInput(f"{mismatch}: its '{key}' is {shape}, not {ours}")
        checkpoint.verify(key)
    for tensor in _each_unsharded(keys):
        whole, split = read_tensor(checkpoint, keys[tensor]), split_of(keys[tensor], tensor)
        local_of(tensor).detach().copy_(split.slice_of(whole) if split else whole)
