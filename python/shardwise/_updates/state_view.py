"""`opt.state` of a built-in rule: what torch would show, with placeholders for the arrays."""

from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.signals import uninterrupted
from shardwise._grads.gathered import Gathered
from shardwise._grads.placeholder import Placeholder
from shardwise._model.tensors import ModelTensor
from shardwise._runtime.runtime import Runtime
from shardwise._updates.state_placeholder import StatePlaceholder
from shardwise.optim._rules import MASTER
from shardwise.optim._state_dict import Part

_Shown = tuple[int, dict[str, StatePlaceholder]]


class StateView(UserDict[Any, Any]):
    """Takes the place of `optimizer.state`, and passes edits on to the engine.

    It is filled when it is first looked at, so a loop that never looks pays nothing per step.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        runtime: Runtime,
        trained: Callable[[], list[tuple[int, ModelTensor]]],
        arrays: list[str],
    ) -> None:
        self._optimizer, self._runtime, self._arrays = optimizer, runtime, arrays
        self._trained = trained
        self._gathered = Gathered(self._gather, StatePlaceholder.replace)
        self._entries: dict[Any, Any] | None = None
        self._shown: dict[int, _Shown] = {}

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        if self._entries is None:
            self._entries = {}
            self.refresh()
        return self._entries

    @property
    def is_filled(self) -> bool:
        return self._entries is not None

    def __missing__(self, key: Any) -> Any:
        return self.data.setdefault(key, {})

    def get(self, key: Any, default: Any = None) -> Any:
        return self.data.get(key, default)

    def pop(self, *arguments: Any) -> Any:
        return self.data.pop(*arguments)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self.data.setdefault(key, default)

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return defaultdict, (dict,), None, None, iter(self.stubs().items())

    def stubs(self) -> dict[Any, Any]:
        """The entries for a `state_dict` or a copy. Their step ties them to the rank's part."""
        stubs = {key: {n: _as_stub(v) for n, v in state.items()} for key, state in self.items()}
        for index, entry in self._trained():
            if index in self._shown and entry.tensor in stubs:
                stubs[entry.tensor].setdefault("step", torch.tensor(float(self._shown[index][0])))
        return stubs

    def replace(self, table: dict[Any, Any]) -> None:
        self._optimizer.state = defaultdict(dict, table)

    def install(self) -> None:
        self._optimizer.state = self  # type: ignore[assignment]

    def empty(self) -> None:
        self._entries = None
        self._shown = {}
        self._gathered.clear()

    @uninterrupted
    def _gather(self, placeholder: StatePlaceholder) -> torch.Tensor:
        index, array = placeholder.position, placeholder.array
        if self._shown.get(index, (0, {}))[1].get(array) is not placeholder:
            raise InvalidInput(
                f"this '{array}' has since been removed from the optimizer's state, and its values "
                "are gone. To keep state for later, clone() it"
            )
        if placeholder.factor == 0:
            return torch.zeros_like(placeholder)
        if placeholder.replacement is not None:
            return placeholder.replacement * placeholder.factor
        whole: torch.Tensor = self._runtime.engine.state_reader.gather(index, array)
        return self._runtime.tensors.entries[index].shown(whole).mul_(placeholder.factor)

    def refresh(self) -> None:
        """Shows what the engine has now, in the dicts and tensors that the user may still hold."""
        if self._entries is None:
            return
        outline = core.state_outline(self._runtime.engine)
        self._gathered.clear()
        shown = {}
        for index, entry in self._trained():
            updates = outline[index].counts.updates
            names = [name for name in outline[index].arrays if name != MASTER]
            if updates == 0 or not names:
                for key in ("step", *self._arrays):
                    self._entries.get(entry.tensor, {}).pop(key, None)
                continue
            before = self._shown[index][1] if index in self._shown else {}
            arrays = {
                name: before[name]
                if name in before
                else StatePlaceholder(
                    entry.tensor, self._gathered, index, name, dtype=torch.float32
                )
                for name in names
            }
            for placeholder in arrays.values():
                placeholder.replace(None)
            state = self._entries.setdefault(entry.tensor, {})
            if not isinstance(self._optimizer, torch.optim.SGD):  # That one counts no steps.
                if type(state.get("step")) is not torch.Tensor:
                    state["step"] = torch.zeros(())
                state["step"].fill_(updates)
            state.update(arrays)
            shown[index] = updates, arrays
        self._shown = shown

    def send_edits(self, is_loaded: bool = False) -> None:
        """Raises InvalidInput, and undoes them all, if one cannot be made."""
        table: Mapping[Any, Any] = self._optimizer.state
        if table is self and not self.is_filled:
            return
        was_filled, entries = self.is_filled, self.data
        try:
            self._gathered.send_edits()
            trained = self._trained()
            if not is_loaded:
                check_stubs(self._arrays, [entry for _, entry in trained], table, None)
            found = (self._edit_of(i, e, table.get(e.tensor)) for i, e in trained)
            edits = [edit for edit in found if edit is not None]
            if edits:
                core.edit_state(self._runtime.engine, edits)
        except InvalidInput:
            entries.clear()
            self.refresh()
            raise
        finally:
            self.install()
        if not was_filled or not (edits or entries):
            self.empty()
        elif edits:
            self.refresh()

    def _edit_of(self, index: int, entry: ModelTensor, state: Any) -> core.StateEdit | None:
        def bad_edit(why: str) -> InvalidInput:
            return InvalidInput(f"the optimizer state of '{entry.name}' cannot be changed: {why}")

        state = {} if state is None else state
        if not isinstance(state, Mapping):
            raise bad_edit(f"it must be a dict, not {type(state).__name__}")
        updates, shown = self._shown.get(index, (0, {}))
        given = {n: state[n] for n in self._arrays if state.get(n) is not None}
        if not given:
            return core.StateEdit(index, True, None, {}, {}) if shown else None
        if missing := shown.keys() - given.keys():
            raise bad_edit(f"'{min(missing)}' is gone; zero it, or remove the whole entry")

        values: dict[str, Any] = {}
        factors: dict[str, float] = {}
        for name, array in given.items():
            if isinstance(array, Placeholder) and array.source is shown.get(name):
                ours = shown[name]
                if ours.replacement is None:
                    factors |= {} if ours.factor == 1 else {name: ours.factor}
                    continue
                array = ours.replacement * ours.factor
            if _is_stub(array):
                continue
            if name == "lookahead_slow":
                raise bad_edit("its slow weights can only be removed, with the whole entry")
            if not isinstance(array, torch.Tensor) or array.shape != entry.tensor.shape:
                raise bad_edit(f"'{name}' must be a tensor of shape {list(entry.tensor.shape)}")
            if isinstance(array, Placeholder):
                raise bad_edit(f"'{name}' was set to a placeholder from another place or time")
            own = entry.own_part(array.detach())
            values[name] = to_core(own.to(entry.tensor.device).float().contiguous())
        try:
            step = int(state.get("step", max(updates, 1)))
        except (TypeError, ValueError, RuntimeError):
            raise bad_edit(f"'step' must be a number, but is {state['step']!r}") from None
        if not values and not factors and step == updates:
            return None
        return core.StateEdit(index, False, step, values, factors)


def check_stubs(
    arrays: list[str], entries: Iterable[ModelTensor], table: Mapping[Any, Any], part: Part | None
) -> None:
    """A script may have put a `state_dict` together from the halves of two."""
    for entry in entries:
        state = table.get(entry.tensor)
        if not isinstance(state, Mapping) or not any(_is_stub(state.get(n)) for n in arrays):
            continue
        saved = (part or {}).get("tensors", {}).get(entry.name)
        if saved is None or state.get("step") != saved["clock"]["updates"]:
            raise InvalidInput(
                f"the state of '{entry.name}' comes from a sharded optimizer's state_dict, but "
                "without its values, which are in that dict's 'param_groups'. Load the whole dict, "
                "and change the groups or the step counts afterwards"
            )


def _as_stub(value: Any) -> Any:
    """For a `state_dict`. An optimizer that is not sharded fails on it, rather than start anew."""
    if isinstance(value, Placeholder):
        return {}
    return value.clone() if type(value) is torch.Tensor and value.dim() == 0 else value


def _is_stub(value: Any) -> bool:
    return isinstance(value, dict) and not value
