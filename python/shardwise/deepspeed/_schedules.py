"""DeepSpeed's five learning-rate schedules. Their arguments and defaults are the config's."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise.optim._rates import tensor_rates_kept


class Schedule(ABC):
    """A function from the number of updates so far to the next update's rates."""

    def __init__(self, optimizer: torch.optim.Optimizer, **params: Any) -> None:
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
        return [
            self._rate(self.last_batch_iteration + 1, self._params_of(group), first_rate)
            for group, first_rate in enumerate(self._first_rates)
        ]

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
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
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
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
    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        high = first_rate if p["warmup_max_lr"] is None else p["warmup_max_lr"]
        return _between(p["warmup_min_lr"], high, _warmth(updates, p))


class WarmupDecayLR(Schedule):
    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        share = _warmth(updates, p)
        if updates > _warmup_steps(p):
            share = max(0, p["total_num_steps"] - updates + 1) / _falling_steps(p)
        return _between(p["warmup_min_lr"], p["warmup_max_lr"], share)


class WarmupCosineLR(Schedule):
    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        if updates == 0:
            return 0.0
        if updates <= _warmup_steps(p):
            return first_rate * _between(p["warmup_min_ratio"], 1, _warmth(updates, p))
        progress = min(1, (updates - _warmup_steps(p)) / _falling_steps(p))
        return first_rate * _between(p["cos_min_ratio"], 1, (1 + math.cos(math.pi * progress)) / 2)


class LRRangeTest(Schedule):
    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        periods = updates / p["lr_range_test_step_size"]
        if p["lr_range_test_staircase"]:
            periods = math.floor(periods)
        return float(p["lr_range_test_min_lr"] * (1 + p["lr_range_test_step_rate"] * periods))


class OneCycle(Schedule):
    def _rate(self, updates: int, p: dict[str, Any], first_rate: float) -> float:
        height, periods = self._position(updates)
        rate = _between(p["cycle_min_lr"], p["cycle_max_lr"], height)
        return float(rate / (1 + periods * p["decay_lr_rate"]))

    def get_mom(self) -> list[tuple[float, float]] | None:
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
