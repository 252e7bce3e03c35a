"""The engine that `initialize` returns."""

import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.files import as_folder
from shardwise._base.torch_compat import tree_map_only
from shardwise.deepspeed import _checkpoints, _job
from shardwise.deepspeed._build import DTYPES
from shardwise.deepspeed._checkpoints import Folder, Progress
from shardwise.deepspeed._config import STAGE, Config
from shardwise.deepspeed._config.batch import Batch
from shardwise.deepspeed._namespace import missing

ENGINES: "weakref.WeakSet[DeepSpeedEngine]" = weakref.WeakSet()


def autocast_dtype(config: Config) -> torch.dtype | None:
    if not config["torch_autocast.enabled"]:
        return None
    name = config.dtype("torch_autocast.dtype")
    return DTYPES[name] if name else torch.get_autocast_dtype(_job.device().type)


class DeepSpeedEngine(nn.Module):
    """A model, its sharded optimizer and its scheduler. Made by `initialize`.

    It also has the attributes of the model, which is `module`.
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
        self._full_gradients: dict[str, torch.Tensor] | None = None
        # A loss scale was tuned for the divided loss. Without one, the step divides, exactly.
        self._divides_loss = sharded.loss_scale != 1
        ENGINES.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._full_gradients = None
        if self.fp16_enabled() and self._settings["fp16.auto_cast"]:
            args, kwargs = tree_map_only(torch.Tensor, _halved, (args, kwargs))
        with ExitStack() as stack:
            if dtype := autocast_dtype(self._settings):
                stack.enter_context(torch.autocast(self.device.type, dtype))
            return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of one micro-batch. Returns its share of the update's loss."""
        optimizer = self._trained("backward")
        self._require_gradients_kept()
        steps = self._batch.accumulation
        with ExitStack() as stack:
            if self._waits_for_more():
                stack.enter_context(optimizer.no_sync())
            self.scale(loss if scale_wrt_gas else loss * steps).backward(retain_graph=retain_graph)
        self._has_gradients, self._full_gradients = True, None
        return loss / steps if scale_wrt_gas else loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """For a script that calls `backward()` on the loss itself."""
        scaled = self._trained("scale").scale(loss)
        return scaled / self._batch.accumulation if self._divides_loss else scaled

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every micro-batch. At a boundary it updates the weights and the rate."""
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
        assert optimizer.last_step is not None
        self._step_applied = not optimizer.last_step.skipped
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
        self._steps_in_window, self._has_gradients, self._full_gradients = 0, False, None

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
        """Discards the gradients so far at stages 0 and 1. As in DeepSpeed, 2 and 3 keep them."""
        if self.zero_optimization_stage() < 2:
            self._sharded.zero_grad()
            self._full_gradients = None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accepted at every stage. At 0 and 1, `backward` does this itself before a boundary."""
        with self._sharded.no_sync():
            yield

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update."""
        if not self._settings["managed_gradient_accumulation"]:
            return True
        if self._forced_boundary is not None:
            return self._forced_boundary
        return self._steps_in_window + 1 >= self._batch.accumulation

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Holds until it is set again. None goes back to counting."""
        self._forced_boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last update's gradient, before clipping."""
        report = self._sharded.last_step
        return report.grad_norm if report else None

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._sharded.param_groups]

    def get_mom(self) -> list[Any]:
        return [g.get("betas", g.get("momentum", 0.0)) for g in self._sharded.param_groups]

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._batch.total, self._batch.micro, self._batch.accumulation

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of micro-batches per update."""
        if train_batch_size < 1:
            raise InvalidInput(f"train_batch_size must be at least 1, but is {train_batch_size}")
        self._batch = Batch.solve(train_batch_size, self._batch.micro, None, self.world_size)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Changes what is counted. It does not change `training_dataloader`."""
        self._batch = replace(self._batch, micro=micro_batch_size)

    def gradient_clipping(self) -> float:
        return float(self._settings["gradient_clipping"])

    def steps_per_print(self) -> int | None:
        interval: int | None = self._settings["steps_per_print"]
        return interval

    def zero_optimization_stage(self) -> int:
        return int(self._settings[STAGE])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def fp16_enabled(self) -> bool:
        return self._settings.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._settings.precision == "bf16"

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes a shardwise checkpoint to `save_dir/tag`. Every rank must call."""
        if exclude_frozen_parameters:
            raise InvalidInput(
                "a checkpoint always has the frozen parameters; for a file without them, use "
                "save_16bit_model(exclude_frozen_parameters=True)"
            )
        progress = Progress(
            self.global_steps,
            self.global_samples,
            self.skipped_steps,
            None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            client_state or {},
        )
        _checkpoints.save(self._sharded, save_dir, tag, progress, save_latest=save_latest)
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
        """Returns the checkpoint's folder and its client state, or None twice if there is no tag
        and no `latest`. Every rank must call. Any number of ranks and any stage will do."""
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
        """Writes the model's `state_dict()`, whole and in its own dtypes. Every rank must call."""
        path = as_folder(save_dir) / save_filename
        _checkpoints.save_model(self.module, path, frozen=not exclude_frozen_parameters)
        return True

    def destroy(self) -> None:
        """Frees the optimizer's state, and at stage 3 the weights, which may fit no rank."""
        ENGINES.discard(self)
        self._sharded.close(keep_weights=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get("_modules", {}).get("module")
            if module is not None and hasattr(module, name):
                return getattr(module, name)
        ours = [key for key in vars(DeepSpeedEngine) if not key.startswith("_")]
        raise AttributeError(missing(f"engine.{name}", ours))


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
