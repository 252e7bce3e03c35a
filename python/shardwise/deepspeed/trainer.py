"""The Transformers `Trainer` and `TrainingArguments`, for a script with a DeepSpeed config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardwise import trainer
from shardwise._base.errors import InvalidInput
from shardwise.deepspeed import _build
from shardwise.deepspeed._config import Config
from shardwise.deepspeed._config.source import Source
from shardwise.deepspeed._engine import checkpoints

__all__ = ["Trainer", "TrainingArguments"]


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """`transformers.TrainingArguments` that keep `deepspeed` for this module's `Trainer`.

    The stock class would start DeepSpeed itself. All other fields are the stock ones.

    Args:
        deepspeed: The DeepSpeed config, as a path or a dict.

    Examples:
        >>> from shardwise.deepspeed.trainer import TrainingArguments
        >>> args = TrainingArguments("out", deepspeed="ds_config.json", use_cpu=True)
    """

    def __post_init__(self) -> None:
        config = vars(self)["deepspeed"]
        self.deepspeed = None
        super().__post_init__()
        self.deepspeed = config


class Trainer(trainer.Trainer):
    """A `shardwise.trainer.Trainer` that follows a DeepSpeed config.

    The config's `"auto"` values come from the training arguments, and its other values must agree
    with them. Without an `optimizer` or a `scheduler` section, the Trainer's own is used. As under
    DeepSpeed, `bf16` and `fp16` cast the weights.

    Args:
        *args: The arguments of `transformers.Trainer`.
        config: The config, as a path or a dict, if the training arguments have no `deepspeed`.
            Use it with another class of arguments than this module's.
        **kwargs: The keywords of `shardwise.trainer.Trainer`, including `sharding`.

    Raises:
        InvalidInput: There is not exactly one config, it disagrees with the arguments, or it has
            `torch_autocast`.

    Examples:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from shardwise.deepspeed.trainer import Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1))
        >>> data = [{"input_ids": text, "labels": text} for text in torch.randint(100, (8, 4))]
        >>> config = {"train_batch_size": "auto", "zero_optimization": {"stage": 2}}
        >>> args = TrainingArguments(
        ...     "out", deepspeed=config, max_steps=1, use_cpu=True, disable_tqdm=True
        ... )
        >>> trainer = Trainer(model, args, train_dataset=data)
        >>> result = trainer.train()
        {'train_runtime': ...}
    """

    def __init__(self, *args: Any, config: Source | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (config is None) == (not self.args.deepspeed):
            raise InvalidInput("Trainer needs exactly one of config and args.deepspeed")
        self._source = self.args.deepspeed if config is None else config
        self._config = self._filled_config()
        _build.require_one_source(
            self._config, "optimizer", self.optimizer or self.optimizer_cls_and_kwargs
        )
        _build.require_one_source(self._config, "scheduler", self.lr_scheduler)
        self._config.sharding(self._sharding)
        if self._config["torch_autocast.enabled"]:
            raise InvalidInput(
                f"{self._config.title}: the Trainer does not take torch_autocast; for that, use "
                "shardwise.trainer.Trainer with bf16=True or fp16=True"
            )
        # As under DeepSpeed, the weights are cast instead.
        self.accelerator.native_amp = False
        _build.cast(self.model, self._config)

    def _argument(self, name: str) -> tuple[Any, str]:
        return getattr(self.args, name), name

    def _filled_config(self) -> Config:
        config, args = Config(self._source), self.args
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps
        config.fill(
            {
                "train_batch_size": (batch * args.world_size, "the Trainer's total batch size"),
                "train_micro_batch_size_per_gpu": self._argument("per_device_train_batch_size"),
                "gradient_accumulation_steps": self._argument("gradient_accumulation_steps"),
                "gradient_clipping": self._argument("max_grad_norm"),
                "fp16.enabled": (args.fp16 or args.fp16_full_eval, "fp16"),
                "bf16.enabled": (args.bf16 or args.bf16_full_eval, "bf16"),
            },
            where_absent=True,
        )
        betas = (args.adam_beta1, args.adam_beta2)
        config.fill(
            {
                "optimizer.params.lr": self._argument("learning_rate"),
                "optimizer.params.betas": (betas, "(adam_beta1, adam_beta2)"),
                "optimizer.params.eps": self._argument("adam_epsilon"),
                "optimizer.params.weight_decay": self._argument("weight_decay"),
                "scheduler.params.warmup_max_lr": self._argument("learning_rate"),
            }
        )
        if "scheduler.params.warmup_min_lr" in config.auto:
            config.given["scheduler.params.warmup_min_lr"] = 0
        return config

    def _prepare_for_training(
        self, max_steps: int, *args: Any, **kwargs: Any
    ) -> tuple[nn.Module, Any]:
        self._config = self._filled_config()
        warmup = max(1, self.args.get_warmup_steps(max_steps))
        self._config.fill(
            {
                "scheduler.params.total_num_steps": (max_steps, "the number of training steps"),
                "scheduler.params.warmup_num_steps": (warmup, "warmup_steps"),
            }
        )
        self._config.require_filled("since TrainingArguments has no such setting")
        _build.cast(self.model, self._config)  # model_init makes a new one.
        prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        if self.is_world_process_zero():
            _build.print_notes(self._config, self._sharding)
        return prepared

    def _shard_keywords(self) -> dict[str, Any]:
        keywords = _build.shard_keywords(self._config, self.model, self.optimizer, self._sharding)
        return {"timeout": self.args.ddp_timeout, **keywords}

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Makes the config's optimizer, or else the stock one, unless there is one already.

        Args:
            model: The model to optimize. By default it is the Trainer's.

        Examples:
            >>> trainer.create_optimizer() is trainer.optimizer
            True
        """
        if self.optimizer is None and self._config.optimizer:
            self.optimizer = _build.make_optimizer(self._config, model or self.model, None)
        # Before Transformers 5.3 the stock method takes no model.
        return super().create_optimizer(*(() if model is None else (model,)))

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> Any:
        """Makes the config's scheduler, or else the stock one, unless there is one already.

        Args:
            num_training_steps: The length of the run, for the stock scheduler.
            optimizer: The optimizer to schedule. By default it is the Trainer's.

        Examples:
            >>> trainer.create_scheduler(num_training_steps=100) is trainer.lr_scheduler
            True
        """
        if self.lr_scheduler is None and self._config.scheduler:
            self.lr_scheduler = _build.make_scheduler(self._config, optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        if isinstance(data, torch.Tensor) and data.is_floating_point() and self._config.precision:
            return data.to(_build.DTYPES[self._config.precision])
        return data

    def _sharded_folder(self, checkpoint: str) -> Path | None:
        """A checkpoint that DeepSpeed wrote has it under its tag, once it is imported."""
        tag = checkpoints.read_latest(Path(checkpoint))
        ours = super()._sharded_folder(checkpoint)
        return ours if ours or tag is None else checkpoints.require_ours(Path(checkpoint), tag)
