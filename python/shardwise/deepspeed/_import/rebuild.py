"""A DeepSpeed checkpoint as a model and an optimizer of one process."""

import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._import.shards import MASTER, Shards
from shardwise.deepspeed.ops.adam import FusedAdam

_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM_STATE = {"step", *_MOMENTS, "max_exp_avg_sq"}


class Scratch:
    """Tensors in files, so that a model need not fit into memory."""

    _USUAL_FILE_BYTES = 1 << 28

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes = 0
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        if size > self._free.numel():
            self._free = self._new_file(max(size, min(self._bytes, self._USUAL_FILE_BYTES)))
        taken, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        return taken.view(dtype).view(shape)

    def _new_file(self, size: int) -> torch.Tensor:
        if size > shutil.disk_usage(self._folder).free:
            raise InvalidInput(f"'{self._folder.parent}' has no room for its scratch files")
        path = self._folder / str(self._bytes)
        self._bytes += size
        # A disk that fills up under a mapping would kill the process.
        with path.open("w+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            # torch takes only UTF-8 paths, and Python's mmap would keep each file open.
            alias = f"/proc/self/fd/{file.fileno()}"
            return torch.from_file(alias, shared=True, size=size, dtype=torch.uint8)


def rebuild_model(
    shards: Shards, empty: Callable[[tuple[int, ...], torch.dtype], torch.Tensor], notes: list[str]
) -> nn.Module:
    """Empty modules that hold the tensors under their names, tied as they were."""
    aliases, frozen = shards.model.get("shared_params") or {}, shards.frozen_shapes()
    buffers = set(shards.model["buffer_names"])
    model = nn.Module()
    made: dict[Any, torch.Tensor] = {}
    for name, saved in shards.model["module"].items():
        if not isinstance(saved, torch.Tensor) or name.endswith(torch_compat.EXTRA_STATE_SUFFIX):
            notes.append(f"'{name}' is no parameter or buffer, and was left out")
            continue
        first = aliases.get(name, name) if name not in shards.places else name
        identity = first if first in shards.places or first in frozen else _memory_of(saved, name)
        if identity not in made:
            if first in shards.places:
                whole = empty(shards.places[first].shape, saved.dtype)
                shards.copy(first, MASTER, whole)
            elif first in frozen:
                whole = empty(frozen[first], saved.dtype)
                shards.copy_frozen(first, whole)
            elif shards.cuts_parameters and name not in buffers and saved.numel() == 0:
                raise InvalidInput(f"it has no values for '{name}'")
            else:
                whole = saved.detach()
            trainable = first in shards.places
            made[identity] = whole if name in buffers else nn.Parameter(whole, trainable)
        _attach(model, name, made[identity])
    if lost := shards.places.keys() - made.keys():
        raise InvalidInput(f"'{min(lost)}' was trained, but is not in the model's state_dict")
    return model


def _memory_of(tensor: torch.Tensor, name: str) -> Any:
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else name


def _attach(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Not by `add_module`, which refuses names such as "train" that a ModuleDict allows."""
    *path, leaf = name.split(".")
    for part in path:
        module = torch_compat.own_modules(module).setdefault(part, nn.Module())
    if isinstance(tensor, nn.Parameter):
        torch_compat.own_parameters(module)[leaf] = tensor
    else:
        torch_compat.own_buffers(module)[leaf] = tensor


def rebuild_optimizer(
    shards: Shards, model: nn.Module, scratch: Scratch, *, decoupled: bool
) -> FusedAdam:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    groups = []
    states: dict[torch.Tensor, Any] = {}
    for saved in shards.groups:
        names = [name for name, place in shards.places.items() if place.flat in saved["params"]]
        settings = {k: v for k, v in saved.items() if k not in ("step", "param_names")}
        groups.append(settings | {"params": [parameters[name] for name in names]})
        for name in names:
            states[parameters[name]] = _state(shards, name, parameters[name], saved, scratch)
    optimizer = FusedAdam(groups, adam_w_mode=decoupled)
    optimizer.state.update(states)
    return optimizer


def _state(
    shards: Shards, name: str, weight: torch.Tensor, group: dict[str, Any], scratch: Scratch
) -> dict[str, Any]:
    saved = shards.state_of(shards.places[name].flat)
    is_adam = "betas" in group and "eps" in group and not {"max_coeff", "use_muon"} & group.keys()
    if not is_adam or (saved and not {*_MOMENTS} <= saved.keys() <= _ADAM_STATE):
        raise InvalidInput(
            f"only Adam's state can be imported, but its optimizer has {sorted(saved or group)}"
        )
    if not saved:
        return {}
    state: dict[str, Any] = {"step": int(saved["step"] if "step" in saved else group["step"])}
    masters = [] if weight.dtype == torch.float32 else [MASTER]
    for array in [*masters, *(key for key in saved if key != "step")]:
        state[array] = scratch.empty(tuple(weight.shape), torch.float32)
        shards.copy(name, array, state[array])
    return state
