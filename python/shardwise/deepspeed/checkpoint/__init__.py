"""What trainers use to write a model's weights."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.checkpoint import utils

__all__ = ["utils"]
__getattr__ = refuse_others(__name__)
