"""Several optimizers over disjoint parameters, behind the interface of one."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import parameters_of
from shardwise.optim._state_dict import KEY

# In a `state_dict`, this has what each optimizer's own holds besides the usual two entries.
_REST = "optimizers"


class OptimizerList(torch.optim.Optimizer):
    """Its groups are theirs in order, and its `state_dict` numbers the parameters through."""

    optimizers: list[torch.optim.Optimizer]

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.__setstate__({"optimizers": optimizers})

    def __repr__(self) -> str:
        return repr(self.optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The first one's, of the options that all have. Schedulers look here for `momentum`."""
        first, *others = (getattr(optimizer, "defaults", {}) for optimizer in self.optimizers)
        return {key: value for key, value in first.items() if all(key in d for d in others)}

    @property
    def state(self) -> Any:
        return _States(self.optimizers)

    @state.setter
    def state(self, state: Any) -> None:
        entries = dict(state)
        self.state.clear()
        self.state.update(entries)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizers[-1].add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return join([optimizer.state_dict() for optimizer in self.optimizers])

    def split(self, state_dict: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns each optimizer's own, from what `join` made of them."""
        groups, states = iter(state_dict["param_groups"]), state_dict.get("state", {})
        rests = state_dict.get(_REST, [{}] * len(self.optimizers))
        parts = []
        for optimizer, rest in zip(self.optimizers, rests, strict=True):
            own = [next(groups) for _ in optimizer.param_groups]
            numbers = {old: new for new, old in enumerate(n for g in own for n in g["params"])}
            state = {new: states[old] for old, new in numbers.items() if old in states}
            own = [group | {"params": [numbers[n] for n in group["params"]]} for group in own]
            parts.append(rest | {"state": rest.get("state", {}) | state, "param_groups": own})
        return parts


def join(state_dicts: list[dict[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {"state": {}, "param_groups": []}
    rests, first = [], 0
    for number, state_dict in enumerate(state_dicts):
        if not isinstance(state_dict, dict) or "param_groups" not in state_dict:
            raise InvalidInput(f"the state_dict of optimizer {number} has no 'param_groups'")
        rest = dict(state_dict)
        states, groups = dict(rest.pop("state", {})), rest.pop("param_groups")
        numbers = {
            old: new for new, old in enumerate((n for g in groups for n in g["params"]), first)
        }
        first += len(numbers)
        joined["state"] |= {new: states.pop(old) for old, new in numbers.items() if old in states}
        for group in groups:
            own = {key: value for key, value in group.items() if key != KEY or number == 0}
            joined["param_groups"].append(own | {"params": [numbers[n] for n in group["params"]]})
        rests.append(rest | ({"state": states} if states else {}))
    return joined | ({_REST: rests} if any(rests) else {})


class _States(MutableMapping[Any, Any]):
    """Each parameter's entry is in the state of its own optimizer."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def _table_of(self, key: Any) -> Any:
        for optimizer in self._optimizers:
            if key in optimizer.state:
                return optimizer.state
        for optimizer in self._optimizers:
            if any(parameter is key for parameter in parameters_of(optimizer)):
                return optimizer.state
        raise KeyError(key)

    def __getitem__(self, key: Any) -> Any:
        return self._table_of(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._table_of(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._table_of(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in optimizer.state for optimizer in self._optimizers)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return (key for optimizer in self._optimizers for key in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)
