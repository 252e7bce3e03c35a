"""The names of the schedules that a config can ask for."""

from shardwise.deepspeed._config.types import SCHEDULERS
from shardwise.deepspeed._namespace import refuse_others

__all__ = ["VALID_LR_SCHEDULES"]
__getattr__ = refuse_others(__name__)

VALID_LR_SCHEDULES = [scheduler.name for scheduler in SCHEDULERS]
