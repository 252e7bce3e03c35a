"""How the optimizer given to `shard` is run: by a built-in rule, or by its own code."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor
from shardwise._runtime.runtime import Runtime
from shardwise.optim._state_dict import Part

Closure = Callable[[], Any]


class Update(ABC):
    is_custom = False
    """Whether the optimizer's own code runs. It then holds its state, has methods that may rewrite
    the weights, and steps just the parameters that its groups list at the time."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    @abstractmethod
    def updater(self) -> core.Updater:
        """The engine's side of this."""

    @abstractmethod
    def settings(self, groups: list[dict[str, Any]]) -> list[dict[str, float]]:
        """What the engine is to check, and to compare among ranks."""

    @abstractmethod
    def existing_state(
        self, entries: list[ModelTensor], loaded: Part | None
    ) -> dict[str, core.TensorState]:
        """What the optimizer has learnt so far and the engine is to hold, by parameter name.

        If it has `loaded` the part of a sharded optimizer, the engine gets that instead.
        """

    @abstractmethod
    def take_over(self, runtime: Runtime, loaded: Part | None = None) -> None:
        """Changes the optimizer to suit the engine, now that nothing more can be refused.

        Also for a new group, and for a `state_dict` that the optimizer itself has `loaded`.
        """

    @abstractmethod
    def step(self, runtime: Runtime, closure: Closure | None, micro_batches: int) -> Any:
        """Collective. Returns the closure's loss."""

    @abstractmethod
    def load_state_dict(self, runtime: Runtime, state_dict: dict[str, Any], part: Part) -> None:
        """Restores what `self.optimizer.state_dict()` gave on this rank."""

    def call(self, runtime: Runtime, method: Callable[[], Any]) -> Any:
        """Runs a method of the optimizer."""
        return method()

    def check_loaded(  # noqa: B027
        self, runtime: Runtime, part: Part, state_dict: dict[str, Any] | None = None
    ) -> None:
        """Raises unless `part` belongs to `state_dict`, or to the state that is loaded."""

    def require_no_views_of(self, entries: list[ModelTensor]) -> None:  # noqa: B027
        """Raises if the optimizer would miss these weights moving to other memory."""

    def admit_new_group(self) -> None:  # noqa: B027
        """Raises if the optimizer's last group, just added, cannot be run like the others."""

    def changed_options(self) -> list[str]:
        """What ranks must agree on, besides `settings`."""
        return []

    def send_state_edits(self) -> None:  # noqa: B027
        """Passes on what the user did to `optimizer.state`. Raises if that cannot be followed."""

    def follow_engine(self) -> None:  # noqa: B027
        """Call when the engine has loaded a checkpoint."""

    def exact_state(self) -> dict[str, Any]:
        """For a rank's part: what a load into the plain optimizer would round to 16 bits."""
        return {}

    def before_state_dict(self) -> None:  # noqa: B027
        """With `after_state_dict`, surrounds the optimizer's own `state_dict`."""

    def after_state_dict(self, state_dict: dict[str, Any]) -> None:  # noqa: B027
        """May change it in place."""

    def close(self) -> None:  # noqa: B027
        """Gives the optimizer back."""

    def frontend_state_bytes(self) -> int:
        """State that the engine does not hold."""
        return 0
