"""A model's weights without its optimizer, also where pipeline stages or an mpu split it."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.files import replacing
from shardwise._base.native import core
from shardwise._base.torch_compat import tree_map_only
from shardwise._checkpoint.encoding.object_codec import read_extra
from shardwise._checkpoint.full_model import full_state_dict, read_weights
from shardwise._distributed.transport import job_communicator, raise_on_all_ranks, wait_for_job
from shardwise._model.tensors import ModelTensors, persistent_tensors
from shardwise.deepspeed._job import device, from_all_ranks, on_first_rank
from shardwise.deepspeed._mpu import Groups, joined, marked_split


def load_weights(optimizer: ShardedOptimizer, groups: Groups, folder: Path, *, strict: bool) -> Any:
    """Leaves the optimizer's state as it is. Returns `extra`."""
    checkpoint = core.Checkpoint(folder)
    extra = read_extra(checkpoint, device())
    tensors = optimizer._runtime.tensors
    if groups.pipeline is None:
        read_weights(tensors.model, checkpoint, strict=strict)
    else:
        _read_stage(_Renamed(tensors), checkpoint, strict=strict)
    return extra


class _Renamed(nn.Module):
    """A pipeline stage's tensors, under the names that a checkpoint has for them."""

    def __init__(self, tensors: ModelTensors) -> None:
        super().__init__()
        first = {tensor: name for name, tensor in reversed([*persistent_tensors(tensors.model)])}
        self.named = {tensors.names.of(name, tensor): tensor for tensor, name in first.items()}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.named


def _read_stage(stage: _Renamed, checkpoint: core.Checkpoint, *, strict: bool) -> None:
    """Collective. Only all stages together can tell whether the names match."""
    saved = {tensor.name for tensor in checkpoint.manifest.tensors}
    ours = {name for names in from_all_ranks(list(stage.named)) for name in names}
    if saved.isdisjoint(ours) or (strict and saved != ours):
        raise InvalidInput(
            f"the checkpoint at '{checkpoint.folder}' is of another model: only one of them has "
            f"'{min(saved ^ ours)}'"
        )
    with raise_on_all_ranks(job_communicator()):
        if not saved.isdisjoint(stage.named):
            read_weights(stage, checkpoint, strict=False)


def whole_state_dict(model: nn.Module, groups: Groups, *, frozen: bool) -> dict[str, Any]:
    """Collective. Rank 0 gets that of the unsplit model, and the other ranks an empty one."""
    state = full_state_dict(model, groups.data_rank == 0, frozen=frozen)
    if not groups.splits_model:
        return state
    parameters = model.named_parameters(remove_duplicate=False) if groups.tensor else ()
    splits = {name: marked_split(name, parameter) for name, parameter in parameters}
    place = dist.get_rank(groups.tensor) if groups.tensor else 0
    mine = tree_map_only(torch.Tensor, torch.Tensor.cpu, state), splits, place
    by_rank: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    wait_for_job()
    dist.gather_object(mine, by_rank or None, 0)

    parts: dict[str, dict[int, Any]] = {}
    for theirs, their_splits, their_place in by_rank:
        splits |= their_splits
        for name, value in theirs.items():
            # Of a tied module, the first pipeline stage's copy counts.
            parts.setdefault(name, {}).setdefault(their_place, value)
    return {
        name: joined([some[place] for place in sorted(some)], *splits.get(name, (None, 1)))
        for name, some in parts.items()
    }


def save_model(model: nn.Module, groups: Groups, path: Path, *, frozen: bool) -> None:
    state = whole_state_dict(model, groups, frozen=frozen)

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            torch.save(state, file)

    on_first_rank(write)
