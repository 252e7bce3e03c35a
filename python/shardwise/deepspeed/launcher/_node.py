"""One host's part of a job. Over ssh it runs as a program, which reads its `Node` from stdin."""

import json
import os
import signal
import sys
import threading
from dataclasses import dataclass
from typing import TextIO

from shardwise.deepspeed._alias import with_alias


@dataclass(frozen=True)
class Node:
    torchrun_arguments: list[str]
    environment: dict[str, str]
    folder: str


def run(node: Node) -> int:
    """Returns the exit status of the first rank that failed, as a shell would give it."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.chdir(node.folder)
    os.environ.update(with_alias({**os.environ, **node.environment}))
    try:
        torchrun.run(torchrun.parse_args(node.torchrun_arguments))
    except ChildFailedError as error:
        # The others were ended for it, and may have been noticed in the same instant.
        rank, failure = min(
            error.failures.items(),
            key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp),
        )
        status: int = failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
        print(f"deepspeed: rank {rank} ended with status {status}", file=sys.stderr)
        return status
    except SignalException as error:
        return 128 + error.sigval
    return 0


def _end_with(launcher: TextIO) -> None:
    """No signal passes through ssh, but stdin ends however the launcher does."""
    launcher.read()
    os.kill(os.getpid(), signal.SIGTERM)


def _serve() -> int:
    launcher = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    node = Node(**json.loads(launcher.readline()))
    threading.Thread(target=_end_with, args=(launcher,), daemon=True).start()
    return run(node)


if __name__ == "__main__":
    sys.exit(_serve())
