"""Keeps the objects that a load makes without the user's permission away from all code.

A file chooses their attributes, so any method that is looked up on one may be the file's choice.
They may therefore be stored, but are never an argument, a key or a factory.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from enum import Enum
from typing import Any

from shardwise._checkpoint.encoding import trust


class Quarantine:
    def __init__(self, allowed: trust.Trust) -> None:
        self._allowed = allowed
        # Each object is kept too, or it could leave its id to another.
        self._held: dict[int, tuple[str, Any]] = {}

    def hold(self, item: Any, name: str) -> Any:
        if not self._allowed.may_run(name):
            self._held[id(item)] = name, item
        return item

    def require_plain(self, value: Any, *, only_hashed: bool = False) -> None:
        """Raises if anything that is held is in `value`, at any depth."""
        waiting, seen = [value] if self._held else [], set()
        while waiting:
            if id(item := waiting.pop()) in seen:
                continue
            seen.add(id(item))
            if id(item) in self._held and not (only_hashed and _is_safe_to_hash(type(item))):
                raise trust.refusal([self._held[id(item)][0]])
            waiting += _parts_of(item)

    def require_no_method(self, owner: Any, name: str, value: Any) -> None:
        """Raises if, as that attribute, `value` would be called in place of a method."""
        kind = type(owner)
        if id(owner) not in self._held or not callable(value):
            return
        is_field = name in getattr(kind, "__dataclass_fields__", ())
        if not is_field and (name.startswith("__") or callable(getattr(kind, name, None))):
            raise trust.refusal([self._held[id(owner)][0]])


def _is_safe_to_hash(kind: Any) -> bool:
    """The file has no say in what a class or an enum's member holds."""
    is_as_tuple = kind.__hash__ is tuple.__hash__ and kind.__eq__ is tuple.__eq__
    return is_as_tuple or issubclass(kind, type | Enum)


def _parts_of(item: Any) -> Iterable[Any]:
    """Only the methods of the built-in types run, whatever a subclass defines."""
    kind = type(item)
    if issubclass(kind, dict):
        factory = item.default_factory if kind is defaultdict else None
        return [factory, *dict.keys(item), *dict.values(item)]
    bases: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
    return next((base.__iter__(item) for base in bases if issubclass(kind, base)), ())
