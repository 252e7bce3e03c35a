"""The parts of DeepSpeed's insides that trainers import."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime import lr_schedules, zero

__all__ = ["lr_schedules", "zero"]
__getattr__ = refuse_others(__name__)
