"""Which classes and functions a checkpoint's `extra` may name."""

import argparse
import dataclasses
import datetime
import decimal
import fractions
import os
import pathlib
import random
import sys
import types
import uuid
from enum import Enum
from importlib import import_module
from typing import Any

import torch

from shardwise._base.errors import InvalidInput

VARIABLE = "SHARDWISE_TRUST_CHECKPOINTS"

# Given plain data, these only make a value. They would call the methods of any other argument, so
# `Quarantine` lets none reach them. Their names are the public ones, since the modules that define
# them differ between releases of Python.
_HARMLESS = {
    f"{module.__name__}:{name}": getattr(module, name)
    for module, names in (
        (argparse, "Namespace"),
        (sys.modules["builtins"], "range slice"),
        (datetime, "date datetime time timedelta timezone"),
        (decimal, "Decimal"),
        (fractions, "Fraction"),
        (pathlib, "PosixPath PurePosixPath PureWindowsPath"),
        (random, "Random"),
        (torch, "Generator"),
        (torch.torch_version, "TorchVersion"),
        (types, "SimpleNamespace"),
        (uuid, "UUID"),
    )
    for name in names.split()
}
_PUBLIC_NAMES = {id(kind): name for name, kind in _HARMLESS.items()}
# Lightning keeps hyperparameters in this dict.
_ATTRIBUTE_DICTS = {
    f"{package}.utilities.data:AttributeDict"
    for package in ("lightning.fabric", "lightning_fabric")
}
# These hold any object under any name, and do nothing with it.
HOLDERS = {"argparse:Namespace", "types:SimpleNamespace", *_ATTRIBUTE_DICTS}
_TORCH_PARTS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_CUSTOM_CODE = ("__del__", "__getattribute__", "__new__", "__setstate__")


def name_of(item: Any, path: str | None = None) -> str | None:
    """Returns `module:path`, or None if that would not lead back to this very item."""
    if id(item) in _PUBLIC_NAMES:
        return _PUBLIC_NAMES[id(item)]
    module = getattr(item, "__module__", None) or "builtins"
    # A process that multiprocessing has spawned has the script under both names.
    module = "__main__" if module == "__mp_main__" else module
    for candidate in (path,) if path else (item.__qualname__, item.__name__):
        try:
            if _imported(f"{module}:{candidate}") == item:
                return f"{module}:{candidate}"
        except (ImportError, AttributeError):
            continue
    return None


def _imported(name: str) -> Any:
    module, _, path = name.partition(":")
    found = sys.modules.get(module) or import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def _loaded(name: str) -> Any:
    """Finds only what the program has imported. A module's `__getattr__` could import more."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, types.ModuleType | type) else None
    return found


def _dotted(name: str) -> str:
    return name.replace(":", ".")


def _added_to_torch() -> dict[str, Any]:
    added = {}
    for entry in torch.serialization.get_safe_globals():
        item = entry[0] if isinstance(entry, tuple) else entry
        if isinstance(entry, tuple):
            added[entry[1]] = item
        elif hasattr(item, "__qualname__") and (name := name_of(item)):
            added[_dotted(name)] = item
    return added


def is_record(kind: Any) -> bool:
    """Whether it is a dataclass or a named tuple that can be made and dropped without its code."""
    if not isinstance(kind, type):
        return False
    if kind.__bases__ == (tuple,):
        return hasattr(kind, "_fields") and not hasattr(kind, "__del__")
    has_code = any(name in vars(base) for base in kind.__mro__[:-1] for name in _CUSTOM_CODE)
    return dataclasses.is_dataclass(kind) and not has_code


def trusts_all() -> bool:
    choice = os.environ.get(VARIABLE) or "0"
    if choice not in ("0", "1"):
        raise InvalidInput(f"{VARIABLE} must be 0 or 1, but is {choice!r}")
    return choice == "1"


class Trust:
    """What the user allows at the time of one load."""

    def __init__(self) -> None:
        self._trusts_all = trusts_all()
        self._added = _added_to_torch()

    def may_run(self, name: str) -> bool:
        """Whether the user has allowed it. All else is allowed only as data."""
        return self._trusts_all or _dotted(name) in self._added

    def allows(self, name: str, use: str) -> bool:
        """`use` is the type of the node that has the name."""
        if self.may_run(name) or name in _HARMLESS:
            return True
        if not isinstance(found := _loaded(name), type):
            return False
        if name in _ATTRIBUTE_DICTS:
            return True
        if use == "member":
            return issubclass(found, Enum)
        if use == "record":
            return is_record(found)
        # A hyperparameter may be a class such as `nn.ReLU`, which the load does not call.
        is_torchs = found.__module__.startswith(("torch.nn.modules.", "torch.optim."))
        is_plain = found in (bool, bytes, str, tuple)
        return use == "global" and (is_plain or (is_torchs and issubclass(found, _TORCH_PARTS)))

    def find(self, name: str, use: str) -> Any:
        if not self.allows(name, use):
            raise refusal([name])
        if (known := _HARMLESS.get(name, self._added.get(_dotted(name)))) is not None:
            return known
        try:
            return _imported(name)
        except (ImportError, AttributeError) as error:
            raise InvalidInput(
                f"its extra needs {_dotted(name)}, which this program does not have: {error}"
            ) from error


def refusal(names: list[str]) -> InvalidInput:
    return InvalidInput(
        f"its extra or client state needs {', '.join(map(_dotted, names))}, and restoring that "
        f"could run code. If you trust the checkpoint, set {VARIABLE}=1, or pass what is named "
        "here to torch.serialization.add_safe_globals() before the load"
    )
