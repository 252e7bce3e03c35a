"""An engine that is hooked into a model."""

from collections.abc import Sequence

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import Error
from shardwise._base.native import core, to_core
from shardwise._grads.hooks import GradientHooks
from shardwise._grads.shares import Share
from shardwise._grads.tied import lower_tied_peaks
from shardwise._model import param_registry
from shardwise._model.meta import LoadGuard
from shardwise._model.parallel.splits import layer_parameters
from shardwise._model.stage3.unsharding import Unsharding
from shardwise._model.tensors import ModelTensor, ModelTensors, plain_name, rebind
from shardwise._runtime.buffers import Buffers
from shardwise._runtime.masters import Masters
from shardwise._runtime.step_overlap import StepOverlap


class Runtime:
    """Keeps the engine's view of gradients and weights in line with PyTorch's."""

    def __init__(
        self,
        engine: core.Engine,
        tensors: ModelTensors,
        unsharding: Unsharding | None,
        empty: list[torch.Tensor],
        channel: core.ControlChannel | None,
        *,
        stage_members: list[int],
        masters: Masters,
        buffers: Buffers,
        overlap: StepOverlap | None,
    ) -> None:
        self.masters, self.buffers, self.overlap = masters, buffers, overlap
        hooks = GradientHooks(engine, unsharding.tensors_not_run if unsharding else set)
        self._open: tuple[core.Engine, GradientHooks] | None = (engine, hooks)
        self.module_hooks = lower_tied_peaks(tensors.model)
        self.tensors, self._stage_members = tensors, stage_members
        self.trained: list[tuple[int, ModelTensor]] = []
        self.loss_was_scaled = False
        self.has_stepped = False
        param_registry.open_optimizers[self] = channel
        self.watch_new_parameters()
        self.unsharding = unsharding
        self.load_guard = LoadGuard(tensors.model, empty)

    @property
    def engine(self) -> core.Engine:
        return self._parts()[0]

    @property
    def hooks(self) -> GradientHooks:
        return self._parts()[1]

    def _parts(self) -> tuple[core.Engine, GradientHooks]:
        if self._open is None:
            raise Error("this optimizer was closed")
        return self._open

    def watch_new_parameters(self) -> None:
        watched = {index for index, _ in self.trained}
        is_tensor_parallel = core.place_of(self.engine).tp_size > 1
        has_splits = any(entry.split for _, entry in self.tensors.trained())
        dense = layer_parameters(
            [self.tensors.model] if has_splits else [], nn.Linear | nn.Embedding
        )
        for index, entry in self.tensors.trained():
            if index not in watched:
                param_registry.register(entry, scaled=self.engine.loss_scale != 1)
                share = None
                if is_tensor_parallel or entry.is_dtensor:
                    share = Share(self.engine, index, entry, self._stage_members)
                # Any other split tensor is taken for experts, which costs only a few exchanges.
                is_expert = entry.split is not None and entry.tensor not in dense
                self.hooks.watch(index, entry, share, is_expert)
                self.trained.append((index, entry))

    def follow_weights(self) -> None:
        rebind(self.engine, self.trained)

    def wait_for_step(self) -> None:
        """With `overlap_step`, the last step may still be writing weights and state."""
        if self.overlap:
            self.overlap.wait_for_all()

    def before_reading(self) -> None:
        """Collective. Brings the engine up to date with edits that are under way."""
        self.wait_for_step()
        self.hooks.notice_edits()
        self.masters.send_loaded()
        if self.unsharding:
            self.unsharding.keep_edits()
        self.require_values()

    def full_weights(self) -> list[torch.Tensor | None]:
        """Collective. Returns flat fp32 copies, or this rank's slices of them, by index."""
        self.before_reading()
        rebind(self.engine, self.tensors.parameters())
        full: list[torch.Tensor | None] = self.engine.full_parameters()
        self.masters.refine(full)
        return full

    def by_name(self, full: Sequence[torch.Tensor | None]) -> dict[str, torch.Tensor]:
        """Collective. Returns the whole tensors, from flat ones or slices by index."""
        names = {id(p): plain_name(name) for name, p in self.tensors.model.named_parameters()}
        wholes = {}
        for index, entry in self.tensors.parameters():
            if (values := full[index]) is not None:
                whole = self.engine.join_slices(index, to_core(values)) if entry.split else values
                wholes[names.get(id(entry.tensor), entry.name)] = whole.view(entry.whole_shape)
        return wholes

    def before_writing(self) -> None:
        self.wait_for_step()
        self.masters.send_loaded()
        self.follow_weights()
        if self.unsharding:
            self.unsharding.before_writing()

    def after_writing(self) -> None:
        """Collective."""
        if self.unsharding:
            self.unsharding.after_writing()

    def require_values(self) -> None:
        if self.load_guard.is_active():
            self.engine.defer_error(LoadGuard.MESSAGE)

    def notes(self) -> list[str]:
        """For the plan."""
        notes = []
        if self.buffers.broadcasts:
            notes.append("rank 0's buffers go to all ranks after each step")
        if self.overlap and torch_compat.has_compiled():
            notes.append("torch.compile is in use, so step() waits for the weights after all")
        return notes

    def abandon(self) -> None:
        """Call before `close`, if a stage-3 model is to keep the hooks that gather its weights.
        Ranks do not collect garbage together, so only the next `shard` can take them."""
        if self.unsharding:
            self.unsharding.is_abandoned = True
            core.discard_state(self.engine)
            if self.load_guard.is_active():
                self.unsharding.remove()  # There are no weights to gather.

    def close(self) -> None:
        if self._open is not None:
            if self.overlap:
                self.overlap.close()
            self.hooks.remove()
            self.masters.close()
            self.load_guard.close()
            for handle in self.module_hooks:
                handle.remove()
            for _, entry in self.trained:
                param_registry.unregister(entry)
            del param_registry.open_optimizers[self]
            self._open = self.unsharding = self.overlap = None
