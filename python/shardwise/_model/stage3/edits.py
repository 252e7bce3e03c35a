"""Tells whether a gathered weight has been changed, and whether the user has views of it."""

import weakref
from dataclasses import dataclass, field

import torch

from shardwise._base.torch_compat import is_dtensor, local_of, version_of
from shardwise._model.stage3.storage import digest_of


@dataclass
class Views:
    """These are the plain tensors that operators have returned on a weight's storage."""

    owners_before: int
    tensors: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    has_pointer: bool = False
    needs_check: bool = False
    """Comparing values at every call would make a loop over a `state_dict` take quadratic time."""

    def are_alive(self, owners: int) -> bool:
        is_referenced = any(view() is not None for view in self.tensors)
        return self.has_pointer or is_referenced or owners > self.owners_before


class EditWatch:
    """Most edits raise a version, but `w[0].data.zero_()` shows only in the values."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter, self._is_dtensor = parameter, is_dtensor(parameter)
        self._uses, self._has_hidden_edits = 0, False
        self.restart()

    def restart(self) -> None:
        self.is_edited = False
        self._version = self._current_version()
        self._aliases: dict[int, tuple[torch.Tensor, int]] = {}
        self._digest: int | None = None

    def _current_version(self) -> int:
        """An edit through `to_local()` leaves a DTensor's own version as it is."""
        inner = version_of(local_of(self._parameter)) if self._is_dtensor else 0
        return version_of(self._parameter) + inner

    def mark_saved(self, values: torch.Tensor, keeps_comparing: bool) -> None:
        aliases = [alias for alias, _ in self._aliases.values()]
        self.restart()
        for alias in aliases:
            self.watch_alias(alias)
        if keeps_comparing:
            self.watch_values(values)

    def begin_use(self, values: torch.Tensor) -> None:
        # Reading all values every time would be slow. So this takes a forward and its backward
        # whenever their number is a power of two.
        self._uses += 1
        if self._has_hidden_edits or (self._uses // 2).bit_count() <= 1:
            self.watch_values(values)

    def watch_alias(self, alias: torch.Tensor) -> None:
        self._aliases.setdefault(id(alias), (alias, version_of(alias)))

    def watch_values(self, values: torch.Tensor) -> None:
        if self._digest is None:
            self._digest = digest_of(values)

    def compare_versions(self) -> bool:
        """Returns whether the parameter's own has changed."""
        has_changed = self._current_version() != self._version
        self.is_edited |= has_changed
        for alias, version in self._aliases.values():
            self.is_edited |= version_of(alias) != version
        return has_changed

    def compare_values(self, values: torch.Tensor, keeps_comparing: bool) -> None:
        if self._digest is not None and not self.is_edited:
            self.is_edited = self._digest != digest_of(values)
            self._has_hidden_edits |= self.is_edited
            self._digest = self._digest if keeps_comparing else None
