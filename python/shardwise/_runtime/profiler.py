"""Shows the phases of a step in `torch.profiler`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.native import core


def profiler_range(name: str, unit: str = "") -> AbstractContextManager[Any]:
    if not torch_compat.is_profiling():
        return nullcontext()
    return torch.profiler.record_function(f"shardwise::{name} {unit}".rstrip())


core.set_profiler(is_enabled=torch_compat.is_profiling, range_of=profiler_range)
