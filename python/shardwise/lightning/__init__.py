"""A strategy for Lightning's `Trainer`, in place of DDP. It needs `shardwise[lightning]`."""

from shardwise.lightning._strategy import ShardedStrategy

__all__ = ["ShardedStrategy"]
