"""Reads and edits of `p.grad`, from a backward pass until the gradient is cleared."""

import warnings
from enum import Enum
from functools import partial
from typing import Protocol

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.signals import uninterrupted
from shardwise._grads.gathered import Gathered
from shardwise._grads.gradient import GradientPlaceholder
from shardwise._model.tensors import ModelTensor


class Status(Enum):
    """What a placeholder stands for now."""

    SUM = "the ranks' sum so far"
    ZERO = "a gradient that is known to be zero"
    CONSUMED = "the gradient that the last step used"
    GONE = "one that was cleared or replaced"


class Tracker(Protocol):
    """Knows what is in each `p.grad`."""

    def status_of(self, gradient: GradientPlaceholder) -> Status: ...

    def entry_of(self, gradient: GradientPlaceholder) -> ModelTensor: ...

    def is_in_backward(self) -> bool: ...

    def set_to_zero(self, gradient: GradientPlaceholder) -> None: ...

    def assign(self, gradient: GradientPlaceholder, values: torch.Tensor) -> None: ...

    def follow_parameter(self, gradient: GradientPlaceholder) -> None: ...


class GradientValues:
    """The owner of a model's placeholders."""

    def __init__(self, engine: core.Engine, tracker: Tracker) -> None:
        self._engine, self._tracker = engine, tracker
        self._grads, self._reader = engine.grads, engine.grad_reader
        self._place = core.place_of(engine)
        self._warned: set[str] = set()
        self.gathered = Gathered(self._gather, self._overwrite)
        self.was_gathered = False
        self._rewritten: dict[int, GradientPlaceholder] = {}

    def close(self) -> None:
        """A placeholder that the user still holds must not keep the engine alive."""
        self.gathered.clear()
        self._rewritten.clear()
        del self._engine, self._grads, self._reader

    @uninterrupted
    def whole(self, gradient: GradientPlaceholder) -> torch.Tensor:
        if self._readable(gradient) is not Status.ZERO:
            return self.gathered.of(gradient)
        with torch.inference_mode(False):
            gradient.memory = torch.zeros_like(gradient)
        return gradient.memory

    @uninterrupted
    def exact(self, gradient: GradientPlaceholder) -> torch.Tensor:
        if self._readable(gradient) is Status.ZERO:
            return torch.zeros_like(gradient)
        return self.gathered.exact(gradient)

    @uninterrupted
    def set_to_zero(self, gradient: GradientPlaceholder) -> None:
        if self._tracker.status_of(gradient) is not Status.GONE:
            self.gathered.edit(
                gradient, partial(self._tracker.set_to_zero, gradient), torch.zeros_like
            )

    @uninterrupted
    def rescale(self, gradient: GradientPlaceholder, factor: float) -> None:
        # As in torch, a gradient that was since replaced or cleared is of no account.
        if self._tracker.status_of(gradient) in (Status.SUM, Status.CONSUMED):
            in_engine = partial(self._grads.rescale, gradient.position, factor)
            self.gathered.edit(gradient, in_engine, lambda exact: exact * factor)

    @uninterrupted
    def limit(self, gradient: GradientPlaceholder, low: float, high: float) -> None:
        if self._tracker.status_of(gradient) is Status.GONE:
            return
        if self._readable(gradient) is not Status.ZERO:
            in_engine = partial(self._reader.clamp, gradient.position, low, high)
            self.gathered.edit(gradient, in_engine, lambda exact: exact.clamp(low, high))
        elif not low <= 0 <= high:
            self.whole(gradient).clamp_(low, high)

    @uninterrupted
    def replace(self, gradient: GradientPlaceholder, values: torch.Tensor) -> None:
        """Takes fp32 values, which a write to a 16-bit `p.grad` would round."""
        if self._readable(gradient) is Status.SUM:
            in_engine = partial(self._overwrite, gradient, values)
            self.gathered.edit(gradient, in_engine, lambda _: values)
        else:
            gradient.copy_(values)

    @uninterrupted
    def norms(self, gradients: list[GradientPlaceholder], order: float) -> list[float]:
        held = [g for g in gradients if self._readable(g) is not Status.ZERO]
        if not held:
            return [0.0] * len(gradients)
        self.gathered.send_edits(held)
        positions = [gradient.position for gradient in held]
        norms = dict(zip(positions, self._reader.norms(positions, order), strict=True))
        if self._place.pp_size > 1:
            self.warn_once(
                "a norm of p.grad covers this pipeline stage only, so clip_grad_norm_ clips each "
                "stage by itself. To clip the whole model, pass clip_norm= to shard()"
            )
        return [norms.get(gradient.position, 0.0) for gradient in gradients]

    def before_writing(self, gradient: GradientPlaceholder) -> None:
        if self._tracker.status_of(gradient) is Status.CONSUMED:
            self._rewritten[gradient.position] = gradient

    def send_edits(self) -> None:
        """What was written into the last step's gradient is a new one, and counts as assigned."""
        self.gathered.send_edits()
        while self._rewritten:
            _, gradient = self._rewritten.popitem()
            if self._tracker.status_of(gradient) is Status.CONSUMED:
                self._tracker.assign(gradient, self.gathered.of(gradient))

    def before_unscaling(self) -> None:
        if self._place.pp_size > 1:
            raise InvalidInput(
                "a GradScaler cannot serve a pipeline, whose stages would skip different steps; "
                "pass loss_scale='dynamic' to shard(), and call opt.scale(loss).backward()"
            )

    @uninterrupted
    def assign(self, gradient: GradientPlaceholder, values: torch.Tensor) -> None:
        if self._tracker.status_of(gradient) is not Status.GONE:
            self._tracker.assign(gradient, values)

    @uninterrupted
    def follow_parameter(self, gradient: GradientPlaceholder) -> None:
        self.gathered.send_edits([gradient])
        self._tracker.follow_parameter(gradient)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _readable(self, gradient: GradientPlaceholder) -> Status:
        status = self._tracker.status_of(gradient)
        if status is Status.GONE or (status is Status.CONSUMED and not self._grads.has_last_step()):
            raise InvalidInput(
                f"this p.grad of '{self._tracker.entry_of(gradient).name}' has since been cleared "
                "or replaced, and its values are gone. To keep a gradient for later, clone() it"
            )
        if self._tracker.is_in_backward():
            raise InvalidInput(
                f"the p.grad of '{self._tracker.entry_of(gradient).name}' cannot be read during a "
                "backward pass, while the ranks are adding to it. Read it afterwards, or in a "
                "post-accumulate hook of its own parameter"
            )
        return Status.ZERO if status is Status.SUM and not self._grads.has_gradients() else status

    def _gather(self, gradient: GradientPlaceholder) -> torch.Tensor:
        whole: torch.Tensor = self._reader.gather(gradient.position)
        self.was_gathered = True
        if self._place.dp_size > 1:
            self.warn_once(
                "a p.grad was gathered from all ranks, which is slow, and an edit of it keeps it "
                "whole until the step. Norms, clamping and scaling by a number gather nothing"
            )
        return self._tracker.entry_of(gradient).shown(whole)

    def _overwrite(self, gradient: GradientPlaceholder, values: torch.Tensor) -> None:
        if self._tracker.status_of(gradient) in (Status.SUM, Status.CONSUMED):
            if (entry := self._tracker.entry_of(gradient)).split and not entry.is_dtensor:
                raise InvalidInput(
                    f"'{entry.name}' is a slice of a tensor, so its p.grad can only be scaled, "
                    "clamped or zeroed in place"
                )
            self._reader.overwrite(gradient.position, to_core(values))
            self.before_writing(gradient)
