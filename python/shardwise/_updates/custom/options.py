"""The options of a custom optimizer, as text that ranks can compare."""

import inspect
import re
from functools import cache
from numbers import Number
from typing import Any

import torch

from shardwise._base.optimizer_introspection import optimizers_in

# These are meant to differ from rank to rank, or are no options.
_NOT_COMPARED = re.compile("device|rank|seed|verbose|debug|log_|^_|^params$|^param_names$")
_UNKNOWN = object()

_Values = dict[tuple[str, str], Any]


class Options:
    """An optimizer also keeps working notes in its groups and attributes, and those differ from
    owner to owner. So only what has changed since its own code last ran counts as the user's."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        # Wrappers keep their constructor's arguments as attributes.
        self._attributes = [
            (item, [name for name in _arguments_of(type(item)) if _is_compared(name)])
            for item in optimizers_in(optimizer)
        ]
        self._known: _Values = {}

    def changed(self) -> list[str]:
        known = self._known
        changed = [(key, v) for key, v in self._read().items() if known.get(key, _UNKNOWN) != v]
        return [f"{name}={_text_of(value)} in {where}" for (where, name), value in sorted(changed)]

    def accept(self) -> None:
        self._known = self._read()

    def accept_notes(self) -> None:
        """After each rank has loaded its own: only the optimizer's arguments must be equal."""
        arguments = getattr(self._optimizer, "defaults", {})
        self._known = {key: value for key, value in self._read().items() if key[1] not in arguments}

    def _read(self) -> _Values:
        arguments = getattr(self._optimizer, "defaults", {})
        values: _Values = {}
        for number, group in enumerate(self._optimizer.param_groups):
            where = f"group {number}"
            for name, value in group.items():
                # A string that the optimizer has no default for is a label.
                if not _is_compared(name) or (type(value) is str and name not in arguments):
                    continue
                if (plain := _plain(value)) is not _UNKNOWN:
                    values[where, name] = plain
        for optimizer, names in self._attributes:
            for name in names:
                # Only numbers can be told from switches that need not be equal, such as printing.
                if type(value := vars(optimizer).get(name)) in (int, float):
                    values[type(optimizer).__name__, name] = value
        return values


def _arguments_of(kind: type) -> set[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__[:-1])
    return {
        n for f in constructors if inspect.isfunction(f) for n in inspect.signature(f).parameters
    }


@cache
def _is_compared(name: object) -> bool:
    return isinstance(name, str) and not _NOT_COMPARED.search(name)


def _plain(value: Any) -> Any:
    """A value that no later edit can change."""
    if value is None or isinstance(value, (float, int, str)):
        return value
    if type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta:
        return value.item()
    if isinstance(value, tuple) or (
        isinstance(value, list) and all(isinstance(item, Number) for item in value)
    ):
        items = tuple(map(_plain, value))
        return _UNKNOWN if _UNKNOWN in items else items
    return _UNKNOWN


def _text_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text_of, value))})"
    if isinstance(value, bool | str | None):
        return repr(value)
    return repr(float(value)).removesuffix(".0")
