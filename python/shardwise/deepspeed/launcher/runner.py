"""The `deepspeed` command: from its flags to torchrun's arguments on each host."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from shardwise._base.errors import InvalidInput
from shardwise._base.text import counted, printable
from shardwise.deepspeed.launcher import _flags, _hosts, _node
from shardwise.deepspeed.launcher._ssh import Ssh

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME", "main"]

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
"""The file of `NAME=value` lines for the ranks that ssh starts. Accelerate writes it."""

_USUAL_HOSTFILE = Path("/job/hostfile")
# The variables that begin so follow the job to the other hosts.
_EXPORTED = ("NCCL", "GLOO", "UCX", "MV2", "PYTHON", "MLFLOW", "DS_ACCELERATOR", "SHARDWISE")
_VARIABLE_NAME = re.compile(r"\S+")


def main(args: Sequence[str] | None = None) -> int:
    """Runs a job to its end, and returns the exit status."""
    try:
        return _launch(_flags.parse(args))
    except (InvalidInput, OSError) as error:
        print(f"deepspeed: error: {printable(error)}", file=sys.stderr)
        return 1


def _launch(args: Namespace) -> int:
    hosts = _chosen_slots(args)
    first, *others = hosts
    if args.no_ssh or not (others or args.force_multi):
        index = args.node_rank if args.no_ssh else 0
        if index >= len(hosts):
            has = counted(len(hosts), "host")
            raise InvalidInput(f"--node_rank is {index}, but the job has {has}")
        address = args.master_addr or (first if others else "127.0.0.1")
        return _node.run(_plan_node(args, hosts, index, address, {}))
    ssh, exports = Ssh(args.ssh_port, args.venv_script), _exports()
    address = args.master_addr or ssh.address_of(first)
    return ssh.run({h: _plan_node(args, hosts, i, address, exports) for i, h in enumerate(hosts)})


def _chosen_slots(args: Namespace) -> _hosts.Slots:
    included = _hosts.parse_selection("--include", args.include) if args.include else {}
    if args.hostfile is None and _USUAL_HOSTFILE.exists():
        hosts = _hosts.read_hostfile(_USUAL_HOSTFILE)
    elif args.hostfile not in (None, "", os.devnull):
        hosts = _hosts.read_hostfile(Path(args.hostfile))
    elif args.num_nodes > 1 or (args.no_ssh and args.node_rank > 0):
        raise InvalidInput("a job of several hosts needs a --hostfile that lists them all")
    else:
        # GPUs that are named outright need not be in CUDA_VISIBLE_DEVICES.
        hosts = {"localhost": included.get("localhost") or _local_slots(args.num_gpus)}
    if included:
        hosts = _hosts.include(hosts, included)
    if args.exclude:
        hosts = _hosts.exclude(hosts, _hosts.parse_selection("--exclude", args.exclude))
    if args.num_nodes > 0:
        hosts = _hosts.first_hosts(hosts, args.num_nodes)
    return _hosts.first_slots(hosts, args.num_gpus) if args.num_gpus > 0 else hosts


def _local_slots(wanted: int) -> list[str]:
    """Without a GPU there is one rank, or as many as are wanted."""
    import torch

    gpus = 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()
    if gpus and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return [slot.strip() for slot in visible.split(",")][:gpus]
    return [str(slot) for slot in range(gpus or max(wanted, 1))]


def _exports() -> dict[str, str]:
    exports = {name: value for name, value in os.environ.items() if name.startswith(_EXPORTED)}
    for path in (Path.home() / DEEPSPEED_ENVIRONMENT_NAME, Path(DEEPSPEED_ENVIRONMENT_NAME)):
        for place, line in _hosts.lines_of(path) if path.exists() else ():
            name, equals, value = map(str.strip, line.removeprefix("export ").partition("="))
            is_text = "\N{REPLACEMENT CHARACTER}" not in line and "\0" not in line
            if not (equals and is_text and _VARIABLE_NAME.fullmatch(name)):
                raise InvalidInput(f"{place}: expected NAME=value, in UTF-8")
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            exports[name] = value[1:-1] if is_quoted else value
    return exports


def _plan_node(
    args: Namespace, hosts: _hosts.Slots, index: int, address: str, exports: dict[str, str]
) -> _node.Node:
    slots = list(hosts.values())[index]
    options = [
        f"--nnodes={len(hosts)}",
        f"--node-rank={index}",
        f"--nproc-per-node={len(slots)}",
        f"--master-addr={address}",
        f"--master-port={args.master_port}",
        *["--module"] * args.module,
        *["--no-python"] * args.no_python,
    ]
    if args.enable_each_rank_log not in (None, "None"):
        options += [f"--log-dir={args.enable_each_rank_log}", "--redirects=3"]
    # torchrun fills in `${local_rank}`, and reads `$$` as `$`.
    script, *arguments = [word.replace("$", "$$") for word in (args.script, *args.arguments)]
    local_rank = [] if args.no_local_rank else ["--local_rank=${local_rank}"]
    environment = {
        "CROSS_RANK": str(index),
        "CROSS_SIZE": str(len(hosts)),
        "LOCAL_SIZE": str(len(slots)),
        "CUDA_VISIBLE_DEVICES": ",".join(slots),
    }
    script = args.script if args.no_python else script
    command = [*options, "--", script, *local_rank, *arguments]
    return _node.Node(command, exports | environment, os.getcwd())


if __name__ == "__main__":
    sys.exit(main())
