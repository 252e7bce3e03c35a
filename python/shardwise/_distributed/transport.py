"""The core's Communicator, on torch.distributed."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._base.text import printable
from shardwise._distributed.backends import CommBackend, NcclBackend, Works, open_gpu_backend
from shardwise._distributed.default_group import start_default_group
from shardwise._distributed.gloo import GlooBackend
from shardwise._distributed.peers import Health, Peers
from shardwise._distributed.stalls import StallWatch

_world_communicators: WeakKeyDictionary[object, core.Communicator] = WeakKeyDictionary()
_channels: dict[tuple[int, ...], core.ControlChannel] = {}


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
        self._stall_watch = None if health else StallWatch(timeout)
        self._host = GlooBackend(peers, self._health)
        self._gpu: CommBackend | None = None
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

    def all_to_all(self, send: torch.Tensor, receive: torch.Tensor, *counts: list[int]) -> Works:
        return self._backend_for(send).all_to_all(send, receive, *counts)

    def send_and_receive(self, *arguments: Any) -> Works:
        """Takes the pieces to send and those to fill, and then their targets and their sources."""
        *pieces, targets, sources = arguments
        self.require_intact()
        sends = zip(pieces, targets, strict=False)
        return self._host.send_and_receive(sends, zip(pieces[len(targets) :], sources, strict=True))

    def all_gather(self, data: torch.Tensor) -> Works:
        return self._backend_for(data).all_gather(data)

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works:
        return self._backend_for(send).reduce_scatter(send, receive)

    def sum_integers(self, data: torch.Tensor) -> Works:
        return self._backend_for(data).sum_integers(data)

    def broadcast(self, data: torch.Tensor, root: int) -> Works:
        return self._backend_for(data).broadcast(data, root)

    def _backend_for(self, buffer: torch.Tensor) -> CommBackend:
        self.require_intact()
        if not buffer.is_cuda:
            return self._host
        if self._gpu is None:
            self._gpu = open_gpu_backend(self._host, self._peers, buffer.device)
            if isinstance(self._gpu, NcclBackend):
                self._health.add_check(self._gpu.require_intact)
        return self._gpu


def is_launched() -> bool:
    """Whether this process is a rank of a job, rather than a plain script."""
    return dist.is_available() and (dist.is_initialized() or "WORLD_SIZE" in os.environ)


def connect(
    group: "dist.ProcessGroup | None", timeout: timedelta, model: object = None
) -> core.Communicator:
    """The ranks of `group`, of the whole job, or this process alone."""
    if not is_launched():
        return core.Communicator.single()
    if not dist.is_initialized():
        start_default_group(device_of(model), timeout)
    return connect_members(members_of(group), timeout)


def connect_members(members: list[int], timeout: timedelta) -> core.Communicator:
    """Connects these ranks of a job that has started, in this order."""
    if len(members) == 1:
        return core.Communicator.single()
    return core.Communicator.over(Transport(members, timeout))


def control_channel(members: Sequence[int]) -> core.ControlChannel:
    """Returns the one that this thread's engines on these ranks share."""
    key = (threading.get_ident(), *members)
    return _channels.setdefault(key, core.ControlChannel())


def job_communicator() -> core.Communicator:
    """Its first call is collective."""
    job = dist.group.WORLD
    if job not in _world_communicators:
        _world_communicators[job] = connect(None, torch_compat.timeout_of(job))
    return _world_communicators[job]


def wait_for_job() -> None:
    """Collective. Before a call of torch.distributed's own, whose wait would say nothing."""
    job_communicator().gather_texts("")


def modules_in(model: object) -> list[torch.nn.Module]:
    """Takes what `shard` was given, which nothing can refuse until the ranks are connected."""
    parts = model if isinstance(model, list | tuple) else [model]
    return [part for part in parts if isinstance(part, torch.nn.Module)]


def device_of(model: object) -> torch.device:
    """Where the model is or, from the meta device, will be."""
    modules = modules_in(model)
    devices = [t.device for m in modules for t in (*m.parameters(), *m.buffers()) if not t.is_meta]
    if not devices and modules and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def members_of(group: "dist.ProcessGroup | None") -> list[int]:
    if group is None:
        return list(range(dist.get_world_size()))
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidInput(
            f"group must be a process group that rank {dist.get_rank()} is in, but is {group!r}"
        )
    return dist.get_process_group_ranks(group)


def describe_error(error: Exception) -> str:
    """An error as other ranks are told of it."""
    return str(error) if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"


@contextmanager
def deferring_errors(engine: core.Engine, kind: type[Exception] = Exception) -> Iterator[None]:
    """Makes an error in the block pending, so the next collective call raises it on all ranks."""
    try:
        yield
    except kind as error:
        engine.defer_error(printable(describe_error(error)))


@contextmanager
def raise_on_all_ranks(ranks: core.Communicator) -> Iterator[None]:
    """Collective. An error in this block on any rank is an InvalidInput on all."""
    try:
        yield
    except Exception as error:
        raise InvalidInput(ranks.first_error(describe_error(error))) from error
    if error_text := ranks.first_error(""):
        raise InvalidInput(error_text)
