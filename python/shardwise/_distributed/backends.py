"""The communication backends. A wait for GPU memory holds up the current stream, not the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch

from shardwise._base.errors import CommunicationError
from shardwise._base.torch_compat import PrefixStore, all_gather_of, reduce_scatter_of
from shardwise._distributed import nccl
from shardwise._distributed.peers import Peers


class Work(NamedTuple):
    """A part of a collective that is under way. The core calls `wait` to finish it."""

    wait: Callable[[], object]


Works = list[Work]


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

    def sum_integers(self, data: torch.Tensor) -> Works:
        return self._start(self.backend.allreduce, [data.view(torch.int64)]) if data.numel() else []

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
        with self._translating_errors():
            self._closer.last_work = work = collective(*arguments)
        return [Work(partial(self._wait, work))]

    def _wait(self, work: Work) -> None:
        with self._translating_errors():
            work.wait()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.require_intact()
            raise CommunicationError(f"NCCL failed: {error}") from error


class ThroughHost:
    """Copies to the host, uses a backend there, and copies back at the wait."""

    def __init__(self, host: TorchBackend, why: str) -> None:
        self.name = f"{host.name}, through host memory because {why}"
        self._host = host

    def all_to_all(self, send: torch.Tensor, receive: torch.Tensor, *counts: list[int]) -> Works:
        staged = torch.empty_like(receive, device="cpu")
        works = self._host.all_to_all(_on_host(send), staged, *counts)
        return [*works, Work(partial(receive.copy_, staged))]

    def all_gather(self, data: torch.Tensor) -> Works:
        staged = _on_host(data)
        return [*self._host.all_gather(staged), Work(partial(data.copy_, staged))]

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works:
        staged = torch.empty_like(receive, device="cpu")
        works = self._host.reduce_scatter(_on_host(send), staged)
        return [*works, Work(partial(receive.copy_, staged))]

    def sum_integers(self, data: torch.Tensor) -> Works:
        staged = _on_host(data)
        return [*self._host.sum_integers(staged), Work(partial(data.copy_, staged))]

    def broadcast(self, data: torch.Tensor, root: int) -> Works:
        staged = _on_host(data)
        return [*self._host.broadcast(staged, root), Work(partial(data.copy_, staged))]


CommBackend = TorchBackend | ThroughHost


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def open_gpu_backend(host: TorchBackend, peers: Peers, device: torch.device) -> CommBackend:
    """Collective."""
    if why := nccl.obstacle(peers.exchange("gpu", nccl.gpu_identity(device))):
        return ThroughHost(host, why)

    def connect() -> NcclBackend:
        store, timeout = PrefixStore("nccl", peers.store), peers.timeout
        return NcclBackend(nccl.connect(store, peers.rank, peers.size, device, timeout), timeout)

    return peers.connect(connect, device)
