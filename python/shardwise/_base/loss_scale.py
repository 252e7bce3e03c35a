"""The settings of a dynamic loss scale."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DynamicLossScale:
    """For `shard(loss_scale=...)`. With its defaults it is `"dynamic"`."""

    __module__ = "shardwise"

    initial: float = 65536
    window: int = 1000
    """Clean steps between doublings."""
    hysteresis: int = 2
    """Overflows that it takes to start halving."""
    minimum: float = 1
