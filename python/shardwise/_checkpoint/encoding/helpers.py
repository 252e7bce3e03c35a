"""Objects of an optimizer's own classes, such as preconditioners, rebuilt without pickle.

A file names a class and gives its fields. It can name only classes from the packages of the
optimizer that is loading it, imports nothing, and none of the class's constructors run. Only a
tensor subclass is made by its own code, its `__tensor_unflatten__`.
"""

import sys
from collections.abc import Iterable
from types import MemberDescriptorType
from typing import Any

import torch

from shardwise._base.errors import InvalidInput


class HelperClasses:
    def __init__(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        modules = {base.__module__ for item in optimizers for base in type(item).__mro__}
        packages = {module.partition(".")[0] for module in modules}
        packages -= {"torch", *sys.stdlib_module_names}
        self._prefixes = tuple(f"{package}." for package in (*packages, "torch.optim"))

    def name_of(self, kind: type) -> str | None:
        """None unless `named` would find this very class."""
        name = f"{kind.__module__}:{kind.__qualname__}"
        return name if self._find(name) is kind else None

    def named(self, name: str) -> Any:
        if (kind := self._find(name)) is None:
            raise InvalidInput(f"it holds a {name}, which is no class of this optimizer's package")
        return kind

    def _find(self, name: str) -> type | None:
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        allowed = isinstance(found, type) and f"{found.__module__}.".startswith(self._prefixes)
        return found if allowed else None


def is_only_fields(kind: type) -> bool:
    """Whether an instance holds nothing but attributes, unlike a subclass of dict, say."""
    return not any("__new__" in vars(base) for base in kind.__mro__[:-1])


def fields_of(item: object) -> dict[str, Any]:
    slots = [
        name
        for base in type(item).__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and hasattr(item, name)
    ]
    return {name: getattr(item, name) for name in slots} | getattr(item, "__dict__", {})


def set_field(item: object, name: str, value: Any) -> None:
    """Past properties and frozen dataclasses, as the field was read."""
    if isinstance(getattr(type(item), name, None), MemberDescriptorType):
        object.__setattr__(item, name, value)
    else:
        vars(item)[name] = value
