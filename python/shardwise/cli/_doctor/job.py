"""The ranks' answers travel through the job's store, which works even where Gloo does not."""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from shardwise._base.errors import CommunicationError, InvalidInput
from shardwise._base.torch_compat import HashStore, PrefixStore, Store
from shardwise._distributed.peers import fresh_part_of, in_thread

Result = TypeVar("Result")

_PAUSE = 0.01
# Ranks do not start a wait in the same instant, and one that times out needs a moment to say so.
_SLACK = 5.0


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """For a call that may block for good. Raises a TimeoutError if it does."""
    outcome = in_thread(call)
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()


@dataclass
class Job:
    store: Store
    rank: int
    size: int
    timeout: float

    @classmethod
    def join(cls, timeout: float) -> "Job":
        if "WORLD_SIZE" not in os.environ:
            return cls(HashStore(), 0, 1, timeout)
        if unset := [name for name in ("RANK", "MASTER_ADDR") if not os.environ.get(name)]:
            raise InvalidInput(
                f"WORLD_SIZE is set, but not {' or '.join(unset)}. Use a launcher, or "
                "--local to examine this install alone"
            )
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if not 0 <= rank < size:
            raise InvalidInput(f"RANK is {rank}, but WORLD_SIZE is {size}")
        port = os.environ.setdefault("MASTER_PORT", "29500")
        try:
            # Told the true size, rank 0 would wait here for all ranks, and not learn which came.
            # PyTorch's own time-out names nobody either, so it is set beyond every wait of ours.
            attempts = rendezvous("env://", rank, 1, timeout=timedelta(days=1, seconds=timeout))
            store = within(timeout, lambda: next(attempts)[0])
        except (TimeoutError, dist.DistError) as error:
            raise CommunicationError(
                f"rank {rank} could not open the job's store at {os.environ['MASTER_ADDR']}:{port} "
                f"({error}). Check that rank 0 runs there, and that the port is free and open, "
                "or pass --local to examine this install alone"
            ) from error
        # torchrun's store outlives this process, and may hold the answers of an earlier run.
        store = PrefixStore("shardwise-doctor", fresh_part_of(store))
        return cls(PrefixStore(str(store.add(f"runs/{rank}", 1)), store), rank, size, timeout)

    def gather(self, topic: str, answer: object, *, waits: int = 0) -> list[Any]:
        """Collective, once for each topic. All ranks get the same list, with None for a rank that
        did not answer. `waits` is how many time-outs a healthy rank may sit through first."""
        seconds = self.timeout + waits * (self.timeout + _SLACK)

        def exchange() -> bytes:
            self.store.set(f"{topic}/{self.rank}", json.dumps(answer))
            if self.rank == 0:
                self.store.set(topic, json.dumps(self._collect(topic, seconds)))
            return self.store.get(topic)

        try:
            # Rank 0 may come a whole time-out late, and then wait as long again.
            return list(json.loads(within(self.timeout + seconds + _SLACK, exchange)))
        except (TimeoutError, dist.DistError) as error:
            raise CommunicationError(
                f"rank {self.rank} did not hear from rank 0: {error}"
            ) from error

    def _collect(self, topic: str, seconds: float) -> list[Any]:
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + seconds
        while not self.store.check(keys) and time.monotonic() < deadline:
            time.sleep(_PAUSE)
        return [json.loads(self.store.get(k)) if self.store.check([k]) else None for k in keys]

    def leave(self, present: int) -> None:
        """A launcher ends all ranks when one fails, so none goes before rank 0 has printed. That
        one goes last, since the store may go with it."""

        def leave() -> None:
            if self.rank == 0:
                self.store.set("printed", "")
            self.store.get("printed")
            self.store.add("left", 1)
            deadline = time.monotonic() + _SLACK
            while self.rank == 0 and self.store.add("left", 0) < present:
                if time.monotonic() > deadline:
                    return
                time.sleep(_PAUSE)

        with suppress(TimeoutError, dist.DistError):  # Every rank has the verdict already.
            within(2 * _SLACK, leave)
