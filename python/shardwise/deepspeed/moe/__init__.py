"""What scripts call whether or not their model has experts. It does not split them."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.moe import utils

__all__ = ["utils"]
__getattr__ = refuse_others(__name__)
