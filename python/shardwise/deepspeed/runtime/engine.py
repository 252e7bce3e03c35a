"""The module in which DeepSpeed defines its engine."""

from typing import Any

from shardwise.deepspeed._namespace import refuse_others

DeepSpeedEngine: Any

__all__ = ["DeepSpeedEngine"]
__getattr__ = refuse_others(__name__, DeepSpeedEngine="_engine")
