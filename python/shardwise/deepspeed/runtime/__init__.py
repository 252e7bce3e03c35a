"""The parts of DeepSpeed's insides that trainers import."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime import (
    activation_checkpointing,
    base_optimizer,
    config,
    dataloader,
    engine,
    lr_schedules,
    pipe,
    utils,
    zero,
)

__all__ = [
    "activation_checkpointing",
    "base_optimizer",
    "config",
    "dataloader",
    "engine",
    "lr_schedules",
    "pipe",
    "utils",
    "zero",
]
__getattr__ = refuse_others(__name__)
