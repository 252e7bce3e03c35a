"""The ways between ranks. For GPU memory a wait holds up the current stream, not the host."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch

from shardwise._base.errors import CommunicationError
from shardwise._base.torch_compat import PrefixStore, Store, all_gather_of, reduce_scatter_of
from shardwise._distributed import nccl
from shardwise._distributed.peers import Peers


class Work(Protocol):
    def wait(self) -> object: ...


Works = list[Work]


class CommBackend(Protocol):
    """A way between the ranks, with the calls of the core's Communicator."""

    name: str

    def all_to_all(
        self,
        send: torch.Tensor,
        receive: torch.Tensor,
        send_counts: list[int],
        receive_counts: list[int],
    ) -> Works: ...

    def all_gather(self, data: torch.Tensor) -> Works: ...

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works: ...

    def broadcast(self, data: torch.Tensor, root: int) -> Works: ...


class TorchBackend:
    """On a bare backend of torch.distributed."""

    def __init__(self, name: str, backend: Any) -> None:
        self.name = name
        self.backend = backend

    def all_to_all(
        self,
        send: torch.Tensor,
        receive: torch.Tensor,
        send_counts: list[int],
        receive_counts: list[int],
    ) -> Works:
        return self._start(self.backend.alltoall_base, receive, send, receive_counts, send_counts)

    def all_gather(self, data: torch.Tensor) -> Works:
        if data.numel() == 0:
            return []
        mine = data.chunk(self.backend.size())[self.backend.rank()]
        return self._start(all_gather_of(self.backend), data, mine)

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works:
        return self._start(reduce_scatter_of(self.backend), receive, send) if send.numel() else []

    def broadcast(self, data: torch.Tensor, root: int) -> Works:
        return self._start(self.backend.broadcast, data, root) if data.numel() else []

    def _start(self, collective: Callable[..., Work], *arguments: Any) -> Works:
        return [collective(*arguments)]


class NcclBackend(TorchBackend):
    def __init__(self, backend: Any, timeout: timedelta) -> None:
        super().__init__("NCCL, and Gloo for host memory", backend)
        self._timeout = timeout
        self._closer = nccl.Closer(self, backend, timeout)

    def require_intact(self) -> None:
        """A collective that failed has let the GPU go on, with whatever its buffer held."""
        error = self.backend.get_error().name
        if error == "TIMEOUT":
            raise CommunicationError(
                f"an NCCL collective timed out after {self._timeout.total_seconds():g} s"
            )
        if error != "SUCCESS":
            raise CommunicationError(
                "NCCL lost its connection to another rank; NCCL_DEBUG=WARN shows the reason"
            )

    def _start(self, collective: Callable[..., Work], *arguments: Any) -> Works:
        self.require_intact()
        with self._failing():
            self._closer.last_work = work = collective(*arguments)
        return [_NcclWork(work, self._failing)]

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.require_intact()
            raise CommunicationError(f"NCCL failed: {error}") from error


class _NcclWork:
    def __init__(self, work: Work, failing: Callable[[], AbstractContextManager[None]]) -> None:
        self._work = work
        self._failing = failing

    def wait(self) -> None:
        with self._failing():
            self._work.wait()


class ThroughHost:
    """Copies to the host, uses a line there, and copies back at the wait."""

    def __init__(self, host: CommBackend, why: str) -> None:
        self.name = f"{host.name}, through host memory because {why}"
        self._host = host

    def all_to_all(
        self,
        send: torch.Tensor,
        receive: torch.Tensor,
        send_counts: list[int],
        receive_counts: list[int],
    ) -> Works:
        back = _CopyBack(receive, torch.empty_like(receive, device="cpu"))
        works = self._host.all_to_all(_on_host(send), back.source, send_counts, receive_counts)
        return [*works, back]

    def all_gather(self, data: torch.Tensor) -> Works:
        back = _CopyBack(data, _on_host(data))
        return [*self._host.all_gather(back.source), back]

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works:
        back = _CopyBack(receive, torch.empty_like(receive, device="cpu"))
        return [*self._host.reduce_scatter(_on_host(send), back.source), back]

    def broadcast(self, data: torch.Tensor, root: int) -> Works:
        back = _CopyBack(data, _on_host(data))
        return [*self._host.broadcast(back.source, root), back]


class _CopyBack:
    def __init__(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self._target = target
        self.source = source

    def wait(self) -> None:
        self._target.copy_(self.source)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def open_nccl(
    store: Store, rank: int, size: int, device: torch.device, timeout: timedelta
) -> NcclBackend:
    """Collective."""
    return NcclBackend(
        nccl.connect(PrefixStore("nccl", store), rank, size, device, timeout), timeout
    )


def open_gpu_backend(host: CommBackend, peers: Peers, device: torch.device) -> CommBackend:
    """Collective."""
    if why := nccl.obstacle(peers.exchange("gpu", nccl.gpu_identity(device))):
        return ThroughHost(host, why)
    connect = partial(open_nccl, peers.store, peers.rank, peers.size, device, peers.timeout)
    return peers.connect(connect, device)
