"""Autograd hooks that hand finished gradients to the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from shardwise._base import autograd, torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.signals import uninterrupted
from shardwise._grads import scaled_losses
from shardwise._grads.gradient import GradientPlaceholder
from shardwise._grads.placeholder import Placeholder
from shardwise._grads.shares import Share
from shardwise._grads.values import GradientValues, Status
from shardwise._model.tensors import ModelTensor


class GradientHooks:
    """Moves gradients from `p.grad` to the engine, and notices what the user does to `p.grad`.

    From the first gradient to the step, every parameter that any rank may have used has a
    placeholder: this rank holds part of its sum, and must see it being discarded. After the step,
    those that had a gradient keep one, because in torch it is still there to be read or zeroed.
    """

    def __init__(self, engine: core.Engine, not_run: Callable[[], set[int]]) -> None:
        """`not_run` returns tensors that the coming backward pass is unlikely to reach."""
        self._engine, self._grads, self._not_run = engine, engine.grads, not_run
        self._values = GradientValues(engine, self)
        self._watched: dict[int, ModelTensor] = {}
        self._shares: dict[int, Share] = {}
        self._experts: set[int] = set()
        self._frozen: set[int] = set()
        self._forms: dict[int, tuple[torch.Size, torch.dtype]] = {}
        # Each stands for one sum, so that one put back after a discard is seen for what it is.
        self._placeholders: dict[int, GradientPlaceholder] = {}
        # The tensors that the last backward pass did not reach, and those that this one has.
        self._idle: set[int] = set()
        self._reached: set[int] = set()
        self._with_placeholder: set[int] = set()
        # The tensors that still show the gradient which the last step consumed, and with what.
        self._consumed: set[int] = set()
        self._after_step: dict[int, GradientPlaceholder] = {}
        self._was_converted = False
        # The tensors whose gradient is known to be zero, and those that carry another's loss scale.
        self._zeroed: set[int] = set()
        self._foreign_scales: dict[int, float] = {}
        self._handles: dict[int, tuple[RemovableHandle, RemovableHandle]] = {}
        self._has_gradients = self._is_accumulating = False
        self._graph_task: int | None = None
        self.saw_backward = False
        # While a custom optimizer runs, p.grad is its input and the weights may be its masters.
        self.suspended = False

    def watch(self, index: int, entry: ModelTensor, share: Share | None, is_expert: bool) -> None:
        parameter = entry.tensor
        if share:
            self._shares[index] = share
        if is_expert:
            self._experts.add(index)
            self._grads.mark_as_expert(index)
        self._watched[index] = entry
        self._forms[index] = (parameter.shape, parameter.dtype)
        trainable = parameter.requires_grad
        if not trainable:
            self._frozen.add(index)
        # Hooks can be put on trainable tensors only, but outlast a freeze.
        parameter.requires_grad_(True)
        self._handles[index] = (
            parameter.register_hook(partial(self._before_accumulation, index)),
            parameter.register_post_accumulate_grad_hook(partial(self._after_accumulation, index)),
        )
        parameter.requires_grad_(trainable)

    def collect_assigned_grads(self) -> None:
        """Takes the gradients that were written to `p.grad` without a hook."""
        with self.collecting_assigned_grads():
            pass
        self._set_placeholders_if_any()

    @contextmanager
    def collecting_assigned_grads(self) -> Iterator[None]:
        """For a step, which would only clear new placeholders, and so gets none unless it fails."""
        self._before_new_values()
        for index, gradient in self._assigned():
            self._take(index, gradient)
            self._watched[index].tensor.grad = None
        self._refuse_foreign_scales()
        try:
            yield
        except BaseException:
            self._set_placeholders_if_any()
            raise
        # As in torch, a p.grad that was taken before the step can be read after it.
        self._after_step |= {i: self._placeholders[i] for i in self._with_placeholder}

    def set_placeholders(self) -> None:
        """Marks that there are gradients, if perhaps only from other ranks."""
        self._has_gradients = True
        maybe_present = self._grads.maybe_present()
        for index, entry in self._watched.items():
            if index in self._frozen or index in self._with_placeholder:
                continue
            if index in self._consumed or (maybe_present[index] and entry.tensor.grad is None):
                self._set_placeholder(index)

    def zero_grad(self, set_to_none: bool) -> None:
        assigned = []
        if not set_to_none:
            self.notice_edits()
            assigned = [index for index, _ in self._assigned()]
        self._grads.discard_all(keep_zeros=not set_to_none)
        had_any = bool(assigned or self._with_placeholder or self._consumed)
        shown = {i: self._after_step[i] for i in self._consumed} | self._placeholders
        self.clear()
        if had_any and not set_to_none:
            # As in torch, a p.grad that the script has kept stays the parameter's.
            self._placeholders = {i: kept for i, kept in shown.items() if kept.memory is None}
            for index in assigned:
                self._grads.add_zero(index)
                self._frozen.discard(index)
            self.set_placeholders()
            self._zeroed = set(self._with_placeholder)

    def clear(self) -> None:
        """Leaves every `p.grad` None, without telling the engine."""
        for entry in self._watched.values():
            entry.tensor.grad = None
        self._forget()

    def finish_step(self) -> None:
        self._show_only(self._engine.present())
        self.saw_backward = False

    def follow_engine(self) -> None:
        """After a step has begun, and whatever a custom optimizer then did to the gradients."""
        self._show_only(self._grads.consumed())
        if any(self._engine.present()):
            self.set_placeholders()

    def _show_only(self, consumed: list[bool]) -> None:
        self._forget()
        for index, entry in self._watched.items():
            if consumed[index]:
                self._show_consumed(index)
            else:
                entry.tensor.grad = None

    def remove(self) -> None:
        for before, after in self._handles.values():
            before.remove()
            after.remove()
        for entry in self._watched.values():
            if isinstance(entry.tensor.grad, GradientPlaceholder):
                entry.tensor.grad = None
        self._forget()
        self._after_step.clear()
        self._values.close()
        del self._engine, self._grads, self._not_run

    def status_of(self, placeholder: GradientPlaceholder) -> Status:
        index = placeholder.position
        if _source_of(self._watched[index].tensor.grad) is not placeholder:
            return Status.GONE
        if index in self._consumed and placeholder is self._after_step[index]:
            return Status.CONSUMED
        if index in self._with_placeholder and placeholder is self._placeholders[index]:
            return Status.ZERO if index in self._zeroed else Status.SUM
        return Status.GONE

    def entry_of(self, placeholder: GradientPlaceholder) -> ModelTensor:
        return self._watched[placeholder.position]

    def is_in_backward(self) -> bool:
        return autograd.current_backward() is not None and autograd.is_queued(self._after_backward)

    def set_to_zero(self, placeholder: GradientPlaceholder) -> None:
        index = placeholder.position
        self._grads.zero(index)
        self._foreign_scales.pop(index, None)
        self._zeroed.add(index)
        self._placeholders[index] = placeholder
        self._set_placeholder(index)

    def assign(self, placeholder: GradientPlaceholder, values: torch.Tensor) -> None:
        # Whoever has kept the placeholder goes on to edit these values.
        self._watched[placeholder.position].tensor.grad = placeholder.memory = values

    def follow_parameter(self, placeholder: GradientPlaceholder) -> None:
        index = placeholder.position
        parameter = self._watched[index].tensor
        if (parameter.dtype, parameter.device) == (placeholder.dtype, placeholder.device):
            return
        self._after_step.pop(index, None)
        self._was_converted = True
        if placeholder.memory is not None:
            parameter.grad = placeholder.memory.to(parameter.device, parameter.dtype)
        elif index in self._consumed:
            self._show_consumed(index)
        elif self._placeholders.pop(index, None) is not None:
            self._set_placeholder(index)

    def _assigned(self) -> list[tuple[int, torch.Tensor]]:
        """The gradients that were written to `p.grad` without a hook."""
        with_placeholder, consumed = self._with_placeholder, self._consumed
        return [
            (index, gradient)
            for index, entry in self._watched.items()
            if index not in with_placeholder
            and index not in consumed
            and (gradient := entry.tensor.grad) is not None
        ]

    def _refuse_foreign_scales(self) -> None:
        if self._foreign_scales:
            index, scale = next(iter(self._foreign_scales.items()))
            self._engine.defer_error(
                f"the gradient of '{self._watched[index].name}' comes from a loss that another "
                f"sharded optimizer multiplied by its loss scale of {scale:g}, and two cannot "
                "share a scale; use bfloat16, or pass both optimizers to one shard(), in a list"
            )

    def _set_placeholders_if_any(self) -> None:
        if self._has_gradients:
            self.set_placeholders()

    def _forget(self) -> None:
        self._with_placeholder.clear()
        self._placeholders.clear()
        self._consumed.clear()
        self._zeroed.clear()
        self._foreign_scales.clear()
        self._values.gathered.clear()
        if self._was_converted:  # The model may be converted back while it has no gradients.
            self._after_step.clear()
            self._was_converted = False
        self._has_gradients = False
        self._graph_task = None

    def _set_placeholder(self, index: int) -> None:
        parameter = self._watched[index].tensor
        if index not in self._placeholders:
            self._placeholders[index] = GradientPlaceholder(parameter, self._values, index)
        parameter.grad = self._placeholders[index]
        self._with_placeholder.add(index)
        self._consumed.discard(index)

    def _show_consumed(self, index: int) -> None:
        parameter = self._watched[index].tensor
        if index not in self._after_step or self._after_step[index].memory is not None:
            self._after_step[index] = GradientPlaceholder(parameter, self._values, index)
        parameter.grad = self._after_step[index]
        self._consumed.add(index)

    def notice_edits(self) -> None:
        """Tells the engine of gradients that were edited or cleared, and of unfrozen weights."""
        self._values.send_edits()
        watched = self._watched
        if gone := self._without(self._consumed, self._after_step):
            self._grads.forget_consumed(gone)
            self._consumed.difference_update(gone)
        for index in self._with_placeholder:
            placeholder = self._placeholders[index]
            if placeholder.memory is not None and self.status_of(placeholder) is not Status.GONE:
                watched[index].tensor.grad = placeholder.memory
        cleared = self._without(self._with_placeholder, self._placeholders)
        if cleared and len(cleared) == len(self._with_placeholder) and not self._consumed:
            self._grads.discard_all(keep_zeros=False)
            self._forget()
        else:
            for index in cleared:
                self._grads.discard(index)
                del self._placeholders[index]
                self._foreign_scales.pop(index, None)
            self._with_placeholder.difference_update(cleared)
            self._zeroed.difference_update(cleared)
        for index in [i for i in self._frozen if self._watched[i].tensor.requires_grad]:
            self._grads.unfreeze(index)
            self._frozen.remove(index)

    def _without(self, indices: set[int], expected: dict[int, GradientPlaceholder]) -> list[int]:
        """Returns those whose `p.grad` is not the placeholder that it was."""
        return [
            index
            for index in indices
            if (found := self._watched[index].tensor.grad) is not expected[index]
            and _source_of(found) is not expected[index]
        ]

    def _before_new_values(self) -> None:
        self.notice_edits()
        self._values.gathered.clear()
        was_gathered, self._values.was_gathered = self._values.was_gathered, False
        if was_gathered and self._engine.loss_scale != 1 and (assigned := self._assigned()):
            self._engine.report_gradient_error(
                f"the gradient of '{self._watched[assigned[0][0]].name}' was assigned after a "
                "p.grad was read. What is assigned must carry the loss scale, and what is read "
                "does not; edit p.grad in place instead"
            )

    @uninterrupted
    def _before_accumulation(self, index: int, _gradient: torch.Tensor) -> None:
        if self.suspended:
            raise InvalidInput("an optimizer that runs a backward pass itself cannot be sharded")
        task = autograd.current_backward()
        if task != self._graph_task:
            # Each segment of reentrant checkpointing is a task of its own, within the same pass.
            if not autograd.is_queued(self._after_backward):
                self._before_new_values()
                self._is_accumulating = self._grads.has_gradients()
                self._zeroed.clear()
                self._mark_unused_tensors()
                autograd.after_backward(self._after_backward)
            self._graph_task = task
        self._let_other_hooks_go_first(index)
        if index in self._with_placeholder or index in self._consumed:
            self._with_placeholder.discard(index)
            self._consumed.discard(index)
            self._watched[index].tensor.grad = None
            self._has_gradients = True

    def _let_other_hooks_go_first(self, index: int) -> None:
        """A post-accumulate hook of the user's must find this rank's gradient, as under DDP."""
        hooks = torch_compat.post_accumulate_hooks(self._watched[index].tensor)
        if len(hooks) == 1:
            return
        ours = self._handles[index][1].id
        hooks[ours] = hooks.pop(ours)
        if self._is_accumulating:
            self._values.warn_once(
                "a post-accumulate hook finds in p.grad the gradient of this backward pass alone, "
                "without those of earlier passes. To work on their sum, use p.grad after backward()"
            )

    def _mark_unused_tensors(self) -> None:
        """Waiting for one would keep all later gradients here until the backward pass ends.

        Reentrant checkpointing hides tensors from the graph, so this asks only of idle ones.
        Nor does it ask of experts, for which a wrong answer would start a round on some ranks only.
        """
        idle = (self._idle | self._not_run()) - self._experts
        for index, entry in self._watched.items():
            weight = entry.tensor
            if not weight.requires_grad or (index in idle and not autograd.will_reach(weight)):
                self._grads.mark_unused(index)

    @uninterrupted
    def _after_accumulation(self, index: int, parameter: torch.Tensor) -> None:
        self._reached.add(index)
        self.saw_backward = True
        if scaled_losses.under_way and (scale := scaled_losses.foreign_scale(parameter, self)):
            self._foreign_scales[index] = scale
        if (gradient := parameter.grad) is not None:
            if type(gradient) is torch.Tensor:
                gradient = gradient.detach()  # Whoever still has p.grad now counts as an owner.
            self._set_placeholder(index)
            self._take(index, gradient, from_autograd=True)

    @uninterrupted
    def _after_backward(self) -> None:
        self._graph_task = None
        if self._reached:
            self._idle, self._reached = self._watched.keys() - self._reached, set()
            self._take_assigned_zeros()
        self._grads.finish_backward()
        self._drop_placeholders_of_unused()
        self._set_placeholders_if_any()

    def _drop_placeholders_of_unused(self) -> None:
        """After a pass under `no_sync`, it was not yet known which tensors other ranks had used."""
        maybe_present = self._grads.maybe_present()
        for index in [i for i in self._with_placeholder if not maybe_present[i]]:
            if self.status_of(self._placeholders[index]) is Status.SUM:
                self._watched[index].tensor.grad = None
                self._with_placeholder.remove(index)
                del self._placeholders[index]

    def _take_assigned_zeros(self) -> None:
        """A tensor that `zero_grad` left in `p.grad` would hide what other ranks have added."""
        for index in self._idle - self._frozen:
            gradient = self._watched[index].tensor.grad
            if type(gradient) is torch.Tensor and not gradient.is_sparse and not gradient.any():
                self._grads.add_zero(index)
                self._set_placeholder(index)

    def _take(self, index: int, gradient: torch.Tensor, from_autograd: bool = False) -> None:
        entry = self._watched[index]
        self._zeroed.discard(index)
        self._frozen.discard(index)
        if isinstance(gradient, Placeholder):
            self._engine.report_gradient_error(
                f"the gradient of '{entry.name}' was set to an earlier p.grad, which is only a "
                "placeholder; to keep a gradient for later, clone() it or use full_gradients()"
            )
        elif gradient.layout != torch.strided:
            self._engine.report_gradient_error(
                f"'{entry.name}' has a sparse gradient, which cannot be sharded; use sparse=False"
            )
        elif (gradient.shape, gradient.dtype) != self._forms[index]:
            self._engine.report_gradient_error(
                f"the gradient of '{entry.name}' is {gradient.dtype} {list(gradient.shape)}, "
                "unlike the weight that was sharded"
            )
        else:
            self._send(index, gradient, from_autograd)
        self._has_gradients = True

    def _send(self, index: int, gradient: torch.Tensor, from_autograd: bool) -> None:
        if share := self._shares.get(index):
            try:
                own = share.of(gradient)
            except InvalidInput as error:
                return self._engine.report_gradient_error(str(error))
            if own is None:
                return self._grads.add_duplicate(index)
            gradient = own
        gradient = gradient.contiguous()
        exclusive = from_autograd and autograd.is_sole_owner(gradient)
        if from_autograd and not exclusive and self._watched[index].is_sharded:
            # It may be a view of a weight, whose memory goes when the unit is released.
            gradient, exclusive = gradient.clone(), True
        return self._grads.add(index, to_core(gradient), exclusive)


def _source_of(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return gradient.source if isinstance(gradient, Placeholder) else gradient
