"""Runs a custom optimizer on the tensors that this rank owns.

For the time of a step, each of them has its gradient, and all others have none.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from shardwise._probe.probe import Finding, probe
from shardwise._runtime.runtime import Runtime
from shardwise._runtime.step import begin_step, take_step, writing_weights
from shardwise._updates.custom import own_state, whole_state
from shardwise._updates.custom.arrivals import UNSEEN, can_wait_at_first_use
from shardwise._updates.custom.disk import StateOnDisk
from shardwise._updates.custom.gradients import OwnedGradients
from shardwise._updates.custom.options import Options
from shardwise._updates.custom.paging import Paging
from shardwise._updates.custom.swap import Swap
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
        self._swap = Swap()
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
        has_halves = any(p.dtype in HALF for p in introspection.parameters_of(self.optimizer))
        return {self._exact_key: own_state.in_fp32(self.optimizer)} if has_halves else {}

    @property
    def _exact_key(self) -> str:
        return f"fp32/{self.number}" if self.number else "fp32"

    def existing_state(
        self, entries: list[ModelTensor], loaded: Part | None
    ) -> dict[str, core.TensorState]:
        own_state.join(self.optimizer, entries)
        halves = [entry for entry in entries if entry.tensor.dtype in HALF]
        own_state.refuse_views(
            self.optimizer,
            halves,
            "16-bit weight '{}', so it cannot be given an fp32 master; keep the model in float32 "
            "and use autocast",
        )
        return {}

    def require_no_views_of(self, entries: list[ModelTensor]) -> None:
        own_state.refuse_views(
            self.optimizer, entries, "weight '{}', so that cannot be sharded; use stage 2"
        )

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
        entries = [entry for _, entry in self.trained(runtime)]
        if loaded is not None:
            own_state.undo_rounding(self.optimizer, loaded.get(self._exact_key, {}))
            self._options.accept_notes()
            self._dropped.clear()
        if self._disk is None and (store := self._native(runtime).store()):
            self._disk = StateOnDisk(store)
            held = introspection.reachable(self.optimizer)
            self._datasets = [item for item in held if isinstance(item, torch.utils.data.Dataset)]
        if core.offloads(runtime.engine):
            own_state.move_to_host(self.optimizer, [e for e in entries if not e.is_sharded])
        if any(entry.tensor.dtype in HALF for entry in entries):
            own_state.widen(self.optimizer)
        self._keep_own_share(runtime)

    def _keep_own_share(self, runtime: Runtime) -> None:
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
        self._swap.apply(runtime, self.trained(runtime), self._native(runtime).masters())
        try:
            with self._paged():
                self.optimizer.load_state_dict(state_dict)
        finally:
            self._swap_out(runtime)
        self._options.accept_notes()
        self._dropped.clear()
        self._keep_own_share(runtime)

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
        self._swap.apply(runtime, self.trained(runtime), handover.masters)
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

    def _swap_out(self, runtime: Runtime) -> None:
        for index, values in self._swap.undo(runtime).items():
            master = self.place_state(values.contiguous())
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
