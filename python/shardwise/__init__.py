"""Sharded optimizers for PyTorch, with the maths of one process.

`shard` takes a model and an optimizer, and replaces `DistributedDataParallel`: it averages the
gradients over the ranks, and divides the optimizer's state, the gradients and optionally the
weights among them. The same script runs under `python` as one rank and under `torchrun` as many.

| Name | Use |
|---|---|
| `shard`, `ShardedOptimizer` | Shard an optimizer, and train, save and load with the result |
| `optim` | Built-in optimizers on fused kernels |
| `check` | Find out how an optimizer of your own behaves under sharding |
| `shardwise.trainer` | Train with the Transformers `Trainer` |
| `shardwise.accelerate`, `shardwise.lightning` | Train with Accelerate or Lightning |
| `shardwise.deepspeed` | Run a script that was written for DeepSpeed |

Examples:
    >>> import torch
    >>> import shardwise as sw
    >>> model = torch.nn.Linear(4, 2)
    >>> opt = sw.shard(model, torch.optim.AdamW(model.parameters()), verbose=False)
    >>> for batch in torch.randn(3, 8, 4):
    ...     model(batch).square().mean().backward()
    ...     opt.step()
    ...     opt.zero_grad()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise._base.errors import CommunicationError, Error, InvalidInput, NonFiniteError
from shardwise._base.loss_scale import DynamicLossScale
from shardwise._base.reports import MemoryUse, StepReport

if TYPE_CHECKING:
    from shardwise import optim
    from shardwise._api.shard import shard
    from shardwise._api.sharded import ShardedOptimizer
    from shardwise._check import check
    from shardwise._check.report import CheckReport
    from shardwise._checkpoint.background import SaveHandle

__version__ = "0.2.0"

__all__ = [
    "CheckReport",
    "CommunicationError",
    "DynamicLossScale",
    "Error",
    "InvalidInput",
    "MemoryUse",
    "NonFiniteError",
    "SaveHandle",
    "ShardedOptimizer",
    "StepReport",
    "check",
    "optim",
    "shard",
]

# Importing torch takes seconds, which the command line should not pay for nothing.
_HOMES = {
    "CheckReport": "_check.report",
    "SaveHandle": "_checkpoint.background",
    "ShardedOptimizer": "_api.sharded",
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
