"""The engine that `initialize` returns."""

import sys
import warnings
import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.files import as_folder
from shardwise._base.torch_compat import MODULES_TABLE, tree_map_only
from shardwise._checkpoint.full_model import full_state_dict
from shardwise.deepspeed import _checkpoints, _job
from shardwise.deepspeed._build import DTYPES
from shardwise.deepspeed._checkpoints import Folder, Progress
from shardwise.deepspeed._config import STAGE, Config
from shardwise.deepspeed._config.batch import Batch
from shardwise.deepspeed._namespace import missing
from shardwise.deepspeed.runtime.zero.partition_parameters import mark_as_sharded

ENGINES: "weakref.WeakSet[DeepSpeedEngine]" = weakref.WeakSet()


def autocast_dtype(config: Config) -> torch.dtype | None:
    if not config["torch_autocast.enabled"]:
        return None
    name = config.dtype("torch_autocast.dtype")
    return DTYPES[name] if name else torch.get_autocast_dtype(_job.device().type)


class DeepSpeedEngine(nn.Module):
    """A model with its sharded optimizer and its scheduler. `initialize` returns one.

    It is a `torch.nn.Module`. Calling it runs the model, and it has the model's attributes too.
    Call `backward` and `step` after every micro-batch; the engine counts them, and updates the
    weights at each accumulation boundary.

    Attributes:
        module: The model.
        optimizer: The `shardwise.ShardedOptimizer`, or `None` if the engine does not train.
        lr_scheduler: The scheduler, or `None`.
        training_dataloader: The loader of `training_data`, or `None`.
        config: The config, as a dict.
        device: This rank's device.
        global_rank: This rank's number in the job.
        local_rank: This rank's number on its node.
        world_size: The number of ranks.
        dp_world_size: The same number, since all ranks are data-parallel.
        global_steps: The updates so far, including skipped ones.
        global_samples: The samples of those updates, on all ranks.
        micro_steps: The calls of `step` so far.
        skipped_steps: The updates that were skipped because a gradient was not finite.

    Examples:
        The examples of the methods go on from this one.

        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> config = {
        ...     "train_micro_batch_size_per_gpu": 4,
        ...     "gradient_accumulation_steps": 2,
        ...     "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        ...     "zero_optimization": {"stage": 1},
        ... }
        >>> engine, *_ = deepspeed.initialize(model=torch.nn.Linear(4, 2), config=config)
        >>> batch = torch.ones(4, 4, device=engine.device)
        >>> for _ in range(2):
        ...     share = engine.backward(engine(batch).mean())
        ...     engine.step()
        >>> engine.micro_steps, engine.global_steps
        (2, 1)
    """

    def __init__(
        self, module: nn.Module, sharded: ShardedOptimizer, config: Config, *, trains: bool
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer = sharded if trains else None
        self.lr_scheduler: Any = None
        self.training_dataloader: Any = None
        self.config = config.document
        self.device = _job.device()
        self.global_rank, self.local_rank = dist.get_rank(), _job.local_rank()
        self.world_size = self.dp_world_size = dist.get_world_size()
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0

        self._sharded = sharded
        self._settings = config
        self._batch = config.batch(self.world_size)
        self._names: dict[torch.Tensor, str] = {p: name for name, p in module.named_parameters()}
        self._frozen = [parameter for parameter in self._names if not parameter.requires_grad]
        self._forced_boundary: bool | None = None
        self._steps_in_window = 0
        self._has_gradients = self._step_applied = False
        # A loss scale was tuned for the divided loss. Without one, the step divides, exactly.
        self._divides_loss = sharded.loss_scale != 1
        vars(sharded)["overflow"] = False
        if self.zero_optimization_stage() == 3:
            mark_as_sharded(self._names)
        ENGINES.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model, under the config's `torch_autocast` or `fp16.auto_cast` if it has one.

        Args:
            *args: The model's arguments.
            **kwargs: The model's keywords.

        Examples:
            >>> engine(batch).shape
            torch.Size([4, 2])
        """
        if self.fp16_enabled() and self._settings["fp16.auto_cast"]:
            args, kwargs = tree_map_only(torch.Tensor, _halved, (args, kwargs))
        dtype = autocast_dtype(self._settings)
        with torch.autocast(self.device.type, dtype) if dtype else nullcontext():
            return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of one micro-batch, in place of `loss.backward()`.

        Args:
            loss: The micro-batch's loss, neither scaled nor divided.
            retain_graph: As for `torch.Tensor.backward`.
            scale_wrt_gas: Whether the gradient is divided by the number of accumulation steps.

        Returns:
            This micro-batch's share of the update's loss.

        Examples:
            >>> share = engine.backward(engine(batch).mean())
        """
        optimizer = self._trained("backward")
        self._require_gradients_kept()
        steps = self._batch.accumulation
        with optimizer.no_sync() if self._waits_for_more() else nullcontext():
            self.scale(loss if scale_wrt_gas else loss * steps).backward(retain_graph=retain_graph)
        self._has_gradients = True
        return loss / steps if scale_wrt_gas else loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Scales a loss, for a script that calls `backward()` on the loss itself.

        Args:
            loss: The micro-batch's loss, neither scaled nor divided.

        Examples:
            >>> engine.scale(engine(batch).mean()).backward()
            >>> engine.step()
        """
        scaled = self._trained("scale").scale(loss)
        return scaled / self._batch.accumulation if self._divides_loss else scaled

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. Every rank must call it after every `backward`.

        At an accumulation boundary it clips, updates the weights, steps the scheduler and clears
        the gradients. A skipped update does not step the scheduler.

        Args:
            lr_kwargs: Keywords for the scheduler's `step`.

        Examples:
            >>> share = engine.backward(engine(batch).mean())
            >>> engine.step()
        """
        optimizer = self._trained("step")
        self._require_gradients_kept()
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(optimizer, lr_kwargs or {})
        else:
            self._steps_in_window += 1
        self.micro_steps += 1

    def _update(self, optimizer: ShardedOptimizer, lr_kwargs: dict[str, Any]) -> None:
        self._require_none_unfrozen()
        optimizer.step(micro_batches=self._divisor)
        optimizer.zero_grad()
        self._begin_window()
        assert optimizer._last_step is not None
        self._step_applied = not optimizer._last_step.skipped
        vars(optimizer)["overflow"] = not self._step_applied
        if not self._step_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.global_steps += 1
        self.global_samples += self._batch.total
        interval = self.steps_per_print()
        if interval and self.global_steps % interval == 0 and self.global_rank == 0:
            progress = f"step={self.global_steps}, skipped={self.skipped_steps}, lr={self.get_lr()}"
            print(progress, file=sys.stderr, flush=True)

    def _begin_window(self) -> None:
        self._steps_in_window, self._has_gradients = 0, False

    @property
    def _divisor(self) -> int:
        return 1 if self._divides_loss else self._batch.accumulation

    def _waits_for_more(self) -> bool:
        if self._settings["managed_gradient_accumulation"]:
            return not self.is_gradient_accumulation_boundary()
        return self._batch.accumulation > 1

    def _trained(self, call: str) -> ShardedOptimizer:
        if self.optimizer is None:
            raise InvalidInput(f"{call}() needs an optimizer, from the script or from the config")
        return self.optimizer

    def _require_gradients_kept(self) -> None:
        if not self._has_gradients or self.zero_optimization_stage() < 2:
            return
        if all(p.grad is None for group in self._sharded.param_groups for p in group["params"]):
            self._has_gradients = False
            raise InvalidInput(
                "zero_grad() on the optimizer or the model has discarded this update's gradients, "
                "which DeepSpeed keeps at stages 2 and 3. Remove the call: step() clears them"
            )

    def _require_none_unfrozen(self) -> None:
        if not (unfrozen := [parameter for parameter in self._frozen if parameter.requires_grad]):
            return
        trained = {p for group in self._sharded.param_groups for p in group["params"]}
        if left_out := [self._names[p] for p in unfrozen if p not in trained]:
            raise InvalidInput(
                f"'{left_out[0]}' was frozen at initialize(), so the optimizer does not have it; "
                "add it with engine.optimizer.add_param_group()"
            )
        self._frozen = [parameter for parameter in self._frozen if not parameter.requires_grad]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients at stages 0 and 1. As in DeepSpeed, stages 2 and 3 keep them.

        Args:
            set_to_none: Has no effect.

        Examples:
            >>> engine.zero_grad()
        """
        if self.zero_optimization_stage() < 2:
            self._sharded.zero_grad()

    def no_sync(self) -> AbstractContextManager[None]:
        """A context in which stages 0 and 1 send no gradients. At 2 and 3 it has no effect.

        `backward` enters it by itself before an accumulation boundary.

        Examples:
            >>> with engine.no_sync():
            ...     share = engine.backward(engine(batch).mean())
        """
        return self._sharded.no_sync()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Returns whether the next `step` will update the weights.

        Examples:
            >>> engine.is_gradient_accumulation_boundary()
            False
        """
        if not self._settings["managed_gradient_accumulation"]:
            return True
        if self._forced_boundary is not None:
            return self._forced_boundary
        return self._steps_in_window + 1 >= self._batch.accumulation

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decides whether `step` updates the weights, until it is set again.

        Args:
            is_boundary: Whether it does. `None` goes back to counting micro-batches.

        Examples:
            >>> engine.set_gradient_accumulation_boundary(True)
            >>> engine.is_gradient_accumulation_boundary()
            True
        """
        self._forced_boundary = is_boundary

    def was_step_applied(self) -> bool:
        """Returns whether the latest `step` updated the weights.

        Examples:
            >>> engine.was_step_applied()
            True
        """
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """Returns the latest update's gradient norm, before clipping, or `None` before the first.

        Examples:
            >>> round(engine.get_global_grad_norm(), 2)
            1.58
        """
        report = self._sharded._last_step
        return report.grad_norm if report else None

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
            train_batch_size: Samples per update: a multiple of the micro-batch times the ranks.

        Examples:
            >>> engine.set_train_batch_size(16)
            >>> engine.gradient_accumulation_steps()
            4
        """
        if train_batch_size < 1:
            raise InvalidInput(f"train_batch_size must be at least 1, but is {train_batch_size}")
        self._batch = Batch.solve(train_batch_size, self._batch.micro, None, self.world_size)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Changes the micro-batch size that the engine counts with, but not that of its loader.

        Args:
            micro_batch_size: Samples per micro-batch on each rank.

        Examples:
            >>> engine.set_train_micro_batch_size(8)
            >>> engine.train_batch_size()
            16
        """
        self._batch = replace(self._batch, micro=micro_batch_size)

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

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes a shardwise checkpoint to `save_dir/tag`. Every rank must call it.

        Args:
            save_dir: A folder that all ranks can see.
            tag: The checkpoint's name, the same on all ranks. By default it is `global_step<N>`.
            client_state: Tensors and plain Python data to store too. Rank 0's is stored.
            save_latest: Whether to write the tag to `save_dir/latest`.
            exclude_frozen_parameters: Whether to leave out the parameters that have been frozen
                since `initialize`. A load then leaves those as they are.

        Returns:
            `True`. A failure raises.

        Examples:
            >>> engine.save_checkpoint("checkpoints", client_state={"epoch": 3})
            True
        """
        progress = Progress(
            self.global_steps,
            self.global_samples,
            self.skipped_steps,
            None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            client_state or {},
        )
        _checkpoints.save(
            self._sharded,
            save_dir,
            tag,
            progress,
            save_latest=save_latest,
            frozen=not exclude_frozen_parameters,
        )
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Restores a checkpoint, on any number of ranks and at any stage. Every rank must call it.

        Convert one that DeepSpeed wrote first, with `shardwise import`.

        Args:
            load_dir: The `save_dir` of `save_checkpoint`.
            tag: The checkpoint's name. By default it is read from `load_dir/latest`.
            load_module_strict: Whether the names of the weights must all match. A load that
                includes the optimizer's state is always strict.
            load_optimizer_states: Whether to restore the optimizer's state.
            load_lr_scheduler_states: Whether to restore the scheduler.
            load_module_only: Whether to restore the model and nothing else.

        Returns:
            The checkpoint's folder and its client state. If there is no tag and no `latest`, it
            warns and returns `None, None`.

        Examples:
            >>> _ = engine.save_checkpoint("checkpoints", client_state={"epoch": 3})
            >>> engine.load_checkpoint("checkpoints")
            ('checkpoints/global_step1', {'epoch': 3})
        """
        if (folder := _checkpoints.find(load_dir, tag)) is None:
            return None, None
        if load_optimizer_states and not load_module_only and self.optimizer is not None:
            extra = self._sharded.load(folder)
        else:
            extra = _checkpoints.load_weights(self.module, folder, strict=load_module_strict)
            self._sharded.zero_grad()
        self._begin_window()
        progress = Progress.of(extra)
        if not load_module_only:
            self._resume(progress, with_scheduler=load_lr_scheduler_states)
        return str(folder), progress.client_state

    def _resume(self, progress: Progress, *, with_scheduler: bool) -> None:
        self.global_steps, self.skipped_steps = progress.global_steps, progress.skipped_steps
        self.global_samples = progress.global_samples
        self.micro_steps = progress.global_steps * self._batch.accumulation
        if not with_scheduler or self.lr_scheduler is None:
            return
        if progress.lr_scheduler is None:
            warnings.warn("the checkpoint has no scheduler, so this one starts anew", stacklevel=3)
        else:
            self.lr_scheduler.load_state_dict(progress.lr_scheduler)

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the model's `state_dict()`, whole and in its own dtypes. Every rank must call it.

        Args:
            save_dir: The folder, which rank 0 writes to.
            save_filename: The name of the file, which `torch.load` reads.
            exclude_frozen_parameters: Whether to leave out parameters that are not trained.

        Returns:
            `True`. A failure raises.

        Examples:
            >>> _ = engine.save_16bit_model("tuned")
            >>> list(torch.load("tuned/pytorch_model.bin"))
            ['weight', 'bias']
        """
        path = as_folder(save_dir) / save_filename
        _checkpoints.save_model(self.module, path, frozen=not exclude_frozen_parameters)
        return True

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Returns whether the config lets a trainer gather a stage-3 model on rank 0 to save it.

        Examples:
            >>> engine.zero_gather_16bit_weights_on_model_save()
            False
        """
        section = self.config.get("zero_optimization")
        given = section.items() if isinstance(section, dict) else ()
        return any(value is True for key, value in given if key.endswith("weights_on_model_save"))

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Trainers call this on every rank. Only rank 0 gets the weights."""
        is_first = self.global_rank == 0
        state = full_state_dict(self.module, is_first, frozen=not exclude_frozen_parameters)
        return state if is_first else None

    def destroy(self) -> None:
        """Frees the optimizer's state, and at stage 3 also the weights, which may fit no rank.

        Examples:
            >>> engine.destroy()
        """
        ENGINES.discard(self)
        self._sharded.close(keep_weights=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get(MODULES_TABLE, {}).get("module")
            if module is not None and hasattr(module, name):
                return getattr(module, name)
        ours = [key for key in vars(DeepSpeedEngine) if not key.startswith("_")]
        raise AttributeError(missing(f"engine.{name}", ours))


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
