"""A rank's part of the engine's state, as plain data that `torch.save` can write.

The part is in a `state_dict` under "shardwise", and once more in its first parameter group. There
it outlasts a load into an optimizer that is not sharded yet, and `shard` finds it.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core

KEY = "shardwise"
# A part without this is of owners that were dealt by shape and size.
MOVED_OWNERS = "moved_owners"

Part = Mapping[str, Any]

_COUNT_FIELDS = ("updates", "steps", "syncs")
_GUARD_FIELDS = ("scale", "credit", "clean_in_a_row", "skipped_in_a_row")


class _WatchedPart(dict[str, Any]):
    """Tells of being pickled, since trainers take a `state_dict` on every rank and save one."""

    on_pickle: Callable[[], None] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.on_pickle is not None:
            self.on_pickle()
        # `torch.load(weights_only=True)` knows this class, and needs no shardwise.
        return OrderedDict, (), None, None, iter(self.items())


def pack(engine: core.Engine, on_pickle: Callable[[], None]) -> dict[str, Any]:
    state = core.local_state(engine)
    part = _WatchedPart(
        layout=state.layout,
        signature=state.signature,
        trained=sorted(state.trained),
        elsewhere=sorted(state.elsewhere),
        guard=_fields(state.guard, _GUARD_FIELDS),
        scalars=state.scalars,
        tensors={
            name: {"clock": _fields(tensor.counts, _COUNT_FIELDS), "arrays": tensor.arrays}
            for name, tensor in state.tensors.items()
        },
    )
    part.on_pickle = on_pickle
    return part


def _fields(native: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(native, name) for name in names}


def unpack(part: Part) -> core.LocalState:
    try:
        return core.LocalState(
            part["layout"],
            {name: _tensor_state(**tensor) for name, tensor in part["tensors"].items()},
            core.GuardState(**part["guard"]),
            part["scalars"],
            part.get("signature", ""),
            set(part.get("trained", ())),
            set(part.get("elsewhere", ())),
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise InvalidInput(f"this state is damaged: {type(error).__name__}: {error}") from error


def _tensor_state(clock: Mapping[str, int], arrays: Mapping[str, Any]) -> core.TensorState:
    views = {
        array: {begin: to_core(values.contiguous()) for begin, values in runs.items()}
        for array, runs in arrays.items()
    }
    return core.TensorState(core.StepCounts(**clock), views)


def split(state_dict: Mapping[str, Any]) -> tuple[Part | None, dict[str, Any]]:
    """The part, if a sharded optimizer made it, and what the optimizer itself gave."""
    own = dict(state_dict)
    part = own.pop(KEY, None)
    if groups := own.get("param_groups"):
        own["param_groups"] = [dict(groups[0]), *groups[1:]]
        in_group = own["param_groups"][0].pop(KEY, None)
        part = in_group if part is None else part
    return part, own


def _first_groups(optimizers: list[torch.optim.Optimizer]) -> list[dict[str, Any]]:
    return [group for item in optimizers for group in getattr(item, "param_groups", [])[:1]]


def loaded_part(optimizers: list[torch.optim.Optimizer]) -> Part | None:
    """What their own `load_state_dict` left in their groups."""
    return next((group[KEY] for group in _first_groups(optimizers) if KEY in group), None)


def drop_loaded_part(optimizers: list[torch.optim.Optimizer]) -> None:
    for group in _first_groups(optimizers):
        group.pop(KEY, None)


def require_no_loaded_part(groups: list[dict[str, Any]]) -> None:
    if KEY in groups[0]:
        raise InvalidInput(
            "this optimizer has loaded the state of a sharded one, which only shard() can take "
            "over; call that first, or use `shardwise export --optimizer` on a checkpoint"
        )


def check_groups(groups: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
    ours, theirs = ([len(group["params"]) for group in side] for side in (groups, saved))
    if ours != theirs:
        raise InvalidInput(
            f"this state has another layout: its parameter groups have sizes {theirs}, "
            f"but this optimizer's have {ours}"
        )
