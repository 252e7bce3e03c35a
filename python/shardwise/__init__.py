"""Sharded optimizers for PyTorch, with the maths of one process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise._base.errors import CommunicationError, Error, InvalidInput, NonFiniteError
from shardwise._base.loss_scale import DynamicLossScale

if TYPE_CHECKING:
    from shardwise import optim
    from shardwise._api.shard import shard
    from shardwise._api.sharded import ShardedOptimizer
    from shardwise._base.reports import MemoryUse, StepReport
    from shardwise._check import check
    from shardwise._check.report import CheckReport

__version__ = "0.1.0"

__all__ = [
    "CheckReport",
    "CommunicationError",
    "DynamicLossScale",
    "Error",
    "InvalidInput",
    "MemoryUse",
    "NonFiniteError",
    "ShardedOptimizer",
    "StepReport",
    "check",
    "optim",
    "shard",
]

# Importing torch takes seconds, which the command line should not pay for nothing.
_HOMES = {
    "CheckReport": "_check.report",
    "MemoryUse": "_base.reports",
    "ShardedOptimizer": "_api.sharded",
    "StepReport": "_base.reports",
    "check": "_check",
    "shard": "_api.shard",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "optim":
            return import_module("shardwise.optim")
        if name in _HOMES:
            return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
