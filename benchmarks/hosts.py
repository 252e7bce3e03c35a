"""Two hosts on this machine: network namespaces, joined by a veth link and by nothing else."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

INTERFACE = "link0"


@contextmanager
def two_hosts(rate: str | None = None) -> Iterator[list[str]]:
    """Gives the namespaces' names. `rate`, as `tc` takes it, is each way."""
    if os.geteuid() != 0:
        raise SystemExit("this study makes network namespaces, which takes root")
    hosts = [f"shardwise-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            _run(f"ip netns add {host}")
            cleanup.callback(_run, f"ip netns delete {host}")
        _connect(hosts, rate)
        yield hosts


def run_on_two_hosts(function: Callable[[], Result], rate: str | None = None) -> list[Result]:
    """Each rank's `function()`, in a Gloo process group."""
    with two_hosts(rate) as hosts, ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardwise-")))
        (folder / "call").write_bytes(pickle.dumps(function))
        ranks = []
        for rank, host in enumerate(hosts):
            serve = [sys.executable, "-m", __name__, str(folder), str(rank)]
            command = ["ip", "netns", "exec", host, *serve]
            ranks.append(cleanup.enter_context(subprocess.Popen(command)))
            cleanup.callback(ranks[-1].kill)
        while set(codes := [rank.poll() for rank in ranks]) != {0}:
            if any(codes):
                raise SystemExit(f"the ranks ended with {codes}")
            time.sleep(0.2)
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(2)]


def bytes_transmitted() -> int:
    """By this host's interface, as the kernel counts them: headers and acknowledgements too."""
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())


def _connect(hosts: list[str], rate: str | None) -> None:
    _run(f"ip -n {hosts[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {hosts[1]}")
    for rank, host in enumerate(hosts):
        _run(f"ip -n {host} address add 10.0.0.{rank + 1}/30 dev {INTERFACE}")
        # One segment per packet, so that each has its headers, as on a real link.
        _run(f"ip -n {host} link set {INTERFACE} gso_max_segs 1 up")
        _run(f"ip -n {host} link set lo up")
        if rate:
            shaper = f"tbf rate {rate} burst 16kb latency 50ms"
            _run(f"tc -n {host} qdisc add dev {INTERFACE} root {shaper}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _serve(folder: Path, rank: int) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    function = pickle.loads((folder / "call").read_bytes())
    (folder / f"result-{rank}").write_bytes(pickle.dumps(function()))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
