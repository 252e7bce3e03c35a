"""The module in which DeepSpeed defines its pipeline engine."""

from typing import Any

from shardwise.deepspeed._namespace import refuse_others

PipelineEngine: Any

__all__ = ["PipelineEngine"]
__getattr__ = refuse_others(__name__, PipelineEngine="_engine")
