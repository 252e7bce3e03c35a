"""Rates that are tensors. Compiled steps and some optimizers need them to stay the same tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# The settings that torch's optimizers take as tensors.
_KEYS = ("lr", "betas")


@contextmanager
def tensor_rates_kept(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Rates that the block assigns are written into the tensors that the groups had before."""
    before = [{key: g[key] for key in _KEYS if key in g} for g in optimizer.param_groups]
    yield
    filled: set[int] = set()
    for group, settings in zip(optimizer.param_groups, before, strict=False):
        for key in settings.keys() & group.keys():
            new, group[key] = group[key], _kept(settings[key], group[key], filled)
            if isinstance(new, torch.Tensor) and group[key] is not new:
                # The optimizer may know its rate by an attribute too.
                own = vars(optimizer)
                own.update({name: group[key] for name, value in own.items() if value is new})


def _kept(old: Any, new: Any, filled: set[int]) -> Any:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        if not any(isinstance(item, torch.Tensor) for item in old):
            return new
        return type(new)(_kept(a, b, filled) for a, b in zip(old, new, strict=True))
    is_number = isinstance(new, int | float) or _is_one_float(new)
    if not _is_one_float(old) or not is_number:
        return new
    value = torch.full_like(old, new.item() if isinstance(new, torch.Tensor) else new)
    if id(old) in filled:
        # Groups that shared a tensor part ways once their rates differ.
        return old if torch.equal(old, value) else value
    filled.add(id(old))
    with torch.no_grad():
        return old.copy_(value)


def _is_one_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()
