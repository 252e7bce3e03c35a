"""Runs a custom optimizer on the tensors that this rank owns.

The optimizer keeps its own parameter objects. For the time of a step, each that this rank owns has
its gradient and, if it is 16-bit, has its fp32 master as `.data`. All others have no gradient.
Nothing inside the optimizer has to be re-keyed, however it refers to its parameters.
With a GPU model and offload, every parameter has host memory as `.data` for that time. A split
parameter is a plain tensor of the whole shape.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardwise._base import optimizer_introspection as introspection
from shardwise._base import torch_compat
from shardwise._base.errors import Error, InvalidInput
from shardwise._base.native import HALF, core, to_core
from shardwise._base.signals import uninterrupted
from shardwise._distributed.transport import deferring_errors
from shardwise._model.in_flight import Arrivals
from shardwise._model.tensors import ModelTensor
from shardwise._probe.cost import Costs, measure_costs
from shardwise._probe.numbers import numbers_of
from shardwise._probe.probe import Finding, probe
from shardwise._runtime.runtime import Runtime
from shardwise._runtime.step import begin_step, take_step, writing_weights
from shardwise._updates.custom import whole_state
from shardwise._updates.custom.arrivals import UNSEEN, can_wait_at_first_use
from shardwise._updates.custom.disk import StateOnDisk
from shardwise._updates.custom.gradients import OwnedGradients
from shardwise._updates.custom.options import Options
from shardwise._updates.custom.paging import Paging
from shardwise._updates.custom.whole_dtensors import make_whole, undo_whole
from shardwise._updates.update import Closure, Update, as_float, shared_loss
from shardwise.optim._base import evaluate
from shardwise.optim._state_dict import MOVED_OWNERS, Part

# With fewer parameters, a step is too quick for its balance to repay the count.
_WORTH_COUNTING = 1 << 17


class CustomUpdate(Update):
    is_custom = True

    def __init__(self, optimizer: torch.optim.Optimizer, finding: Finding) -> None:
        super().__init__(optimizer)
        self.finding = finding
        self._name = type(optimizer).__name__
        self._dropped: set[int] = set()
        self._options = Options(optimizer)
        # While the optimizer has the parameters: their 16-bit weights, and who got a gradient.
        self._weights: dict[int, torch.Tensor] = {}
        self._dtensors: dict[int, tuple[torch.Tensor, type]] = {}
        self._mastered: list[int] = []
        self._unguarded = ExitStack()
        self._owned_gradients = OwnedGradients({}, outlasts=False)
        self._costs: Costs | None = {}
        self._waits_at_first_use: bool | None = None
        self._has_stepped = False
        self._arrivals = Arrivals(UNSEEN)
        self._disk: StateOnDisk | None = None
        self._datasets: list[Any] = []
        self._paging: Paging | None = None

    def prepare_owners(self, overlaps: bool) -> None:
        if self.finding.needs == "all":
            return
        # Only the probe can vouch that no result depends on which rank owns a tensor.
        size = sum(parameter.numel() for parameter in introspection.parameters_of(self.optimizer))
        if self.finding.conclusive and size >= _WORTH_COUNTING:
            self._costs = measure_costs(self.optimizer)
        if overlaps:
            self._waits_at_first_use = can_wait_at_first_use(self.optimizer)

    def updater(self) -> core.Updater:
        replicated = self.finding.needs == "all"
        placement = "all state on every rank" if replicated else "each tensor whole on one owner"
        lines = [
            f"{type(self.optimizer).__module__}.{self._name}, run by its own code in PyTorch",
            f"{placement}: the probe {self.finding.reason}",
        ]
        if self._costs is None:
            lines.append("its cost could not be counted on tensors without values")
        if self._waits_at_first_use is False:
            lines.append("it waits for all its gradients, since its first use of one is not seen")
        return core.custom_updater(
            self._name,
            replicated,
            "\n".join(lines),
            self._costs or {},
            bool(self._waits_at_first_use),
            core.LEAST_RESIDENT_BYTES,
        )

    @contextmanager
    def owners_of(self, engine: core.Engine, part: Part) -> Iterator[None]:
        native, moves = core.CustomUpdater.of(engine, self.number), part.get(MOVED_OWNERS, {})
        try:
            before = native.move_owners(moves)
        except TypeError:
            raise InvalidInput(f"this state is damaged: its owners are {moves!r}") from None
        try:
            yield
        except BaseException:
            native.undo(before)
            raise

    def moved_owners(self, engine: core.Engine) -> dict[str, int]:
        return core.CustomUpdater.of(engine, self.number).moves()

    def settings(self, groups: list[dict[str, Any]]) -> list[dict[str, float]]:
        rates = [group.get("lr") for group in groups]
        return [{"lr": float(lr)} if isinstance(lr, int | float) else {} for lr in rates]

    def changed_options(self) -> list[str]:
        return self._options.changed()

    def follow_engine(self) -> None:
        self._options.accept()

    def exact_state(self) -> dict[str, Any]:
        parameters = introspection.parameters_of(self.optimizer)
        if not any(parameter.dtype in HALF for parameter in parameters):
            return {}
        states = self._state_by_path().items()
        return {
            self._exact_key: {path: state for path, state in states if state.dtype == torch.float32}
        }

    @property
    def _exact_key(self) -> str:
        return f"fp32/{self.number}" if self.number else "fp32"

    def _state_by_path(self) -> dict[str, torch.Tensor]:
        return {
            repr(path): value
            for path, number in numbers_of(self.optimizer).items()
            if "state" in path and type(value := number.holder[number.key]) is torch.Tensor
        }

    def _undo_rounding(self, exact: dict[str, torch.Tensor]) -> None:
        """torch loads state in its parameter's dtype. What is unchanged gets its bits back."""
        for path, tensor in self._state_by_path().items():
            saved = exact.get(path) if tensor.dtype in HALF else None
            if saved is not None and torch.equal(saved.to(tensor), tensor):
                tensor.data = saved.to(tensor.device, copy=True)

    def existing_state(
        self, entries: list[ModelTensor], loaded: Part | None
    ) -> dict[str, core.TensorState]:
        self._join_state(entries)
        halves = [entry for entry in entries if entry.tensor.dtype in HALF]
        self._refuse_views(
            halves,
            "16-bit weight '{}', so it cannot be given an fp32 master; keep the model in float32 "
            "and use autocast",
        )
        return {}

    def _join_state(self, entries: list[ModelTensor]) -> None:
        """Collective. The state that it already has must be whole too."""
        placed = [entry for entry in entries if entry.on_mesh]
        self._refuse_views(placed, "split weight '{}', so it cannot be given the whole tensor")
        for table in introspection.per_parameter_tables(self.optimizer):
            for entry in placed:
                state: Any = table.get(entry.tensor)
                for key, value in state.items() if isinstance(state, dict) else ():
                    if torch_compat.is_dtensor(value):
                        state[key] = torch_compat.arrived(value.full_tensor())
                    elif getattr(value, "shape", None) == entry.local.shape != entry.whole_shape:
                        raise InvalidInput(
                            f"{self._name} already has state for a slice of '{entry.name}', but "
                            "must see the whole tensor; use the same rule from shardwise.optim"
                        )

    def require_no_views_of(self, entries: list[ModelTensor]) -> None:
        self._refuse_views(entries, "weight '{}', so that cannot be sharded; use stage 2")

    def _refuse_views(self, entries: list[ModelTensor], why: str) -> None:
        """Raises if the state shares memory with one of `entries`, whose name goes into `why`."""
        names = {introspection.storage_of(entry.local): entry.name for entry in entries}
        for storage in map(introspection.storage_of, introspection.state_tensors(self.optimizer)):
            if storage and storage in names:
                raise InvalidInput(f"{self._name} keeps a view of the {why.format(names[storage])}")

    def admit_new_group(self) -> None:
        # Owners cannot be taken back: each has thrown away the others' state.
        if self.finding.conclusive and self.finding.needs != "all":
            finding = probe(self.optimizer)
            if finding.conclusive and finding.needs == "all":
                raise InvalidInput(
                    f"with this group, {self._name} cannot keep its owners: the probe "
                    f"{finding.reason}; pass needs='all' to shard()"
                )

    def take_over(self, runtime: Runtime, loaded: Part | None = None) -> None:
        if loaded is not None:
            self._undo_rounding(loaded.get(self._exact_key, {}))
            self._options.accept_notes()
            self._dropped.clear()
        if self._disk is None and (store := self._native(runtime).store()):
            self._disk = StateOnDisk(store)
            held = introspection.reachable(self.optimizer)
            self._datasets = [item for item in held if isinstance(item, torch.utils.data.Dataset)]
        if core.offloads(runtime.engine):
            self._move_state_to_host([e for _, e in self.trained(runtime) if not e.is_sharded])
        if any(entry.tensor.dtype in HALF for _, entry in self.trained(runtime)):
            # State that was made in the weights' dtype must now match their masters.
            for tensor in introspection.state_tensors(self.optimizer):
                if tensor.dtype in HALF:
                    tensor.data = tensor.data.float()
        self._drop_state_of_others(runtime, core.ownership(runtime.engine, self.number).elsewhere)
        # One rank may be here alone, so a full disk is for the next collective call to raise.
        with deferring_errors(runtime.engine, Error):
            self._settle(runtime)

    def _settle(self, runtime: Runtime) -> None:
        if self._disk:
            # A scheduler or a trainer that the optimizer holds leads to much that is not its state.
            others = self, runtime, *self._datasets, *runtime.tensors.model.modules()
            self._disk.settle(self.optimizer, set(map(id, others)))

    def place_state(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._disk.keep(tensor) if self._disk else tensor

    def evict_state(self) -> None:
        if self._disk:
            self._disk.store.evict_all()

    def close(self) -> None:
        """State on disk stays there, as valid as ever, and the file goes with its last tensor."""
        self._disk = None

    def _move_state_to_host(self, entries: list[ModelTensor]) -> None:
        self._refuse_views(
            entries, "weight '{}', so it cannot run on a copy in host memory; leave out offload"
        )
        for tensor in introspection.state_tensors(self.optimizer):
            tensor.data = tensor.data.cpu()

    def frontend_state_bytes(self) -> int:
        return introspection.state_bytes(self.optimizer)

    def step(self, runtime: Runtime, closure: Closure | None, micro_batches: int) -> Any:
        if closure is not None and self.finding.reevaluates:
            return self._step_with_evaluations(runtime, closure, micro_batches)
        return super().step(runtime, closure, micro_batches)

    def after_engine_step(self, runtime: Runtime, closure: Closure | None) -> None:
        self._run(runtime, lambda: self.optimizer.step(*[closure] if closure else []))
        self.had_state = bool(getattr(self.optimizer, "state", None))
        self._has_stepped = True

    @uninterrupted
    def _step_with_evaluations(self, runtime: Runtime, closure: Closure, micro_batches: int) -> Any:
        """For each call of the closure the weights go to all ranks, and a gradient comes back."""
        engine = runtime.engine
        if engine.loss_scale != 1:
            raise InvalidInput(
                f"{self._name} calls its closure in the middle of a step, where an overflow "
                "cannot be skipped; use bfloat16 or float32 without a loss scale"
            )
        losses: list[Any] = []

        @self._outside_the_optimizer()
        def evaluate_everywhere(earlier: core.GradStatus) -> Any:
            self._finish_update(runtime)
            losses.append(evaluate(closure))
            status = begin_step(runtime, core.Call.step, micro_batches, as_float(losses[-1]))
            if not status.finite and not earlier.has_gradient and len(losses) == 1:
                raise _Skipped
            engine.apply_step()
            self._enter(runtime, outlasts=True)
            return shared_loss(losses[-1], status)

        def step(earlier: core.GradStatus) -> None:
            try:
                self.optimizer.step(lambda: evaluate_everywhere(earlier))
            except _Skipped:
                with self._outside_the_optimizer():
                    self._enter(runtime)

        def apply(earlier: core.GradStatus) -> None:
            engine.apply_step()
            self._run(runtime, partial(step, earlier), outlasts=True)

        take_step(runtime, micro_batches, apply)
        return losses[0] if losses else None

    @uninterrupted
    def call(self, runtime: Runtime, method: Callable[[], Any]) -> Any:
        """Collective. Runs a method of the optimizer's own as a step would be run.

        It sees the gradient so far, which stays as the method leaves it.
        """
        if begin_step(runtime, core.Call.method, 1).has_gradient:
            runtime.engine.apply_step(self.number)

        def run() -> Any:
            self._owned_gradients.give_consumed(runtime.engine.grads.consumed())
            return method()

        result = self._run(runtime, run, outlasts=True)
        if isinstance(result, AbstractContextManager):
            return _ContextOnOwners(result, partial(self.call, runtime))
        return result

    def load_state_dict(self, runtime: Runtime, state_dict: dict[str, Any], part: Part) -> None:
        runtime.wait_for_step()
        runtime.follow_weights()
        # torch casts the state to its parameter's dtype.
        self._swap_in(runtime, self._native(runtime).masters())
        try:
            with self._paged():
                self.optimizer.load_state_dict(state_dict)
        finally:
            self._swap_out(runtime)
        self._options.accept_notes()
        self._dropped.clear()
        self._drop_state_of_others(runtime, core.ownership(runtime.engine, self.number).elsewhere)
        with deferring_errors(runtime.engine, Error):
            self._settle(runtime)

    def full_state_dict(self, runtime: Runtime) -> dict[str, Any]:
        return whole_state.gather(self, runtime)

    def _native(self, runtime: Runtime) -> core.CustomUpdater:
        return core.CustomUpdater.of(runtime.engine, self.number)

    def _run(self, runtime: Runtime, work: Callable[[], Any], outlasts: bool = False) -> Any:
        try:
            self._enter(runtime, outlasts)
            with self._paged():
                result = work()
        except Exception as error:
            # This raises on every rank; here, with the original error as its context.
            self._finish_update(runtime, f"{self._name} raised {type(error).__name__}: {error}")
            raise
        except BaseException:
            self._leave(runtime)
            raise
        self._finish_update(runtime)
        return result

    @contextmanager
    def _paged(self) -> Iterator[None]:
        self._paging = Paging(self._disk, core.LEAST_RESIDENT_BYTES) if self._disk else None
        try:
            with self._paging or nullcontext():
                yield
        finally:
            self._paging = None

    @contextmanager
    def _outside_the_optimizer(self) -> Iterator[None]:
        """What the model and the engine make in the middle of a step must stay in memory."""
        if paging := self._paging:
            paging.is_paused = True
        try:
            yield
        finally:
            if paging:
                paging.resume()

    def _enter(self, runtime: Runtime, outlasts: bool = False) -> None:
        """With `outlasts`, the gradients are still there when the optimizer has run."""
        runtime.wait_for_step()
        native = self._native(runtime)
        native.follow_shards()
        handover = native.hand_over()
        gradients, elsewhere = handover.gradients, handover.elsewhere
        runtime.hooks.clear()
        runtime.hooks.suspended = True
        self._drop_state_of_others(runtime, elsewhere)
        self._swap_in(runtime, handover.masters)
        owned = {
            index: entry.tensor for index, entry in self.trained(runtime) if not elsewhere[index]
        }
        self._owned_gradients = OwnedGradients(owned, outlasts)
        in_flight = set(handover.in_flight)
        # A wait would break a compiled graph, and only a first step shows whether there is one.
        if in_flight and (outlasts or not self._has_stepped or torch_compat.has_compiled()):
            native.wait_for_gradients()
            in_flight.clear()
        for index in owned:
            if gradients[index] is not None:
                given = self._owned_gradients.give(index, gradients[index])
                if index in in_flight:
                    self._arrivals.guard(given, partial(native.wait_for_gradient, index))

    def _leave(self, runtime: Runtime) -> None:
        self._owned_gradients = OwnedGradients({}, outlasts=False)
        self._options.accept()
        runtime.hooks.suspended = False
        runtime.hooks.clear()
        self._arrivals.let_all_go()
        self._swap_out(runtime)
        self._native(runtime).wait_for_gradients()

    def _finish_update(self, runtime: Runtime, failure: str = "") -> None:
        changes = {} if failure else self._owned_gradients.changes()
        outlasts = self._owned_gradients.outlasts
        try:
            self._leave(runtime)
            if not failure:
                self._settle(runtime)
        except Error as error:
            failure = failure or str(error)
        runtime.follow_weights()
        edits = {i: None if values is None else to_core(values) for i, values in changes.items()}
        with writing_weights(runtime):
            self._native(runtime).finish_update(runtime.engine, failure, edits)
        if outlasts:
            runtime.hooks.follow_engine()

    def _swap_in(self, runtime: Runtime, masters: list[Any]) -> None:
        if runtime.unsharding:
            self._unguarded.enter_context(runtime.unsharding.unguarded(self.trained(runtime)))
        self._mastered = [index for index, _ in self.trained(runtime) if masters[index] is not None]
        on_host = core.offloads(runtime.engine)
        others = [entry for index, entry in self.trained(runtime) if masters[index] is None]
        blanks = _blanks([e for e in others if e.is_sharded or e.split or on_host], on_host)
        for index, entry in self.trained(runtime):
            values = blanks.get(entry.name) if masters[index] is None else masters[index]
            if entry.is_dtensor:
                whole = entry.local if values is None else values.view(entry.whole_shape)
                self._dtensors[index] = make_whole(entry.tensor, whole)
            elif values is not None:
                self._weights[index] = entry.tensor.data
                entry.tensor.data = values.view(entry.whole_shape)

    def _swap_out(self, runtime: Runtime) -> None:
        swapped = {}
        with self._unguarded:
            for index, weight in self._weights.items():
                parameter = runtime.tensors.entries[index].tensor
                swapped[index], parameter.data = parameter.data, weight
            for index, before in self._dtensors.items():
                swapped[index] = undo_whole(runtime.tensors.entries[index].tensor, *before)
        self._weights.clear()
        self._dtensors.clear()
        for index in filter(swapped.__contains__, self._mastered):
            master = self.place_state(swapped[index].contiguous())
            self._native(runtime).rebind_master(index, to_core(master))
        if self._disk:
            self._disk.give_back(e.local for _, e in self.trained(runtime) if not e.is_sharded)

    def _drop_state_of_others(self, runtime: Runtime, elsewhere: list[bool]) -> None:
        fresh = [
            (i, e) for i, e in self.trained(runtime) if elsewhere[i] and i not in self._dropped
        ]
        if fresh:
            introspection.drop_state(self.optimizer, [entry.tensor for _, entry in fresh])
            self._dropped.update(index for index, _ in fresh)


class _Skipped(BaseException):
    """Leaves the optimizer's step before it has used its first gradient."""


@dataclass(eq=False)
class _ContextOnOwners(AbstractContextManager[Any]):
    """A context that a method returned: entering and leaving it may rewrite the weights too."""

    _inner: AbstractContextManager[Any]
    _call: Callable[[Callable[[], Any]], Any]

    @uninterrupted
    def __enter__(self) -> Any:
        return self._call(lambda: [self._inner.__enter__()])[0]

    @uninterrupted
    def __exit__(self, *raised: Any) -> Any:
        return self._call(lambda: self._inner.__exit__(*raised))


def _blanks(entries: list[ModelTensor], on_host: bool) -> dict[str, torch.Tensor]:
    """Zeros in one shared buffer, for weights that are out of reach and that this rank does not
    own. An optimizer may touch those, but the probe has shown that their values do not matter."""
    if not entries:
        return {}
    sizes = {e.name: e.whole_shape.numel() * e.tensor.element_size() for e in entries}
    device = torch.device("cpu") if on_host else entries[0].tensor.device
    buffer = torch.zeros(max(sizes.values()), dtype=torch.uint8, device=device)
    return {e.name: buffer[: sizes[e.name]].view(e.tensor.dtype) for e in entries}
