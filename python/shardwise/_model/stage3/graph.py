"""Finds what a forward has made, so that the backward pass cannot enter a unit unseen."""

from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import nn

from shardwise._base import torch_compat

# These bound the search where an output or a module refers to something large.
_MOST_NESTED_OBJECTS, _MOST_ITEMS_ON_MODULE = 4, 64
_OPAQUE = (type(None), bool, int, float, str, type, nn.Module, ModuleType, FunctionType)
_MODULE_TABLES = frozenset(vars(nn.Module()))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Looks into containers, and into the attributes and slots of objects."""
    if type(value) is torch.Tensor:
        return list(torch_compat.with_inner_levels(value))
    found: list[torch.Tensor] = []
    seen, waiting = {}, [(value, 0)]
    while waiting:
        item, depth = waiting.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            found += torch_compat.with_inner_levels(item)
        elif isinstance(item, Mapping):
            waiting += ((inner, depth) for inner in item.values())
        elif isinstance(item, list | tuple | set):
            waiting += ((inner, depth) for inner in item)
        elif depth < _MOST_NESTED_OBJECTS:
            waiting += ((inner, depth + 1) for inner in _attributes(item))
    return found


def _attributes(item: object) -> Iterator[Any]:
    yield from getattr(item, "__dict__", {}).values()
    for base in type(item).__mro__:
        members = vars(base).items() if "__slots__" in vars(base) else ()
        yield from (getattr(item, n, None) for n, m in members if type(m) is MemberDescriptorType)


def tensors_kept_on(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    """Returns those in plain attributes, as an auxiliary loss often is."""
    found: list[torch.Tensor] = []
    for module in modules:
        attributes = vars(module)
        for name in attributes.keys() - _MODULE_TABLES:
            value = attributes[name]
            if type(value) in _OPAQUE:
                continue
            if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS_ON_MODULE:
                items = value.values() if type(value) is dict else value
                found += (item for item in items if isinstance(item, torch.Tensor))
            elif isinstance(value, torch.Tensor):
                found.append(value)
    return found


def nodes_since(first: int, outputs: list[torch.Tensor]) -> set[Any]:
    """Returns where the backward pass will come in. Inputs that were only passed on do not count.

    A view that is later changed in place loses its node, and its base's takes over.
    """
    tensors = (*outputs, *map(torch_compat.base_of, outputs))
    nodes = (t.grad_fn for t in tensors if t is not None and t.grad_fn is not None)
    return {node for node in nodes if torch_compat.sequence_number_of(node) >= first}


def all_nodes_since(first: int, last_nodes: set[Any]) -> set[Any]:
    found, waiting = set(last_nodes), list(last_nodes)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is None or node in found or torch_compat.leaf_of(node) is not None:
                continue
            if torch_compat.sequence_number_of(node) >= first:
                found.add(node)
                waiting.append(node)
    return found


def has_later_nodes(first: int, nodes: set[Any]) -> bool:
    """Returns whether something was recorded after these. Autograd will run that before them."""
    latest = max(map(torch_compat.sequence_number_of, nodes), default=first - 1)
    return torch_compat.next_sequence_number() > latest + 1
