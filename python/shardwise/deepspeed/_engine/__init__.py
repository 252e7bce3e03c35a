"""The engine that `initialize` returns. Each of its base classes has one job."""

from shardwise.deepspeed._engine.engine import ENGINES, DeepSpeedEngine
from shardwise.deepspeed._engine.pipeline import PipelineEngine
from shardwise.deepspeed._engine.settings import autocast_dtype

__all__ = ["ENGINES", "DeepSpeedEngine", "PipelineEngine", "autocast_dtype"]
