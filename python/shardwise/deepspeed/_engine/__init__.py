"""The engine that `initialize` returns. Each of its base classes has one job."""

from shardwise.deepspeed._engine.engine import ENGINES, DeepSpeedEngine
from shardwise.deepspeed._engine.pipeline import PipelineEngine
from shardwise.deepspeed._engine.settings import Parts, autocast_dtype

__all__ = ["ENGINES", "DeepSpeedEngine", "Parts", "PipelineEngine", "autocast_dtype"]
