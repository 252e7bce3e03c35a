"""The memory of one sharded weight, and who else refers to it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.torch_compat import no_subclass_hooks, no_transforms, storage_id, use_count_of
from shardwise._model.interception import set_class, subclass_of
from shardwise._model.stage3 import released, storage
from shardwise._model.stage3.casts import AutocastCopy
from shardwise._model.stage3.edits import EditWatch, Views
from shardwise._model.tensors import ModelTensor

if TYPE_CHECKING:
    from shardwise._model.stage3.passes import Passes


class Weight:
    """A parameter on a storage of our own. Autograd saves views of that storage in the forward and
    reads them in the backward, so it is resized rather than replaced."""

    passes: "weakref.ref[Passes]"
    gathers_for_state_dict = True

    def __init__(self, entry: ModelTensor, index: int, unit: int) -> None:
        entry.become_sharded()
        self.name, self.parameter, self.index, self.unit = entry.name, entry.tensor, index, unit
        self.aliases: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.casts: dict[int | None, AutocastCopy] = {}
        self.views: Views | None = None
        self.is_split = entry.on_mesh is not None
        self._is_dtensor, plain = entry.is_dtensor, type(self.parameter)
        self.classes: dict[type, type] = {
            state: subclass_of(plain, state) for state in (released.Sharded, released.Released)
        }
        if entry.is_dtensor:
            # PyTorch's fast dispatch is for DTensor itself, and not for a subclass.
            away = subclass_of(plain, released.ReleasedDTensor)
            self.classes = {released.Sharded: plain, released.Released: away}
            # With a weak reference to it, `module.to()` cannot swap it for a copy.
            self._pin = weakref.ref(self.parameter)
        self._edits, self._was_assigned = EditWatch(self.parameter), False
        self._move_out()
        storage.free(self._storage)
        self.parameter.__class__ = self.classes[released.Released]
        released.weights[id(self.parameter)] = self

    def require_passes(self) -> "Passes":
        if (passes := self.passes()) is None or passes.is_closed:
            raise InvalidInput(f"'{self.name}' was used, but {released.DISCARDED}")
        return passes

    @property
    def is_readable(self) -> bool:
        return not isinstance(self.parameter, released.Released)

    def _move_out(self) -> None:
        """Leaves the old storage to whoever has a view of it."""
        with no_subclass_hooks(), no_transforms(), torch.inference_mode(False):
            local = torch_compat.local_of(self.parameter)
            self.values = torch.empty_like(local, memory_format=torch.contiguous_format)
            if self._is_dtensor:
                torch_compat.set_local(self.parameter, self.values)
            else:
                released.DATA.__set__(self.parameter, self.values)
            for alias in list(self.aliases.values()):
                place = (alias.shape, alias.stride(), alias.storage_offset())
                released.DATA.__set__(alias, self.values.as_strided(*place))
        self._storage = self.values.untyped_storage()
        self.storage_id = storage_id(self._storage)
        self._own_owners = self.count_owners()
        self.is_shared = False

    def memory(self, spares: storage.Spares) -> Any:
        if storage.allocate(self._storage, self.values.nbytes, spares):
            self._edits.restart()
        return to_core(self.values)

    def release(self, spares: storage.Spares) -> None:
        # NumPy's views make a storage fixed in size.
        if self.is_shared or not self._storage.resizable():
            self._move_out()
        storage.free(self._storage, spares)
        if self.casts:
            self.casts = {key: cast for key, cast in self.casts.items() if cast.is_needed()}
            for cast in self.casts.values():
                cast.free()

    def has_casts(self) -> bool:
        return any(cast.is_needed() for cast in self.casts.values())

    def begin_use(self) -> None:
        for cast in self.casts.values():
            if cast.is_needed():
                cast.refill(self.values)
        self._edits.begin_use(self.values)

    @contextmanager
    def exposing(self, alias: torch.Tensor) -> Iterator[None]:
        """Surrounds an operator on an alias. A view that it returns may be edited later."""
        set_class(alias, None)
        self._edits.watch_alias(alias)
        try:
            yield
        finally:
            set_class(alias, released.Released)

    def count_owners(self) -> int:
        return torch_compat.count_owners(self._storage) - len(self.aliases)

    def is_in_a_graph(self) -> bool:
        """Autograd saves the parameter itself, a view of it, or a cast."""
        with no_subclass_hooks():
            is_saved = use_count_of(self.parameter) > 1 or self.count_owners() > self._own_owners
        return is_saved or self.has_casts()

    def note_views(
        self, views: list[torch.Tensor], owners_before: int, *, has_pointer: bool, in_pass: bool
    ) -> None:
        """The unit now stays in memory while any of them lives."""
        self.views = self.views or Views(owners_before)
        self.views.tensors = [view for view in self.views.tensors if view() is not None]
        self.views.tensors += map(weakref.ref, views)
        if has_pointer:
            self.views.has_pointer = self.is_shared = True
        if not in_pass:
            self._edits.watch_values(self.values)

    def check_views_soon(self) -> None:
        """A pointer counts as being in use until this call."""
        if self.views:
            self.views.needs_check, self.views.has_pointer = True, False

    def collect_edits(self, engine: core.Engine) -> bool:
        """Returns whether there are any. This may move the weight, and forgets views that died."""
        if self._edits.compare_versions() or self._was_assigned:
            self._edits.is_edited |= self.adopt_assignment(engine)
        if self.views and not self.views.are_alive(self.count_owners()):
            self.views = None
        if self.views is None or self.views.needs_check:
            self._edits.compare_values(self.values, keeps_comparing=self.views is not None)
        if self.views:
            self.views.needs_check = False
        return self._edits.is_edited

    def mark_saved(self) -> None:
        self._edits.mark_saved(self.values, keeps_comparing=self.views is not None)
        # The casts are of the old values, so they must stay as they are.
        self.casts = {}

    def assign(self, _parameter: torch.Tensor, values: torch.Tensor) -> None:
        with no_subclass_hooks():
            released.DATA.__set__(self.parameter, values)
        self._was_assigned = True

    def require_form_of(self, values: Any) -> None:
        if isinstance(values, torch.Tensor) and _form(values) != _form(self.values):
            raise InvalidInput(
                f"'{self.name}' is sharded, so it cannot change its shape, dtype or device; "
                "convert and move the model before shard()"
            )

    def adopt_assignment(self, engine: core.Engine) -> bool:
        """Returns whether `.data` was assigned. As in torch, aliases then keep the old values."""
        self._was_assigned = False
        if self._is_dtensor:  # As in torch, an assignment does not reach its local tensor.
            return False
        if self.parameter.is_set_to(self.values) and self.parameter.dtype == self.values.dtype:
            return False
        assigned = released.DATA.__get__(self.parameter)
        try:
            self.require_form_of(assigned)
        except InvalidInput as error:
            released.DATA.__set__(self.parameter, self.values)
            engine.defer_error(f"{error}. The change was undone")
            return False
        self.let_aliases_go()
        self._move_out()
        self.values.copy_(assigned)
        return True

    def let_aliases_go(self) -> None:
        while self.aliases:
            released.make_plain(self.aliases.popitem()[1])
        self.views, self.casts = None, {}


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
