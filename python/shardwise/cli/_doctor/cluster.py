"""Runs the checks on all ranks of a job, which all come to the same report."""

import os
import platform
import socket
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwise
from shardwise._base.errors import Error
from shardwise._base.native import core
from shardwise.cli._doctor import network, speed, storage
from shardwise.cli._doctor.install import trial_step
from shardwise.cli._doctor.job import Job
from shardwise.cli._doctor.report import Report, spans


def examine(job: Job, folder: Path | None) -> Report:
    """Collective."""
    report = Report(job.size)
    device = _own_device()
    answers = job.gather("ranks", _describe(job.rank, device))
    report.ranks = [answer for answer in answers if answer]
    _name_hosts(report)
    _compare_installs(report)
    can_connect = _check_network(report)
    if absent := [rank for rank, answer in enumerate(answers) if not answer]:
        report.problems.append(
            f"{spans(absent)} did not arrive within {job.timeout:g} s. Read the launcher's output "
            "on each host, or raise --timeout. To examine this install alone, pass --local"
        )
        return report
    if folder is not None:
        report.storage, problems = storage.examine(job, folder)
        if not _add_problems(report, problems, job):
            return report
    if can_connect and job.size > 1:
        all_have_gpus = all(rank["gpu"] and rank["gpu"].endswith("right") for rank in report.ranks)
        _measure(report, job, device if all_have_gpus else torch.device("cpu"))
    return report


def _own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Slurm may show each rank only its own GPU, and ranks may share one.
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def _describe(rank: int, device: torch.device) -> dict[str, Any]:
    addresses, problem = network.gloo_addresses()
    has_nccl = dist.is_nccl_available()
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "versions": {
            "shardwise": shardwise.__version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda or "none",
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "none",
        },
        "cpu": f"{core.cpu_target()} kernels; {trial_step('cpu')}",
        "gpu": _try_gpu(device) if device.type == "cuda" else None,
        "addresses": addresses,
        # The report does not keep these, which only lead to its problems.
        "network": network.identity(),
        "problems": {
            "gloo": problem and f"{problem}. {network.remedy()}",
            "loopback": f"{network.loopback_problem()}. {network.remedy()}",
            "nccl": network.nccl_problem() if has_nccl and device.type == "cuda" else "",
        },
    }


def _try_gpu(device: torch.device) -> str:
    try:
        torch.cuda.set_device(device)
        return f"{torch.cuda.get_device_name(device)}; {trial_step(str(device))}"
    except RuntimeError as error:
        return f"a trial step FAILED: {error}"


def _name_hosts(report: Report) -> None:
    """Machines or containers may have one name, and are then numbered."""
    networks: dict[str, list[str]] = {}
    for rank in report.ranks:
        seen = networks.setdefault(rank["host"], [])
        if rank["network"] not in seen:
            seen.append(rank["network"])
    for rank in report.ranks:
        if len(seen := networks[rank["host"]]) > 1:
            rank["host"] += f"#{seen.index(rank['network']) + 1}"
    report.warnings += [
        f"{len(seen)} hosts are named {name}, so shardwise takes them for one node when it divides "
        "the cores and chooses a reduction. Give each a name of its own"
        for name, seen in networks.items()
        if len(seen) > 1
    ]


def _compare_installs(report: Report) -> None:
    for name in report.ranks[0]["versions"]:
        versions = [rank["versions"][name] for rank in report.ranks]
        if len(set(versions)) > 1:
            # Python's bug-fix releases work together.
            is_harmless = name == "python" and len({v.rpartition(".")[0] for v in versions}) == 1
            (report.warnings if is_harmless else report.problems).append(
                f"the versions of {name} differ: {', but '.join(report.grouped(versions))}. "
                "Use one environment on all hosts"
            )
    for device in ("cpu", "gpu"):
        trials = [rank[device] or "right" for rank in report.ranks]
        report.add_problems(["" if t.endswith("right") else f"{device}: {t}" for t in trials])
    if any(rank["gpu"] for rank in report.ranks):
        problem = "no GPU, where other ranks have one. Check the driver and CUDA_VISIBLE_DEVICES"
        report.add_problems(["" if rank["gpu"] else problem for rank in report.ranks])


def _check_network(report: Report) -> bool:
    """Returns whether the ranks can hope to connect."""
    is_spread = len({rank.pop("network") for rank in report.ranks}) > 1
    found = []
    for rank in report.ranks:
        problems = rank.pop("problems")
        is_hidden = is_spread and any(map(network.is_loopback, rank["addresses"]))
        found.append(problems["gloo"] or (problems["loopback"] if is_hidden else problems["nccl"]))
    report.add_problems(found)
    return not any(found)


def _add_problems(report: Report, problems: Sequence[str | None], job: Job) -> bool:
    """Returns whether all ranks have answered."""
    gone = f"no answer any more, with --timeout {job.timeout:g}. Read the launcher's output there"
    report.add_problems([gone if problem is None else problem for problem in problems])
    return None not in problems


def _measure(report: Report, job: Job, device: torch.device) -> None:
    mine: dict[str, Any] = {"links": [], "problem": ""}
    try:
        mine["links"] = speed.measure(job, report.hosts, device)
    except Error as error:
        # The start of the message differs by rank, and names a call that the user did not make.
        cause = str(error).rpartition("every rank must call: ")[2]
        mine["problem"] = (
            f"the transport failed: {cause}. Ranks connect on ports that the system picks, so "
            "check the firewall, and that the addresses above reach each other"
        )
    answers = job.gather("links", mine, waits=2)
    _add_problems(report, [answer and answer["problem"] for answer in answers], job)
    links = [link for answer in answers if answer for link in answer["links"]]
    report.links = sorted(links, key=lambda link: ("job", "host", "pair").index(link["spans"]))
    for link in report.links:
        usual = statistics.median(
            other["bytes_per_second"]
            for other in links
            if all(other[key] == link[key] for key in ("spans", "device"))
        )
        if link["bytes_per_second"] < usual / 2:
            report.warnings.append(
                f"{link['name']}, {link['device'].upper()} tensors: less than half the median "
                "bandwidth of such links"
            )
