"""The optimizer that `shard` returns."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import Error, InvalidInput
from shardwise._base.native import core
from shardwise._base.reports import MemoryUse, StepReport, copy_report
from shardwise._base.signals import interruptible, uninterrupted, uninterrupted_context
from shardwise._checkpoint.load import load
from shardwise._checkpoint.save import save
from shardwise._distributed.transport import describe_error
from shardwise._grads import scaled_losses
from shardwise._model import param_registry
from shardwise._model.overlap import require_disjoint
from shardwise._model.stage3.unsharding import Parameters, parameters_in
from shardwise._model.tensors import ModelTensor, overwritten, plain_name, rebind
from shardwise._runtime.runtime import Runtime
from shardwise._runtime.step import count_of
from shardwise._updates.optimizer_watch import OptimizerWatch
from shardwise._updates.update import Closure, Update
from shardwise.optim._rates import tensor_rates_kept


class ShardedOptimizer(torch.optim.Optimizer):
    """An optimizer whose gradients and state are spread over ranks. Made by `shard`.

    It also has the public attributes and methods of the optimizer that was sharded. Such a method
    may rewrite the weights, so every rank must call it.
    """

    def __init__(self, update: Update, runtime: Runtime) -> None:
        self._update = update
        self._runtime = runtime
        self._syncing = True
        self._watch = OptimizerWatch(update, runtime)
        self._abandon = weakref.finalize(self, _abandon, runtime, self._watch, update.optimizer)
        # This is how torch sets an optimizer up without making new groups.
        self.__setstate__(_take_step_hooks(update.optimizer))

    @property
    def unwrapped(self) -> torch.optim.Optimizer:
        """The optimizer that was sharded, for reading on one rank. It has that rank's state."""
        return self._update.optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The very groups of the optimizer that was sharded, so that its schedulers still work."""
        return self.unwrapped.param_groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return getattr(self.unwrapped, "defaults", {})

    @property
    def state(self) -> Any:
        """A user's optimizer has that of the tensors which this rank owns. A built-in rule has
        placeholders, which every rank can zero, scale, replace or remove."""
        return self.unwrapped.state

    @state.setter
    def state(self, state: Any) -> None:
        self.unwrapped.state = state

    @uninterrupted
    def step(self, closure: Closure | None = None, *, micro_batches: int = 1) -> Any:
        """Updates the weights, and consumes the gradients. Every rank must call.

        The gradient is the sum of all backward calls since the last step, divided by the ranks'
        total of `micro_batches`. The default is DDP's mean over ranks.
        """

        def watched(evaluate: Closure) -> Any:
            loss = evaluate()
            self._watch.send_changes()
            return loss

        self._watch.send_changes()
        closure = closure and partial(watched, interruptible(closure))
        loss = self._update.step(self._runtime, closure, micro_batches)
        torch_compat.note_step_for_schedulers(self.unwrapped)
        return loss

    @uninterrupted
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients since the last step. If there are any, every rank must call."""
        self._runtime.hooks.zero_grad(set_to_none)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss` times the loss scale, for `backward`. The step divides it out again."""
        self._runtime.loss_was_scaled = True
        if (scale := self.loss_scale) == 1:
            return loss
        scaled = loss.float() * scale
        if len(param_registry.open_optimizers) > 1:
            scaled_losses.watch(scaled, self._runtime.hooks, scale)
        return scaled

    @property
    def loss_scale(self) -> float:
        return self._engine.loss_scale

    @uninterrupted_context
    def no_sync(self) -> Iterator[None]:
        """At stages 0 and 1, backward calls in here add up locally in fp32 and send nothing."""
        before, self._syncing = self._syncing, False
        self._engine.grads.set_sync(False)
        try:
            yield
        finally:
            self._syncing = before
            self._engine.grads.set_sync(before)

    @uninterrupted
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. Every rank must call; parameters from outside the model become rank 0's."""
        engine, number = self._engine, self._watch.group_count
        members: list[ModelTensor] = []
        settings, parameters = {}, []
        try:
            self.unwrapped.add_param_group(param_group)
            members = self._runtime.tensors.members(self.param_groups[number], number)
            param_registry.require_unregistered(members)
            require_disjoint(members, [*members, *(e for _, e in self._runtime.trained)])
            self._update.admit_new_group()
            settings = self._update.settings(self.param_groups[number:])[0]
            parameters = [entry.describe(number) for entry in members]
        except Exception as error:
            engine.defer_error(describe_error(error))
        try:
            engine.set_groups(self._update.settings(self.param_groups[:number]))
            self._runtime.hooks.collect_assigned_grads()
            with overwritten(members):
                engine.add_group(settings, parameters)
        except InvalidInput:
            del self.param_groups[number:]
            for entry in members:
                entry.forget_memory()
            raise
        self._runtime.tensors.add(members, number)
        self._runtime.watch_new_parameters()
        self._watch.add_group(self.param_groups[number])

    @uninterrupted
    def state_dict(self) -> dict[str, Any]:
        """This rank's part, stamped with its layout. As in torch, tensors are not copied."""
        for before in torch_compat.hooks_of(self, "state_dict_pre").values():
            before(self)
        state = self._watch.state_dict()
        for after in torch_compat.hooks_of(self, "state_dict_post").values():
            state = after(self, state) or state
        return state

    @uninterrupted
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores a `state_dict` that holds all that this rank needs, with no communication."""
        state_dict = dict(state_dict)
        for before in torch_compat.hooks_of(self, "load_state_dict_pre").values():
            state_dict = before(self, state_dict) or state_dict
        with tensor_rates_kept(self.unwrapped):
            self._watch.load_state_dict(state_dict)
        for after in torch_compat.hooks_of(self, "load_state_dict_post").values():
            after(self)

    @uninterrupted
    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Writes model and optimizer to a folder that all ranks share. Every rank must call.

        A checkpoint that is there stays until the new one is on the disk. `extra` is tensors and
        plain Python data, such as a scheduler's `state_dict()`. It and the buffers are rank 0's.
        """
        self._runtime.before_reading()
        self._watch.send_changes()
        save(self._update, self._runtime, path, extra)

    @uninterrupted
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Restores what `save` wrote, on any number of ranks and at any stage, and returns `extra`.

        Every rank must call. Gradients since the last step are dropped. A checkpoint that is
        damaged, or is of another model or optimizer, raises InvalidInput and changes nothing.
        """
        extra = load(self._update, self._runtime, path)
        self._watch.follow_load()
        return extra

    @uninterrupted
    def full_parameters(self) -> dict[str, torch.Tensor]:
        """Whole fp32 copies by name; of 16-bit weights, their masters. Every rank must call."""
        self._runtime.before_reading()
        rebind(self._engine, self._runtime.tensors.parameters())
        return self._by_name(self._engine.full_parameters())

    @uninterrupted
    def full_gradients(self, *, micro_batches: int = 1) -> dict[str, torch.Tensor]:
        """Whole fp32 gradients by name, unscaled and not yet clipped. Every rank must call."""
        with self._runtime.hooks.collecting_assigned_grads():
            full = self._engine.full_gradients(count_of(self._runtime, micro_batches))
        self._runtime.hooks.set_placeholders()
        return self._by_name(full)

    @uninterrupted_context
    def gathered(self, params: Parameters | None = None) -> Iterator[None]:
        """At stage 3, makes these parameters or modules whole; by default, all. Every rank must
        call. Rank 0's edits are kept. At other stages weights are always whole."""
        if unsharding := self._runtime.unsharding:
            self._runtime.hooks.notice_edits()
            with unsharding.opened(unsharding.units_of(params)):
                yield
        else:
            parameters_in(() if params is None else params)
            yield

    @property
    def last_step(self) -> StepReport | None:
        """What the latest step did; None before the first."""
        return (
            copy_report(StepReport, self._engine.last_step) if self._runtime.has_stepped else None
        )

    @property
    def memory(self) -> MemoryUse:
        use = copy_report(MemoryUse, self._engine.memory())
        return replace(use, state=use.state + self._update.frontend_state_bytes())

    def describe(self) -> str:
        """The resolved plan: rule, kernel, stage, dtypes and bytes per rank."""
        idle = [
            entry.name
            for _, entry in self._runtime.tensors.parameters()
            if entry.group == core.NO_GROUP and entry.tensor.requires_grad
        ]
        notes = []
        if idle:
            more = f" and {len(idle) - 1} more are" if len(idle) > 1 else " is"
            notes.append(f"'{idle[0]}'{more} trainable but in no group, so not kept in step here")
        return self._engine.describe(notes)

    @uninterrupted
    def close(self, *, keep_weights: bool = True) -> None:
        """Removes the hooks and frees the state. The model keeps its weights.

        At stage 3 that gathers them, so every rank must call. For a model that does not fit, or is
        not needed any more, pass `keep_weights=False`.
        """
        unsharding = self._runtime.unsharding
        try:
            if unsharding and keep_weights:
                unsharding.restore_weights()
        except InvalidInput:
            raise  # Nothing is lost: all ranks can call again.
        except Error:
            self.close(keep_weights=False)
            raise
        if unsharding:
            unsharding.remove()
        self._abandon.detach()
        self._watch.close()
        self._runtime.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'ShardedOptimizer' object has no attribute {name!r}")
        found = getattr(self.unwrapped, name)
        is_method = callable(found) and not isinstance(found, torch.optim.Optimizer | type)
        if not is_method or not self._update.is_custom:
            return found

        @wraps(found)
        def on_owners(*args: Any, **kwargs: Any) -> Any:
            self._watch.send_changes()
            return self._update.call(self._runtime, lambda: found(*args, **kwargs))

        return on_owners

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or hasattr(type(self), name)
        if is_ours or not hasattr(self.unwrapped, name):
            super().__setattr__(name, value)
        else:
            setattr(self.unwrapped, name, value)

    def __getstate__(self) -> NoReturn:
        raise InvalidInput("a sharded optimizer cannot be copied or pickled; use its state_dict()")

    def __repr__(self) -> str:
        return f"ShardedOptimizer({self.unwrapped!r})"

    @property
    def _engine(self) -> core.Engine:
        return self._runtime.engine

    def _by_name(self, full: Sequence[torch.Tensor | None]) -> dict[str, torch.Tensor]:
        tensors = self._runtime.tensors
        names = {id(tensor): plain_name(name) for name, tensor in tensors.model.named_parameters()}
        return {
            names.get(id(entry.tensor), entry.name): whole.view(entry.tensor.shape)
            for index, entry in tensors.parameters()
            if (whole := full[index]) is not None
        }


def _abandon(runtime: Runtime, watch: OptimizerWatch, optimizer: torch.optim.Optimizer) -> None:
    """Without `close`, the result of `shard` was probably just not assigned. Each rank would then
    train on its own, and nothing would show it. At stage 3 the model keeps the hooks that gather
    its weights: ranks do not collect garbage together, so only the next `shard` can take them."""
    if unsharding := runtime.unsharding:
        unsharding.is_abandoned = True
        if runtime.load_guard.is_up():
            unsharding.remove()  # There are no weights to gather.
    watch.close()
    runtime.close()
    param_registry.retire(optimizer)


def _take_step_hooks(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """They move to the wrapper, where they see whole weights, and fire once on every rank."""
    hooks = {}
    for event in ("step_pre", "step_post"):
        hooks[torch_compat.hook_table(event)] = torch_compat.hooks_of(optimizer, event)
        setattr(optimizer, torch_compat.hook_table(event), OrderedDict())
    return hooks
