"""When NCCL can be used, and how it is started and ended."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from shardwise._base.torch_compat import Store, abort_process_groups, set_timeout

# By default PyTorch's watchdog ends the process. With these it aborts the communicator, which frees
# a host that waits for the GPU, and does not first sleep for a minute.
_WATCHDOG = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}

# A process that ends gives its last collective this long.
_SECONDS_AT_EXIT = 5.0
# NCCL's own thread may still be sending what a finished kernel has handed to it.
_SECONDS_TO_FLUSH = 0.5

_exit_began: float | None = None


def gpu_identity(device: torch.device) -> str:
    """NCCL refuses ranks that have the same. It believes NCCL_HOSTID about which host this is."""
    if device.type != "cuda":
        return ""
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def obstacle(identities: list[str]) -> str:
    """Why ranks with these GPUs cannot use NCCL, or nothing."""
    if not all(identities):
        return "a rank has no GPU"
    if len(set(identities)) < len(identities):
        return "ranks share a GPU, which NCCL refuses"
    return "" if dist.is_nccl_available() else "this PyTorch has no NCCL"


def connect(store: Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """Collective. A bare backend on `device`, which outlives its own failures."""
    kind: Any = dist.ProcessGroupNCCL
    takes_device = kind is getattr(dist, "ProcessGroupNCCL2", None)
    options = kind.Options()
    set_timeout(options, timeout)
    with _environment(_WATCHDOG):
        if takes_device:
            # This one connects at once. Without a device, it would guess one from `rank`.
            return kind(store, rank, size, options, device)
        backend = kind(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return backend


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """A backend reads its settings when it is made. The user's own groups keep theirs."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in values.keys() - before.keys():
            del os.environ[name]


class Closer:
    """Aborts a backend once `owner` is gone or the process ends, and its work is done.

    To shut it down instead would wait for all ranks, which neither collect garbage nor fail
    together. The waiting is left to a thread, since a collection can interrupt any code.
    """

    def __init__(self, owner: object, backend: Any, timeout: timedelta) -> None:
        # A backend runs its collectives in order, so the last one stands for all.
        self.last_work: Any = None
        self._close_requests: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._close, args=(backend, timeout), name="shardwise-nccl", daemon=True
        )
        self._thread.start()
        _closers.add(self)
        weakref.finalize(owner, self._close_requests.put, None)

    def _close(self, backend: Any, timeout: timedelta) -> None:
        self._close_requests.get()
        if self.last_work is not None:
            _let_finish(self.last_work.is_completed, timeout.total_seconds())
        backend.abort()
        _closers.discard(self)


_closers: set[Closer] = set()


def _let_finish(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with suppress(RuntimeError):  # What has failed is over too.
        while not is_done():
            if _exit_began is not None:
                deadline = min(deadline, _exit_began + _SECONDS_AT_EXIT)
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
        time.sleep(_SECONDS_TO_FLUSH)


@atexit.register
def abort_all() -> None:
    """For a process that ends."""
    global _exit_began
    _exit_began = _exit_began or time.monotonic()
    closers = list(_closers)
    for closer in closers:
        closer._close_requests.put(None)
    for closer in closers:
        closer._thread.join(2 * _SECONDS_AT_EXIT)


def abort_default_group(device: torch.device, timeout: timedelta) -> None:
    """For a process that ends, perhaps alone. Others may be slow to join its last collective."""
    if not hasattr(sys, "last_value"):  # Python sets it for an exception that nobody caught.
        _let_finish(torch.cuda.current_stream(device).query, timeout.total_seconds())
    abort_all()
    abort_process_groups()


os.register_at_fork(after_in_child=_closers.clear)
