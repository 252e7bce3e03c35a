"""DeepSpeed's API and JSON configs, on shardwise.

Put `shardwise run` before a script's command, or change its `import deepspeed` to
`import shardwise.deepspeed as deepspeed`. DeepSpeed need not be installed. A name that this package
lacks raises an error that says what to use, and `shardwise explain ds_config.json` says what each
key of a config does.

Examples:
    >>> import torch
    >>> import shardwise.deepspeed as deepspeed
    >>> model = torch.nn.Linear(4, 2)
    >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
    >>> engine, *_ = deepspeed.initialize(model=model, config=config)
    >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).sum())
    >>> engine.step()
"""

from argparse import ArgumentParser
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.deepspeed._namespace import refuse_others

if TYPE_CHECKING:
    from shardwise.deepspeed import (
        accelerator,
        checkpoint,
        comm,
        compression,
        moe,
        ops,
        pipe,
        runtime,
        utils,
        zero,
    )
    from shardwise.deepspeed._engine import DeepSpeedEngine
    from shardwise.deepspeed._engine import PipelineEngine as PipelineEngine
    from shardwise.deepspeed._initialize import initialize
    from shardwise.deepspeed._job import init_distributed
    from shardwise.deepspeed.accelerator import get_accelerator
    from shardwise.deepspeed.pipe import PipelineModule
    from shardwise.deepspeed.runtime.activation_checkpointing import checkpointing
    from shardwise.deepspeed.runtime.config import DeepSpeedConfig
    from shardwise.deepspeed.utils import log_dist, logger

__all__ = [
    "DeepSpeedConfig",
    "DeepSpeedEngine",
    "PipelineModule",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "checkpointing",
    "comm",
    "compression",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "logger",
    "moe",
    "ops",
    "pipe",
    "runtime",
    "utils",
    "zero",
]

# This is the release whose calls and configs are followed. Trainers compare it with what they need.
__version__ = "0.19.9+shardwise"

# `shardwise explain` needs this package, but not the seconds that importing torch takes.
_HOMES = {
    "DeepSpeedConfig": "runtime.config",
    "DeepSpeedEngine": "_engine",
    "PipelineEngine": "_engine",
    "PipelineModule": "pipe",
    "checkpointing": "runtime.activation_checkpointing",
    "get_accelerator": "accelerator",
    "init_distributed": "_job",
    "initialize": "_initialize",
    "log_dist": "utils",
    "logger": "utils",
}
_refuse = refuse_others(__name__)


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Adds DeepSpeed's two flags to a script's command line.

    `initialize(args=...)` reads `--deepspeed_config`. `--deepspeed` is for the script's own use.

    Args:
        parser: The script's parser.

    Returns:
        The same parser.

    Examples:
        >>> import argparse
        >>> import shardwise.deepspeed as deepspeed
        >>> parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
        >>> parser.parse_args(["--deepspeed_config", "ds_config.json"]).deepspeed_config
        'ds_config.json'
    """
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="the JSON config")
    return parser


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return import_module(f"{__name__}.{name}") if name in __all__ else _refuse(name)
