"""The engine's model, place and settings, and the methods that read them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.loss_scale import DynamicLossScale
from shardwise.deepspeed import _job
from shardwise.deepspeed._build import DTYPES
from shardwise.deepspeed._config import STAGE, Config
from shardwise.deepspeed._config.batch import Batch
from shardwise.deepspeed._mpu import Groups
from shardwise.deepspeed.runtime.config import optimizer_name_in


def autocast_dtype(config: Config) -> torch.dtype | None:
    if not config["torch_autocast.enabled"]:
        return None
    name = config.dtype("torch_autocast.dtype")
    return DTYPES[name] if name else torch.get_autocast_dtype(_job.device().type)


class Parts(NamedTuple):
    """What `initialize` makes an engine from."""

    module: nn.Module
    sharded: ShardedOptimizer
    config: Config
    groups: Groups
    loader: Iterable[Any] | None
    scheduler: Any
    trains: bool


class Settings(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        sharded, config, groups = parts.sharded, parts.config, parts.groups
        self.module = parts.module
        self.config = config.document
        self.device = _job.device()
        self.global_rank, self.local_rank = dist.get_rank(), _job.local_rank()
        self.world_size, self.dp_world_size = dist.get_world_size(), groups.data_size
        self.mp_world_size = self.world_size // self.dp_world_size
        self.mpu = groups.mpu
        self._groups = groups
        self._sharded = sharded
        self._settings = config
        self._trains = parts.trains
        self._batch = config.batch(self.dp_world_size)

        # Without a scale in the config, fp16 weights and fp16 autocast get a dynamic one.
        scale = config.loss_scale
        self._is_scale_dynamic = (
            isinstance(scale, DynamicLossScale) if scale else sharded.loss_scale != 1
        )

    def _set_batch(self, batch: Batch) -> None:
        self._batch = batch

    @property
    def data_parallel_group(self) -> dist.ProcessGroup | None:
        """The ranks that hold the same part of the model. Without an `mpu`, all do.

        Examples:
            >>> engine.data_parallel_group.size()
            1
        """
        return self._groups.data or dist.group.WORLD

    def optimizer_name(self) -> str | None:
        """Returns the class name of the script's optimizer, or else the config's type, or `None`.

        As in DeepSpeed, its own types are in lower case.

        Examples:
            >>> engine.optimizer_name()
            'adamw'
        """
        if self._settings.optimizer is None:
            return type(self._sharded.unwrapped).__name__ if self._trains else None
        return optimizer_name_in(self._settings)

    def dynamic_loss_scale(self) -> bool:
        """Returns whether there is a loss scale that adapts.

        Examples:
            >>> engine.dynamic_loss_scale()
            False
        """
        return self._is_scale_dynamic

    def managed_gradient_accumulation(self) -> bool:
        """Returns whether the engine counts micro-batches. If not, every `step` updates.

        Examples:
            >>> engine.managed_gradient_accumulation()
            True
        """
        return bool(self._settings["managed_gradient_accumulation"])

    def get_lr(self) -> list[float]:
        """Returns each parameter group's learning rate.

        Examples:
            >>> engine.get_lr()
            [0.01]
        """
        return [group["lr"] for group in self._sharded.param_groups]

    def get_mom(self) -> list[Any]:
        """Returns each parameter group's `betas`, or else its `momentum`.

        Examples:
            >>> engine.get_mom()
            [(0.9, 0.999)]
        """
        return [g.get("betas", g.get("momentum", 0.0)) for g in self._sharded.param_groups]

    def train_batch_size(self) -> int:
        """Returns the samples per update, on all ranks together.

        Examples:
            >>> engine.train_batch_size()
            8
        """
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        """Returns the samples per micro-batch, on one rank.

        Examples:
            >>> engine.train_micro_batch_size_per_gpu()
            4
        """
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        """Returns the micro-batches per update, on one rank.

        Examples:
            >>> engine.gradient_accumulation_steps()
            2
        """
        return self._batch.accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        """Returns the total batch size, the micro-batch size and the accumulation steps.

        Examples:
            >>> engine.get_batch_info()
            (8, 4, 2)
        """
        return self._batch.total, self._batch.micro, self._batch.accumulation

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of micro-batches per update.

        Args:
            train_batch_size: Samples per update: a multiple of the micro-batch times the
                data-parallel ranks.

        Examples:
            >>> engine.set_train_batch_size(16)
            >>> engine.gradient_accumulation_steps()
            4
        """
        if train_batch_size < 1:
            raise InvalidInput(f"train_batch_size must be at least 1, but is {train_batch_size}")
        self._set_batch(Batch.solve(train_batch_size, self._batch.micro, None, self.dp_world_size))

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Changes the micro-batch size that the engine counts with, but not that of its loader.

        Args:
            micro_batch_size: Samples per micro-batch on each rank.

        Examples:
            >>> engine.set_train_micro_batch_size(8)
            >>> engine.train_batch_size()
            16
        """
        self._set_batch(replace(self._batch, micro=micro_batch_size))

    def gradient_clipping(self) -> float:
        """Returns the config's limit on the global gradient norm. It is 0 if there is none.

        Examples:
            >>> engine.gradient_clipping()
            1.0
        """
        return float(self._settings["gradient_clipping"])

    def steps_per_print(self) -> int | None:
        """Returns the updates between two lines of progress, or `None` if none are printed.

        Examples:
            >>> engine.steps_per_print() is None
            True
        """
        interval: int | None = self._settings["steps_per_print"]
        return interval

    def zero_optimization_stage(self) -> int:
        """Returns the config's ZeRO stage, from 0 to 3.

        Examples:
            >>> engine.zero_optimization_stage()
            1
        """
        return int(self._settings[STAGE])

    def zero_optimization(self) -> bool:
        """Returns whether the ZeRO stage is above 0.

        Examples:
            >>> engine.zero_optimization()
            True
        """
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        """Returns whether the ZeRO stage is 2 or 3.

        Examples:
            >>> engine.zero_optimization_partition_gradients()
            False
        """
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        """Returns whether the ZeRO stage is 3.

        Examples:
            >>> engine.zero_optimization_partition_weights()
            False
        """
        return self.zero_optimization_stage() == 3

    def fp16_enabled(self) -> bool:
        """Returns whether the config casts the model to fp16.

        Examples:
            >>> engine.fp16_enabled()
            False
        """
        return self._settings.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        """Returns whether the config casts the model to bf16.

        Examples:
            >>> engine.bfloat16_enabled()
            False
        """
        return self._settings.precision == "bf16"

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Returns whether the config lets a trainer gather a stage-3 model on rank 0 to save it.

        Examples:
            >>> engine.zero_gather_16bit_weights_on_model_save()
            False
        """
        section = self.config.get("zero_optimization")
        given = section.items() if isinstance(section, dict) else ()
        return any(value is True for key, value in given if key.endswith("weights_on_model_save"))
