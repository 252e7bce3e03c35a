"""The Transformers `Trainer`, with `shard` in place of DDP. It needs `shardwise[trainer]`."""

import os
import warnings
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardwise._api import old_trainer_loop
from shardwise._api.keywords import FILLERS, FOR_ANY_MODEL, require_data_parallel
from shardwise._api.shard import shard
from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._base.torch_compat import SCALER_CLEAN_STEPS
from shardwise._checkpoint.full_model import serving_reads, write_model_file
from shardwise._model import libraries
from shardwise._model.stage3.unsharding import unsharding_of

__all__ = ["Trainer"]

_FOLDER = "shardwise"
_HAS_OLD_LOOP = not hasattr(transformers.Trainer, "_prepare_for_training")
# The private methods that are overridden here. Without one, ranks could train unsynchronised.
_HOOKS = (
    *(old_trainer_loop.HOOKS if _HAS_OLD_LOOP else ("_clip_grad_norm", "_get_grad_norm")),
    "_save_optimizer_and_scheduler",
)


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that shards its optimizer. Launch it with `torchrun`.

    The data, optimizer, schedule, callbacks and logs are the stock Trainer's. Every rank must call
    `train`, `evaluate` and `save_model`. Without GPUs, pass `use_cpu=True` in the arguments.

    A `checkpoint-N` folder has a shardwise checkpoint in place of `optimizer.pt` and
    `scheduler.pt`, and resumes on any number of ranks and at any stage. The stock Trainer's
    checkpoints resume too.

    A model that fits no rank is built on the meta device, and `sharding` names its `weights`. At
    stage 3 a subclass's `ref_model`, as TRL's trainers have, is sharded too.

    Args:
        *args: The arguments of `transformers.Trainer`.
        sharding: Keywords of `shardwise.shard`, such as `{"stage": 3}`. It cannot have `group`,
            `model_group`, `tied` or `clip_norm`, which is `max_grad_norm` here.
        **kwargs: The keywords of `transformers.Trainer`.

    Raises:
        InvalidInput: DeepSpeed, FSDP, `DataParallel`, model parallelism, `auto_find_batch_size`
            or `save_on_each_node` is in use.

    Examples:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
        >>> from shardwise.trainer import Trainer
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1))
        >>> data = [{"input_ids": text, "labels": text} for text in torch.randint(100, (8, 4))]
        >>> args = TrainingArguments("out", max_steps=1, use_cpu=True, disable_tqdm=True)
        >>> trainer = Trainer(model, args, train_dataset=data, sharding={"stage": 3})
        >>> result = trainer.train()
        {'train_runtime': ...}
    """

    optimizer: Any
    lr_scheduler: Any
    _created_lr_scheduler: bool
    _sharded: ShardedOptimizer | None = None
    _filled: nn.Module | None = None

    def __init__(self, *args: Any, sharding: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if not all(hasattr(transformers.Trainer, hook) for hook in _HOOKS):
            raise InvalidInput(
                f"the Trainer of transformers {transformers.__version__} is built differently; "
                "pip install 'shardwise[trainer]' gets a version that fits"
            )
        self._sharding = dict(sharding or {})
        super().__init__(*args, **kwargs)
        self._require_plain_data_parallelism()

    def _require_plain_data_parallelism(self) -> None:
        args = self.args
        if self.is_deepspeed_enabled:
            raise InvalidInput(
                "DeepSpeed itself would run; for its configs, import Trainer and "
                "TrainingArguments from shardwise.deepspeed.trainer"
            )
        parts = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        if self.is_fsdp_enabled or self.is_model_parallel or args.n_gpu > 1 or parts > 1:
            raise InvalidInput(
                "FSDP, DataParallel or model parallelism is in use; launch one process per "
                "device with torchrun, each with the plain model"
            )
        if args.world_size != int(os.environ.get("WORLD_SIZE", args.world_size)):
            raise InvalidInput("the Trainer sees no other ranks; without GPUs, pass use_cpu=True")
        if args.auto_find_batch_size:
            raise InvalidInput("auto_find_batch_size would restart one rank without the others")
        if args.save_on_each_node:
            raise InvalidInput("all ranks save to one shared folder; turn save_on_each_node off")
        if "clip_norm" in self._sharding:
            raise InvalidInput("sharding cannot have clip_norm; pass max_grad_norm instead")
        require_data_parallel(self._sharding, "sharding")

    def _shard_keywords(self) -> dict[str, Any]:
        return {
            "loss_scale": "dynamic" if self.accelerator.mixed_precision == "fp16" else None,
            "timeout": self.args.ddp_timeout,
            "broadcast_buffers": self.args.ddp_broadcast_buffers is not False,
            "clip_norm": self.args.max_grad_norm if self.args.max_grad_norm > 0 else None,
            "overlap_step": "auto",
            **self._sharding,
        }

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Any]:
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        # `training_step` divides the loss. Transformers 5.2 to 5.4 have Accelerate divide it again.
        self.accelerator.gradient_accumulation_steps = 1
        # "Evaluation mode" gives autocast and torch.compile, but no DDP.
        self.model_wrapped = self.accelerator.prepare_model(
            self.model,
            device_placement=False if _is_meta(self.model) else None,
            evaluation_mode=True,
        )
        self._tie_and_create_optimizer()
        self.create_scheduler(num_training_steps=max_steps)
        self._shard_and_resume(resume_from_checkpoint)

        for_accelerate = _ForAccelerate(self.optimizer)
        self.accelerator.scaler, self.accelerator._optimizers = for_accelerate, [for_accelerate]
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """What comes after training finds plain weights, also with `overlap_step`."""
        # Older versions pass the checkpoint's batch size, which suits only its rank count.
        kwargs["batch_size"] = self.args.train_batch_size
        with ExitStack() as stack:
            if _HAS_OLD_LOOP:
                checkpoint = kwargs["resume_from_checkpoint"]
                stack.enter_context(old_trainer_loop.as_in_newer_versions(self, checkpoint))
            result = super()._inner_training_loop(*args, **kwargs)
        if self._sharded:
            self._sharded._runtime.wait_for_step()
        return result

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`shard` gives memory to a model that has none."""
        if not _is_meta(model):
            super()._move_model_to_device(model, device)

    def _shard(self) -> ShardedOptimizer:
        if self._sharded is not None and self.optimizer is self._sharded:
            return self._sharded
        if self._sharded is not None:
            self._sharded.close()
        keywords = self._shard_keywords()
        reference = getattr(self, "ref_model", None)
        if keywords.get("stage") == 3 and isinstance(reference, nn.Module):
            _shard_reference(reference, keywords)
        if self._filled is self.model:
            keywords |= dict.fromkeys(FILLERS)
        self.optimizer = self._sharded = shard(self.model, self.optimizer, **keywords)
        self._filled = self.model
        return self._sharded

    def _fill_model(self) -> None:
        """Call this before anything that needs the model's values, and may come before training."""
        if self._filled is not self.model and (_is_meta(self.model) or "weights" in self._sharding):
            self._tie_and_create_optimizer()
            self._shard()

    def _tie_and_create_optimizer(self) -> None:
        """Transformers 5.0 ties no weights of a model that is built on the meta device."""
        inner = libraries.pretrained_model_in(self.model)
        if _HAS_OLD_LOOP and self.optimizer is None and inner is not None and _is_meta(inner):
            inner.tie_weights(recompute_mapping=False)
        self.create_optimizer()

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """An evaluation starts with this."""
        self._fill_model()
        return super()._wrap_model(model, *args, **kwargs)

    def _shard_and_resume(self, checkpoint: str | None) -> None:
        folder = self._sharded_folder(checkpoint) if checkpoint else None
        sharded = self._shard()
        if checkpoint and folder is not None:
            scheduler = sharded.load(folder)["lr_scheduler"]
            if scheduler is None:  # An imported checkpoint may have it in the stock file.
                stock = Path(checkpoint, transformers.trainer.SCHEDULER_NAME)
                scheduler = torch.load(stock, weights_only=True)
            self.lr_scheduler.load_state_dict(scheduler)
        elif checkpoint:
            self._load_stock_state(checkpoint)

    def _load_stock_state(self, checkpoint: str) -> None:
        """On the CPU, where the stock method would put the whole state on each rank's device."""
        names = (transformers.trainer.OPTIMIZER_NAME, transformers.trainer.SCHEDULER_NAME)
        files = [Path(checkpoint, name) for name in names]
        if all(file.is_file() for file in files):
            for part, file in zip((self.optimizer, self.lr_scheduler), files, strict=True):
                part.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        else:
            warnings.warn(
                f"'{checkpoint}' has no optimizer state, so that starts anew", stacklevel=2
            )
        self._load_scaler(checkpoint)

    def _sharded_folder(self, checkpoint: str) -> Path | None:
        folder = Path(checkpoint, _FOLDER)
        return folder if folder.is_dir() else None

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Runs the forward and backward pass of one micro-batch. `train` calls it.

        Args:
            *args: As for the stock method: the model and its inputs.
            **kwargs: As for the stock method.

        Returns:
            The micro-batch's loss.

        Examples:
            >>> class LoggingTrainer(Trainer):
            ...     def training_step(self, *args, **kwargs):
            ...         loss = super().training_step(*args, **kwargs)
            ...         print(loss.item())
            ...         return loss
        """
        assert self._sharded is not None
        with nullcontext() if self.accelerator.sync_gradients else self._sharded.no_sync():
            return super().training_step(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The step clips."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """It is known only after the step."""

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        report = self._sharded and self._sharded._last_step
        super()._maybe_log_save_evaluate(tr_loss, report and report.grad_norm, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the whole model for `from_pretrained`, even at stage 3. Every rank must call it.

        Args:
            output_dir: The folder. By default it is the `output_dir` of the arguments.
            _internal_call: Set by the Trainer itself when it writes a checkpoint.

        Examples:
            >>> trainer.save_model("tuned")
        """
        self._fill_model()
        if self._sharded is None or not any(map(unsharding_of, self.model.parameters())):
            super().save_model(output_dir, _internal_call)
            return
        with serving_reads(self._sharded._runtime):
            if self.args.should_save:
                self._save_sharded_model(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_sharded_model(self, folder: str) -> None:
        tensors = self.model.state_dict(keep_vars=True)
        if libraries.is_peft_model(self.model):
            # peft picks the adapters, and what it passes over is never gathered.
            chosen = {n: t.detach().clone() if t.requires_grad else t for n, t in tensors.items()}
            self._save(folder, chosen)
            return
        for name, original in getattr(self.model, "all_tied_weights_keys", {}).items():
            if tensors.get(name) is tensors.get(original):
                tensors.pop(name, None)
        self._save(folder, {})
        write_model_file(Path(folder, transformers.utils.SAFE_WEIGHTS_NAME), tensors)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self._sharded is not None
        self._sharded.save(
            Path(output_dir, _FOLDER),
            {"lr_scheduler": self.lr_scheduler.state_dict()},
            frozen=not libraries.is_peft_model(self.model),
        )

    def _save_scaler(self, output_dir: str) -> None:
        """The loss scale is saved with the optimizer."""

    def _load_scaler(self, checkpoint: str) -> None:
        """From the stock Trainer's GradScaler. A fixed scale stays as it was given."""
        assert self._sharded is not None
        path = Path(checkpoint, transformers.trainer.SCALER_NAME)
        if not path.is_file() or not (saved := torch.load(path, weights_only=True)):
            return
        try:
            core.resume_loss_scale(self._sharded._engine, saved["scale"], saved[SCALER_CLEAN_STEPS])
        except (InvalidInput, LookupError, TypeError) as error:
            raise InvalidInput(f"'{path}' is not a GradScaler's state: {error}") from error

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        if self._sharded_folder(resume_from_checkpoint) is None:
            self._fill_model()
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        assert self._sharded is not None
        self.accelerator.wait_for_everyone()
        if folder := self._sharded_folder(self.state.best_model_checkpoint):
            self._sharded.load(folder)
        else:
            super()._load_best_model()
        # Rank 0 may go on to delete checkpoints.
        self.accelerator.wait_for_everyone()


def _is_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def _shard_reference(model: nn.Module, keywords: dict[str, Any]) -> None:
    if not any(map(unsharding_of, model.parameters())):
        names = FOR_ANY_MODEL + (FILLERS if _is_meta(model) else ())
        shared = {name: keywords[name] for name in names if name in keywords}
        shard(model, None, stage=3, verbose=False, **shared)


class _ForAccelerate:
    """All that an Accelerator asks of a GradScaler and of an optimizer in the training loop."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer = optimizer
        self.scale = optimizer.scale

    @property
    def step_was_skipped(self) -> bool:
        report = self._optimizer._last_step
        return report is not None and report.skipped
