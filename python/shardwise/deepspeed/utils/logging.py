"""The logger that trainers and scripts set and write to. shardwise itself logs nothing to it."""

import logging
import sys
from collections.abc import Sequence

import torch.distributed as dist

from shardwise.deepspeed._namespace import refuse_others

__all__ = ["log_dist", "logger"]
__getattr__ = refuse_others(__name__)

logger = logging.getLogger("DeepSpeed")
logger.propagate = False
if not logger.handlers:
    logger.addHandler(logging.StreamHandler(sys.stdout))


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Writes to `logger` on some ranks, or in any process before torch.distributed has started.

    Args:
        message: The text, which gets the rank in front.
        ranks: The ranks that write; `[-1]` for all. By default none does.
        level: As for `logging.log`.

    Examples:
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.utils.log_dist("loaded the data", ranks=[0])
    """
    rank = dist.get_rank() if dist.is_initialized() else -1
    if rank == -1 or {rank, -1}.intersection(ranks or ()):
        logger.log(level, "[Rank %d] %s", rank, message)
