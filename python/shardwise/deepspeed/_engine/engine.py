"""The engine that `initialize` returns."""

import gc
import weakref
from typing import Any

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.torch_compat import MODULES_TABLE
from shardwise.deepspeed._engine.saving import Saving
from shardwise.deepspeed._engine.settings import Parts
from shardwise.deepspeed._namespace import missing
from shardwise.deepspeed.runtime.zero.partition_parameters import mark_as_sharded

# The oldest comes first, as on all ranks.
ENGINES: "weakref.WeakKeyDictionary[DeepSpeedEngine, None]" = weakref.WeakKeyDictionary()


class DeepSpeedEngine(Saving):
    """A model with its sharded optimizer and its scheduler. `initialize` returns one.

    It is a `torch.nn.Module`. Calling it runs the model, and it has the model's attributes too.
    Call `backward` and `step` after every micro-batch; the engine counts them, and updates the
    weights at each accumulation boundary.

    Attributes:
        module: The model.
        optimizer: The `DeepSpeedOptimizer`, or `None` if the engine does not train.
        basic_optimizer: The optimizer that it was made from, or `None`.
        lr_scheduler: The scheduler, or `None`.
        training_dataloader: The loader of `training_data`, or `None`.
        config: The config, as a dict.
        device: This rank's device.
        global_rank: This rank's number in the job.
        local_rank: This rank's number on its node.
        world_size: The number of ranks.
        dp_world_size: The number of data-parallel ranks.
        mp_world_size: The number of ranks that together hold one copy of the model.
        mpu: The `mpu` of `initialize`, or a pipeline's grid, or `None`.
        tput_timer: Has `avg_samples_per_sec()`, `update_epoch_count()` and `epoch_count`.
        is_compiled: Whether `compile` has been called.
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

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.training_dataloader: Any = parts.loader
        self.is_compiled = False
        if self.zero_optimization_stage() == 3:
            mark_as_sharded(self._names)
        ENGINES[self] = None

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
        **kwargs: Any,
    ) -> None:
        """Compiles the model in place, with `torch.compile`. A second call does nothing.

        Args:
            backend: As for `torch.compile`.
            compile_kwargs: Its other keywords.
            schedule: Must be `None`. It is for DeepCompile.
            compiled_autograd_enabled: Must be `False`.
            **kwargs: More keywords of `torch.compile`, as for `torch.nn.Module.compile`.

        Examples:
            >>> engine.compile(backend="eager")
            >>> engine.is_compiled
            True
        """
        if schedule is not None:
            raise InvalidInput("compile() takes no schedule, since there is no DeepCompile here")
        if compiled_autograd_enabled:
            raise InvalidInput(
                "compiled_autograd_enabled is not supported, since gradients are sent by hooks "
                "that must run during the backward pass"
            )
        if not self.is_compiled:
            self.module.compile(**{**(compile_kwargs or {}), **kwargs, "backend": backend})
            self.is_compiled = True

    def empty_partition_cache(self) -> None:
        """Gives unused GPU memory back. Stage 3 keeps no cache of gathered weights to empty.

        Examples:
            >>> engine.empty_partition_cache()
        """
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def offload_states(
        self,
        include: Any = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Does nothing on a CPU, where all state is in host memory. On a GPU it is refused.

        Args:
            include: Has no effect.
            device: `"cpu"`, or `"none"` to ask for nothing.
            pin_memory: Has no effect.
            non_blocking: Has no effect.

        Examples:
            >>> engine.offload_states(device="none")
        """
        if device != "none" and (device != "cpu" or self.device.type != "cpu"):
            raise InvalidInput(
                "offload_states() is not supported, since state stays where initialize() put it; "
                "set zero_optimization.offload_optimizer or offload_param in the config"
            )

    def reload_states(self, non_blocking: bool = False) -> None:
        """Does nothing, since `offload_states` moves nothing.

        Args:
            non_blocking: Has no effect.

        Examples:
            >>> engine.reload_states()
        """

    def destroy(self) -> None:
        """Frees the optimizer's state. At stage 3 the weights stay sharded, and usable.

        Examples:
            >>> engine.destroy()
        """
        ENGINES.pop(self, None)
        sharing = (engine for engine in ENGINES if engine._sharded is self._sharded)
        # One that only evaluates may have borrowed the weights of one that goes on training.
        if self.optimizer is not None or all(engine.optimizer is None for engine in sharing):
            self._sharded._close_in_place()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get(MODULES_TABLE, {}).get("module")
            if module is not None and hasattr(module, name):
                return getattr(module, name)
        ours = [key for key in dir(type(self)) if key[0] != "_" and not hasattr(nn.Module, key)]
        raise AttributeError(missing(f"engine.{name}", ours))
