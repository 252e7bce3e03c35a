"""The place of `checkpointing` in DeepSpeed."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.activation_checkpointing import checkpointing

__all__ = ["checkpointing"]
__getattr__ = refuse_others(__name__)
