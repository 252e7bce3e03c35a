"""Latency and bandwidth, through the connections that `shard` would make."""

import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise._base.native import core, to_core
from shardwise._base.torch_compat import PrefixStore
from shardwise._distributed.default_group import start_default_group
from shardwise._distributed.transport import connect_members
from shardwise.cli._doctor.job import Job

_MESSAGE_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}
_SECONDS_PER_FIGURE = 0.2

# This is what a link spans, its name, and its ranks with the sender first.
Link = tuple[str, str, list[int]]


def links_of(hosts: dict[str, list[int]]) -> list[Link]:
    """Each host sends to the next, so that a slow one shows, in a time that does not grow with
    their number. All ranks keep to this order, in which neighbours take turns."""
    links = [("host", f"within {name}", ranks) for name, ranks in hosts.items() if len(ranks) > 1]
    if len(names := list(hosts)) > 1:
        pairs = list(zip(names, names[1:] + names[:1], strict=True))
        for a, b in pairs[::2] + pairs[1::2]:
            links.append(("pair", f"{a} to {b}", [hosts[a][0], hosts[b][0]]))
        links.insert(0, ("job", "all ranks", list(range(sum(map(len, hosts.values()))))))
    return links


def measure(job: Job, hosts: dict[str, list[int]], device: torch.device) -> list[dict[str, Any]]:
    """Collective. Returns the figures of the links on which this rank sends."""
    timeout = timedelta(seconds=job.timeout)
    if not dist.is_initialized():
        store = PrefixStore("group", job.store)
        start_default_group(device, timeout, rank=job.rank, world_size=job.size, store=store)
    figures = []
    for spans, name, members in links_of(hosts):
        if job.rank not in members:
            continue
        ranks = connect_members(members, timeout).with_shared_memory(job.timeout)
        for where in dict.fromkeys([torch.device("cpu"), device]):
            link = {"name": name, "spans": spans, "ranks": members} | _time_link(ranks, where)
            if ranks.rank == 0:
                figures.append(link)
    return figures


def _time_link(ranks: core.Communicator, device: torch.device) -> dict[str, Any]:
    data = torch.ones(_MESSAGE_BYTES[device.type] // 4, device=device)

    def broadcast(tensor: torch.Tensor) -> None:
        ranks.broadcast([to_core(tensor)])
        if tensor.is_cuda:
            torch.cuda.synchronize(device)
        else:
            ranks.gather_texts("")  # The sender is done before the last bytes have arrived.

    # On the host, latency is that of the small all-gather which every control message takes.
    latency = _median_seconds(
        ranks, lambda: broadcast(data[:1]) if data.is_cuda else ranks.gather_texts("")
    )
    seconds = _median_seconds(ranks, lambda: broadcast(data))
    return {
        "device": device.type,
        "transport": ranks.name,
        "latency_seconds": latency,
        "bytes_per_second": data.nbytes / seconds,
    }


def _median_seconds(ranks: core.Communicator, call: Callable[[], object]) -> float:
    call()  # The first call opens connections and touches pages.
    samples: list[float] = []
    deadline = time.perf_counter() + _SECONDS_PER_FIGURE
    # The vote keeps the ranks to one number of calls, and starts each call together.
    while any(ranks.gather_texts("+" if not samples or time.perf_counter() < deadline else "")):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
