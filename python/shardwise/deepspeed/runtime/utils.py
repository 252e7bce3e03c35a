"""Helpers that scripts call: one for seeds, and one for a line about memory."""

import gc
import random

import numpy as np
import torch
import torch.distributed as dist

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.accelerator import get_accelerator

__all__ = ["see_memory_usage", "set_random_seed"]
__getattr__ = refuse_others(__name__)


def set_random_seed(seed: int) -> None:
    """Seeds the generators of Python, NumPy and torch on this rank.

    Args:
        seed: Any whole number. Each generator gets as many of its low bits as it takes.

    Examples:
        >>> from shardwise.deepspeed.runtime.utils import set_random_seed
        >>> set_random_seed(42)
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


def see_memory_usage(message: str, force: bool = False) -> None:
    """Prints rank 0's memory on its device, now and at its peak, and then resets the peak.

    Args:
        message: The start of the line.
        force: Without it the call does nothing.

    Examples:
        >>> from shardwise.deepspeed.runtime.utils import see_memory_usage
        >>> see_memory_usage("before training", force=True)
        before training: ... GiB allocated ...
    """
    if not force or (dist.is_initialized() and dist.get_rank() != 0):
        return
    gc.collect()
    device = get_accelerator()
    print(
        f"{message}: {device.memory_allocated() / 2**30:.2f} GiB allocated "
        f"(peak {device.max_memory_allocated() / 2**30:.2f}), "
        f"{device.memory_reserved() / 2**30:.2f} GiB reserved "
        f"(peak {device.max_memory_reserved() / 2**30:.2f}) on {device.current_device_name()}",
        flush=True,
    )
    device.reset_peak_memory_stats()
