"""Starts each host's part of a job over ssh, and ends them all when one fails."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed.launcher import _node

_POLL_SECONDS = 0.1
# torchrun gives its ranks 30 seconds before it kills them.
_GRACE_SECONDS = 40


@dataclass(frozen=True)
class Ssh:
    port: int | None
    setup_script: str | None

    def address_of(self, host: str) -> str:
        """A host's name may be one that only ssh knows."""
        answer = subprocess.run(
            self._command(host, "hostname -I"), stdin=subprocess.DEVNULL, capture_output=True
        )
        if answer.returncode or not (addresses := answer.stdout.split()):
            why = answer.stderr.decode(errors="replace").strip() or "it gave none"
            raise InvalidInput(
                f"cannot ask {host} for its address: {why}. ssh must reach every host without a "
                "password; or start each with --no_ssh, or give --master_addr"
            )
        return addresses[0].decode()

    def run(self, nodes: Mapping[str, _node.Node]) -> int:
        """Returns the exit status of the first host that failed."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As it is under nohup.
                signal.signal(number, lambda received, _: sys.exit(128 + received))
        running: dict[str, subprocess.Popen[bytes]] = {}
        with ExitStack() as cleanup:
            cleanup.callback(lambda: _end(list(running.values())))
            for host, node in nodes.items():
                running[host] = self._start(host, node)
            while True:
                statuses = {host: process.poll() for host, process in running.items()}
                for host, status in statuses.items():
                    if status:
                        print(f"deepspeed: {host} failed, so the job ends", file=sys.stderr)
                        return status if status > 0 else 128 - status
                if None not in statuses.values():
                    return 0
                time.sleep(_POLL_SECONDS)

    def _start(self, host: str, node: _node.Node) -> "subprocess.Popen[bytes]":
        path = f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}"
        steps = [
            ["cd", node.folder],
            *([[".", self.setup_script]] if self.setup_script else []),
            ["exec", "env", path, sys.executable, "-m", _node.__name__],
        ]
        process = subprocess.Popen(
            self._command(host, " && ".join(map(shlex.join, steps))),
            stdin=subprocess.PIPE,
            bufsize=0,
            # Ctrl-C must not end ssh before the ranks have ended.
            start_new_session=True,
        )
        assert process.stdin
        # The environment may hold tokens, which a command line would show to every user.
        with suppress(BrokenPipeError):  # ssh has failed, and its status will say so.
            process.stdin.write(f"{json.dumps(asdict(node))}\n".encode())
        return process

    def _command(self, host: str, remote: str) -> list[str]:
        port = ["-p", str(self.port)] if self.port else []
        return ["ssh", "-T", "-o", "BatchMode=yes", *port, host, remote]


def _end(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        assert process.stdin
        process.stdin.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
