"""Whole copies of what placeholders stand for, and the user's edits of those copies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from shardwise._base import autograd
from shardwise._grads.placeholder import Placeholder

Kind = TypeVar("Kind", bound=Placeholder)


@dataclass
class _Copy(Generic[Kind]):
    placeholder: Kind
    exact: torch.Tensor
    """The engine's fp32 values. An edit through a view leaves no trace but a difference to them."""
    shown: torch.Tensor


class Gathered(Generic[Kind]):
    """Keeps the latest copy, and those that the user holds a view of. So a loop over all
    parameters has one tensor whole at a time."""

    def __init__(
        self,
        gather: Callable[[Kind], torch.Tensor],
        overwrite: Callable[[Kind, torch.Tensor], None],
    ) -> None:
        self._gather, self._overwrite = gather, overwrite
        self._copies: dict[int, _Copy[Kind]] = {}

    def of(self, placeholder: Kind) -> torch.Tensor:
        if id(placeholder) not in self._copies:
            for copy in list(self._copies.values()):
                self._drop_if_idle(copy)
            with torch.inference_mode(False):
                exact = self._gather(placeholder).view(placeholder.shape)
                shown = exact.to(placeholder.device, placeholder.dtype, copy=True)
            self._copies[id(placeholder)] = _Copy(placeholder, exact, shown)
        # An alias counts as one more owner of the memory, for as long as anyone has it.
        return self._copies[id(placeholder)].shown.detach()

    def exact(self, placeholder: Kind) -> torch.Tensor:
        self.send_edits([placeholder])
        self.of(placeholder)
        return self._copies[id(placeholder)].exact

    def send_edits(self, placeholders: list[Kind] | None = None) -> None:
        keys = list(self._copies) if placeholders is None else map(id, placeholders)
        for key in keys if self._copies else ():
            if key in self._copies:
                self._send(self._copies[key])

    def edit(
        self,
        placeholder: Kind,
        in_engine: Callable[[], None],
        of_copy: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        """Makes an edit that needs no copy, and keeps the user's views true."""
        copy = self._copies.get(id(placeholder))
        if copy is not None and self._drop_if_idle(copy):
            copy = None
        if copy is not None:
            self._send(copy)
        in_engine()
        if copy is not None:
            copy.exact = of_copy(copy.exact)
            copy.shown.copy_(copy.exact)

    def clear(self) -> None:
        self._copies.clear()

    def _drop_if_idle(self, copy: _Copy[Kind]) -> bool:
        if is_idle := autograd.is_sole_owner(copy.shown):
            self._send(copy)
            del self._copies[id(copy.placeholder)]
        return is_idle

    def _send(self, copy: _Copy[Kind]) -> None:
        """Elements that were left alone keep the bits that a 16-bit copy lacks."""
        shown = copy.shown.to(copy.exact.device)
        rounded = copy.exact.to(shown.dtype)
        is_same = (shown == rounded) | (shown.isnan() & rounded.isnan())
        if not is_same.all():
            copy.exact = copy.exact.where(is_same, shown.float()).contiguous()
            self._overwrite(copy.placeholder, copy.exact)
