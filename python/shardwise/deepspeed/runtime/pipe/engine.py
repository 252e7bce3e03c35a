"""The module in which DeepSpeed defines its pipeline engine."""

from importlib import import_module
from typing import Any

from shardwise.deepspeed._namespace import refuse_others

PipelineEngine: Any

__all__ = ["PipelineEngine"]
_refuse = refuse_others(__name__)


def __getattr__(name: str) -> Any:
    # The engine imports this package, so it is looked up late.
    return getattr(import_module("shardwise.deepspeed"), name) if name in __all__ else _refuse(name)
