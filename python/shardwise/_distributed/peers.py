"""Some ranks of the job, and how to wait for them. The job's store tells who has arrived."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise._base.errors import CommunicationError
from shardwise._base.native import core
from shardwise._base.torch_compat import PrefixStore, Store, default_store

Result = TypeVar("Result")

# No call blocks for longer, so that a wait can report, time out and be interrupted.
POLL_INTERVAL = timedelta(milliseconds=100)

# The members of a group meet in one order, so a count names each meeting for all of them.
_made: Counter[tuple[int, ...]] = Counter()


def fresh_part_of(store: Store) -> Store:
    """torchrun's store outlives a restart, and with it the addresses of ranks that are gone.
    Nodes may count restarts differently, so only a job on one node can go by that count."""
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_one_node else "0"
    return PrefixStore(f"restart{restarts}", store)


class Peers:
    """`members` are ranks of the job, and `rank` is this one's position among them."""

    def __init__(self, store: Store, members: Sequence[int], rank: int, timeout: timedelta) -> None:
        self.store = store
        self.members = tuple(members)
        self.rank = rank
        self.size = len(members)
        self.timeout = timeout

    @classmethod
    def in_job(cls, members: Sequence[int], timeout: timedelta) -> "Peers":
        """With a part of the job's store that nothing else uses. All members must call."""
        members = tuple(members)
        _made[members] += 1
        # Hashes of integers are the same in every process.
        prefix = f"shardwise/{hash(members)}/{_made[members]}"
        store = PrefixStore(prefix, fresh_part_of(default_store()))
        return cls(store, members, members.index(dist.get_rank()), timeout)

    def new_wait(self, on_idle: Callable[[], None] = core.run_signal_handlers) -> core.Wait:
        return core.Wait(self.members[self.rank], self.timeout.total_seconds(), on_idle)

    def exchange(self, topic: str, text: str) -> list[str]:
        """Collective, once for each topic. Every member's text."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]

        def missing() -> list[int]:
            pairs = zip(self.members, keys, strict=True)
            return [member for member, key in pairs if not self.store.check([key])]

        waiting, start = self.new_wait(), time.monotonic()
        try:
            self.store.set(keys[self.rank], text)
            arrived = self.store.add(topic, 1)
            while arrived < self.size:
                waited = time.monotonic() - start
                waiting.check(waited, missing)
                time.sleep(min(waited / 8, POLL_INTERVAL.total_seconds()))
                arrived = self.store.add(topic, 0)
            return [value.decode() for value in self.store.multi_get(keys)]
        except dist.DistError as error:
            raise CommunicationError(
                f"rank {self.members[self.rank]} lost the job's store, which rank 0 or its "
                f"launcher holds: {error}"
            ) from error

    def connect(self, call: Callable[[], Result], device: torch.device | None = None) -> Result:
        return connecting(call, self.new_wait(), device)


def in_thread(call: Callable[[], Result], device: torch.device | None = None) -> Future[Result]:
    """An executor's thread would keep the process from ending while it is stuck."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            if device is not None:
                torch.cuda.set_device(device)
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="shardwise-wait", daemon=True).start()
    return outcome


def connecting(
    call: Callable[[], Result], waiting: core.Wait, device: torch.device | None = None
) -> Result:
    """`call()`, which blocks inside PyTorch until other ranks answer. So it gets a thread."""
    start, outcome = time.monotonic(), in_thread(call, device)
    try:
        while not wait([outcome], POLL_INTERVAL.total_seconds()).done:
            waiting.check(time.monotonic() - start, list)
    except CommunicationError as timeout:
        # PyTorch's own time-out is about to pass too, and may know more.
        raise timeout from (outcome.exception() if wait([outcome], 2).done else None)
    if isinstance(error := outcome.exception(), RuntimeError):
        try:
            waiting.fail(f"it could not connect to the others: {error}")
        except CommunicationError as failure:
            raise failure from error
    return outcome.result()


class Health:
    """Whether the ranks of one optimizer can still reach each other, by any of their transports."""

    _KEY = "gave up"

    def __init__(self, peers: Peers) -> None:
        """Collective, before the ranks connect."""
        self._peers = peers
        self._asked: Future[Any] | None = None
        self._checks: list[Callable[[], None]] = []
        self.has_checks = core.Flag()
        if peers.rank == 0:
            peers.store.set(self._KEY, "")

    def add_check(self, check: Callable[[], None]) -> None:
        """It raises if a collective has failed that the host was not waiting for."""
        self._checks.append(check)
        self.has_checks.set()

    def require_intact(self) -> None:
        try:
            for check in self._checks:
                check()
        except CommunicationError as error:
            self.give_up(error)
            raise

    def on_idle(self) -> None:
        try:
            core.run_signal_handlers()
        except BaseException as error:
            self.give_up(error)
            raise
        self.require_intact()
        self.require_nobody_gave_up()

    def require_nobody_gave_up(self) -> None:
        if reason := self.ask_store(lambda: self._peers.store.get(self._KEY).decode()):
            self._peers.new_wait().fail(reason)

    def give_up(self, error: BaseException) -> None:
        """Tells the others, who would otherwise wait until the time-out. The first reason stays."""
        rank = self._peers.members[self._peers.rank]
        reason = f"rank {rank} gave up after {type(error).__name__}"
        reason += f": {error}" if str(error) else ""
        self.ask_store(lambda: self._peers.store.compare_set(self._KEY, "", reason))

    def ask_store(self, question: Callable[[], Result]) -> Result | None:
        """None if the store has gone with its process, or its node does not answer. Training
        does not need it, and a call of it knows no time-out."""
        if self._asked is not None and (not self._asked.done() or self._asked.exception()):
            return None
        self._asked = answer = in_thread(question)
        if not wait([answer], 1).done or isinstance(answer.exception(), dist.DistError):
            return None
        return answer.result()
