"""`overlap_step`: a weight that is still on its way makes its first use wait."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise._base import autograd, torch_compat
from shardwise._base.errors import Error
from shardwise._base.native import core
from shardwise._model.in_flight import Arrivals, lock, wait_for
from shardwise._model.parallel.splits import has_split
from shardwise._model.tensors import ModelTensor, ModelTensors

_UNSEEN = (
    "with overlap_step, a weight that was still on its way was read by what is no operator, such "
    "as torch.tensor(p), torch.func or an extension. Pass p.detach(), or shard with "
    "overlap_step=False"
)


class StepOverlap(Arrivals):
    def __init__(self, engine: core.Engine, tensors: ModelTensors) -> None:
        super().__init__(_UNSEEN)
        self._engine = engine
        self._offloads = core.offloads(engine)
        self._modules = [m for m in tensors.model.modules() if torch_compat.own_parameters(m)]
        self._hooks: list[RemovableHandle] = []
        device = tensors.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def updating(self, trained: list[tuple[int, ModelTensor]]) -> Iterator[None]:
        """Surrounds the engine's update, which on a GPU goes to a stream of its own."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with self._on_own_stream():
            yield
        with lock:
            if torch_compat.has_compiled():  # A wait would break a compiled graph.
                self._engine.wait_for_weights()
                return
            for index, entry in trained:
                self._guard_or_wait(index, entry.tensor)
            # An extension's kernel reads its module's weights without any operator.
            self._hooks = [
                module.register_forward_pre_hook(_before_forward, prepend=True)
                for module in self._modules
            ]

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _guard_or_wait(self, index: int, parameter: torch.Tensor) -> None:
        owners = torch_compat.count_owners(parameter.untyped_storage())
        # Of a weight that is not contiguous, the engine has updated a copy.
        if owners > autograd.OWNERS_OF_A_NEW_TENSOR or not parameter.is_contiguous():
            self._engine.wait_for_weight(index)
        else:
            self.guard(parameter, partial(self._wait_for_weight, index))

    def _wait_for_weight(self, index: int) -> None:
        if self._offloads:
            with self._on_own_stream():
                self._engine.update_weight(index)
        self._engine.wait_for_weight(index)

    def wait_for_all(self) -> None:
        with lock:
            if self._guarded:  # After a failed step this would raise, and so keep a load out.
                self._engine.wait_for_weights()
            self.let_all_go()

    def close(self) -> None:
        with lock:
            with suppress(Error):  # The optimizer's own `close` has raised this already.
                self._engine.wait_for_weights()
            self.let_all_go()

    def _let_go(self, keys: list[int]) -> None:
        super()._let_go(keys)
        while self._hooks and not self._guarded:
            self._hooks.pop().remove()


def obstacle_in(model: nn.Module) -> str | None:
    """Returns why this model's uses of its weights cannot be guarded, if they cannot."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return "TorchScript reads weights without running any hook"
    for name, parameter in model.named_parameters():
        if has_split(parameter):
            return f"'{name}' is split over ranks, and a use of its local tensor cannot be seen"
    return (
        None if torch_compat.can_forbid_access() else "this build of PyTorch cannot guard weights"
    )


def _before_forward(module: nn.Module, _inputs: Any) -> None:
    wait_for(torch_compat.own_parameters(module).values())
