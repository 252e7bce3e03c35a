"""The classes that a sharded parameter takes on. It keeps its identity, hooks and attributes."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._model.interception import name_if_it_needs_values, set_class
from shardwise._model.stage3 import on_demand, storage

if TYPE_CHECKING:
    from shardwise._model.stage3.weight import Weight

DISCARDED = (
    "its values were freed when its stage-3 optimizer was closed without keeping the weights. "
    "Build the model anew, and load a checkpoint"
)

# The key is the parameter's id. That cannot be reused, since the value keeps the parameter alive.
weights: "WeakValueDictionary[int, Weight]" = WeakValueDictionary()

_CONVERSIONS = frozenset(["bfloat16", "cpu", "cuda", "float", "half", "to"])
DATA: Any = torch.Tensor.data


class Sharded:
    """A weight has this class while its unit runs. Edits through `.data` would leave no trace
    otherwise, since that has a version counter of its own."""

    __slots__ = ()
    plain_class: ClassVar[type[torch.Tensor]]

    @property
    def data(self: Any) -> Any:
        return self.detach() if torch.compiler.is_compiling() else _alias(self, DATA.__get__)

    @data.setter
    def data(self: Any, values: Any) -> None:
        _assign(self, values)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        made = torch_compat.make_subclass(
            self.plain_class, self.detach().clone(), self.requires_grad
        )
        vars(made).update(vars(self))
        vars(made).pop("sharded_weight", None)
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


class Released(Sharded):
    """A weight has this class between its unit's uses, and its aliases always do. It has a shape
    and a dtype, and an operator that needs its values gathers them."""

    __slots__ = ()

    @classmethod
    @torch_compat.outside_compile
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_if_it_needs_values(func), kwargs or {}
        with torch_compat.no_subclass_hooks():
            if name is None or name == "data":  # The property of `Sharded` has seen to that one.
                return func(*args, **kwargs)
            if name == "detach" and args and not _gathers_for_state_dict(args[0]):
                return _alias(args[0], func)
            if changes_nothing(name, func, args, kwargs):
                if name != "cpu" or weights.get(id(args[0])):
                    return args[0]
                # On a GPU this copies, so a script counts on having the values from now on.
                func, kwargs = torch.Tensor.detach, {}
        return on_demand.run(name, func, args, kwargs, _operands)

    def __repr__(self: Any) -> str:
        return f"<{self.dtype} parameter of shape {list(self.shape)}, sharded by shardwise>"


class ReleasedDTensor(Released):
    """A DTensor has this class between its unit's uses. Any use gathers it, a view's too."""

    __slots__ = ()

    @classmethod
    @torch_compat.outside_compile
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if name_if_it_needs_values(func) in ("data", "detach"):
            return on_demand.run("detach", func, args, {}, _operands)
        return super().__torch_function__(func, types, args, kwargs)

    data = DATA

    # These reach for the local tensor without any operator.
    def to_local(self, **kwargs: Any) -> Any:
        # Without a graph it would return the local tensor itself, which never dies.
        return self._run("to_local", lambda t: t.to_local(**kwargs)[...])

    def full_tensor(self, **kwargs: Any) -> Any:
        return self._run("full_tensor", lambda t: torch_compat.arrived(t.full_tensor(**kwargs)))

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("redistribute", lambda t: t.redistribute(*args, **kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._run("deepcopy", lambda t: type(t).__deepcopy__(t, memo))

    def _run(self, name: str, call: Callable[[Any], Any]) -> Any:
        return on_demand.run(name, call, (self,), {}, _operands)


def changes_nothing(name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Returns whether it converts a tensor to the dtype or device that it has."""
    if name not in _CONVERSIONS or not args:
        return False
    probe = args[0].new_empty(0)
    return func(probe, *args[1:], **kwargs) is probe


def _gathers_for_state_dict(tensor: torch.Tensor) -> bool:
    return torch_compat.is_saving_module() and _weight_of(tensor).gathers_for_state_dict


def _weight_of(tensor: Any) -> "Weight":
    weight: Weight | None = weights.get(id(tensor)) or vars(tensor).get("sharded_weight")
    if weight is None:
        raise InvalidInput(f"a sharded weight was used, but {DISCARDED}")
    return weight


def _operands(arguments: Any) -> list[tuple[torch.Tensor, "Weight"]]:
    found: dict[int, Any] = {
        id(t): t for t in torch_compat.tree_leaves(arguments) if isinstance(t, Released)
    }
    return [(tensor, _weight_of(tensor)) for tensor in found.values()]


def _alias(tensor: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Gathers nothing yet, so that `ema.data.lerp_(p.data, 0.1)` can work on the shards."""
    weight = _weight_of(tensor)
    with torch_compat.no_subclass_hooks(), torch.inference_mode(False):
        alias = make(tensor)
        if storage.id_of(alias) != weight.storage_id:  # The running forward has assigned it.
            return alias
    vars(alias)["sharded_weight"] = weight
    weight.aliases[id(alias)] = alias
    set_class(alias, Released)
    return alias


@torch_compat.outside_compile
def _assign(tensor: torch.Tensor, values: Any) -> None:
    if values is tensor:
        return
    weight = _weight_of(tensor)
    if isinstance(values, Sharded) and _weight_of(values) is not weight:
        values = values.detach().clone()  # type: ignore[attr-defined]
    if tensor is not weight.parameter:
        make_plain(weight.aliases.pop(id(tensor)))
        tensor.data = values
    elif isinstance(tensor, Released):
        weight.require_form_of(values)
        on_demand.run("data", weight.assign, (tensor, values), {}, _operands)
    else:
        weight.assign(tensor, values)


def make_plain(alias: torch.Tensor) -> None:
    set_class(alias, None)
    del vars(alias)["sharded_weight"]
