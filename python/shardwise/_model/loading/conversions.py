"""Follows Transformers' own rules, by which a file's tensors are renamed and fused for a model."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._model.loading.sources import Computed, Joined, Source

_Inputs = dict[str, list[Source]]


def converted(model: Any, stored: dict[str, Source], names: dict[str, Any]) -> dict[str, Source]:
    """Returns the `stored` tensors as `from_pretrained` would give them to a model with `names`."""
    try:
        from transformers import core_model_loading as rules
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError as error:
        raise InvalidInput("weights= for a Transformers model needs transformers 5") from error

    mapping = get_model_conversion_mapping(model)
    renamings = [rule for rule in mapping if isinstance(rule, rules.WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, rules.WeightConverter)]
    converter_for = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    sources: dict[str, Source] = {}
    inputs: dict[str, _Inputs] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=rules.dot_natural_key):
        # The versions of Transformers agree on the order of these arguments, not on their names.
        name, pattern = rules.rename_source_key(
            key, renamings, converters, model.base_model_prefix, names
        )
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            sources[name] = stored[key]
        else:
            inputs[name][pattern].append(stored[key])

    @lru_cache(maxsize=1)
    def compute(name: str) -> dict[str, torch.Tensor]:
        return _convert(model, name, converter_of(name), inputs[name], Source.read_all)

    def converter_of(name: str) -> Any:
        return converter_for[next(iter(inputs[name]))]

    for name, given in inputs.items():
        converter = converter_of(name)
        kinds = [type(operation) for operation in converter.operations]
        merge, cat = rules.MergeModulelist, rules.Concatenate
        if kinds in ([merge], [cat], [merge, cat]):
            sources[name] = _joined(converter, given, merge)
            continue
        origin = f"{next(iter(given.values()))[0].origin}, once converted,"
        for target, blank in _convert(model, name, converter, given, _blank).items():
            read = partial(lambda name, target: compute(name)[target], name, target)
            sources[target] = Computed(tuple(blank.shape), blank.dtype, origin, read)
    return sources


def _joined(converter: Any, inputs: _Inputs, merge: Any) -> Source:
    lists = [inputs[pattern] for pattern in converter.source_patterns if pattern in inputs]
    for operation in converter.operations:
        if isinstance(operation, merge):
            lists = [[Joined(parts, operation.dim, stacks=True)] for parts in lists]
        else:
            lists = [[Joined([p for parts in lists for p in parts], operation.dim, stacks=False)]]
    return lists[0][0]


def _blank(source: Source) -> torch.Tensor:
    return torch.empty(source.shape, dtype=source.dtype, device="meta")


def _convert(
    model: Any, name: str, converter: Any, inputs: _Inputs, read: Callable[[Source], torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for pattern, parts in inputs.items():
        for part in parts:
            converter.add_tensor(name, part.origin, pattern, partial(read, part))
    try:
        made = converter.convert(name, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError) as error:
        origin = next(iter(inputs.values()))[0].origin
        raise InvalidInput(f"{origin} cannot be converted to '{name}': {error}") from error
    if isinstance(made, tuple):  # Transformers 5.0 returns its log of errors too.
        made = made[0]
    return {key: (v[0] if isinstance(v, list) else v).contiguous() for key, v in made.items()}
