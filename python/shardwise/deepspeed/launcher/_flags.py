"""The flags of the `deepspeed` command."""

import argparse
import sys
from collections.abc import Sequence

_ELASTIC = "start the job with torchrun's --max-restarts"
_BINDING = "bind the cores in the script, with os.sched_setaffinity"
# Each of these has what to do in its place.
_REFUSED = {
    "--autotuning": "compare configs with `shardwise explain`",
    "--bind_core_list": _BINDING,
    "--bind_cores_to_rank": _BINDING,
    "--elastic_training": _ELASTIC,
    "--launcher_args": "put ssh's options in ~/.ssh/config",
    "--max_elastic_nodes": _ELASTIC,
    "--min_elastic_nodes": _ELASTIC,
    "--save_pid": "the launcher's own process id is the one to signal",
}


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        flag = self.option_strings[0]
        parser.error(f"shardwise has no {flag}; {_REFUSED[flag]}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(words)
    # argparse drops a `--` that follows the script, but that one is the script's.
    if words[-len(args.arguments) - 1] == "--":
        args.arguments.insert(0, "--")
    if args.launcher.lower() != "pdsh":
        parser.error(
            f"shardwise has no --launcher {args.launcher}; it reaches hosts by ssh. Under a "
            "scheduler, start this command on each host, with --no_ssh, --node_rank and a "
            "--hostfile that lists all hosts; or use `srun shardwise run python SCRIPT`"
        )
    if (args.include or args.exclude) and max(args.num_nodes, args.num_gpus) > 0:
        parser.error("--include and --exclude do not go with --num_nodes or --num_gpus")
    if args.no_ssh and args.node_rank < 0:
        parser.error("--no_ssh needs --node_rank")
    return args


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deepspeed",
        usage="%(prog)s [FLAG ...] SCRIPT [ARGUMENT ...]",
        description="Starts a script on many ranks. This is shardwise, with DeepSpeed's flags.",
        # An abbreviation would also be looked for among the script's arguments.
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("script", metavar="SCRIPT", help="what every rank runs")
    add("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS).required = False

    add("-H", "--hostfile", metavar="FILE", help="lines of 'HOST slots=N'")
    chosen = parser.add_mutually_exclusive_group().add_argument
    chosen("-i", "--include", metavar="HOSTS", help="use only these, as in a@b:0,2")
    chosen("-e", "--exclude", metavar="HOSTS", help="use all but these")
    add("--num_nodes", type=int, default=-1, metavar="N", help="use the first N hosts")
    add("--num_gpus", "--num_accelerators", type=int, default=-1, metavar="N", help="ranks a host")
    add("--master_addr", metavar="ADDRESS", help="of the first host")
    add("--master_port", type=int, default=29500, metavar="PORT", help="default: %(default)s")

    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--module", action="store_true", help="SCRIPT is a module, as for python -m")
    kind("--no_python", action="store_true", help="SCRIPT is a program")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--enable_each_rank_log", metavar="FOLDER", help="write each rank's output to files there")

    add("--no_ssh", action="store_true", help="start only this host's ranks")
    add("--node_rank", type=int, default=-1, metavar="N", help="which host this is, with --no_ssh")
    add("--force_multi", action="store_true", help="use ssh even for one host")
    add("--ssh_port", type=int, metavar="PORT", help="for all hosts")
    add("--venv_script", metavar="FILE", help="a shell script that each host sources first")

    add("--launcher", default="pdsh", help=argparse.SUPPRESS)
    # There is no check of ssh to skip, and the launcher logs nothing.
    add("--no_ssh_check", "-q", "--quiet", action="store_true", help=argparse.SUPPRESS)
    add("--log_level", help=argparse.SUPPRESS)
    for flag in _REFUSED:
        add(flag, nargs="?", action=_Refuse, help=argparse.SUPPRESS)
    return parser
