"""The optimizer that `shard` returns."""

import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial, wraps
from typing import Any, Literal, NoReturn, overload

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import Error, InvalidInput
from shardwise._base.native import core
from shardwise._base.reports import MemoryUse, StepReport, copy_report
from shardwise._base.signals import interruptible, uninterrupted, uninterrupted_context
from shardwise._checkpoint.background import Background, SaveHandle
from shardwise._checkpoint.load import load
from shardwise._checkpoint.save import save
from shardwise._grads import scaled_losses
from shardwise._model import param_registry
from shardwise._model.stage3.unsharding import Parameters, parameters_in
from shardwise._runtime.profiler import profiler_range
from shardwise._runtime.runtime import Runtime
from shardwise._runtime.step import count_of
from shardwise._updates.optimizer_list import join
from shardwise._updates.optimizer_watch import OptimizerWatch, take_step_hooks
from shardwise._updates.update import Closure, Update
from shardwise.optim._rates import tensor_rates_kept


class ShardedOptimizer(torch.optim.Optimizer):
    """An optimizer whose gradients and state are divided among the ranks. `shard` returns one.

    It is a `torch.optim.Optimizer`. It shares its `param_groups` and `defaults` with the optimizer
    that it was made from, so schedulers work whether they were made before or after `shard`. It
    cannot be copied or pickled.

    It also has that optimizer's own public attributes and methods, such as the `eval()` of a
    schedule-free optimizer. Such a method may rewrite the weights, so every rank must call it.

    Gradients leave for their owners during `backward()`, and `p.grad` then stands for their mean
    over the ranks, as under DDP. Norms, scaling and clamping work on the shards. Any other use
    gathers that tensor. One rank may read alone, but all must make the same edits.

    **Changing the optimizer.** Make these changes on every rank, on this object or on the
    optimizer that it was made from. If the ranks differ, the next step raises and says how.

    | Change | Built-in rule | Custom optimizer |
    |---|---|---|
    | A group's options | Takes effect | Takes effect |
    | `opt.state.clear()`, or removing a parameter's entry | That state starts anew | The same |
    | Editing or replacing a state tensor, or setting `step` | Takes effect | On its owner |
    | Removing from `group["params"]` | Refused: use `requires_grad_(False)` | Takes effect |
    | Appending to `group["params"]` | Refused: use `add_param_group` | The same |

    The built-in rules are those of `shardwise.optim`, and torch's `Adam`, `AdamW` and `SGD`. A
    compressed optimizer's state cannot be changed. Of a custom optimizer, the ranks compare the
    numbers, switches and strings in its groups, and the numbers among its attributes, except those
    with `device`, `rank`, `seed`, `verbose`, `debug` or `log_` in their names.

    Examples:
        The examples of the methods go on from this one.

        >>> import torch
        >>> import shardwise as sw
        >>> model, batch = torch.nn.Linear(4, 2), torch.ones(8, 4)
        >>> opt = sw.shard(model, torch.optim.AdamW(model.parameters(), lr=0.01), verbose=False)
        >>> model(batch).mean().backward()
        >>> opt.step()
        >>> opt.zero_grad()
    """

    def __init__(self, update: Update, runtime: Runtime, timeout: timedelta) -> None:
        self._update = update
        self._runtime = runtime
        self._background = Background(timeout)
        self._syncing = True
        optimizers = [member.optimizer for member in update.members]
        step_hooks = take_step_hooks(optimizers)
        self._watch = OptimizerWatch(update, runtime)
        self._abandon = weakref.finalize(self, _abandon, runtime, self._watch, optimizers)
        # This is how torch sets an optimizer up without making new groups.
        self.__setstate__(step_hooks)

    @property
    def unwrapped(self) -> torch.optim.Optimizer:
        """The optimizer that was sharded. For a list, this has them as its `optimizers`.

        Examples:
            >>> type(opt.unwrapped).__name__
            'AdamW'
        """
        return self._update.optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of the optimizer that was sharded, not copies. Edit them on every rank.

        Examples:
            >>> for group in opt.param_groups:
            ...     group["lr"] = 1e-4
        """
        return self.unwrapped.param_groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The default options of the optimizer that was sharded.

        Examples:
            >>> opt.defaults["lr"]
            0.01
        """
        return getattr(self.unwrapped, "defaults", {})

    @property
    def state(self) -> Any:
        """The optimizer's state, by parameter.

        A custom optimizer has its real state here, for the tensors that this rank owns. A built-in
        rule shows every parameter's, in fp32. Reading one of its tensors gathers that, and one rank
        may do so alone. Zeroing and scaling gather nothing. Every rank must make the same edits.

        Examples:
            >>> for state in opt.state.values():  # As after a restart of ReLoRA.
            ...     _ = state["exp_avg"].zero_()
        """
        return self.unwrapped.state

    @state.setter
    def state(self, state: Any) -> None:
        self.unwrapped.state = state

    @uninterrupted
    def step(self, closure: Closure | None = None, *, micro_batches: int = 1) -> Any:
        """Updates the weights. Every rank must call it.

        The gradient is the sum of all backward passes since the last step, on all ranks, divided
        by the ranks' total of `micro_batches`. So the default is DDP's mean over the ranks. Unlike
        in torch, the step consumes the gradients. If they are not finite, all ranks skip the
        update, and `last_step` says so.

        Args:
            closure: A function that computes the loss, calls `backward()` and returns the loss.
            micro_batches: How many micro-batches this rank ran since the last step. Use it in
                place of dividing the loss. Ranks may differ in it, and it may be 0 on some.

        Returns:
            The closure's loss, or `None` without a closure.

        Raises:
            InvalidInput: A setting or a gradient is bad, or the ranks differ.
            NonFiniteError: Too many steps in a row were skipped.
            CommunicationError: A rank died, or did not arrive in time.
            Error: A custom optimizer's own `step` raised.

        Examples:
            >>> for micro_batch in batch.chunk(4):
            ...     model(micro_batch).mean().backward()
            >>> opt.step(micro_batches=4)
        """

        def watched(evaluate: Closure) -> Any:
            loss = evaluate()
            self._watch.send_changes()
            return loss

        self._watch.send_changes()
        closure = closure and partial(watched, interruptible(closure))
        with profiler_range("step"):
            loss = self._update.step(self._runtime, closure, micro_batches)
        for member in self._update.members:
            torch_compat.note_step_for_schedulers(member.optimizer)
        return loss

    @uninterrupted
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients since the last step. If there are any, every rank must call it.

        Args:
            set_to_none: As in torch: whether gradients become `None` or zero. The next step
                passes over a parameter with none, but still decays one whose gradient is zero.

        Examples:
            >>> model(batch).mean().backward()
            >>> opt.zero_grad()
            >>> model.weight.grad is None
            True
        """
        self._runtime.hooks.zero_grad(set_to_none)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Multiplies a loss by the current loss scale. The step divides the scale out again.

        With a loss scale, which fp16 weights have by default, a step whose loss was never scaled
        is refused. Without one this does nothing, so one loop serves all dtypes.

        Args:
            loss: The loss of one micro-batch.

        Returns:
            The tensor to call `backward()` on.

        Examples:
            >>> opt.scale(model(batch).mean()).backward()
            >>> opt.step()
        """
        self._runtime.loss_was_scaled = True
        if (scale := self.loss_scale) == 1:
            return loss
        scaled = loss.float() * scale
        if len(param_registry.open_optimizers) > 1:
            scaled_losses.watch(scaled, self._runtime.hooks, scale)
        return scaled

    @property
    def loss_scale(self) -> float:
        """The factor that `scale` applies now. It is 1 if there is no loss scale.

        Examples:
            >>> opt.loss_scale
            1.0
        """
        return self._engine.loss_scale

    @uninterrupted_context
    def no_sync(self) -> Iterator[None]:
        """A context in which stages 0 and 1 add gradients up locally, in fp32, and send nothing.

        It costs 4 more bytes per parameter. Stages 2 and 3 send as usual. At every stage, as under
        DDP, a pass outside it waits until all ranks have left it. Gradient accumulation is right
        without it.

        Examples:
            >>> with opt.no_sync():
            ...     model(batch[:4]).mean().backward()
            >>> model(batch[4:]).mean().backward()
            >>> opt.step(micro_batches=2)
        """
        before, self._syncing = self._syncing, False
        self._engine.grads.set_sync(False)
        try:
            yield
        finally:
            self._syncing = before
            self._engine.grads.set_sync(before)

    @uninterrupted
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as in torch. Every rank must call it.

        Parameters from outside the model take rank 0's values. In a list of optimizers, the group
        goes to the last.

        Args:
            param_group: The parameters under `"params"`, and any options of their own.

        Raises:
            InvalidInput: The group is bad, or the ranks differ in it. It is then not added.

        Examples:
            >>> temperature = torch.nn.Parameter(torch.ones(1))
            >>> opt.add_param_group({"params": [temperature], "weight_decay": 0})
            >>> list(opt.full_parameters())
            ['weight', 'bias', 'group1.0']
        """
        self._watch.add_group(param_group)

    @uninterrupted
    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's part of the state, without communication.

        If the state is sharded, each rank must keep its own dict, and resume under the same
        options and rank count. For state that loads anywhere, use `save` or `full_state_dict`.

        Returns:
            A dict for `torch.save`. As in torch, its tensors are not copies.

        Examples:
            >>> torch.save(opt.state_dict(), "optimizer-rank0.pt")
        """
        return self._with_hooks(self._watch.state_dict)

    @uninterrupted
    def full_state_dict(self) -> dict[str, Any]:
        """Gathers the whole state on the CPU, as the plain optimizer's `state_dict()` would be.

        One rank may call it alone, and that saves the others the memory. They serve it from their
        next backward pass or step, so they must not wait in a collective of your own before that.

        Returns:
            A dict for the plain optimizer, or for `load_state_dict` on any number of ranks. With
            16-bit weights it also has their fp32 `"masters"`, which torch passes over.

        Raises:
            InvalidInput: The optimizer is a compressed one.

        Examples:
            >>> plain = torch.optim.AdamW(torch.nn.Linear(4, 2).parameters())
            >>> plain.load_state_dict(opt.full_state_dict())
        """
        return self._with_hooks(self._watch.full_state_dict)

    def _with_hooks(self, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for before in torch_compat.hooks_of(self, "state_dict_pre").values():
            before(self)
        state = state_dict()
        for after in torch_compat.hooks_of(self, "state_dict_post").values():
            state = after(self, state) or state
        return state

    @uninterrupted
    def load_state_dict(self, state_dict: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Restores this rank's part of the state, without communication. Every rank must call it.

        Args:
            state_dict: What `state_dict` returned on this rank, what `full_state_dict` returned,
                or the plain optimizer's own. For a list of optimizers it may be a list of theirs.

        Raises:
            InvalidInput: The dict is of another optimizer, or lacks something that this rank needs.

        Examples:
            >>> torch.save(opt.state_dict(), "optimizer-rank0.pt")
            >>> opt.load_state_dict(torch.load("optimizer-rank0.pt"))
        """
        state_dict = join(state_dict) if isinstance(state_dict, list) else dict(state_dict)
        for before in torch_compat.hooks_of(self, "load_state_dict_pre").values():
            state_dict = before(self, state_dict) or state_dict
        with tensor_rates_kept(self.unwrapped):
            self._watch.load_state_dict(state_dict)
        for after in torch_compat.hooks_of(self, "load_state_dict_post").values():
            after(self)

    @overload
    def save(
        self,
        path: str | os.PathLike[str],
        extra: Any = None,
        *,
        wait: Literal[False],
        frozen: bool = True,
    ) -> SaveHandle: ...

    @overload
    def save(
        self,
        path: str | os.PathLike[str],
        extra: Any = None,
        *,
        wait: bool = True,
        frozen: bool = True,
    ) -> SaveHandle | None: ...

    @uninterrupted
    def save(
        self,
        path: str | os.PathLike[str],
        extra: Any = None,
        *,
        wait: bool = True,
        frozen: bool = True,
    ) -> SaveHandle | None:
        """Writes a checkpoint of the model and the optimizer. Every rank must call it.

        It loads on any number of ranks and at any stage. A checkpoint that is already in the
        folder stays until the new one is whole. The model's buffers are rank 0's.

        Args:
            path: A folder that all ranks can see. On several nodes that takes a shared file
                system.
            extra: Anything picklable to store too, such as the step number and a scheduler's
                `state_dict()`. Rank 0's is stored. Only data loads without your permission.
            wait: With `False`, the call returns once each rank has copied its share of the
                checkpoint to host memory, and the files are written while training goes on. The
                next `save`, `load` or `close` waits for that, as does the end of the program.
            frozen: With `False`, weights that have been frozen since `shard` are left out, as the
                base under LoRA is. `load` then leaves those as they are.

        Returns:
            With `wait=False` a `SaveHandle`, and otherwise `None`.

        Raises:
            InvalidInput: `extra` holds a type that cannot be stored, a rank could not write, or
                an earlier save with `wait=False` failed. The old checkpoint stays, and training
                can go on.

        Examples:
            >>> opt.save("runs/latest", extra={"step": 1})
            >>> handle = opt.save("runs/latest", extra={"step": 2}, wait=False)
            >>> handle.wait()
        """
        self._runtime.before_reading()
        self._watch.send_changes()
        background = None if wait else self._background
        return save(self._update, self._runtime, path, extra, frozen, background)

    @uninterrupted
    def load(self, path: str | os.PathLike[str], *, strict: bool = True) -> Any:
        """Restores the model and the optimizer from a checkpoint. Every rank must call it.

        The rank count and the stage may differ from those of the run that saved it. The saved
        options of the groups replace the running ones, so make a scheduler before this call.
        Gradients since the last step are dropped.

        Args:
            path: A folder that `save` wrote.
            strict: With `False`, buffers and frozen weights that only the model or only the
                checkpoint has are passed over. Trained ones must always match.

        Returns:
            The `extra` that was given to `save`, on every rank.

        Raises:
            InvalidInput: The checkpoint is damaged, or is of another model or optimizer, its
                `extra` needs a class that you have not allowed, or an earlier save with
                `wait=False` failed. Nothing has changed.

        Examples:
            >>> opt.save("runs/latest", extra={"step": 1})
            >>> opt.load("runs/latest")
            {'step': 1}
        """
        extra = load(self._update, self._runtime, path, strict)
        self._watch.follow_load()
        return extra

    @uninterrupted
    def full_parameters(self) -> dict[str, torch.Tensor]:
        """Gathers copies of the weights in fp32. Every rank must call it.

        Returns:
            The whole tensors by parameter name. For a 16-bit weight that is its fp32 master.

        Examples:
            >>> opt.full_parameters()["weight"].shape
            torch.Size([2, 4])
        """
        return self._runtime.by_name(self._runtime.full_weights())

    @uninterrupted
    def full_gradients(self, *, micro_batches: int = 1) -> dict[str, torch.Tensor]:
        """Gathers copies of all gradients in fp32. Every rank must call it.

        Args:
            micro_batches: What this rank will pass to `step`.

        Returns:
            The whole mean gradients by parameter name, unscaled and not yet clipped.

        Examples:
            >>> model(batch).sum().backward()
            >>> opt.full_gradients()["bias"]
            tensor([8., 8.])
        """
        with self._runtime.hooks.collecting_assigned_grads():
            full = self._engine.full_gradients(count_of(self._runtime, micro_batches))
        self._runtime.hooks.set_placeholders()
        return self._runtime.by_name(full)

    @uninterrupted_context
    def gathered(self, params: Parameters | None = None) -> Iterator[None]:
        """A context in which weights are whole, and are plain tensors.

        At stage 3 any use gathers a weight, and this is the fast way to make many. Every rank must
        enter it, and rank 0's edits are kept on leaving. At the other stages it does nothing. A
        DTensor stays one, and each slice keeps the edits of the first rank that holds it.

        Args:
            params: A parameter or a module, or several of them. By default all are gathered.

        Examples:
            >>> with opt.gathered(model.bias), torch.no_grad():
            ...     model.bias.zero_().tolist()
            [0.0, 0.0]
        """
        if unsharding := self._runtime.unsharding:
            self._runtime.hooks.notice_edits()
            with unsharding.opened(unsharding.units_of(params)):
                yield
        else:
            parameters_in(() if params is None else params)
            yield

    @property
    def last_step(self) -> StepReport | None:
        """A `StepReport` of the latest step, or `None` before the first.

        Examples:
            >>> round(opt.last_step.grad_norm, 2)
            1.58
        """
        if not self._runtime.has_stepped:
            return None
        return copy_report(StepReport, self._engine.last_step_with_trust_ratios())

    @property
    def _last_step(self) -> core.StepReport | None:
        """This lacks the trust ratios, and so does not wait for a GPU."""
        return self._engine.last_step if self._runtime.has_stepped else None

    @property
    def memory(self) -> MemoryUse:
        """A `MemoryUse`: this rank's bytes of weights, state, gradients and message buffers.

        Examples:
            >>> opt.memory.weights  # Ten fp32 numbers.
            40
        """
        use = copy_report(MemoryUse, self._engine.memory())
        return replace(use, state=use.state + self._update.frontend_state_bytes())

    def describe(self) -> str:
        """Returns the plan as text: the rule, kernel, stage, dtypes and bytes per rank.

        Examples:
            >>> print(opt.describe())
            shardwise ...
              rule        Adam...
        """
        runtime = self._runtime
        notes = runtime.tensors.notes_on_idle() if self.param_groups else []
        notes += [note for member in self._update.members for note in member.notes(runtime)]
        return self._engine.describe(notes + runtime.notes())

    @uninterrupted
    def close(self, *, keep_weights: bool = True) -> None:
        """Removes the hooks from the model and frees the state.

        Call it before sharding the same parameters again. At stage 3, or with `param_dtype`, every
        rank must call it. It waits for a save with `wait=False`.

        Args:
            keep_weights: Whether to gather the weights back into the model: at stage 3, and with
                `param_dtype` in the dtype that they came in. Pass `False` if the model does not
                fit on one rank, or is not needed any more.

        Raises:
            InvalidInput: That save failed. The optimizer is closed all the same.

        Examples:
            >>> opt.close()
            >>> opt = sw.shard(model, torch.optim.SGD(model.parameters(), lr=0.1), verbose=False)
        """
        runtime, unsharding, full = self._runtime, self._runtime.unsharding, None
        has_values = self._abandon.alive and not runtime.load_guard.is_active()
        try:
            if keep_weights:
                runtime.wait_for_step()
            if keep_weights and has_values and runtime.masters.has_cast_weights:
                full = runtime.full_weights()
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
        runtime.close()
        if full is not None:
            runtime.masters.restore_model(full)
        self._background.close()

    def _close_in_place(self) -> None:
        """As `close`, but a stage-3 model keeps its shards, so no other rank is needed."""
        if self._runtime.unsharding is None:
            return self.close(keep_weights=False)
        self._abandon.detach()
        _abandon(self._runtime, self._watch, [])
        return self._background.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'ShardedOptimizer' object has no attribute {name!r}")
        holders = self._holders_of(name)
        found = getattr(holders[0].optimizer if holders else self.unwrapped, name)
        is_method = callable(found) and not isinstance(found, torch.optim.Optimizer | type)
        if not is_method or not any(holder.is_custom for holder in holders):
            return found

        @wraps(found)
        def on_owners(*args: Any, **kwargs: Any) -> Any:
            self._watch.send_changes()
            methods = [partial(getattr(h.optimizer, name), *args, **kwargs) for h in holders]
            results = [h.call(self._runtime, m) for h, m in zip(holders, methods, strict=True)]
            return results[0] if len(results) == 1 else results

        return on_owners

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or hasattr(type(self), name)
        if is_ours or not (holders := self._holders_of(name)):
            super().__setattr__(name, value)
            return
        for holder in holders:
            setattr(holder.optimizer, name, value)

    def _holders_of(self, attribute: str) -> list[Update]:
        return [member for member in self._update.members if hasattr(member.optimizer, attribute)]

    def __getstate__(self) -> NoReturn:
        raise InvalidInput("a sharded optimizer cannot be copied or pickled; use its state_dict()")

    def __repr__(self) -> str:
        return f"ShardedOptimizer({self.unwrapped!r})"

    @property
    def _engine(self) -> core.Engine:
        return self._runtime.engine


def _abandon(
    runtime: Runtime, watch: OptimizerWatch, optimizers: list[torch.optim.Optimizer]
) -> None:
    """Without `close`, the result of `shard` was probably just not assigned. Each rank would then
    train on its own, and nothing would show it."""
    runtime.abandon()
    watch.close()
    runtime.close()
    for optimizer in optimizers:
        param_registry.mark_dropped(optimizer)
