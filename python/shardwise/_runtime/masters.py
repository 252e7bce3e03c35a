"""Under `param_dtype`, keeps all bits of the weights that the user gives."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise._base import torch_compat
from shardwise._base.native import HALF, core, to_core
from shardwise._model.loading.sources import Source
from shardwise._model.parallel.splits import with_local
from shardwise._model.param_dtype import Cast, set_values
from shardwise._model.tensors import ModelTensors

# By a parameter's id. A hook that referred to its `Masters` would keep the model from being copied.
_keepers: WeakValueDictionary[int, "Masters"] = WeakValueDictionary()


class Masters:
    """A trained weight's bits go to its master in the engine. A frozen one has none, so one rank
    keeps its values on the CPU, or each rank those of its slice. Like a master, they count where
    they round to the weight."""

    def __init__(self, engine: core.Engine, tensors: ModelTensors, cast: Cast) -> None:
        self._engine, self._tensors, self._cast = engine, tensors, cast
        self._place = core.place_of(engine)
        self._frozen: dict[int, torch.Tensor | None] = {}
        self._loaded: dict[int, torch.Tensor] = {}
        self._handles: list[RemovableHandle] = []

    def start(self, stored: Collection[torch.Tensor]) -> None:
        """Collective. The `stored` weights are about to be replaced."""
        cast, model = self._cast, self._tensors.model
        if cast.dtype not in HALF:
            return
        originals = {
            self._tensors.index_of(parameter): torch_compat.local_of(values).float().contiguous()
            for parameter, values in cast.originals.items()
            if not values.is_meta and parameter not in stored
        }
        self._engine.broadcast_as_weights({i: to_core(values) for i, values in originals.items()})
        self._keep(originals)
        for parameter in cast.dtypes_before:
            _keepers[id(parameter)] = self
        for module in model.modules():
            if any(p in cast.dtypes_before for p in module.parameters(recurse=False)):
                self._handles.append(module.register_load_state_dict_pre_hook(_before_load))
        self._handles.append(model.register_load_state_dict_post_hook(_after_load))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for parameter in self._cast.dtypes_before:
            _keepers.pop(id(parameter), None)
        self._frozen, self._loaded = {}, {}
        del self._engine

    @property
    def has_cast_weights(self) -> bool:
        return bool(self._cast.dtypes_before)

    def note_loaded(self, parameter: torch.Tensor, values: torch.Tensor) -> None:
        own = self._tensors.entry_of(parameter).own_part(values.detach())
        self._loaded[self._tensors.index_of(parameter)] = own

    def send_loaded(self) -> None:
        """All at once, since each call passes over the whole state."""
        loaded, self._loaded = self._loaded, {}
        if loaded:
            self._keep({index: values.float().contiguous() for index, values in loaded.items()})

    def read(self, sources: dict[torch.Tensor, Source]) -> None:
        """Takes the bits that were rounded off when the weights were read."""
        finer = {
            self._tensors.index_of(parameter): source
            for parameter, source in sources.items()
            if parameter in self._cast.dtypes_before
            and parameter.dtype in HALF
            and source.dtype != parameter.dtype
        }

        def read(index: int, begin: int, size: int) -> Any:
            return to_core(finer[index].read(begin, size).to(self._tensors.device, torch.float32))

        if finer:
            left = core.read_masters(self._engine, set(finer), read)
            self._keep_frozen(left, lambda index: finer[index].read_all().float())

    def send_unfrozen(self) -> None:
        """Collective, once a step has begun."""
        present = self._engine.present() if self._frozen else []
        if thawed := {index: self._shared(index) for index in self._frozen if present[index]}:
            self._keep(thawed)

    def refine(self, full: list[torch.Tensor | None]) -> None:
        """Collective. Gives the frozen among the `full` fp32 weights their bits back."""
        for index in self._frozen:
            weight, kept = full[index], self._shared(index).flatten()
            assert weight is not None
            kept = kept.to(weight.device)
            full[index] = kept.where(kept.to(self._cast.dtype) == weight, weight)

    def restore_model(self, full: list[torch.Tensor | None]) -> None:
        """Gives each parameter the dtype that it came with, and its `full` values."""
        for parameter, dtype in self._cast.dtypes_before.items():
            index = self._tensors.index_of(parameter)
            values, full[index] = full[index], None
            assert values is not None
            blank = torch.empty_like(torch_compat.local_of(parameter), dtype=dtype)
            set_values(parameter, with_local(parameter, blank.copy_(values.view(blank.shape))))

    def _keep(self, weights: dict[int, torch.Tensor]) -> None:
        left = core.adopt_masters(self._engine, {i: to_core(w) for i, w in weights.items()})
        for index in weights.keys() - set(left):
            self._frozen.pop(index, None)
        self._keep_frozen(left, lambda index: weights[index].to("cpu", copy=True))

    def _keep_frozen(self, indices: list[int], copy_of: Callable[[int], torch.Tensor]) -> None:
        for index in indices:
            is_mine = index % self._place.dp_size == self._place.rank
            is_mine |= self._tensors.entries[index].split is not None
            self._frozen[index] = copy_of(index) if is_mine else None
        self._frozen = dict(sorted(self._frozen.items()))

    def _shared(self, index: int) -> torch.Tensor:
        entry = self._tensors.entries[index]
        values = torch.empty(entry.local.shape, dtype=torch.float32, device=entry.local.device)
        if (kept := self._frozen[index]) is not None:
            values.copy_(kept)
        if not entry.split:
            self._engine.broadcast([to_core(values)], root=index % self._place.dp_size)
        return values


def _before_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in torch_compat.own_parameters(module).items():
        keeper, values = _keepers.get(id(parameter)), state_dict.get(prefix + name)
        if keeper is None or not isinstance(values, torch.Tensor) or values.is_meta:
            continue
        if values.shape == parameter.shape and values.dtype != parameter.dtype:
            keeper.note_loaded(parameter, values)


def _after_load(model: nn.Module, _keys: Any) -> None:
    for keeper in {_keepers.get(id(parameter)) for parameter in model.parameters()}:
        if keeper is not None:
            keeper.send_loaded()
