"""The order of a step, whichever optimizer takes it. Everything here is collective."""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import SupportsIndex

from shardwise._base.native import core
from shardwise._model.tensors import note_overwritten
from shardwise._runtime.runtime import Runtime


def take_step(
    runtime: Runtime, micro_batches: int, apply: Callable[[core.GradStatus], None], loss: float = 0
) -> None:
    """Reduces the gradient, lets `apply` update the weights if it is finite, and consumes it."""
    status = begin_step(runtime, core.Call.step, micro_batches, loss)
    if runtime.overlap:  # Behind the weights, the buffers would wait for all of them.
        runtime.buffers.broadcast(runtime.engine)
    if status.finite:
        apply(status)
    if not runtime.overlap:
        runtime.buffers.broadcast(runtime.engine)
    runtime.hooks.finish_step()
    runtime.has_stepped, runtime.loss_was_scaled = True, False
    runtime.engine.finish_step()
    if warning := runtime.engine.last_step.warning:
        warnings.warn(warning, RuntimeWarning, stacklevel=5)


def begin_step(
    runtime: Runtime, call: core.Call, micro_batches: int, loss: float = 0
) -> core.GradStatus:
    """Completes the gradient and finds its norm. No weight and no state changes yet."""
    runtime.before_writing()
    runtime.require_values()
    with runtime.hooks.collecting_assigned_grads():
        status = runtime.engine.begin_step(call, count_of(runtime, micro_batches), loss)
    runtime.masters.send_unfrozen()
    return status


def count_of(runtime: Runtime, micro_batches: object) -> int:
    """Tells the engine how the gradient came about. Returns a count that it can take."""
    runtime.engine.report_scaling(runtime.hooks.saw_backward, runtime.loss_was_scaled)
    if isinstance(micro_batches, SupportsIndex) and abs(operator.index(micro_batches)) < 2**53:
        return operator.index(micro_batches)
    runtime.engine.defer_error(f"micro_batches must be a whole number, not {micro_batches!r}")
    return 0


@contextmanager
def writing_weights(runtime: Runtime) -> Iterator[None]:
    """A frozen weight may be part of a graph that outlasts the step, so its version stays, unless
    it was frozen only after it got a gradient."""
    present = runtime.engine.present()
    with runtime.overlap.updating(runtime.trained) if runtime.overlap else nullcontext():
        yield
    stepped = [e for index, e in runtime.trained if present[index] or e.tensor.requires_grad]
    if len(stepped) < len(runtime.trained):
        for _, entry in runtime.trained:
            entry.write_back()
    note_overwritten(stepped)
    runtime.after_writing()
