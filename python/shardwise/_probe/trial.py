"""A stand-in for an optimizer, stepped as the owner of some of its tensors would step it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from shardwise._base.optimizer_introspection import drop_state, parameters_of
from shardwise._probe.numbers import numbers_of
from shardwise._probe.stand_in import make_stand_in

# In this step one owner has no gradient at all, which a count of steps per group would notice.
_SPARSE_STEP = 3
# Past any likely warm-up, and a multiple of most periods that people choose.
_LATE_STEP = 240_000


class Gradients(Enum):
    DENSE = auto()
    WITH_GRAPH = auto()
    SPARSE = auto()


@dataclass(frozen=True)
class Trial:
    sample: Sequence[int]
    """Positions of the parameters that take part."""
    keep_state: bool = True
    large: bool = False
    size: float = 1e-4
    gradients: Gradients = Gradients.DENSE
    steps: int = 13

    @property
    def halves(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.sample[0::2], self.sample[1::2]


class Run:
    """Gets gradients for the tensors at `owned` positions only."""

    def __init__(self, original: torch.optim.Optimizer, trial: Trial, owned: Sequence[int]) -> None:
        large = trial.sample if trial.large else ()
        self.optimizer = make_stand_in(original, trial.keep_state, large)
        self.owned = owned
        self.reevaluates = False
        self.before_step: Callable[[torch.Tensor], None] = lambda gradient: None
        self._trial = trial
        self._steps = 0
        self._takes_closure = bool(inspect.signature(self.optimizer.step).parameters)
        self._parameters = parameters_of(self.optimizer)

        for position in trial.sample:
            self._parameters[position].requires_grad_(True).data.add_(self._noise(position, 0))
        for position in set(trial.sample).difference(owned):  # As at stage 3.
            self._parameters[position].data.zero_()
        self._start = {position: self._parameters[position].data.clone() for position in owned}
        drop_state(self.optimizer, [self._parameters[i] for i in trial.sample if i not in owned])
        for group in self.optimizer.param_groups:
            if group.get("lr") == 0:  # A warm-up would hide everything.
                group["lr"] = group.get("initial_lr") or 1e-3
        start_training(self.optimizer)

    @property
    def has_moved(self) -> bool:
        """Whether a weight has changed, and to something that can be compared."""
        changes = (self._parameters[position] - start for position, start in self._start.items())
        return any(change.nan_to_num(0, 0, 0).any() for change in changes)

    def train(self) -> None:
        """Stops early if it reevaluates, since nothing more is then to be learnt."""
        while self._steps < self._trial.steps and not self.reevaluates:
            self._step()

    def train_late(self) -> None:
        """Winds forward whatever counts the steps, and takes a few around _LATE_STEP."""
        before = {path: number.count for path, number in numbers_of(self.optimizer).items()}
        self._step()
        for path, number in numbers_of(self.optimizer).items():
            if (count := before.get(path)) is not None and number.count == count + 1:
                number.add(_LATE_STEP - 2 - self._steps)
        for _ in range(4):
            self._step()

    def _step(self) -> None:
        idle = self._trial.halves[1] if self._steps == _SPARSE_STEP else ()
        positions = [position for position in self.owned if position not in idle]
        self._steps += 1
        self._fill_gradients(positions)
        given = [(p, p.data.clone(), p.grad) for p in (self._parameters[i] for i in positions)]
        calls = 0

        def closure() -> torch.Tensor:
            nonlocal calls
            calls += 1
            if calls > 1 or any(p.grad is not g or not agree(p, w).all() for p, w, g in given):
                self.reevaluates = True
                self._fill_gradients(positions)
            return torch.tensor(self._trial.size / (self._steps + calls))

        for _, _, gradient in given:
            assert gradient is not None
            self.before_step(gradient)
        arguments: list[Any] = [closure] if self._takes_closure else []
        self.optimizer.step(*arguments)

    def _fill_gradients(self, positions: Sequence[int]) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        kind = self._trial.gradients
        for position in positions:
            parameter = self._parameters[position]
            weight = parameter if kind is Gradients.WITH_GRAPH else parameter.data
            # It pulls one way over the steps, which is what adaptive rates wait for. It is bounded,
            # because runs that overflow all end alike.
            pull = weight.clamp(-2, 2).add(self._noise(position, self._steps), alpha=0.5)
            gradient = pull * self._trial.size
            parameter.grad = gradient.to_sparse() if kind is Gradients.SPARSE else gradient

    def _noise(self, position: int, step: int) -> torch.Tensor:
        like = self._parameters[position]
        generator = torch.Generator().manual_seed(position * 1000 + step)
        return torch.randn(like.shape, generator=generator).to(like)


def start_training(optimizer: torch.optim.Optimizer) -> None:
    """Schedule-free optimizers refuse to step before this."""
    if callable(start := getattr(optimizer, "train", None)):
        start()


def agree(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Element by element, or a single False for tensors of different kinds."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return torch.tensor(False)
    return (first == second) | (first.isnan() & second.isnan())
