"""Autograd hooks that hand finished gradients to the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from shardwise._autograd import after_backward, current_backward, is_sole_owner, will_reach
from shardwise._errors import InvalidInput
from shardwise._native import core, lend
from shardwise._placeholder import GradientPlaceholder
from shardwise._tensors import ModelTensor


class GradientHooks:
    """Moves gradients from `p.grad` to the engine, and notices what the user does to `p.grad`.

    From the first gradient to the step, every trainable parameter has a placeholder, even one that
    this rank did not use: the rank holds part of its sum, and must see it being discarded.
    """

    def __init__(self, engine: core.Engine) -> None:
        self._engine = engine
        self._watched: dict[int, ModelTensor] = {}
        self._frozen: set[int] = set()
        self._forms: dict[int, tuple[torch.Size, torch.dtype]] = {}
        # Each stands for one sum, so that one put back after a discard is seen for what it is.
        self._placeholders: dict[int, GradientPlaceholder] = {}
        # The tensors that the last backward pass did not reach, and those that this one has.
        self._idle: set[int] = set()
        self._reached: set[int] = set()
        self._covered: set[int] = set()
        self._handles: list[RemovableHandle] = []
        self._has_gradients = False
        self._graph_task: int | None = None
        self.saw_backward = False
        # While a user's optimizer runs, p.grad is its input and the weights may be its masters.
        self.suspended = False

    def watch(self, index: int, entry: ModelTensor) -> None:
        parameter = entry.tensor
        self._watched[index] = entry
        self._forms[index] = (parameter.shape, parameter.dtype)
        trainable = parameter.requires_grad
        if not trainable:
            self._frozen.add(index)
        # Hooks can be put on trainable tensors only, but outlast a freeze.
        parameter.requires_grad_(True)
        self._handles += [
            parameter.register_hook(partial(self._before_accumulation, index)),
            parameter.register_post_accumulate_grad_hook(partial(self._after_accumulation, index)),
        ]
        parameter.requires_grad_(trainable)

    def sweep(self) -> None:
        """Takes the gradients that were written to `p.grad` without a hook."""
        with self.sweeping():
            pass
        self._cover_if_any()

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """`sweep`, for a step. That would only clear the placeholders, so it gets none unless it
        fails."""
        self._notice_edits()
        for index, entry in self._watched.items():
            if index not in self._covered and (gradient := entry.tensor.grad) is not None:
                self._take(index, gradient)
                entry.tensor.grad = None
        try:
            yield
        except BaseException:
            self._cover_if_any()
            raise

    def _cover_if_any(self) -> None:
        if self._has_gradients:
            self.cover()

    def cover(self) -> None:
        """Marks that there are gradients, if perhaps only from other ranks."""
        self._has_gradients = True
        for index, entry in self._watched.items():
            if index not in self._frozen and entry.tensor.grad is None:
                self._cover(index)

    def clear(self) -> None:
        """Leaves every `p.grad` None, without telling the engine."""
        for entry in self._watched.values():
            entry.tensor.grad = None
        self._forget()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for index in self._covered:
            if self._watched[index].tensor.grad is self._placeholders[index]:
                self._watched[index].tensor.grad = None
        self._forget()

    def _forget(self) -> None:
        self._covered.clear()
        self._placeholders.clear()
        self._has_gradients = False
        self._graph_task = None

    def _cover(self, index: int) -> None:
        parameter = self._watched[index].tensor
        if index not in self._placeholders:
            rescale = partial(self._engine.rescale_gradient, index)
            self._placeholders[index] = GradientPlaceholder(parameter, rescale)
        parameter.grad = self._placeholders[index]
        self._covered.add(index)

    def _notice_edits(self) -> None:
        cleared = [
            index
            for index in self._covered
            if self._watched[index].tensor.grad is not self._placeholders[index]
        ]
        if cleared and len(cleared) == len(self._covered):
            self._engine.discard_gradients(keep_zeros=False)
            self._forget()
        else:
            for index in cleared:
                self._engine.discard_gradient(index)
                del self._placeholders[index]
            self._covered.difference_update(cleared)
        for index in [i for i in self._frozen if self._watched[i].tensor.requires_grad]:
            self._engine.unfreeze(index)
            self._frozen.remove(index)

    def _before_accumulation(self, index: int, _gradient: torch.Tensor) -> None:
        if self.suspended:
            raise InvalidInput("an optimizer that runs a backward pass itself cannot be sharded")
        task = current_backward()
        if task != self._graph_task:
            self._notice_edits()
            if self._graph_task is None:
                self._pass_over_idle_tensors()
            self._graph_task = task
            after_backward(self._after_backward)
        if index in self._covered:
            self._covered.remove(index)
            self._watched[index].tensor.grad = None

    def _pass_over_idle_tensors(self) -> None:
        """Waiting for one would keep all later gradients here until the backward pass ends.

        Reentrant checkpointing hides tensors from the graph, so this asks only of idle ones.
        """
        for index, entry in self._watched.items():
            parameter = entry.tensor
            if not parameter.requires_grad or (index in self._idle and not will_reach(parameter)):
                self._engine.pass_over(index)

    def _after_accumulation(self, index: int, parameter: torch.Tensor) -> None:
        self._reached.add(index)
        self.saw_backward = True
        if (gradient := parameter.grad) is not None:
            if type(gradient) is torch.Tensor:
                gradient = gradient.detach()  # Whoever still has p.grad now counts as an owner.
            self._cover(index)
            self._take(index, gradient, from_autograd=True)

    def _after_backward(self) -> None:
        self._graph_task = None
        if self._reached:
            self._idle, self._reached = self._watched.keys() - self._reached, set()
        self._engine.finish_backward()
        self._cover_if_any()

    def _take(self, index: int, gradient: torch.Tensor, from_autograd: bool = False) -> None:
        entry = self._watched[index]
        if type(gradient) is GradientPlaceholder:
            self._engine.report_fault(
                f"the gradient of '{entry.name}' was set to an earlier p.grad, which is only a "
                "placeholder; to keep gradients for later, use full_gradients()"
            )
        elif gradient.layout != torch.strided:
            self._engine.report_fault(
                f"'{entry.name}' has a sparse gradient, which cannot be sharded; use sparse=False"
            )
        elif (gradient.shape, gradient.dtype) != self._forms[index]:
            self._engine.report_fault(
                f"the gradient of '{entry.name}' is {gradient.dtype} {list(gradient.shape)}, "
                "unlike the weight that was sharded"
            )
        else:
            gradient = gradient.contiguous()
            given = from_autograd and is_sole_owner(gradient)
            if from_autograd and not given and entry.is_sharded:
                # It may be a view of a weight, whose memory goes when the unit is released.
                gradient, given = gradient.clone(), True
            self._engine.add_gradient(index, lend(gradient), given)
        self._has_gradients = True
