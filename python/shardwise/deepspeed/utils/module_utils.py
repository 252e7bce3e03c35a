"""A model's parts by their dotted names."""

from operator import attrgetter
from typing import Any

from torch import nn

from shardwise.deepspeed._namespace import refuse_others

__all__ = ["recursive_getattr", "recursive_setattr"]
__getattr__ = refuse_others(__name__)


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    """Returns a part of a model.

    Args:
        model: The model.
        module_name: The part's name, as in `named_modules()`.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed.utils import recursive_getattr
        >>> recursive_getattr(nn.Sequential(nn.Sequential(nn.ReLU())), "0.0")
        ReLU()
    """
    return attrgetter(module_name)(model)


def recursive_setattr(model: nn.Module, module_name: str, module: Any) -> None:
    """Replaces a part of a model.

    Args:
        model: The model.
        module_name: The part's name, as in `named_modules()`.
        module: What takes its place.

    Examples:
        >>> from torch import nn
        >>> from shardwise.deepspeed.utils import recursive_setattr
        >>> recursive_setattr(nn.Sequential(nn.Sequential(nn.ReLU())), "0.0", nn.GELU())
    """
    path, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, path) if path else model, name, module)
