"""The core's Communicator, on torch.distributed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from shardwise._default_group import start_default_group
from shardwise._errors import InvalidInput
from shardwise._gloo import GlooLine
from shardwise._lines import Line, NcclLine, Works, open_gpu_line
from shardwise._native import core
from shardwise._peers import Health, Peers

_whole_jobs: WeakKeyDictionary[object, core.Ranks] = WeakKeyDictionary()


class Transport:
    """Collectives among some ranks of the job, on connections that nothing else uses.

    `dist.new_group` would need every rank of the job to take part, and would register the group
    for good. A bare backend needs only its members, and goes away with its last reference.
    """

    def __init__(
        self, members: Sequence[int], timeout: timedelta, health: Health | None = None
    ) -> None:
        self._peers = peers = Peers.in_job(members, timeout)
        self.members, self.rank, self.size = peers.members, peers.rank, peers.size
        self._health = health or Health(peers)
        self._host = GlooLine(peers, self._health)
        self._gpu: Line | None = None
        # Shared memory uses these, so that its waits end as Gloo's do.
        self.on_idle, self.require_intact = self._health.on_idle, self._health.require_intact
        self.has_nccl = self._health.has_checks

    @property
    def name(self) -> str:
        return (self._gpu or self._host).name

    def split(self, members: list[int]) -> "Transport":
        return Transport(
            [self.members[rank] for rank in members], self._peers.timeout, self._health
        )

    def all_to_all(
        self,
        send: torch.Tensor,
        receive: torch.Tensor,
        send_counts: list[int],
        receive_counts: list[int],
    ) -> Works:
        return self._line_for(send).all_to_all(send, receive, send_counts, receive_counts)

    def all_gather(self, data: torch.Tensor) -> Works:
        return self._line_for(data).all_gather(data)

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works:
        return self._line_for(send).reduce_scatter(send, receive)

    def sum_integers(self, data: torch.Tensor) -> Works:
        self.require_intact()
        return self._host.sum_integers(data)

    def broadcast(self, data: torch.Tensor, root: int) -> Works:
        return self._line_for(data).broadcast(data, root)

    def _line_for(self, buffer: torch.Tensor) -> Line:
        self.require_intact()
        if not buffer.is_cuda:
            return self._host
        if self._gpu is None:
            self._gpu = open_gpu_line(self._host, self._peers, buffer.device)
            if isinstance(self._gpu, NcclLine):
                self._health.add_check(self._gpu.require_intact)
        return self._gpu


def is_launched() -> bool:
    """Whether this process is a rank of a job, rather than a plain script."""
    return dist.is_available() and (dist.is_initialized() or "WORLD_SIZE" in os.environ)


def connect(
    group: "dist.ProcessGroup | None", timeout: timedelta, model: object = None
) -> core.Ranks:
    """The ranks of `group`, of the whole job, or this process alone."""
    return connect_members(lambda: _members_of(group), timeout, model)


def connect_members(
    find: Callable[[], list[int]], timeout: timedelta, model: object = None
) -> core.Ranks:
    """The ranks that `find` lists, in its order, once this process has joined the job."""
    if not is_launched():
        return core.Ranks.single()
    if not dist.is_initialized():
        start_default_group(_device_of(model), timeout)
    members = find()
    if len(members) == 1:
        return core.Ranks.single()
    return core.Ranks.over(Transport(members, timeout))


def wait_for_job() -> None:
    """Collective. Before a call of torch.distributed's own, whose wait would say nothing."""
    job = dist.group.WORLD
    if job not in _whole_jobs:
        _whole_jobs[job] = connect(None, _timeout_of(job))
    _whole_jobs[job].gather_texts("")


def _timeout_of(group: Any) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", timedelta(minutes=30))


def _device_of(model: object) -> torch.device:
    """Where the model is or, from the meta device, will be. Nothing has checked it yet."""
    parts = model if isinstance(model, list | tuple) else [model]
    modules = [part for part in parts if isinstance(part, torch.nn.Module)]
    devices = [t.device for m in modules for t in (*m.parameters(), *m.buffers()) if not t.is_meta]
    if not devices and modules and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def _members_of(group: "dist.ProcessGroup | None") -> list[int]:
    if group is None:
        return list(range(dist.get_world_size()))
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidInput(
            f"group must be a process group that rank {dist.get_rank()} is in, but is {group!r}"
        )
    return dist.get_process_group_ranks(group)


def fault_text(error: Exception) -> str:
    """An error as other ranks are told of it."""
    return str(error) if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"


@contextmanager
def together(ranks: core.Ranks) -> Iterator[None]:
    """Collective. An error in this block on any rank is an InvalidInput on all."""
    try:
        yield
    except Exception as error:
        raise InvalidInput(ranks.first_fault(fault_text(error))) from error
    if fault := ranks.first_fault(""):
        raise InvalidInput(fault)
