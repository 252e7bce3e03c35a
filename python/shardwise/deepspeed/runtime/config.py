"""A config's main values, for scripts that read them before `initialize`."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._config import STAGE, Config
from shardwise.deepspeed._config.source import Source
from shardwise.deepspeed._mpu import data_parallel_size
from shardwise.deepspeed._namespace import missing, refuse_others

__all__ = [
    "ADAGRAD_OPTIMIZER",
    "ADAMW_OPTIMIZER",
    "ADAM_OPTIMIZER",
    "DEEPSPEED_OPTIMIZERS",
    "LAMB_OPTIMIZER",
    "LION_OPTIMIZER",
    "MUON_OPTIMIZER",
    "ONEBIT_ADAM_OPTIMIZER",
    "ONEBIT_LAMB_OPTIMIZER",
    "ZERO_ONE_ADAM_OPTIMIZER",
    "DeepSpeedConfig",
]
__getattr__ = refuse_others(__name__)

ADAGRAD_OPTIMIZER = "adagrad"
ADAM_OPTIMIZER = "adam"
ADAMW_OPTIMIZER = "adamw"
LAMB_OPTIMIZER = "lamb"
LION_OPTIMIZER = "lion"
MUON_OPTIMIZER = "muon"
ONEBIT_ADAM_OPTIMIZER = "onebitadam"
ONEBIT_LAMB_OPTIMIZER = "onebitlamb"
ZERO_ONE_ADAM_OPTIMIZER = "zerooneadam"
DEEPSPEED_OPTIMIZERS = [globals()[name] for name in __all__ if name.endswith("_OPTIMIZER")]


def optimizer_name_in(config: Config) -> str | None:
    name: str | None = config["optimizer.type"]
    return name.lower() if name and name.lower() in DEEPSPEED_OPTIMIZERS else name


class DeepSpeedConfig:
    """Checks a config as `initialize` does, and completes its batch sizes for the running ranks.

    Args:
        config: The config, as a path or a dict.
        mpu: As for `initialize`. `world_size` is then its number of data-parallel ranks.
        mesh_device: Must be `None`.

    Examples:
        >>> import shardwise.deepspeed as deepspeed
        >>> config = {"train_batch_size": 8, "gradient_accumulation_steps": 2}
        >>> deepspeed.DeepSpeedConfig(config).train_micro_batch_size_per_gpu
        4
    """

    def __init__(self, config: Source, mpu: Any = None, mesh_device: None = None) -> None:
        if mesh_device is not None:
            raise InvalidInput("mesh_device is for sequence parallelism, which is not supported")
        values = Config(config)
        values.require_filled("in DeepSpeedConfig; give the values")
        self._param_dict = values.document
        self.global_rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = data_parallel_size(mpu)

        batch = values.batch(self.world_size)
        self.train_batch_size = batch.total
        self.train_micro_batch_size_per_gpu = batch.micro
        self.gradient_accumulation_steps = batch.accumulation
        self.gradient_clipping = values["gradient_clipping"]
        self.steps_per_print = values["steps_per_print"]
        self.zero_optimization_stage, self.zero_enabled = values[STAGE], values[STAGE] > 0
        self.zero_config = SimpleNamespace(stage=values[STAGE])
        self.float16_config = SimpleNamespace(enabled=values["fp16.enabled"])
        self.bfloat16_config = SimpleNamespace(enabled=values["bf16.enabled"])

        self.optimizer_name = optimizer_name_in(values)
        self.optimizer_params = (values.document.get("optimizer") or {}).get("params")
        self.scheduler_name = values["scheduler.type"]
        self.scheduler_params = (values.document.get("scheduler") or {}).get("params")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> None:
            ours = [key for key in vars(self) if not key.startswith("_")]
            raise AttributeError(missing(f"DeepSpeedConfig().{name}", ours))
