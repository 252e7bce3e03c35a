"""What trainers read of stage 3."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.zero import partition_parameters

__all__ = ["partition_parameters"]
__getattr__ = refuse_others(
    __name__, GatheredParameters="zero", Init="zero", ZeroParamStatus="zero"
)
