"""Parameters whose values are in the `Store` between their uses.

A use makes a parameter whole and plain, on that rank alone. It stays so until the rank's next round
in which nothing refers to its memory. Rank 0's values then go to the store, with whatever edits it
has made, just as `shard` starts from rank 0's weights.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.torch_compat import no_subclass_hooks
from shardwise._model.interception import name_if_it_needs_values, set_class
from shardwise._model.presharding.store import Read, Store
from shardwise._model.stage3 import storage
from shardwise._model.stage3.released import DATA, changes_nothing

_current: "Presharding | None" = None
# By a parameter's id, these are the aliases that become views of it once it is whole.
_aliases: dict[int, weakref.WeakValueDictionary[int, torch.Tensor]] = {}


class Presharding:
    def __init__(self, device: torch.device) -> None:
        self.store, self.job = Store(device), dist.group.WORLD
        self._new_keys = count()
        self._keys: dict[int, int] = {}
        self._parameters: dict[int, weakref.ref[torch.Tensor]] = {}
        self._whole: set[int] = set()
        self._open: Counter[int] = Counter()
        self._loaded: dict[int, torch.Tensor] = {}

    @staticmethod
    def start(device: torch.device) -> "Presharding":
        """Collective. A job has one, so that a rank that waits in one model serves the others."""
        global _current
        if _current is None or _current.job is not dist.group.WORLD:
            _current = Presharding(device)
        return _current

    @staticmethod
    def of(parameters: Iterable[torch.Tensor]) -> "Presharding | None":
        return _current if _current and any(p in _current for p in parameters) else None

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._keys

    def key_of(self, parameter: torch.Tensor) -> int:
        return self._keys[id(parameter)]

    def add(self, parameter: torch.Tensor, in_use: Iterable[torch.Tensor] = ()) -> None:
        """Collective. It stays whole for now, as do those `in_use`, and the others are sharded."""
        key = self._keys[id(parameter)] = next(self._new_keys)
        self._parameters[key] = weakref.ref(parameter, partial(self._forget, id(parameter)))
        self._whole.add(key)
        place = f"builds a {parameter.dtype} parameter of shape {list(parameter.shape)}"
        self.meet(place, [parameter, *in_use])

    def add_borrowed(self, parameter: torch.Tensor) -> None:
        """Collective. Stores one whose memory is someone else's to free."""
        self.add(parameter)
        self._write(parameter, 0)
        self._whole.remove(self.key_of(parameter))
        self.store.meet("shards a model anew")

    def remove(self, parameter: torch.Tensor) -> None:
        self._forget(id(parameter))

    def _forget(self, address: int, *_: object) -> None:
        key = self._keys.pop(address)
        del self._parameters[key]
        _aliases.pop(address, None)
        self._whole.discard(key)
        self.store.drop(key)

    def meet(self, place: str, in_use: Iterable[torch.Tensor] = ()) -> None:
        """Collective. Shards every parameter that is idle."""
        with self._sharding_idle(in_use):
            self.store.meet(place)

    def store_all(self, place: str) -> set[int]:
        """Collective. Returns the keys of those that stay whole, since some rank uses them."""
        self.meet(place)
        for parameter in self._whole_parameters():
            self._write(parameter, 0)
        return {key for keys in self.store.meet(place, list(self._whole)) for key in keys}

    def _whole_parameters(self) -> list[torch.Tensor]:
        references = (self._parameters.get(key) for key in sorted(self._whole))
        return [p for reference in references if reference and (p := reference()) is not None]

    @contextmanager
    def _sharding_idle(self, in_use: Iterable[torch.Tensor]) -> Iterator[None]:
        """Surrounds a round."""
        kept = set(map(id, in_use))
        idle = [p for p in self._whole_parameters() if id(p) not in kept and self._is_idle(p)]
        for parameter in idle:
            self._write(parameter, 0)
        yield
        for parameter in idle:
            if self.key_of(parameter) in self.store:
                self._release(parameter)

    def _is_idle(self, parameter: torch.Tensor) -> bool:
        # Two owners of its memory are the parameter, and the storage that is asked.
        is_viewed = torch_compat.count_owners(parameter.untyped_storage()) > 2
        is_in_a_graph = torch_compat.use_count_of(parameter) > 1
        return not (is_viewed or is_in_a_graph or self.key_of(parameter) in self._open)

    def _write(self, parameter: torch.Tensor, writer: int) -> None:
        key = self.key_of(parameter)
        values = DATA.__get__(parameter) if key in self._whole else self._loaded.pop(key, None)
        if self.store.rank == writer and values is not None:
            self.store.write(key, values, parameter.dtype)

    def _release(self, parameter: torch.Tensor) -> None:
        self._whole.remove(self.key_of(parameter))
        make_absent(parameter)

    def make_whole(self, parameters: Collection[torch.Tensor], *, reads: bool = True) -> None:
        """Without `reads`, their values are about to be replaced."""
        absent = {self.key_of(p): p for p in parameters if isinstance(p, Absent)}
        if not absent.keys() <= self._open.keys():
            with self._sharding_idle(parameters):
                self.store.read([])
        for key, parameter in absent.items():
            set_class(parameter, None)
            with torch.inference_mode(False):
                DATA.__set__(parameter, torch.empty_like(parameter))
            self._whole.add(key)
            aliases = list(_aliases.pop(id(parameter), {}).values())
            if key in self._loaded:
                DATA.__get__(parameter).copy_(self._loaded.pop(key))
            elif key in self._open and self.store.is_zero(key):
                DATA.__get__(parameter).zero_()
            elif reads or aliases:
                self.refresh(parameter)
            for alias in aliases:
                _make_real(alias)

    def refresh(self, parameter: torch.Tensor) -> None:
        """Gives a whole one the store's values."""
        values = DATA.__get__(parameter)
        flat = values.view(-1) if values.is_contiguous() else values.new_empty(values.numel())
        self.store.read([Read(self.key_of(parameter), 0, flat)])
        if not values.is_contiguous():
            values.copy_(flat.view(values.shape))

    @contextmanager
    def opened(self, parameters: Iterable[torch.Tensor], writer: int) -> Iterator[None]:
        """Collective, and so is leaving it, when all ranks get the values of `writer`."""
        chosen = dict(sorted({self.key_of(p): p for p in parameters}.items()))
        place = f"gathers the parameters numbered {list(chosen)}"
        with self._sharding_idle(chosen.values()):
            self._share([p for key, p in chosen.items() if key not in self._open], 0, place)
        self._open += Counter(chosen.keys())
        try:
            self._gather_open(chosen, place)
            yield
        finally:
            self._open -= Counter(chosen.keys())
        place = f"is done with the parameters numbered {list(chosen)}"
        self._share(chosen.values(), writer, place)
        self._gather_open(chosen, place)

    def _share(self, parameters: Collection[torch.Tensor], writer: int, place: str) -> None:
        for parameter in parameters:
            self._write(parameter, writer)
        self.store.meet(place)
        for parameter in parameters:
            if self.key_of(parameter) in self._whole:
                (self._release if self._is_idle(parameter) else self.refresh)(parameter)

    def _gather_open(self, chosen: dict[int, torch.Tensor], place: str) -> None:
        """An open parameter must need no other rank, which may be in a barrier. Zeros need none."""
        needed = (
            p for key, p in chosen.items() if key in self._open and not self.store.is_zero(key)
        )
        self.make_whole(list(needed))
        self.store.meet(place)

    def defer_load(self, parameter: torch.Tensor, values: Any) -> bool:
        """A state dict's tensor goes straight to the shards, when the parameter is closed."""
        key = self.key_of(parameter)
        is_plain = type(values) is torch.Tensor and values.layout == torch.strided
        if (
            key in self._open
            and is_plain
            and not values.is_meta
            and values.shape == parameter.shape
        ):
            self._loaded[key] = values.detach()
            return True
        return False


def blank_like(parameter: torch.Tensor) -> torch.Tensor:
    with no_subclass_hooks(), torch.inference_mode(False):
        blank = torch.empty_like(parameter)
    storage.free(blank.untyped_storage())
    return blank


def make_absent(parameter: torch.Tensor) -> None:
    set_class(parameter, None)
    DATA.__set__(parameter, blank_like(parameter))
    set_class(parameter, Absent)


class Absent:
    """A parameter has this class while its values are in the store. So has an alias, such as its
    `.data`, which stands for it and gathers nothing until it is used."""

    __slots__ = ()
    plain_class: ClassVar[type[torch.Tensor]]

    @property
    def data(self: Any) -> Any:
        return _alias_of(self)

    @data.setter
    def data(self: Any, values: Any) -> None:
        if values is self or vars(values).get("stands_for") is self:
            return
        values = _with_values(values)
        if vars(self).pop("stands_for", None) is None:
            _owner_of([self]).make_whole([self], reads=False)
        set_class(self, None)
        DATA.__set__(self, values)

    @classmethod
    @torch_compat.outside_compile
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_if_it_needs_values(func), kwargs or {}
        with no_subclass_hooks():
            if name is None:
                return func(*args, **kwargs)
            if name == "detach" and args and not torch_compat.is_making_parameter():
                return _alias_of(args[0])
            if changes_nothing(name, func, args, kwargs) and name != "cpu":
                return args[0]
        if name == "detach" and args:
            return _new_parameter_like(args[0])
        is_load = name == "copy_" and len(args) == 2 and torch_compat.is_loading_one_module()
        if is_load and _current and args[0] in _current and _current.defer_load(*args):
            return args[0]
        args, kwargs = _with_values((args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        whole = _with_values(self)
        # The memo goes by id, which a temporary view would leave to the next.
        return whole.__deepcopy__(memo) if whole is self else whole.detach().clone()

    def __repr__(self: Any) -> str:
        return f"<{self.dtype} parameter of shape {list(self.shape)}, sharded by shardwise>"


def _alias_of(tensor: torch.Tensor) -> torch.Tensor:
    with no_subclass_hooks():
        alias = tensor.detach()
    parameter = vars(alias)["stands_for"] = _parameter_of(tensor)
    # As views, the tensors of a state dict would keep the whole model in memory.
    if parameter is tensor and not torch_compat.is_saving_module():
        _aliases.setdefault(id(parameter), weakref.WeakValueDictionary())[id(alias)] = alias
    set_class(alias, Absent)
    return alias


def _make_real(alias: torch.Tensor) -> None:
    if (parameter := vars(alias).pop("stands_for", None)) is not None:
        set_class(alias, None)
        DATA.__set__(alias, parameter.data)


def _new_parameter_like(tensor: torch.Tensor) -> torch.Tensor:
    """`nn.Parameter(tensor)` takes the detached form of a subclass, if that has the same class."""
    made = nn.Parameter(_with_values(tensor))
    _make_real(tensor)
    tensor.__class__ = nn.Parameter
    return made


def _parameter_of(tensor: torch.Tensor) -> torch.Tensor:
    parameter: torch.Tensor = vars(tensor).get("stands_for", tensor)
    return parameter


def _owner_of(parameters: Collection[torch.Tensor]) -> Presharding:
    owner = Presharding.of(parameters)
    if owner is None or owner.job is not dist.group.WORLD:
        raise InvalidInput(
            "a sharded parameter was used, but the job that had its values has ended"
        )
    return owner


def _with_values(arguments: Any) -> Any:
    """Makes the parameters among them whole, and puts real views in place of the aliases."""
    leaves = torch_compat.tree_leaves(arguments)
    used = {id(p): p for p in (_parameter_of(t) for t in leaves if isinstance(t, torch.Tensor))}
    if absent := [parameter for parameter in used.values() if isinstance(parameter, Absent)]:
        _owner_of(absent).make_whole(list(used.values()))
    if not any(isinstance(leaf, Absent) for leaf in leaves):
        return arguments
    return torch_compat.tree_map_only(Absent, lambda alias: _parameter_of(alias).data, arguments)


def can_be_sharded(parameter: torch.Tensor | None) -> bool:
    """Subclasses, such as quantized and lazy ones, know better what their memory holds."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_plain and parameter is not None and not parameter.is_meta and parameter.numel() > 0
