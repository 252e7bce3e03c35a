"""The optimizer that `initialize` returns."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._updates.update import Closure
from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim._compressed import Compressed

__all__ = ["DeepSpeedOptimizer"]
__getattr__ = refuse_others(__name__)


@dataclass
class Accumulation:
    """The update under way, which an engine and its optimizer both see."""

    stage: int
    is_scale_dynamic: bool
    # What the step divides the gradient by. It is 1 where the loss has been divided.
    divisor: int = 1
    has_gradients: bool = False
    overflow: bool = False


class DeepSpeedOptimizer(ShardedOptimizer):
    """A `shardwise.ShardedOptimizer` with DeepSpeed's names. `initialize` returns one.

    Attributes:
        forward_hooks: An empty list. The hooks of stage 3 stay, and do nothing for a weight that
            `zero.GatheredParameters` has gathered.
        backward_hooks: Another empty list.
        skip_step: Has no effect, as in DeepSpeed.

    Examples:
        The examples of the methods go on from this one.

        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, opt, *_ = deepspeed.initialize(model=torch.nn.Linear(4, 2), config=config)
        >>> loss = engine.backward(engine(torch.ones(8, 4, device=engine.device)).mean())
    """

    _accumulation: Accumulation
    forward_hooks: list[Any]
    backward_hooks: list[Any]
    skip_step = False

    def __init__(self) -> None:
        raise InvalidInput("only initialize() makes a DeepSpeedOptimizer")

    def step(self, closure: Closure | None = None, *, micro_batches: int | None = None) -> Any:
        """Updates the weights now, and clears the gradients. Every rank must call it.

        Unlike the engine's `step`, it neither counts nor steps the scheduler.

        Args:
            closure: As for `ShardedOptimizer.step`.
            micro_batches: As for `ShardedOptimizer.step`. By default the gradient is divided by
                the config's accumulation steps.

        Examples:
            >>> opt.step()
        """
        under_way = self._accumulation
        count = under_way.divisor if micro_batches is None else micro_batches
        loss = super().step(closure, micro_batches=count)
        assert self._last_step is not None
        under_way.overflow = self._last_step.skipped
        self._discard_gradients()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients at stages 0 and 1. As in DeepSpeed, stages 2 and 3 keep them.

        Args:
            set_to_none: As in torch.

        Examples:
            >>> opt.zero_grad()
        """
        if self._accumulation.stage < 2:
            self._discard_gradients(set_to_none)

    def _discard_gradients(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._accumulation.has_gradients = False

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that was sharded, which is also `unwrapped`.

        Examples:
            >>> type(opt.optimizer).__name__
            'FusedAdam'
        """
        return self.unwrapped

    @property
    def module(self) -> nn.Module:
        """The model.

        Examples:
            >>> opt.module is engine.module
            True
        """
        return self._runtime.tensors.model

    @property
    def overflow(self) -> bool:
        """Whether the latest `step` or `check_overflow` found a gradient that is not finite.

        Examples:
            >>> opt.overflow
            False
        """
        return self._accumulation.overflow

    @overflow.setter
    def overflow(self, overflow: bool) -> None:
        self._accumulation.overflow = overflow

    def check_overflow(self, partition_gradients: bool = True) -> None:
        """Sets `overflow` from the gradients of all ranks so far. Every rank must call it.

        Args:
            partition_gradients: Has no effect.

        Examples:
            >>> opt.check_overflow()
            >>> opt.overflow
            False
        """
        if isinstance(self.unwrapped, Compressed):  # Its mean gradient is in no p.grad.
            gradients = list(self.full_gradients().values())
        else:
            gradients = [p.grad for p in parameters_of(self) if p.grad is not None]
        self.overflow = not nn.utils.get_total_norm(gradients).isfinite()

    @property
    def cur_scale(self) -> float:
        """Another name for `loss_scale`. It cannot be set.

        Examples:
            >>> opt.cur_scale
            1.0
        """
        return self.loss_scale

    @cur_scale.setter
    def cur_scale(self, scale: float) -> NoReturn:
        raise InvalidInput(
            "cur_scale cannot be set, since the ranks and the gradients so far must agree on it; "
            "use fp16.loss_scale or fp16.initial_scale_power in the config"
        )

    @property
    def dynamic_loss_scale(self) -> bool:
        """Whether the loss scale adapts.

        Examples:
            >>> opt.dynamic_loss_scale
            False
        """
        return self._accumulation.is_scale_dynamic

    @property
    def loss_scaler(self) -> "LossScaler":
        """A view of the loss scale, with `cur_scale`, `loss_scale` and `dynamic`.

        Examples:
            >>> opt.loss_scaler.cur_scale, opt.loss_scaler.dynamic
            (1.0, False)
        """
        return LossScaler(self)

    def quantize_nontrainable_params(self) -> None:
        """Does nothing, as in DeepSpeed without `zero_quantized_nontrainable_weights`.

        Examples:
            >>> opt.quantize_nontrainable_params()
        """

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        """TRL calls this after it has generated, to put back hooks that never left."""


class LossScaler:
    __slots__ = ("_optimizer",)

    def __init__(self, optimizer: DeepSpeedOptimizer) -> None:
        self._optimizer = optimizer

    @property
    def cur_scale(self) -> float:
        return self._optimizer.cur_scale

    @cur_scale.setter
    def cur_scale(self, scale: float) -> None:
        self._optimizer.cur_scale = scale

    loss_scale = cur_scale

    @property
    def dynamic(self) -> bool:
        return self._optimizer.dynamic_loss_scale


def adopt(sharded: Any, accumulation: Accumulation) -> DeepSpeedOptimizer:
    """It stays the same object, since its hooks and its finalizer know it by its identity."""
    if isinstance(sharded, DeepSpeedOptimizer):
        return sharded  # An engine that only runs forward shares the weights of one that trains.
    sharded.__class__ = DeepSpeedOptimizer
    vars(sharded).update(_accumulation=accumulation, forward_hooks=[], backward_hooks=[])
    adopted: DeepSpeedOptimizer = sharded
    return adopted
