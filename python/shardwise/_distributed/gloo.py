"""Collectives on host memory, whose waits can report, time out and be interrupted."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from shardwise._base.errors import CommunicationError
from shardwise._distributed.backends import TorchBackend, Work, Works
from shardwise._distributed.peers import POLL_INTERVAL, Health, Peers

# Up to this many bytes from each rank, a copy costs less than a call for each peer.
_SMALL_SHARE = 4096
# No message has this tag, so a receive with it only tries the connection.
_UNUSED_TAG = 2**31 - 1
# Gloo's own time-out names nobody, so ours comes first.
_SLACK = timedelta(minutes=1)

# Blocks for at most a POLL_INTERVAL, and says whether the work is done. Raises if it has failed.
Poll = Callable[[], bool]
# These are tensors, each with the rank that it goes to or comes from.
Addressed = Iterable[tuple[torch.Tensor, int]]


class GlooBackend(TorchBackend):
    def __init__(self, peers: Peers, health: Health) -> None:
        self._peers = peers
        self._health = health
        # Each rank starts with its neighbour, so that not all send to the same one at once.
        self._others = [(peers.rank + step) % peers.size for step in range(1, peers.size)]
        self._started = 0
        self._waiter: _Waiter | None = None
        peers.exchange("started", "0")
        super().__init__("Gloo", peers.connect(partial(_connect, peers)))

    def all_gather(self, data: torch.Tensor) -> Works:
        # Gloo's own all-gather allocates a second buffer, and copies everything twice.
        if data.numel() == 0:
            return []
        rank, size = self._peers.rank, self._peers.size
        shares = data.chunk(size)
        if shares[rank].nbytes <= _SMALL_SHARE:
            return self.all_to_all(torch.cat([shares[rank]] * size), data, [], [])
        return self.send_and_receive(
            [(shares[rank], peer) for peer in self._others],
            [(shares[peer], peer) for peer in self._others],
        )

    def send_and_receive(self, sends: Addressed, receives: Addressed) -> Works:
        self._started += 1
        tag = self._started % _UNUSED_TAG
        try:
            # Gloo matches the messages of one tag in the order in which they were started.
            works = [
                *(self.backend.recv([piece], peer, tag) for piece, peer in receives),
                *(self.backend.send([piece], peer, tag) for piece, peer in sends),
            ]
        except RuntimeError as error:
            raise self._explain(error, self._started) from error
        self._waiter = self._waiter or _Waiter()
        return [Work(partial(self.wait, self._started, self._waiter.poll_of(works)))]

    def _start(self, collective: Callable[..., Any], *arguments: Any) -> Works:
        self._started += 1
        return [Work(partial(self.wait, self._started, partial(_poll, collective(*arguments))))]

    def wait(self, number: int, poll: Poll) -> None:
        if self._is_done(number, poll):
            return
        peers, health = self._peers, self._health
        waiting = peers.new_wait(health.on_idle)
        start = time.monotonic() - POLL_INTERVAL.total_seconds()
        key = f"started/{peers.rank}"
        health.ask_store(lambda: peers.store.set(key, str(self._started)))
        try:
            while not self._is_done(number, poll):
                waiting.check(time.monotonic() - start, partial(self._missing, number))
        except BaseException as error:
            health.give_up(error)
            self._disconnect()
            with suppress(RuntimeError):
                poll()  # No thread should still be inside Gloo if the process now ends.
            raise

    def _is_done(self, number: int, poll: Poll) -> bool:
        try:
            return poll()
        except RuntimeError as error:
            raise self._explain(error, number) from error

    def _missing(self, number: int) -> list[int]:
        """A rank that waits has told the store how many collectives it has started."""
        peers = self._peers
        keys = [f"started/{rank}" for rank in range(peers.size)]
        counts = self._health.ask_store(lambda: peers.store.multi_get(keys)) or []
        behind = [rank for rank, count in enumerate(counts) if int(count) < number]
        return [peers.members[rank] for rank in behind if rank != peers.rank]

    def _explain(self, error: RuntimeError, number: int) -> CommunicationError:
        waiting = self._peers.new_wait()
        try:
            self._health.require_nobody_gave_up()
            if "imed out" in str(error) or "timeout" in str(error):  # It was started long ago.
                waiting.check(float("inf"), partial(self._missing, number))
            if gone := sorted(self._peers.members[r] for r in self._others if self._is_cut(r)):
                waiting.fail_for_gone(gone)
            waiting.fail(f"Gloo failed: {error}")
        except CommunicationError as failure:
            self._health.give_up(failure)
            self._disconnect()
            return failure
        raise AssertionError("fail() always raises")

    def _is_cut(self, rank: int) -> bool:
        try:
            self.backend.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
        except RuntimeError:
            return True
        return False

    def _disconnect(self) -> None:
        """Ends what is under way, for which the backend's destructor would wait. Gloo has no call
        for that, but closes all its connections when a receive times out."""
        for rank in self._others:
            with suppress(RuntimeError):
                receive = self.backend.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
                receive.wait(timedelta(milliseconds=1))


def _connect(peers: Peers) -> Any:
    """Runs in a thread of its own, whose scheduling Gloo's threads inherit.

    Gloo's thread spins while another holds a connection's lock. If its wake-up could take the core
    from that other thread, a small message on a busy node would cost a whole time slice.
    """
    with suppress(OSError):  # A sandbox may forbid it, which costs only speed.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return dist.ProcessGroupGloo(peers.store, peers.rank, peers.size, peers.timeout + _SLACK)


def _poll(work: Any) -> bool:
    try:
        work.wait(POLL_INTERVAL)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # It has failed, or finished just now.
    return True


class _Waiter:
    """A thread that waits for sends and receives. They cannot be polled: a wait for one that times
    out closes the connections."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        name = "shardwise-gloo"
        threading.Thread(target=_wait_for_jobs, args=(self._jobs,), name=name, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def poll_of(self, works: list[Any]) -> Poll:
        answers: SimpleQueue[RuntimeError | None] = SimpleQueue()
        jobs = self._jobs
        is_queued = is_done = False

        def poll() -> bool:
            nonlocal is_queued, is_done
            if not is_queued:
                is_queued = True
                jobs.put((works, answers))
            with suppress(Empty):
                if not is_done and (error := answers.get(timeout=POLL_INTERVAL.total_seconds())):
                    raise error
                is_done = True
            return is_done

        return poll


def _wait_for_jobs(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        works, answers = job
        try:
            while works:
                works.pop(0).wait()
        except RuntimeError as error:
            answers.put(error)
        else:
            answers.put(None)
