"""What trainers read of stage 3."""

from typing import Any

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.zero import partition_parameters

__all__ = ["partition_parameters"]
_refuse = refuse_others(__name__)


def __getattr__(name: str) -> Any:
    is_shared = name in ("GatheredParameters", "Init", "ZeroParamStatus")
    return getattr(partition_parameters, name) if is_shared else _refuse(name)
