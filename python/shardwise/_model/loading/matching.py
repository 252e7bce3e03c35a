"""Says which stored tensor fills each of a model's, and refuses files that are of another model."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.text import first_and_more, printable
from shardwise._model import libraries
from shardwise._model.loading.conversions import converted
from shardwise._model.loading.files import stored_tensors
from shardwise._model.loading.sources import Sliced, Source
from shardwise._model.parallel.splits import split_of
from shardwise._model.stage3.storage import digest_of
from shardwise._model.tensors import persistent_tensors, plain_name

_SAMPLE, _CHUNK = 64, 1 << 20


class StoredWeights:
    """Making one reads little but headers, and changes nothing."""

    def __init__(self, model: nn.Module, weights: Any) -> None:
        stored = stored_tensors(weights)
        self._where = f"'{printable(weights)}'"
        self.signature = f"weights whose first elements hash to {_digest(stored):x}"
        names = {plain_name(name): tensor for name, tensor in persistent_tensors(model)}
        inner = libraries.pretrained_model_in(model)
        # A file of the whole model, with its wrappers and adapters, has the names as they are.
        if inner is not None and (inner is model or not stored.keys() <= names.keys()):
            names = libraries.names_without_adapters(inner)
            stored = converted(inner, stored, names)
        self.sources: dict[torch.Tensor, Source] = {}
        for name in (name for name in stored if name in names):
            self._add(name, names[name], stored[name])
        for copy, original in libraries.trained_copies(model):
            if original in self.sources:
                self.sources.setdefault(copy, self.sources[original])
        for name, tensor in names.items():
            source, split = self.sources.get(tensor), split_of(name, tensor)
            if source and split and split.cuts and not isinstance(source, Sliced):
                self.sources[tensor] = Sliced(source, split)
        self._left_over = {name: stored[name] for name in stored if name not in names}
        self._names, self._inner = names, inner
        self._stored_patterns = {_without_numbers(name) for name in stored}
        self._generation = libraries.generation_settings(inner, Path(weights))
        libraries.require_plain_base(model)

    def finish(self) -> None:
        """Call this once the tensors are read, and nothing more can be refused."""
        for name, value in self._generation.items():
            setattr(self._inner.generation_config, name, value)

    def _add(self, name: str, tensor: torch.Tensor, source: Source) -> None:
        shape = split.shape if (split := split_of(name, tensor)) else tuple(tensor.shape)
        if source.shape != shape:
            raise InvalidInput(
                f"{source.origin} has shape {list(source.shape)}, but the model's '{name}' has "
                f"{list(shape)}"
            )
        # Quantized values mean nothing without their scales.
        is_quantized = source.dtype.itemsize == 1 or not source.dtype.is_floating_point
        if isinstance(tensor, nn.Parameter) and source.dtype != tensor.dtype and is_quantized:
            raise InvalidInput(
                f"{source.origin} is {source.dtype}, but the model's '{name}' is {tensor.dtype}; "
                "quantized weights cannot be read"
            )
        other = self.sources.setdefault(tensor, source)
        if other is not source and not _are_equal(source, other):
            raise InvalidInput(
                f"{source.origin} differs from {other.origin}, but the model ties them together"
            )

    def require_complete(self, model: nn.Module, has_init_fn: bool) -> None:
        """Call this once all tensors that need no file have their values."""
        named = (*model.named_parameters(), *model.named_buffers())
        # In a meta model, what has values was built so on purpose. Adapters are always new.
        is_meta, adapters = any(t.is_meta for _, t in named), libraries.adapter_parameters(model)
        fresh = []
        for name, tensor in named:
            is_kept = is_meta or tensor in adapters or not isinstance(tensor, nn.Parameter)
            if tensor in self.sources or (is_kept and not tensor.is_meta):
                continue
            if remedy := self._remedy_for_missing(tensor, may_start=has_init_fn and tensor.is_meta):
                example = next(iter(self._left_over.values()), None)
                extra = f", and the model has no place for {example.origin}" if example else ""
                raise InvalidInput(
                    f"{self._where} has no values for '{plain_name(name)}'{extra}. {remedy}"
                )
            fresh.append(plain_name(name))
        if not self.sources:
            raise InvalidInput(f"{self._where} has none of the model's tensors")
        self._check_left_over()
        if fresh:
            warnings.warn(
                f"{self._where} has no values for {first_and_more(fresh)}, which init_fn starts "
                "anew",
                stacklevel=3,
            )

    def _remedy_for_missing(self, tensor: torch.Tensor, may_start: bool) -> str | None:
        names = [name for name, other in self._names.items() if other is tensor]
        if any(name in getattr(self._inner, "all_tied_weights_keys", ()) for name in names):
            return "If it was built untied, call model.tie_weights() first"
        is_further_layer = any(_without_numbers(name) in self._stored_patterns for name in names)
        if self._inner is not None and is_further_layer:
            return "The files have fewer layers than the model"
        if may_start:
            return None
        return "To start it anew, build the model on the meta device and pass init_fn"

    def _check_left_over(self) -> None:
        """Transformers loads a body under another head, so only further layers are a mistake."""
        patterns = {_without_numbers(name) for name in self._names}
        unused = []
        for name, source in self._left_over.items():
            if self._inner is not None and libraries.is_ignored_on_load(self._inner, name):
                continue
            if self._inner is None or _without_numbers(name) in patterns:
                raise InvalidInput(f"the model has no place for {source.origin}")
            unused.append(source.origin)
        if unused:
            more = f", nor for {len(unused) - 1} more" if len(unused) > 1 else ""
            warnings.warn(f"the model has no place for {unused[0]}{more}", stacklevel=4)


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _are_equal(first: Source, second: Source) -> bool:
    total = math.prod(first.shape)
    runs = ((begin, min(_CHUNK, total - begin)) for begin in range(0, total, _CHUNK))
    return all(first.read(*run).double().equal(second.read(*run).double()) for run in runs)


def _start(source: Source) -> torch.Tensor:
    return source.read(0, min(_SAMPLE, math.prod(source.shape)))


def _digest(stored: dict[str, Source]) -> int:
    """Each node may read a copy of its own, and two fine-tunings have the same headers."""
    starts = [_start(stored[name]).view(torch.uint8) for name in sorted(stored)]
    return digest_of(torch.cat(starts)) if starts else 0
