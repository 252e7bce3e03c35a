"""Call a function on several ranks of this host, through the agent behind ``torchrun``."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardwise._base.errors import Error
from shardwise._distributed.launch import rank_main

Result = TypeVar("Result")

_LOOPBACK = "127.0.0.1"
_AGENT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class RankError(Error):
    """A rank raised or died. The rank's traceback, if it left one, is the ``__cause__``."""


def run_on_ranks(function: Callable[[], Result], ranks: int) -> list[Result]:
    """Return each rank's ``function()``, called inside a Gloo process group over loopback.

    The function and its results must pickle. No rank outlives the call, however it ends.
    """
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name:
        folder = Path(name)
        rank_main.write_call(folder, function)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            max_restarts=0,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint=f"{_LOOPBACK}:0",  # any free port, so that runs never collide
            rdzv_configs={"is_host": True},
            local_addr=_LOOPBACK,
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs")),
        )
        try:
            with _agent_contained():
                elastic_launch(config, sys.executable)(rank_main.__file__, name, str(os.getpid()))
        except SignalException as stop:  # the agent has already ended the ranks
            if stop.sigval == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise SystemExit(128 + stop.sigval) from None
        except ChildFailedError as failed:
            message, traceback = _first_failure(failed, folder)
            raise RankError(message) from (Exception(traceback) if traceback else None)
        return [pickle.loads(rank_main.result_path(folder, r).read_bytes()) for r in range(ranks)]


@contextmanager
def _agent_contained() -> Iterator[None]:
    """The agent expects to own its process: it logs every failure and keeps signal handlers."""
    handlers = {number: signal.getsignal(number) for number in _AGENT_SIGNALS}
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _first_failure(failed: ChildFailedError, folder: Path) -> tuple[str, str]:
    """The message and traceback of the failure that set off the others."""
    for rank, failure in failed.failures.items():
        # SIGTERM is how the agent ends the survivors.
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            return f"rank {rank} was killed by {failure.signal_name()}", ""
    if report := rank_main.read_failure(folder):
        return report
    rank, failure = failed.get_first_failure()
    return f"rank {rank} ended with status {failure.exitcode}", ""
