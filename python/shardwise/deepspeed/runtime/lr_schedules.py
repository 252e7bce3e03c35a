"""DeepSpeed's five learning-rate schedules. Their arguments and defaults are the config's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._config.types import SCHEDULERS, scheduler_type
from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim._base import arguments
from shardwise.optim._rates import tensor_rates_kept

__all__ = [
    "VALID_LR_SCHEDULES",
    "LRRangeTest",
    "OneCycle",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
]
__getattr__ = refuse_others(__name__)

VALID_LR_SCHEDULES = [scheduler.name for scheduler in SCHEDULERS]

_PerGroup = float | Sequence[float]


class Schedule(ABC):
    """A function from the number of updates so far to the next update's rates."""

    def __init__(self, kind: str, optimizer: torch.optim.Optimizer, **params: Any) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise InvalidInput(f"{kind} needs an optimizer, not {type(optimizer).__name__}")
        for key in scheduler_type(kind).keys:
            if params[key.name] is not None or key.default is not None:
                params[key.name] = key.kind.convert(key.name, params[key.name])
        self.optimizer = optimizer
        self._params = params
        # As in torch, so that a second schedule does not start from where the first one ended.
        groups = optimizer.param_groups
        self._first_rates = [float(g.setdefault("initial_lr", float(g["lr"]))) for g in groups]
        for name, value in params.items():
            if isinstance(value, list) and len(value) != len(self._first_rates):
                raise InvalidInput(
                    f"scheduler.params.{name} has {len(value)} values, "
                    f"but the optimizer has {len(self._first_rates)} groups"
                )
        self.step(params["last_batch_iteration"])

    @abstractmethod
    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        """For one group, whose params are `p`."""

    def _params_of(self, group: int) -> dict[str, Any]:
        return {k: v[group] if isinstance(v, list) else v for k, v in self._params.items()}

    def get_lr(self) -> list[float]:
        """Returns each group's rate for the next update.

        Examples:
            >>> rates = scheduler.get_lr()
        """
        return [
            self._rate(self.last_batch_iteration + 1, self._params_of(group), first_rate)
            for group, first_rate in enumerate(self._first_rates)
        ]

    def get_last_lr(self) -> list[float]:
        """Returns the rates that were set last, which are those of `get_lr`.

        Examples:
            >>> rates = scheduler.get_last_lr()
        """
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Sets the rates for the next update. An engine calls this itself.

        Args:
            last_batch_iteration: The updates so far, less one. By default it goes up by one.

        Examples:
            >>> scheduler.step()
        """
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        with tensor_rates_kept(self.optimizer):
            self._set_groups()

    def _set_groups(self) -> None:
        # A group that was added later has no schedule.
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = rate

    def state_dict(self) -> dict[str, int]:
        """Returns the position in the schedule.

        Examples:
            >>> scheduler.state_dict()
            {'last_batch_iteration': -1}
        """
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Goes to a position in the schedule, and sets its rates.

        Args:
            state_dict: What `state_dict` returned.

        Examples:
            >>> scheduler.load_state_dict(scheduler.state_dict())
        """
        if "last_batch_iteration" not in state_dict:
            raise InvalidInput(f"the saved scheduler is not a {type(self).__name__}")
        self.step(state_dict["last_batch_iteration"])


def _warmup_steps(p: dict[str, Any]) -> int:
    return max(2, int(p["warmup_num_steps"]))


def _warmth(updates: int, p: dict[str, Any]) -> float:
    """From 0 to 1. It starts to rise one update late."""
    steps = _warmup_steps(p)
    if updates > steps:
        return 1
    if p["warmup_type"] == "linear":
        return max(0, updates - 1) / steps
    return math.log(max(1, updates), steps)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share


def _falling_steps(p: dict[str, Any]) -> int:
    return max(1, int(p["total_num_steps"]) - _warmup_steps(p))


class WarmupLR(Schedule):
    """A rate that rises, then stays.

    Args:
        optimizer: The optimizer whose groups it sets.
        warmup_min_lr: The rate at the start, or one for each group.
        warmup_max_lr: The rate after the rise. By default it is the optimizer's.
        warmup_num_steps: The length of the rise.
        warmup_type: Its shape: `"log"` or `"linear"`.
        last_batch_iteration: The updates so far, less one.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.runtime.lr_schedules import WarmupLR
        >>> optimizer = torch.optim.AdamW(torch.nn.Linear(4, 2).parameters())
        >>> scheduler = WarmupLR(optimizer, warmup_num_steps=100)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        warmup_min_lr: _PerGroup = 0.0,
        warmup_max_lr: _PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("WarmupLR", **arguments(locals()))

    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        high = first_rate if p["warmup_max_lr"] is None else p["warmup_max_lr"]
        return _between(p["warmup_min_lr"], high, _warmth(updates, p))


class WarmupDecayLR(Schedule):
    """A rate that rises, then falls in a straight line.

    Args:
        optimizer: The optimizer whose groups it sets.
        total_num_steps: The update at which the fall ends.
        warmup_min_lr: The rate at the start, or one for each group.
        warmup_max_lr: The rate after the rise, whatever the optimizer's.
        warmup_num_steps: The length of the rise.
        warmup_type: Its shape: `"log"` or `"linear"`.
        last_batch_iteration: The updates so far, less one.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.runtime.lr_schedules import WarmupDecayLR
        >>> optimizer = torch.optim.AdamW(torch.nn.Linear(4, 2).parameters())
        >>> scheduler = WarmupDecayLR(optimizer, total_num_steps=5000)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        total_num_steps: int,
        warmup_min_lr: _PerGroup = 0.0,
        warmup_max_lr: _PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("WarmupDecayLR", **arguments(locals()))

    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        share = _warmth(updates, p)
        if updates > _warmup_steps(p):
            share = max(0, p["total_num_steps"] - updates + 1) / _falling_steps(p)
        return _between(p["warmup_min_lr"], p["warmup_max_lr"], share)


class WarmupCosineLR(Schedule):
    """A rate that rises to the optimizer's, then falls along a cosine.

    Args:
        optimizer: The optimizer whose groups it sets.
        total_num_steps: The update at which the fall ends.
        warmup_min_ratio: The share of the optimizer's rate at the start.
        warmup_num_steps: The length of the rise.
        cos_min_ratio: The share of the optimizer's rate at the end.
        warmup_type: Its shape: `"log"` or `"linear"`.
        last_batch_iteration: The updates so far, less one.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.runtime.lr_schedules import WarmupCosineLR
        >>> optimizer = torch.optim.AdamW(torch.nn.Linear(4, 2).parameters())
        >>> scheduler = WarmupCosineLR(optimizer, total_num_steps=5000)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("WarmupCosineLR", **arguments(locals()))

    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        if updates == 0:
            return 0.0
        if updates <= _warmup_steps(p):
            return first_rate * _between(p["warmup_min_ratio"], 1, _warmth(updates, p))
        progress = min(1, (updates - _warmup_steps(p)) / _falling_steps(p))
        return first_rate * _between(p["cos_min_ratio"], 1, (1 + math.cos(math.pi * progress)) / 2)


class LRRangeTest(Schedule):
    """A rate that rises without end.

    Args:
        optimizer: The optimizer whose groups it sets.
        lr_range_test_min_lr: The rate at the start, or one for each group.
        lr_range_test_step_size: The updates in a period.
        lr_range_test_step_rate: The rise per period, as a multiple of the first rate.
        lr_range_test_staircase: Whether it rises only at the end of a period.
        last_batch_iteration: The updates so far, less one.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.runtime.lr_schedules import LRRangeTest
        >>> optimizer = torch.optim.AdamW(torch.nn.Linear(4, 2).parameters())
        >>> scheduler = LRRangeTest(optimizer, lr_range_test_min_lr=1e-5)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        lr_range_test_min_lr: _PerGroup = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("LRRangeTest", **arguments(locals()))

    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        periods = updates / p["lr_range_test_step_size"]
        if p["lr_range_test_staircase"]:
            periods = math.floor(periods)
        return float(p["lr_range_test_min_lr"] * (1 + p["lr_range_test_step_rate"] * periods))


class OneCycle(Schedule):
    """A rate that rises, falls, then decays, while momentum does the opposite.

    Args:
        optimizer: The optimizer whose groups it sets.
        cycle_min_lr: The rate at both ends of the cycle, or one for each group.
        cycle_max_lr: The rate at its top.
        decay_lr_rate: After the cycle, the rate's divisor grows by this per period.
        cycle_first_step_size: The length of the rise.
        cycle_second_step_size: The length of the fall. By default it is the same.
        cycle_first_stair_count: The stairs of the rise; 0 for a straight line.
        cycle_second_stair_count: The stairs of the fall. By default they are as many.
        decay_step_size: The updates in a period after the cycle; 0 for no decay.
        cycle_momentum: Whether the first of `betas` cycles too.
        cycle_min_mom: Its value at the top of the cycle.
        cycle_max_mom: Its value at both ends.
        decay_mom_rate: After the cycle, it grows by this share per period.
        last_batch_iteration: The updates so far, less one.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.runtime.lr_schedules import OneCycle
        >>> optimizer = torch.optim.AdamW(torch.nn.Linear(4, 2).parameters())
        >>> scheduler = OneCycle(optimizer, cycle_min_lr=1e-4, cycle_max_lr=1e-3)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        cycle_min_lr: _PerGroup,
        cycle_max_lr: _PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: _PerGroup = 0.8,
        cycle_max_mom: _PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("OneCycle", **arguments(locals()))

    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        height, periods = self._position(updates)
        rate = _between(p["cycle_min_lr"], p["cycle_max_lr"], height)
        return float(rate / (1 + periods * p["decay_lr_rate"]))

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Returns each group's `betas` for the next update, or `None` if they do not cycle.

        Examples:
            >>> scheduler.get_mom()
            [(0.9, 0.999)]
        """
        if not self._params["cycle_momentum"] or "betas" not in self.optimizer.defaults:
            return None
        height, periods = self._position(self.last_batch_iteration + 1)
        betas = []
        for number, group in enumerate(self.optimizer.param_groups[: len(self._first_rates)]):
            p = self._params_of(number)
            momentum = _between(p["cycle_max_mom"], p["cycle_min_mom"], height)
            betas.append((momentum * (1 + periods * p["decay_mom_rate"]), *group["betas"][1:]))
        return betas

    def _set_groups(self) -> None:
        super()._set_groups()
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or [], strict=False):
            group["betas"] = betas

    def _position(self, updates: int) -> tuple[float, float]:
        """The height in the cycle, from 0 to 1, and the periods of decay since its end."""
        p = self._params
        up, up_stairs = p["cycle_first_step_size"], p["cycle_first_stair_count"]
        down = up if p["cycle_second_step_size"] is None else p["cycle_second_step_size"]
        down_stairs = p["cycle_second_stair_count"]
        if updates >= up + down:
            return 0, (updates - up - down) / (p["decay_step_size"] or math.inf)
        if updates <= up:
            distance, length, stairs = updates, up, up_stairs
        else:
            distance, length = up + down - updates, down
            stairs = up_stairs if down_stairs is None else down_stairs
        return (distance * stairs // length / stairs if stairs else distance / length), 0
