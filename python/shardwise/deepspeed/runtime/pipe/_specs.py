"""Layers that are described on every rank, and built only where they run."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from shardwise._base.errors import InvalidInput


class LayerSpec:
    """A layer of a `PipelineModule` that only the ranks of its pipeline stage keep.

    Args:
        typename: The layer's class.
        *module_args: The arguments of its constructor.
        **module_kwargs: The keywords of its constructor.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.pipe import LayerSpec
        >>> spec = LayerSpec(torch.nn.Linear, 4, 2, bias=False)
        >>> spec
        Linear(4, 2, bias=False)
    """

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise InvalidInput(
                f"{type(self).__name__} takes a subclass of torch.nn.Module, not {typename!r}; "
                "put a module or a function into the list of layers as it is"
            )
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def __repr__(self) -> str:
        keywords = (f"{name}={value!r}" for name, value in self.module_kwargs.items())
        return f"{self.typename.__name__}({', '.join([*map(repr, self.module_args), *keywords])})"

    def build(self, log: bool = False) -> nn.Module:
        """Returns a new layer.

        Args:
            log: Has no effect.

        Examples:
            >>> isinstance(spec.build(), spec.typename)
            True
        """
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """A layer that shares weights with the other layers of its key, in any pipeline stage.

    A stage builds one module for each key. The stages' copies of the tied weights start from the
    first one's values, and get the sum of their gradients.

    Args:
        key: The name that the tied layers share.
        typename: The layer's class.
        *module_args: The arguments of its constructor.
        forward_fn: A function of the module and the input, to call in place of the module.
        tied_weight_attr: The dotted name of the tied weight in the module, or several. Each stage
            trains its own copy of any other parameter.
        **module_kwargs: The keywords of its constructor.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.pipe import TiedLayerSpec
        >>> def head(embedding, x):
        ...     return x @ embedding.weight.T
        >>> spec = TiedLayerSpec("tokens", torch.nn.Embedding, 256, 8, forward_fn=head)
        >>> spec.tied_weight_attr
        ['weight']
    """

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key, self.forward_fn = key, forward_fn
        is_one = isinstance(tied_weight_attr, str)
        self.tied_weight_attr = [str(tied_weight_attr)] if is_one else list(tied_weight_attr)
