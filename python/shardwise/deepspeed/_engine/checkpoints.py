"""DeepSpeed's tags, `latest` and client state, around shardwise's checkpoints."""

import os
import warnings
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.files import as_folder, replacing
from shardwise._base.native import core
from shardwise._base.text import printable
from shardwise._base.torch_compat import tree_map_only
from shardwise._checkpoint.encoding.object_codec import read_extra
from shardwise._checkpoint.full_model import full_state_dict, read_weights
from shardwise._distributed.transport import job_communicator, raise_on_all_ranks, wait_for_job
from shardwise._model.tensors import ModelTensors, persistent_tensors
from shardwise.deepspeed._job import device, from_all_ranks, on_first_rank
from shardwise.deepspeed._mpu import Groups, joined, marked_split

Folder = str | os.PathLike[str]

LATEST = "latest"
_LONGEST_TAG = 4096


@dataclass
class Progress:
    """A checkpoint's `extra`, as a dict."""

    global_steps: int = 0
    global_samples: int = 0
    skipped_steps: int = 0
    lr_scheduler: Any = None
    client_state: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(extra: Any) -> "Progress":
        """Any checkpoint will do, even one whose `extra` is a script's own."""
        known = extra if isinstance(extra, dict) else {}
        return Progress(**{f.name: known[f.name] for f in fields(Progress) if f.name in known})


def save(
    optimizer: ShardedOptimizer,
    root: Folder,
    tag: object,
    progress: Progress,
    *,
    save_latest: bool,
    frozen: bool,
) -> None:
    name = f"global_step{progress.global_steps}" if tag is None else str(tag)
    if len(tags := set(from_all_ranks(name))) > 1:
        raise InvalidInput(f"the ranks must save under one tag, but have {sorted(tags)}")
    optimizer.save(as_folder(root) / name, vars(progress), frozen=frozen)
    if save_latest:
        on_first_rank(lambda: write_latest(Path(root), name))


def write_latest(root: Path, tag: str) -> None:
    with replacing(root / LATEST) as file:
        file.write(os.fsencode(tag))


def read_latest(root: Path) -> str | None:
    if not (root / LATEST).is_file():
        return None
    with (root / LATEST).open(encoding="utf-8-sig", errors="surrogateescape") as file:
        tag = file.read(_LONGEST_TAG).strip()
    if not tag or not printable(tag).isprintable():
        raise InvalidInput(f"'{root / LATEST}' does not hold a tag")
    return tag


def require_ours(root: Path, tag: str) -> Path:
    folder = root / tag
    if not (folder / "manifest.json").exists() and any(folder.glob("*model_states.pt")):
        raise InvalidInput(
            f"DeepSpeed wrote '{folder}'. Convert it once, in place: "
            f"shardwise import {root} {root} --tag {tag}"
        )
    return folder


def find(root: Folder, tag: object) -> Path | None:
    """Collective. Rank 0 reads `latest`, so that all load the same."""
    root = as_folder(root)
    name = from_all_ranks(read_latest(root))[0] if tag is None else str(tag)
    if name is None:
        warnings.warn(f"'{root / LATEST}' does not exist, so nothing was loaded", stacklevel=3)
        return None
    return require_ours(root, name)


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
