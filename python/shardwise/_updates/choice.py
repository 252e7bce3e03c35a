"""Which kind of update runs an optimizer."""

from typing import cast

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import parameters_of, reachable
from shardwise._base.options import require_one_of
from shardwise._probe.probe import NEEDS, Needs, probe
from shardwise._updates.custom import CustomUpdate
from shardwise._updates.fused import CompressedUpdate, FusedUpdate
from shardwise._updates.list_update import ListUpdate
from shardwise._updates.optimizer_list import OptimizerList
from shardwise._updates.update import Update
from shardwise.optim._compressed import Compressed, OneBitAdam, OneBitLamb, ZeroOneAdam
from shardwise.optim._lookahead import fused_rule


def choose_update(optimizer: torch.optim.Optimizer, needs: Needs | None) -> Update:
    if needs is not None:
        require_one_of("needs", needs, NEEDS)
    if isinstance(optimizer, OptimizerList):
        return ListUpdate(optimizer, [choose_update(item, needs) for item in optimizer.optimizers])
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise InvalidInput("a differentiable optimizer cannot be sharded: its step is in the graph")
    for parameter in parameters_of(optimizer):
        if getattr(parameter, "grad_dtype", parameter.dtype) not in (None, parameter.dtype):
            raise InvalidInput(
                "grad_dtype is not supported: gradients are summed in fp32 without it"
            )
    if type(optimizer) in (OneBitAdam, OneBitLamb, ZeroOneAdam):
        return CompressedUpdate(optimizer, cast(Compressed, optimizer)._rule)
    if any(isinstance(part, Compressed) for part in reachable(optimizer)):
        raise InvalidInput(
            f"{type(optimizer).__name__} wraps or subclasses a compressed optimizer, which would "
            "then compress nothing; pass OneBitAdam, ZeroOneAdam or OneBitLamb itself to shard()"
        )
    if rule := fused_rule(optimizer):
        return FusedUpdate(optimizer, rule)
    return CustomUpdate(optimizer, probe(optimizer, needs))
