"""Moves parameters from the `Store` into an engine, and back, without making the model whole."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from shardwise._base import torch_compat
from shardwise._distributed.transport import modules_in
from shardwise._model.loading.sources import Source
from shardwise._model.presharding.parameters import Absent, Presharding, blank_like, make_absent
from shardwise._model.presharding.store import Read, Store
from shardwise._model.stage3.unsharding import Unsharding

_PLACE = "hands the model to its optimizer"


class _InStore(Source):
    def __init__(self, store: Store, key: int, parameter: torch.Tensor) -> None:
        self._store, self._key = store, key
        self.shape, self.dtype = tuple(parameter.shape), parameter.dtype

    def read(self, begin: int, size: int) -> torch.Tensor:
        values = torch.empty(size, dtype=self.dtype, device="cpu")
        self._store.read([Read(self._key, begin, values)])
        return values


class Handover:
    """To `shard`, presharded weights are a meta model and the files that fill it."""

    def __init__(self, model: object, *, stays_sharded: Callable[[torch.Tensor], bool]) -> None:
        """Collective over the job, if the model has presharded parameters."""
        found = {p: None for module in modules_in(model) for p in module.parameters()}
        self._owner = owner = Presharding.of(found)
        self.sources: dict[torch.Tensor, Source] = {}
        if owner is None:
            return
        in_use = owner.store_all(_PLACE)
        for parameter in filter(owner.__contains__, found):
            key = owner.key_of(parameter)
            if stays_sharded(parameter) and key not in in_use:
                self.sources[parameter] = _InStore(owner.store, key, parameter)
                continue
            if isinstance(parameter, Absent):
                owner.make_whole([parameter])
            else:
                owner.refresh(parameter)
            owner.remove(parameter)
        owner.store.meet(_PLACE)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        if self._owner is None:
            yield
            return
        blanks = {parameter: blank_like(parameter) for parameter in self.sources}
        try:
            yield
        except BaseException:
            for parameter, blank in blanks.items():
                blank.requires_grad_(parameter.requires_grad)
                torch_compat.swap_tensor_impl(parameter, blank)
                make_absent(parameter)
            raise
        for parameter in self.sources:
            self._owner.remove(parameter)
        self._owner.store.meet(_PLACE)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A rank that has read its own shards serves the others."""
        try:
            yield
        finally:
            if self._owner is not None:
                self._owner.store.meet(_PLACE)


def take_back(unsharding: Unsharding, owner: Presharding, close: Callable[[], None]) -> None:
    """Collective. Stores the weights of a stage-3 engine unit by unit, and then closes it."""
    unsharding.keep_edits()
    units: Collection[list[torch.Tensor]] = unsharding.parameters_by_unit()
    for number, parameters in enumerate(units):
        with unsharding.opened([number]):
            for parameter in parameters:
                owner.add_borrowed(parameter)
    close()
    for parameters in units:
        for parameter in parameters:
            make_absent(parameter)
