"""The engine's forward pass, backward pass and step."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardwise._base.autograd import current_backward
from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._base.torch_compat import tree_map_only
from shardwise.deepspeed._config.batch import Batch
from shardwise.deepspeed._engine.settings import Parts, Settings, autocast_dtype
from shardwise.deepspeed._engine.throughput import ThroughputTimer
from shardwise.deepspeed.runtime.base_optimizer import Accumulation, DeepSpeedOptimizer, adopt


class Training(Settings):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        module, sharded, trains = parts.module, parts.sharded, parts.trains
        # A loss scale was tuned for the divided loss. Without one, the step divides, exactly.
        self._divides_loss = sharded.loss_scale != 1
        self._accumulation = Accumulation(self.zero_optimization_stage(), self.dynamic_loss_scale())
        self._set_batch(self._batch)
        self._adopted = adopt(sharded, self._accumulation)
        self.optimizer = self._adopted if trains else None
        self.basic_optimizer = sharded.unwrapped if trains else None
        self.tput_timer = ThroughputTimer()
        self.lr_scheduler: Any = parts.scheduler
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0

        self._names: dict[torch.Tensor, str] = {p: name for name, p in module.named_parameters()}
        self._frozen = [parameter for parameter in self._names if not parameter.requires_grad]
        self._forced_boundary: bool | None = None
        self._steps_in_window = 0
        self._backward_passes: set[int | None] = set()
        self._step_applied = False

    def _set_batch(self, batch: Batch) -> None:
        super()._set_batch(batch)
        self._accumulation.divisor = self._divisor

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
        if self.module.training and torch.is_grad_enabled():
            self.tput_timer.begin_micro_batch()
        with torch.autocast(self.device.type, dtype) if dtype else nullcontext():
            return self._counting_passes(self.module(*args, **kwargs))

    def _counting_passes(self, output: Any) -> Any:
        """Where the script decides when to update, only its backward passes tell the samples."""
        passes = self._backward_passes

        def count(tensor: torch.Tensor) -> None:
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: passes.add(current_backward()))

        if not self.managed_gradient_accumulation():
            tree_map_only(torch.Tensor, count, (output,))
        return output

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
        self._accumulation.has_gradients = True
        return loss / steps if scale_wrt_gas else loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Scales a loss, for a script that calls `backward()` on the loss itself.

        Args:
            loss: The micro-batch's loss, neither scaled nor divided.

        Examples:
            >>> engine.scale(engine(batch).mean()).backward()
            >>> engine.step()
        """
        scaled: torch.Tensor = self._counting_passes(self._trained("scale").scale(loss))
        self.tput_timer.begin_micro_batch()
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
            self.tput_timer.end_micro_batch()
        self.micro_steps += 1

    def _update(self, optimizer: DeepSpeedOptimizer, lr_kwargs: dict[str, Any]) -> None:
        self._require_none_unfrozen()
        optimizer.step()
        is_managed = self.managed_gradient_accumulation()
        micro_batches = self._batch.accumulation if is_managed else len(self._backward_passes)
        self._begin_window()
        self._step_applied = not optimizer.overflow
        if not self._step_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.global_steps += 1
        samples = micro_batches * self._batch.micro * self.dp_world_size
        self.global_samples += samples
        self.tput_timer.end_micro_batch()
        self.tput_timer.end_update(samples)
        interval = self.steps_per_print()
        if interval and self.global_steps % interval == 0 and self.global_rank == 0:
            print(self._progress(), file=sys.stderr, flush=True)

    def _progress(self) -> str:
        return f"step={self.global_steps}, skipped={self.skipped_steps}, lr={self.get_lr()}"

    def _begin_window(self) -> None:
        self._steps_in_window, self._accumulation.has_gradients = 0, False
        self._backward_passes.clear()

    @property
    def _divisor(self) -> int:
        return 1 if self._divides_loss else self._batch.accumulation

    def _waits_for_more(self) -> bool:
        if self.managed_gradient_accumulation():
            return not self.is_gradient_accumulation_boundary()
        return self._batch.accumulation > 1

    def _trained(self, call: str) -> DeepSpeedOptimizer:
        if self.optimizer is None:
            raise InvalidInput(f"{call}() needs an optimizer, from the script or from the config")
        return self.optimizer

    def _require_gradients_kept(self) -> None:
        if not self._accumulation.has_gradients or self.zero_optimization_stage() < 2:
            return
        if all(p.grad is None for p in parameters_of(self._sharded)):
            self._accumulation.has_gradients = False
            raise InvalidInput(
                "zero_grad() on the model has discarded this update's gradients, "
                "which DeepSpeed keeps at stages 2 and 3. Remove the call: step() clears them"
            )

    def _require_none_unfrozen(self) -> None:
        if not (unfrozen := [parameter for parameter in self._frozen if parameter.requires_grad]):
            return
        trained = set(parameters_of(self._sharded))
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
        self._adopted.zero_grad()

    def no_sync(self) -> AbstractContextManager[None]:
        """A context in which stages 0 and 1 send no gradients. At 2 and 3 it has no effect.

        `backward` enters it by itself before an accumulation boundary.

        Examples:
            >>> with engine.no_sync():
            ...     share = engine.backward(engine(batch).mean())
        """
        return self._sharded.no_sync()

    def coalesce_grad_reduction(self) -> AbstractContextManager[None]:
        """Another name for `no_sync`. Stages 2 and 3 still reduce in every backward pass.

        Examples:
            >>> with engine.coalesce_grad_reduction():
            ...     share = engine.backward(engine(batch).mean())
        """
        return self.no_sync()

    def allreduce_gradients(self, bucket_size: int = 500_000_000) -> None:
        """Does nothing, since `p.grad` stands for the ranks' mean after any backward pass.

        Args:
            bucket_size: Has no effect.

        Examples:
            >>> engine.allreduce_gradients()
        """

    def is_gradient_accumulation_boundary(self) -> bool:
        """Returns whether the next `step` will update the weights.

        Examples:
            >>> engine.is_gradient_accumulation_boundary()
            False
        """
        if not self.managed_gradient_accumulation():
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


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
