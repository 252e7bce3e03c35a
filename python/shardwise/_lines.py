"""The ways between ranks. For GPU memory a wait holds up the current stream, not the host."""

from collections.abc import Callable
from datetime import timedelta
from itertools import count
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from shardwise import _nccl
from shardwise._errors import CommunicationError
from shardwise._peers import Peers


class Work(Protocol):
    def wait(self) -> object: ...


Works = list[Work]


class Line(Protocol):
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


class BackendLine:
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
        return self._start(self.backend._allgather_base, data, mine)

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works:
        return self._start(self.backend._reduce_scatter_base, receive, send) if send.numel() else []

    def broadcast(self, data: torch.Tensor, root: int) -> Works:
        return self._start(self.backend.broadcast, data, root) if data.numel() else []

    def _start(self, collective: Callable[..., Work], *arguments: Any) -> Works:
        return [collective(*arguments)]


class NcclLine(BackendLine):
    def __init__(self, backend: Any, timeout: timedelta) -> None:
        super().__init__("NCCL, and Gloo for host memory", backend)
        self._timeout = timeout
        self._closer = _nccl.Closer(self, backend, timeout)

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
        self._closer.last_work = work = collective(*arguments)
        return [work]


class GlooLine(BackendLine):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__("Gloo", dist.ProcessGroupGloo(store, rank, size, timeout))
        self._tags = count()

    def all_gather(self, data: torch.Tensor) -> Works:
        # Gloo's own all-gather allocates a second buffer, and copies everything twice.
        if data.numel() == 0:
            return []
        rank, size = self.backend.rank(), self.backend.size()
        shares = data.chunk(size)
        tag = next(self._tags) % 2**31
        peers = [(rank + step) % size for step in range(1, size)]
        return [
            *(self.backend.recv([shares[peer]], peer, tag) for peer in peers),
            *(self.backend.send([shares[rank]], peer, tag) for peer in peers),
        ]


class ThroughHost:
    """Copies to the host, uses a line there, and copies back at the wait."""

    def __init__(self, host: Line, why: str) -> None:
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
) -> NcclLine:
    """Collective."""
    return NcclLine(_nccl.connect(PrefixStore("nccl", store), rank, size, device, timeout), timeout)


def open_gpu_line(host: Line, peers: Peers, device: torch.device) -> Line:
    """Collective."""
    if why := _nccl.obstacle(peers.exchange("gpu", _nccl.gpu_identity(device))):
        return ThroughHost(host, why)
    return open_nccl(peers.store, peers.rank, peers.size, device, peers.timeout)
