"""The logger that trainers and scripts set and write to. shardwise itself logs nothing to it."""

import logging
import sys

from shardwise.deepspeed._namespace import refuse_others

__all__ = ["logger"]
__getattr__ = refuse_others(__name__)

logger = logging.getLogger("DeepSpeed")
logger.propagate = False
if not logger.handlers:
    logger.addHandler(logging.StreamHandler(sys.stdout))
