"""Runs micro-batches through the stages of a `PipelineModule`, on torch.distributed.pipelining."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from shardwise._base.errors import InvalidInput
from shardwise._base.torch_compat import tree_map_only
from shardwise._distributed.transport import describe_error
from shardwise._model.tensors import persistent_tensors
from shardwise.deepspeed import _job
from shardwise.deepspeed._engine.activations import Shapes, as_activation, pack, unpack
from shardwise.deepspeed.runtime.pipe import PipelineModule

Forward = Callable[[Any], Any]
# From the last layer's output and the labels to the loss that is differentiated, if there is one.
Finish = Callable[[Any, Any], torch.Tensor | None]


@dataclass(frozen=True)
class _Ends:
    """What this stage receives, unless it is the first, and sends, unless it is the last."""

    received: Shapes | None
    sent: Shapes | None


class Runner:
    """All ranks of the job take the same steps, since data-parallel ones meet in every pass."""

    def __init__(self, model: PipelineModule) -> None:
        self._model, self._grid, self._device = model, model.mpu(), _job.device()
        self._stage = _Stage(model)
        # These are keyed by whether the model trains, and by the shapes of the pipeline's input.
        self._ends: dict[tuple[bool, Shapes], _Ends] = {}
        self._measured: set[tuple[int, bool, Shapes]] = set()
        # Schedules may hold buffers, so only the latest for training and for evaluation are kept.
        self._schedules: dict[bool, tuple[object, Any]] = {}
        self._is_stale = False

    def forget_shapes(self) -> None:
        self._is_stale = True

    def run(
        self, read: Callable[[], Any], count: int, forward: Forward, finish: Finish, *, trains: bool
    ) -> None:
        """Collective. The first and the last stage read `count` micro-batches, and all run them."""
        stage, first_rank = self._stage, self._grid.pp_group[0]
        try:
            stage.work = forward, finish
            shapes = self._load(read, count)
            # A schedule has one set of shapes, so it ends where any pipeline's input changes.
            for row, alike in groupby(zip(*shapes.values(), strict=True)):
                inputs = dict(zip(shapes, row, strict=True))
                wanted = {(rank, trains, given) for rank, given in inputs.items()}
                if not wanted <= self._measured:
                    self._ends[trains, inputs[first_rank]] = self._measure(forward)
                    self._measured |= wanted
                    self._schedules.pop(trains, None)
                stage.ends = self._ends[trains, inputs[first_rank]]
                self._step(inputs[first_rank], len(list(alike)), trains)
        finally:
            stage.clear()

    def _load(self, read: Callable[[], Any], count: int) -> dict[int, list[Shapes]]:
        """Returns the shapes of each first stage's inputs. If one rank fails, all raise."""
        stage, grid = self._stage, self._grid
        failure: Exception | None = None
        try:
            for _ in range(count if grid.is_first_stage or grid.is_last_stage else 0):
                stage.take(read())
        except Exception as error:
            failure = error
        problem = failure and (isinstance(failure, StopIteration), describe_error(failure))
        shapes = [Shapes.of(inputs) for inputs in stage.inputs]
        problems, counts, stale, by_rank = zip(
            *_job.from_all_ranks((problem, count, self._is_stale, shapes)), strict=True
        )
        if failure is not None:
            raise failure
        if failed := [(rank, *problem) for rank, problem in enumerate(problems) if problem]:
            rank, has_ended, text = failed[0]
            if has_ended:
                raise StopIteration(f"the data of rank {rank} has ended")
            raise InvalidInput(f"rank {rank} could not read its data: {text}")
        if len(set(counts)) > 1:
            raise InvalidInput(f"all ranks must run as many micro-batches, but have {list(counts)}")
        if any(stale):
            self._measured.clear()
            self._ends.clear()
            self._is_stale = False
        return {rank: shapes for rank, shapes in enumerate(by_rank) if shapes}

    def _measure(self, forward: Forward) -> _Ends:
        """Collective. Sends the next micro-batch ahead, up to the last stage.

        torch would find the shapes by itself, but from made-up values, which fail as indices.
        """
        grid, problem = self._grid, None
        if grid.is_first_stage:
            x = tree_map_only(torch.Tensor, torch.clone, self._stage.next_input())
        else:
            x = self._receive()
        received = None if grid.is_first_stage or x is None else Shapes.of(x)
        if not grid.is_last_stage:
            if x is not None:
                with _without_trace(self._model, self._device):
                    x = forward(x)
                try:
                    x = as_activation(x, f"the output of pipeline stage {grid.stage_id}")
                except InvalidInput as error:
                    x, problem = None, str(error)
            self._send(x)
        if problem := next(filter(None, _job.from_all_ranks(problem)), None):
            raise InvalidInput(problem)
        return _Ends(received, None if grid.is_last_stage else Shapes.of(x))

    def _send(self, x: Any) -> None:
        peer, group = self._grid.pp_group[self._grid.stage_id + 1], self._grid.pp_proc_group
        dist.send_object_list([None if x is None else Shapes.of(x)], peer, group, self._device)
        for tensor in () if x is None else pack(x):
            dist.send(tensor.detach(), peer, group)

    def _receive(self) -> Any:
        peer, group = self._grid.pp_group[self._grid.stage_id - 1], self._grid.pp_proc_group
        header: list[Any] = [None]
        dist.recv_object_list(header, peer, group, self._device)
        if header[0] is None:
            return None
        tensors = tuple(tensor.detach() for tensor in header[0].packed(self._device))
        for tensor in tensors:
            dist.recv(tensor, peer, group)
        return unpack(tensors, header[0])

    def _step(self, inputs: Shapes, count: int, trains: bool) -> None:
        # torch's schedules need a micro-batch for each stage, so fillers make up the number.
        self._stage.remaining, count = count, max(count, self._grid.pipe_parallel_size)
        # The stages of a pipeline must make new schedules together, and all know these two.
        key = (inputs, count)
        if trains not in self._schedules or self._schedules[trains][0] != key:
            self._schedules[trains] = key, self._schedule(count, trains)
        # The stage has the data, so torch gets one number for each micro-batch to divide.
        numbers = torch.zeros(count, device=self._device)
        try:
            self._schedules[trains][1].step(
                *([numbers] if self._grid.is_first_stage else []),
                target=numbers if trains and self._grid.is_last_stage else None,
                losses=[] if trains else None,
            )
        except RuntimeError as error:
            del self._schedules[trains]
            if isinstance(error.__cause__, InvalidInput):
                raise error.__cause__ from None
            raise

    def _schedule(self, count: int, trains: bool) -> Any:
        grid, ends, meta = self._grid, self._stage.ends, torch.device("meta")
        number = torch.zeros(1, device=meta)
        stage = pipelining.PipelineStage(
            self._stage,
            grid.stage_id,
            grid.pipe_parallel_size,
            self._device,
            input_args=ends.received.packed(meta) if ends.received else (number,),
            output_args=ends.sent.packed(meta) if ends.sent else (number,),
            group=grid.pp_proc_group,
        )
        if not trains:
            return pipelining.ScheduleGPipe(stage, count)
        return pipelining.Schedule1F1B(stage, count, lambda loss, _: loss.sum(), scale_grads=False)


class _Stage(nn.Module):
    """What torch's schedule calls for each micro-batch, in order."""

    ends: _Ends
    remaining = 0
    work: tuple[Forward, Finish] | None = None

    def __init__(self, model: PipelineModule) -> None:
        super().__init__()
        self.model, self.grid, self.device = model, model.mpu(), _job.device()
        self.inputs: deque[Any] = deque()
        self.labels: deque[Any] = deque()

    def take(self, batch: Any) -> None:
        """It copies, since a layer may work in place and an iterator may use its memory again."""
        needed = 2 if self.grid.is_last_stage and self.model.loss_fn is not None else 1
        if not isinstance(batch, list | tuple) or len(batch) < needed:
            raise InvalidInput(
                "a micro-batch must be a pair of inputs and labels, but is a "
                f"{type(batch).__name__}; set_batch_fn() can convert it"
            )
        if self.grid.is_first_stage:
            self.inputs.append(_copied(as_activation(batch[0], "the input of a micro-batch")))
        if self.grid.is_last_stage:
            labels = batch[1] if len(batch) > 1 else None
            self.labels.append(_copied(tuple(labels) if isinstance(labels, list) else labels))

    def clear(self) -> None:
        self.inputs.clear()
        self.labels.clear()
        self.work = None

    def next_input(self) -> Any:
        return self._moved(self.inputs[0])

    def _moved(self, value: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), value)

    def forward(self, *received: torch.Tensor) -> Any:
        assert self.work is not None
        forward, finish = self.work
        if not self.remaining:
            return self._filler(received)
        self.remaining -= 1
        if self.ends.received:
            x = unpack(received, self.ends.received)
        else:
            x = self._moved(self.inputs.popleft())
        x = forward(x)
        if self.ends.sent is None:
            loss = finish(x, self._moved(self.labels.popleft()))
            return torch.zeros(1, device=self.device) if loss is None else loss.float().reshape(1)
        what = f"the output of pipeline stage {self.grid.stage_id}"
        if (shapes := Shapes.of(x := as_activation(x, what))) != self.ends.sent:
            raise InvalidInput(
                f"{what} is {shapes}, but was {self.ends.sent} for inputs of the same shapes; "
                "call reset_activation_shape() before a batch in which that changes"
            )
        return pack(x)

    def _filler(self, received: tuple[torch.Tensor, ...]) -> Any:
        """Runs no layer, but gives all that it received the gradient that torch expects."""
        zero = torch.cat([tensor.flatten()[:0].real.float() for tensor in received]).sum()
        if self.ends.sent is None:
            return zero.reshape(1)
        sent = self.ends.sent.packed(self.device)
        return pack(tuple(torch.zeros_like(tensor) + zero.to(tensor.dtype) for tensor in sent))


def _copied(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


@contextmanager
def _without_trace(model: PipelineModule, device: torch.device) -> Iterator[None]:
    """A forward pass in here changes neither the model's buffers nor the random generators."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    saved = dict(persistent_tensors(model))
    passes, python_state, numpy_state = model.micro_offset, random.getstate(), np.random.get_state()
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
        for buffer, values in buffers:
            # The comparison spares an expanded buffer, which cannot be written.
            if not torch.equal(buffer, values):
                buffer.resize_as_(values).copy_(values)
        for name, now in [*persistent_tensors(model)]:
            # A buffer of a new shape is taken for a cache, which its layer would not build again.
            if (before := saved.get(name, now)) is not now and before.shape == now.shape:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, before)
    model.micro_offset = passes
    random.setstate(python_state)
    np.random.set_state(numpy_state)
