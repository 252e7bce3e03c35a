"""A custom optimizer: its own code, on the tensors that this rank owns."""

from shardwise._updates.custom.update import CustomUpdate

__all__ = ["CustomUpdate"]
