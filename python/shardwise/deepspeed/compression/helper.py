"""The older place of two functions."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.utils.module_utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
__getattr__ = refuse_others(__name__)
