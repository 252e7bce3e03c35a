"""How the optimizer given to `shard` is run: by a built-in rule, or by its own code."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from shardwise._base.native import core
from shardwise._model.tensors import ModelTensor
from shardwise._runtime.runtime import Runtime
from shardwise._runtime.step import take_step, writing_weights
from shardwise.optim._base import evaluate
from shardwise.optim._state_dict import Part

Closure = Callable[[], Any]


class Update(ABC):
    is_custom = False
    """Whether the optimizer's own code runs. It then holds its state, has methods that may rewrite
    the weights, and steps just the parameters that its groups list at the time."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.number = self.first_group = 0
        """In a list of optimizers, these are its position, and that of its first group."""
        self.next_first_group: int | None = None
        self.had_state = False
        """Whether a custom optimizer had any state on this rank after its last step."""

    @property
    def members(self) -> list["Update"]:
        """The updates of a list of optimizers, or else just this."""
        return [self]

    def has_group(self, number: int) -> bool:
        end = self.next_first_group
        return self.first_group <= number and (end is None or number < end)

    def trained(self, runtime: Runtime) -> list[tuple[int, ModelTensor]]:
        """Returns this optimizer's share of `runtime.trained`."""
        if self.first_group == 0 and self.next_first_group is None:
            return runtime.trained
        return [(index, entry) for index, entry in runtime.trained if self.has_group(entry.group)]

    def prepare_owners(self, overlaps: bool) -> None:  # noqa: B027
        """Call before `updater`, if several ranks will share the state."""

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

    def step(self, runtime: Runtime, closure: Closure | None, micro_batches: int) -> Any:
        """Collective. Returns the closure's loss."""

        def apply(status: core.GradStatus) -> None:
            with writing_weights(runtime):
                runtime.engine.apply_step()
            answer = None if closure is None else partial(shared_loss, loss, status)
            for member in self.members:
                member.after_engine_step(runtime, answer)

        loss = evaluate(closure)
        is_wanted = any(member.is_custom for member in self.members)
        take_step(runtime, micro_batches, apply, as_float(loss) if is_wanted else 0)
        return loss

    def after_engine_step(self, runtime: Runtime, closure: Closure | None) -> None:
        """Collective. Does what is left of a step once the engine has done its share."""
        self.follow_engine()

    @abstractmethod
    def load_state_dict(self, runtime: Runtime, state_dict: dict[str, Any], part: Part) -> None:
        """Restores what `self.optimizer.state_dict()` gave, but for what the engine holds."""

    @abstractmethod
    def full_state_dict(self, runtime: Runtime) -> dict[str, Any]:
        """Returns what `self.optimizer.state_dict()` would in one process. Others serve this."""

    def state_in(self, runtime: Runtime, state_dict: dict[str, Any]) -> dict[str, core.TensorState]:
        """Returns what the engine is to hold of such a dict. Raises if it does not fit."""
        return {}

    def call(self, runtime: Runtime, method: Callable[[], Any]) -> Any:
        """Runs a method of the optimizer."""
        return method()

    def check_loaded(  # noqa: B027
        self, runtime: Runtime, part: Part, state_dict: dict[str, Any] | None = None
    ) -> None:
        """Raises unless `part` belongs to `state_dict`, or to the state that is loaded."""

    def owners_of(self, engine: core.Engine, part: Part) -> AbstractContextManager[object]:
        """Surrounds the load of `part`, and keeps the owners that saved it unless that fails."""
        return nullcontext()

    def moved_owners(self, engine: core.Engine) -> dict[str, int]:
        """For a rank's part: the owners that are not those of shape and size, by parameter name."""
        return {}

    def place_state(self, tensor: torch.Tensor) -> torch.Tensor:
        """Puts a new tensor where the optimizer's state belongs."""
        return tensor

    def evict_state(self) -> None:  # noqa: B027
        """Call after reading the optimizer's state. Raises if the disk has lost it."""

    def require_no_views_of(self, entries: list[ModelTensor]) -> None:  # noqa: B027
        """Raises if the optimizer would miss these weights moving to other memory."""

    def admit_new_group(self) -> None:  # noqa: B027
        """Raises if the optimizer's last group, just added, cannot be run like the others."""

    def notes(self, runtime: Runtime) -> list[str]:
        """For the plan."""
        return []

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


def as_float(loss: Any) -> float:
    if isinstance(loss, torch.Tensor):
        return loss.item() if loss.numel() == 1 else 0.0
    return float(loss) if isinstance(loss, int | float) else 0.0


def shared_loss(loss: Any, status: core.GradStatus) -> Any:
    """The ranks' mean loss, so that optimizers which use it decide alike."""
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return torch.full_like(loss, status.mean_loss, dtype=torch.float32)
    return status.mean_loss if isinstance(loss, int | float) else loss
