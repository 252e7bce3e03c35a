"""Hooks stage 3 into a model, and gathers units when the user or a step asks for that."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from itertools import chain
from typing import Any, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.heap import return_free_heap
from shardwise._base.native import core
from shardwise._base.signals import uninterrupted, uninterrupted_context
from shardwise._model.interception import set_class
from shardwise._model.stage3 import released
from shardwise._model.stage3.memory import UnitMemory
from shardwise._model.stage3.passes import Passes
from shardwise._model.stage3.units import Units
from shardwise._model.stage3.weight import Weight
from shardwise._model.tensors import ModelTensor, ModelTensors

Parameters = torch.Tensor | nn.Module | Iterable[torch.Tensor | nn.Module]

# The key is a parameter's id.
_unshardings: weakref.WeakValueDictionary[int, "Unsharding"] = weakref.WeakValueDictionary()


class _Hook:
    """Keeps its `owner` alive with the model. In a copy of the model, it is idle."""

    def __init__(self, owner: object = None, call: Callable[..., None] | None = None) -> None:
        self._owner, self._call = owner, call

    @torch_compat.outside_compile
    def __call__(self, *arguments: Any) -> None:
        if self._call is not None:
            self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Generate:
    """Stands in for a module's `generate`, in which ranks make unequally many calls."""

    def __init__(self, passes: Passes, module: nn.Module) -> None:
        self._method: Any = module.generate
        update_wrapper(self, cast(Any, self._method), updated=())
        self._passes, self._module, self._was_set = passes, module, "generate" in vars(module)
        vars(module)["generate"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._passes.is_closed:
            return self._method(*args, **kwargs)
        with self._passes.as_one_forward():
            return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method,)

    def remove(self) -> None:
        if vars(self._module).get("generate") is self:
            del vars(self._module)["generate"]
            if self._was_set:
                vars(self._module)["generate"] = self._method


class Unsharding:
    def __init__(self, engine: core.Engine, tensors: ModelTensors, units: Units) -> None:
        """Frees the full weights, of which the engine has taken its shards."""
        self._unsharder, self._units = engine.unsharder, units
        weights = [
            [Weight(tensors.entry_of(p), tensors.index_of(p), number) for p in unit.parameters]
            for number, unit in enumerate(units.all)
        ]
        return_free_heap()
        self._memory = UnitMemory(engine, weights)
        self._passes = passes = Passes(engine, self._memory, tensors.device)
        for weight in chain.from_iterable(weights):
            weight.passes = weakref.ref(passes)
            _unshardings[id(weight.parameter)] = self
        self._open: list[int] = []
        self._warns_of_views = core.place_of(engine).dp_size > 1
        self.is_abandoned = False

        self.handles: list[RemovableHandle | _Generate] = []
        for module, needed in units.units_by_module().items():
            before = _Hook(self, partial(passes.before_module, needed))
            after = _Hook(self, partial(passes.after_module, units.parts_of(module)))
            self.handles += [
                module.register_forward_pre_hook(before, prepend=True),
                module.register_forward_hook(after, always_call=True),
            ]
        for module in tensors.model.modules():
            if callable(getattr(type(module), "generate", None)):
                self.handles.append(_Generate(passes, module))

    def units_of(self, chosen: Parameters | None) -> list[int]:
        if chosen is None:
            return list(range(len(self._units.all)))
        found = (self._units.of.get(parameter) for parameter in parameters_in(chosen))
        return sorted({unit for unit in found if unit is not None})

    def parameters_by_unit(self) -> list[list[torch.Tensor]]:
        return [unit.parameters for unit in self._units.all]

    def make_state_dicts_lazy(self) -> None:
        """Their tensors then gather a weight when they are used, rather than when they are made."""
        for weight in chain.from_iterable(self._memory.units):
            weight.gathers_for_state_dict = False

    def tensors_not_run(self) -> set[int]:
        """Returns the indices of the weights that nothing has used since the last backward pass."""
        return {w.index for unit in self._passes.not_run for w in self._memory.units[unit]}

    @uninterrupted_context
    def opened(self, units: list[int]) -> Iterator[None]:
        """Collective, and so is leaving it."""
        self._gather(units)
        self._open += units
        try:
            yield
        finally:
            if not self._passes.is_closed:
                del self._open[len(self._open) - len(units) :]
                try:
                    self._keep(units)
                finally:
                    for unit in set(units).difference(self._open):
                        self._memory.set_open(unit, False)
                    self._unsharder.close(units)

    def keep_edits(self) -> None:
        """Collective. Brings the shards up to date with the units that are in memory."""
        self._passes.leave_interrupted()
        self._memory.check_views_soon()
        self._unsharder.write_back_all()
        if self._open:
            self._keep(sorted(set(self._open)))

    @uninterrupted
    def before_writing(self) -> None:
        """Call this before the engine changes the shards."""
        self._memory.in_second_order_graphs.clear()
        # Under autocast a graph may outlast a step, and then has the weights from before it.
        for unit in self._memory.take_units_with_casts():
            self._unsharder.enter(unit, on_demand=True)
            self._memory.forget_casts(unit)
            self._unsharder.leave(unit, stays=False)
        self._passes.release_idle()

    def after_writing(self) -> None:
        """Collective."""
        self._unsharder.refresh()
        if self._warns_of_views and (viewed := self._memory.with_views()):
            self._warns_of_views = False
            warnings.warn(
                f"a view of '{viewed[0].name}', such as one in a state_dict, keeps its unit "
                "gathered from step to step. To free that memory, delete the view or keep a clone",
                RuntimeWarning,
                stacklevel=1,
            )

    def before_filling(self) -> None:
        """Collective. Call this before writing to the pieces."""
        self._unsharder.agree_on_shard_edit("fill")

    def pieces_to_fill(self, parameter: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields this rank's parts of a weight that is in no use, each with its first element's
        position. A part may be a buffer on its way to disk, so it must not be kept."""
        index = released.weights[id(parameter)].index
        pieces = self._unsharder.idle_pieces(index)
        assert pieces is not None
        for piece in pieces:
            yield piece.begin, self._unsharder.open_piece(index, piece, writes=True)

    def after_filling(self) -> None:
        """Collective."""
        self._unsharder.require_intact()

    @contextmanager
    def unguarded(self, entries: list[tuple[int, ModelTensor]]) -> Iterator[None]:
        """Surrounds an optimizer's own code, for which the parameters point at other memory."""
        parameters = (entry.tensor for _, entry in entries)
        guarded = {p: type(p) for p in parameters if isinstance(p, released.Released)}
        for parameter in guarded:
            set_class(parameter, None)
        self._passes.is_stepping = True
        try:
            yield
        finally:
            self._passes.is_stepping = False
            for parameter, kind in guarded.items():
                parameter.__class__ = kind

    def restore_weights(self, chosen: Parameters | None = None) -> None:
        """Collective. Makes these weights, or all, whole for good."""
        self.keep_edits()
        self._gather(self.units_of(chosen))

    def remove(self) -> None:
        self._passes.is_closed = True
        while self.handles:
            self.handles.pop().remove()
        for weight in chain.from_iterable(self._memory.units):
            del _unshardings[id(weight.parameter)], released.weights[id(weight.parameter)]
            if weight.is_readable:
                set_class(weight.parameter, None)
                weight.let_aliases_go()

    def _gather(self, units: list[int]) -> None:
        self._passes.leave_interrupted()
        self._memory.check_views_soon()
        self._unsharder.open(units)
        for unit in units:
            self._memory.set_open(unit, True)

    def _keep(self, units: list[int]) -> None:
        for unit in units:
            self._memory.adopt_assignments(unit)
        try:
            self._unsharder.keep(units)
        finally:
            for unit in units:
                self._memory.mark_saved(unit, range(len(self._memory.units[unit])))


def unsharding_of(parameter: torch.Tensor) -> Unsharding | None:
    """Returns None unless it is sharded at stage 3."""
    return _unshardings.get(id(parameter))


def abandoned_in(model: nn.Module) -> list[Unsharding]:
    """Returns those that outlived their optimizers. Raises for any other weight that is sharded."""
    if any(map(unsharding_of, model.parameters())):
        gc.collect()  # The optimizer may be unreachable, but part of a cycle with a scheduler.
    abandoned: dict[Unsharding, None] = {}
    for name, parameter in model.named_parameters():
        if (unsharding := unsharding_of(parameter)) is None:
            if isinstance(parameter, released.Released):
                raise InvalidInput(f"'{name}' cannot be sharded: {released.DISCARDED}")
        elif unsharding.is_abandoned:
            abandoned[unsharding] = None
        else:
            raise InvalidInput(
                f"'{name}' already belongs to a sharded optimizer at stage 3; "
                "call close() on that one first"
            )
    return list(abandoned)


def parameters_in(chosen: Parameters) -> list[torch.Tensor]:
    items = [chosen] if isinstance(chosen, torch.Tensor | nn.Module) else chosen
    parameters: list[torch.Tensor] = []
    for item in items if isinstance(items, Iterable) else [items]:
        if not isinstance(item, torch.Tensor | nn.Module):
            raise InvalidInput(f"gathered() takes parameters or modules, not {type(item).__name__}")
        parameters += item.parameters() if isinstance(item, nn.Module) else [item]
    return parameters
