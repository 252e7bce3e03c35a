"""The options of a user's optimizer, as text that ranks can compare."""

import re
from collections.abc import Iterator
from numbers import Number
from typing import Any

import torch

from shardwise._state_dict import optimizers_in

# These are meant to differ from rank to rank.
_PER_RANK = re.compile("device|rank|seed")


class Options:
    """An optimizer also keeps working notes in its groups and attributes, and those differ from
    owner to owner. So only what has changed since its own code last ran counts as the user's."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._optimizers = optimizers_in(optimizer)
        self._known: dict[tuple[str, str], str] = {}

    def changed(self) -> list[str]:
        return [
            f"{name}={text} in {where}"
            for (where, name), text in sorted(self._read())
            if self._known.get((where, name)) != text
        ]

    def accept(self) -> None:
        self._known = dict(self._read())

    def accept_notes(self) -> None:
        """After each rank has loaded its own: only the optimizer's arguments must be equal."""
        arguments = getattr(self._optimizer, "defaults", {})
        self._known = {key: text for key, text in self._read() if key[1] not in arguments}

    def _read(self) -> Iterator[tuple[tuple[str, str], str]]:
        arguments = getattr(self._optimizer, "defaults", {})
        tables = {f"group {n}": group for n, group in enumerate(self._optimizer.param_groups)}
        tables |= {type(optimizer).__name__: vars(optimizer) for optimizer in self._optimizers}
        for where, table in tables.items():
            for name, value in table.items():
                if not isinstance(name, str) or name in ("params", "param_names"):
                    continue
                # A string that the optimizer has no default for is a label.
                is_label = isinstance(value, str) and name not in arguments
                if is_label or name.startswith("_") or _PER_RANK.search(name):
                    continue
                if (text := _text_of(value)) is not None:
                    yield (where, name), text


def _text_of(value: Any) -> str | None:
    if type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if isinstance(value, tuple):
        texts = [_text_of(item) for item in value]
        return None if None in texts else f"({', '.join(map(str, texts))})"
    if isinstance(value, list) and all(isinstance(item, Number) for item in value):
        return _text_of(tuple(value))
    if isinstance(value, bool | str | None):
        return repr(value)
    return repr(float(value)).removesuffix(".0") if isinstance(value, int | float) else None
