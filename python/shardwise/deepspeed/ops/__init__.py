"""The optimizer classes that DeepSpeed scripts import."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.ops import adagrad, adam, lamb, lion

__all__ = ["adagrad", "adam", "lamb", "lion"]
__getattr__ = refuse_others(__name__)
