"""A second `initialize` on one model, as trainers make to evaluate it or to train it again."""

import gc
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.native import FLOATING
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._model.presharding.handover import take_back
from shardwise._model.presharding.parameters import Presharding
from shardwise._model.stage3.unsharding import unsharding_of
from shardwise.deepspeed import _job

_made: WeakKeyDictionary[ShardedOptimizer, None] = WeakKeyDictionary()


def remember(optimizer: ShardedOptimizer) -> None:
    _made[optimizer] = None


def _live_optimizers() -> list[ShardedOptimizer]:
    """They are the same on all ranks, and in the same order, since closing one is collective."""
    if _made:
        gc.collect()
    return [optimizer for optimizer in _made if optimizer._abandon.alive]


def stage3_optimizer_of(model: nn.Module) -> ShardedOptimizer | None:
    """An engine that only evaluates can share it with the one that trains."""
    found = {unsharding_of(p) for p in model.parameters() if p.dtype in FLOATING}
    if len(found) != 1 or None in found:
        return None
    return next((o for o in _live_optimizers() if o._runtime.unsharding in found), None)


def end_stage3(model: nn.Module, folder: Path | None = None, *, is_split: bool = False) -> None:
    """An earlier engine gives its shards back, so that the model is never whole. With a `folder`,
    they wait for the next one on disk. If the model `is_split`, the ranks hold different weights,
    which no store can take, so each rank's part becomes whole."""
    for unsharding in dict.fromkeys(filter(None, map(unsharding_of, model.parameters()))):
        owner = next((o for o in _live_optimizers() if o._runtime.unsharding is unsharding), None)
        if owner is None and not unsharding.is_abandoned:
            continue  # It belongs to a call of `shard`, which will say so.
        if not is_split and (dist.get_world_size() > 1 or folder):
            close = unsharding.remove if owner is None else partial(owner.close, keep_weights=False)
            presharding = Presharding.start(_job.device())
            if folder or isinstance(presharding.store.home, Path):
                presharding.store.home = folder or torch.device("cpu")
            take_back(unsharding, presharding, close)
        elif owner is not None:
            owner.close()


def end_training_of(parameters: Iterable[torch.Tensor]) -> None:
    wanted = set(parameters)
    for optimizer in _live_optimizers():
        if not wanted.isdisjoint(parameters_of(optimizer)):
            optimizer.close()
