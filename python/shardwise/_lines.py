"""The ways between ranks. For GPU memory a wait holds up the current stream, not the host."""

import weakref
from datetime import timedelta
from itertools import count
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store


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
        return [self.backend.alltoall_base(receive, send, receive_counts, send_counts)]

    def all_gather(self, data: torch.Tensor) -> Works:
        if data.numel() == 0:
            return []
        mine = data.chunk(self.backend.size())[self.backend.rank()]
        return [self.backend._allgather_base(data, mine)]

    def reduce_scatter(self, send: torch.Tensor, receive: torch.Tensor) -> Works:
        return [self.backend._reduce_scatter_base(receive, send)] if send.numel() else []

    def broadcast(self, data: torch.Tensor, root: int) -> Works:
        return [self.backend.broadcast(data, root)] if data.numel() else []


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


def open_gpu_line(
    host: Line, gpu: str, store: Store, rank: int, size: int, timeout: timedelta
) -> Line:
    """Collective. `gpu` tells this rank's GPU from all others in the world."""
    store.set(f"gpu/{rank}", gpu)
    keys = [f"gpu/{peer}" for peer in range(size)]
    store.wait(keys, timeout)
    if len({store.get(key) for key in keys}) < size:
        return ThroughHost(host, "ranks share a GPU, which NCCL refuses")
    if not dist.is_nccl_available():
        return ThroughHost(host, "this PyTorch has no NCCL")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    nccl = dist.ProcessGroupNCCL(PrefixStore("nccl", store), rank, size, options)
    line = BackendLine(f"NCCL, and {host.name} for host memory", nccl)
    # PyTorch 2.6 has the call under its private name only.
    weakref.finalize(line, getattr(nccl, "shutdown", None) or nccl._shutdown)  # type: ignore[attr-defined]
    return line
