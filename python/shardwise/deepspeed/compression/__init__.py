"""Two helpers that scripts import from here. There is no model compression."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.compression import helper

__all__ = ["helper"]
__getattr__ = refuse_others(__name__)
