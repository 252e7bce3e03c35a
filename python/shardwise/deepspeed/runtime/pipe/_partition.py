"""Where a list of layers is cut into pipeline stages.

The cuts are those that DeepSpeed makes. A rank draws random numbers only for the layers that it
builds, so other cuts would give a seeded script other weights.
"""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed.runtime.pipe._specs import LayerSpec


def partition(layers: Sequence[Any], stages: int, method: str) -> list[int]:
    """Returns the index of each stage's first layer, and then the number of layers."""
    if len(layers) < stages:
        raise InvalidInput(f"{stages} pipeline stages need as many layers, but got {len(layers)}")
    kind, _, pattern = method.partition(":")
    if method.lower() == "uniform":
        size, longer = divmod(len(layers), stages)
        return [stage * size + min(stage, longer) for stage in range(stages + 1)]
    if method.lower() == "parameters":
        return _balanced([_trainable_elements(layer) for layer in layers], stages)
    if kind.lower() == "type" and pattern:
        return _balanced(_matches(layers, pattern), stages)
    raise InvalidInput(
        f"partition_method must be 'uniform', 'parameters' or 'type:<regex>', but is {method!r}"
    )


def _trainable_elements(layer: Any) -> int:
    # The meta device would save time, but would not draw the numbers that DeepSpeed draws here.
    built = layer.build() if isinstance(layer, LayerSpec) else layer
    parameters = built.parameters() if isinstance(built, nn.Module) else ()
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)


def _matches(layers: Sequence[Any], pattern: str) -> list[int]:
    def name_of(layer: Any) -> str:
        if isinstance(layer, LayerSpec):
            return layer.typename.__name__
        return getattr(type(layer) if isinstance(layer, nn.Module) else layer, "__name__", "")

    try:
        regex = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise InvalidInput(f"partition_method has a bad regex, {pattern!r}: {error}") from None
    names = [name_of(layer) for layer in layers]
    if not any(found := [int(bool(name and regex.search(name))) for name in names]):
        known = ", ".join(dict.fromkeys(filter(None, names)))
        raise InvalidInput(f"partition_method 'type:{pattern}' matches none of the layers: {known}")
    return found


def _balanced(weights: Sequence[int], stages: int) -> list[int]:
    """Keeps the heaviest and the lightest stage close. Of equal choices, the later cut wins."""
    totals = [0, *accumulate(weights)]
    ends = range(1, len(totals))
    # For each number of leading layers, this has the stages' weights and their bounds.
    best = {end: ([totals[end]], [0, end]) for end in ends}
    for count in range(1, stages):
        best = {
            end: min(
                (
                    ([*loads, totals[end] - totals[cut]], [*bounds, end])
                    for cut, (loads, bounds) in reversed(best.items())
                    if cut < end
                ),
                key=lambda choice: max(choice[0]) - min(choice[0]),
            )
            for end in ends[count:]
        }
    return best[len(weights)][1]
