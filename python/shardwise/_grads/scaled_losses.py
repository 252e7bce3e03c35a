"""Which parameters get gradients that carry a sharded optimizer's loss scale.

An optimizer divides by its own scale only, so a loss that another one scaled must not reach it.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch.autograd.function import BackwardCFunction

from shardwise._base import torch_compat
from shardwise._base.autograd import after_backward, current_backward


class _ScaledPass:
    """The part of a backward pass that follows from one scaled loss."""

    def __init__(self, root: Any, owner: object, scale: float) -> None:
        self.owner, self.scale = owner, scale
        self._task = current_backward()
        self._leaves: set[int] = set()
        # Reentrant checkpointing hides parameters, and reaches them in a pass of its own.
        self._may_nest = False
        seen, waiting = {root}, [root]
        while waiting:
            node = waiting.pop()
            if isinstance(node, BackwardCFunction):
                self._may_nest = True
            elif (leaf := torch_compat.leaf_of(node)) is not None:
                self._leaves.add(id(leaf))
            fresh = {child for child, _ in node.next_functions if child is not None} - seen
            seen |= fresh
            waiting += fresh

    def reaches(self, parameter: torch.Tensor) -> bool:
        is_nested = self._may_nest and current_backward() != self._task
        return is_nested or id(parameter) in self._leaves

    def end(self) -> None:
        under_way.discard(self)


# Only autograd holds them, so a pass that raises takes its own away.
under_way: WeakSet[_ScaledPass] = WeakSet()


def watch(loss: torch.Tensor, owner: object, scale: float) -> None:
    """`loss` has been multiplied by the `scale` of `owner`."""

    def begin(_gradients: Any) -> None:
        scaled = _ScaledPass(torch_compat.current_node(), owner, scale)
        under_way.add(scaled)
        after_backward(scaled.end)

    if loss.grad_fn is not None:
        loss.grad_fn.register_prehook(begin)


def foreign_scale(parameter: torch.Tensor, owner: object) -> float | None:
    """The scale of another optimizer that the gradient now arriving carries, if it does."""
    return next((p.scale for p in under_way if p.owner is not owner and p.reaches(parameter)), None)
