"""Every number that an optimizer keeps, under a path that is the same in each copy of it."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardwise._base.optimizer_introspection import OPAQUE, parameters_of, plain_tensors
from shardwise._base.torch_compat import is_wrapper

Path = tuple[Hashable, ...]


@dataclass(frozen=True)
class OfParameter:
    """In a path: the entry that a dict has for the parameter at this position."""

    position: int


@dataclass(frozen=True)
class Number:
    """A Python number or a tensor, and where it is kept."""

    holder: Any
    key: Any

    @property
    def value(self) -> torch.Tensor:
        value = self.holder[self.key]
        if is_wrapper(value):
            return torch.cat([t.detach().flatten().double() for t in plain_tensors(value)])
        if isinstance(value, torch.Tensor):
            return value.detach().to_dense()
        return torch.tensor(float(value), dtype=torch.float64)

    @property
    def count(self) -> float | None:
        """Its value, if it could be a counter that `add` can move."""
        value = self.holder[self.key]
        if isinstance(value, torch.Tensor):
            return value.item() if value.numel() == 1 and not is_wrapper(value) else None
        return None if isinstance(self.holder, tuple) or isinstance(value, bool) else value

    def add(self, amount: int) -> None:
        self.holder[self.key] = self.holder[self.key] + amount


def numbers_of(optimizer: torch.optim.Optimizer) -> dict[Path, Number]:
    """The weights are among them, each under the path `(OfParameter(position),)`."""
    parameters = parameters_of(optimizer)
    names = {id(p): OfParameter(position) for position, p in enumerate(parameters)}
    found: dict[Path, Number] = {(n,): Number(parameters, n.position) for n in names.values()}
    seen = {id(optimizer), *names}
    waiting: deque[tuple[Path, object]] = deque([((), optimizer)])
    while waiting:
        path, item = waiting.popleft()
        for holder, key in _slots(item):
            child, place = holder[key], (*path, names.get(id(key), key))
            if id(child) in seen:
                continue
            if isinstance(child, int | float | torch.Tensor):
                found[place] = Number(holder, key)
            elif not isinstance(child, OPAQUE | torch.nn.Module):
                seen.add(id(child))
                waiting.append((place, child))
    return found


def owner_of(path: Path) -> int | None:
    """The position of the parameter that the number is kept for."""
    return next((step.position for step in path if isinstance(step, OfParameter)), None)


def _slots(item: object) -> Iterator[tuple[Any, Any]]:
    attributes = getattr(item, "__dict__", {})
    yield from ((attributes, name) for name in attributes)
    if isinstance(item, dict):
        yield from ((item, key) for key in item)
    elif isinstance(item, list | tuple | deque):
        yield from ((item, index) for index in range(len(item)))
