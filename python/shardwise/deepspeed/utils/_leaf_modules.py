"""Marks, before `initialize`, the modules that stage 3 must gather in one piece."""

from collections.abc import Callable, Iterable

from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._leaves import MARK, is_leaf

_Classes = Iterable[type[nn.Module] | str]


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Marks the modules of some classes as leaves, and returns them.

    Args:
        model: The model to search.
        leaf_module_classes: Classes, or their names with or without their Python module's.
        raise_if_not_found: Whether it is an error if no module matches.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed import utils
        >>> utils.set_z3_leaf_modules(nn.Sequential(nn.Tanh()), [nn.Tanh])
        [Tanh()]
    """
    return _mark_classes(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Takes the mark from the modules of some classes, and returns them.

    Args:
        model: The model to search.
        leaf_module_classes: Classes, or their names with or without their Python module's.
        raise_if_not_found: Whether it is an error if no module matches.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed import utils
        >>> utils.unset_z3_leaf_modules(nn.Sequential(nn.Tanh()), ["Tanh"])
        [Tanh()]
    """
    return _mark_classes(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: list[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Marks modules by name. Returns them, and the names that none has.

    Args:
        model: The model to search.
        module_names: Names as in `named_modules()`.
        flag: Whether they become leaves or stop being so.
        raise_if_not_found: Whether a name that no module has is an error.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed import utils
        >>> utils.set_z3_leaf_modules_by_name(nn.Sequential(nn.Tanh()), ["0"])
        ([Tanh()], [])
    """
    return _mark_names(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: list[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Marks modules by the ends of their names. Returns them, and the ends that none has.

    Args:
        model: The model to search.
        module_name_suffixes: The ends of names in `named_modules()`.
        flag: Whether they become leaves or stop being so.
        raise_if_not_found: Whether an end that no name has is an error.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed import utils
        >>> utils.set_z3_leaf_modules_by_suffix(nn.ModuleDict({"a_mlp": nn.Tanh()}), ["mlp"])
        ([Tanh()], [])
    """
    return _mark_names(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    """Marks one module.

    Args:
        model: The module.
        flag: Whether it becomes a leaf or stops being one.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed import utils
        >>> utils.set_z3_leaf_module(nn.Linear(4, 2), True)
    """
    vars(model)[MARK] = flag


def z3_leaf_module(model: nn.Module) -> bool:
    """Returns whether a module is marked as a leaf.

    Args:
        model: The module.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed import utils
        >>> utils.z3_leaf_module(nn.Linear(4, 2))
        False
    """
    return is_leaf(model)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that are marked as leaves.

    Args:
        model: The model to search.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed import utils
        >>> utils.get_z3_leaf_modules(nn.Linear(4, 2))
        []
    """
    return list(filter(is_leaf, model.modules()))


def _mark_classes(model: nn.Module, classes: _Classes, flag: bool, strict: bool) -> list[nn.Module]:
    given = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else [0]
    if not all(isinstance(kind, type | str) for kind in given):
        raise InvalidInput(f"leaf_module_classes must list classes or names, but is {classes!r}")
    kinds = tuple(kind for kind in given if isinstance(kind, type))

    def is_named(kind: type) -> bool:
        return kind.__name__ in given or f"{kind.__module__}.{kind.__qualname__}" in given

    found = [m for m in model.modules() if isinstance(m, kinds) or is_named(type(m))]
    if strict and not found:
        raise InvalidInput(f"the model has no module of the classes {given}")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def _mark_names(
    model: nn.Module, wanted: list[str], fits: Callable[[str, str], bool], flag: bool, strict: bool
) -> tuple[list[nn.Module], list[str]]:
    matches = {w: [m for name, m in model.named_modules() if fits(name, w)] for w in wanted}
    absent = [name for name, modules in matches.items() if not modules]
    if strict and absent:
        raise InvalidInput(f"the model has no module whose name matches {absent}")
    found = list(dict.fromkeys(module for modules in matches.values() for module in modules))
    for module in found:
        set_z3_leaf_module(module, flag)
    return found, absent
