"""The ways in which two ranks of a benchmark reach each other."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.hosts import run_on_two_hosts
from shardwise._distributed.launch import run_on_ranks

Result = TypeVar("Result")

RANKS = 2


@dataclass(frozen=True)
class Link:
    title: str
    shared_memory: bool = False
    """Only shardwise can use it."""
    rate: str | None = None
    """As `tc` takes it. Without one the ranks talk over loopback."""

    def is_available(self) -> bool:
        return self.rate is None or (os.geteuid() == 0 and shutil.which("tc") is not None)

    def run(self, function: Callable[[], Result]) -> list[Result]:
        """Each rank's `function()`, in a Gloo process group."""
        if self.rate is None:
            return run_on_ranks(function, RANKS)
        return run_on_two_hosts(function, self.rate)


LINKS = {
    "shared-memory": Link(
        "shardwise over shared memory, the others over Gloo on loopback", shared_memory=True
    ),
    "gloo": Link("shardwise and the others over Gloo on loopback"),
    "1gbit": Link("shardwise and the others over Gloo on a link of 1 Gbit/s", rate="1gbit"),
}
