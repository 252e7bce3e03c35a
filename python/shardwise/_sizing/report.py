"""The answer to "what fits?", for a terminal and as JSON."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from shardwise._base.text import counted
from shardwise._sizing import search
from shardwise._sizing.costs import WITH_MOMENTUM, Costs, Traffic
from shardwise._sizing.job import Job
from shardwise._sizing.search import Choice, Remedy
from shardwise._sizing.terminal import labelled, size, table

_TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_LEFT_OUT = [
    "activations",
    "autocast's copies of weights",
    "the model's buffers",
    "the allocator's slack",
    "the memory of Python, CUDA and NCCL",
    "loading and saving",
]
_CHANGES = {
    "master_bits": "master_bits rounds the master weights stochastically",
    "state_bits": "state_bits rounds the optimizer's state stochastically",
    "exchange_bits": "exchange_bits rounds the gradients that shard groups exchange",
}


class Report:
    def __init__(self, job: Job, assumptions: list[str], *, lists_all: bool) -> None:
        self.job = job
        fitting = search.fitting(job)
        self.choices = fitting if lists_all else search.shortlist(fitting)
        self.unlisted = len(fitting) - len(self.choices)
        self.remedies = [] if fitting else search.remedies(job)
        self.assumptions = [*assumptions, *self._assumptions()]

    def as_json(self) -> dict[str, Any]:
        return {
            **asdict(self.job),
            "fits": [self._entry(choice) for choice in self.choices],
            "unlisted": self.unlisted,
            "would_fit": [
                {"with": remedy.change, "keywords": remedy.setting.keywords()}
                | {"changes_maths": list(remedy.setting.bits())}
                for remedy in self.remedies
            ],
            "left_out": _LEFT_OUT,
            "assumptions": self.assumptions,
        }

    def as_text(self) -> str:
        settings = [item.setting for item in self.choices] + [r.setting for r in self.remedies]
        changes = [
            text for name, text in _CHANGES.items() if any(name in s.bits() for s in settings)
        ]
        below = {
            "would fit": [_remedy(remedy) for remedy in self.remedies],
            "*": [f"changes the maths: {'; '.join(changes)}"] if changes else [],
            "use": self._advice(),
            "left out": [
                f"{', '.join(_LEFT_OUT[:-1])}, and {_LEFT_OUT[-1]}. "
                "To set room aside for them, lower --memory"
            ],
            "assumed": self.assumptions,
        }
        middle = self._table() if self.choices else "Nothing fits."
        return "\n\n".join([labelled(self._header()), middle, labelled(below)])

    def _entry(self, choice: Choice) -> dict[str, Any]:
        costs = choice.costs
        return {
            "keywords": choice.setting.keywords(),
            "changes_maths": list(choice.setting.bits()),
            "needs_no_sync": self._needs_no_sync(choice),
            "device_bytes": costs.on_device,
            "free_bytes": self.job.memory - costs.on_device,
            "host_bytes": costs.on_host,
            "disk_bytes": costs.on_disk,
            **asdict(costs),
        }

    def _needs_no_sync(self, choice: Choice) -> bool:
        return "no_sync_gradients" in choice.costs.device

    def _header(self) -> dict[str, list[str]]:
        job = self.job
        name = f"{job.model.name}, " if job.model.name else ""
        optimizer = job.optimizer or f"{job.state_bytes:g} bytes of state per parameter"
        where = "a GPU" if job.device == "cuda" else "the CPU"
        host = f", and {size(job.cpu_memory)} of host memory per node" if job.cpu_memory else ""
        return {
            "model": [f"{name}{job.model.parameters:,} parameters in {job.dtype}"],
            "optimizer": [f"{optimizer}, with a step after every {_micro_batches(job)}"],
            "ranks": [
                f"{job.ranks} on {counted(job.hosts, 'node')}, "
                f"each with {size(job.memory)} on {where}{host}"
            ],
        }

    def _table(self) -> str:
        none = Traffic(0, 0)
        figures: dict[str, Callable[[Costs], int]] = {
            "node sends": lambda c: c.traffic.between_nodes,
            "node, 1-bit": lambda c: (c.compressed_traffic or none).between_nodes,
            "rank sends": lambda c: c.traffic.per_rank,
            "rank, 1-bit": lambda c: (c.compressed_traffic or none).per_rank,
            "device": lambda c: c.on_device,
            "free": lambda c: self.job.memory - c.on_device,
            "host": lambda c: c.on_host,
            "disk": lambda c: c.on_disk,
        }
        columns = {
            title: [size(n) if (n := figure(c.costs)) else "-" for c in self.choices]
            for title, figure in figures.items()
            if self.job.hosts > 1 or "node" not in title
            if self.job.is_compressed or "1-bit" not in title
        }
        columns[" "] = ["*" if choice.setting.bits() else "" for choice in self.choices]
        columns["keywords of shard"] = [str(choice.setting) for choice in self.choices]
        title = "These fit, least traffic first. Traffic is per step, and memory is a rank's peak."
        more = f"\n--all lists {self.unlisted} more, which give up more and send no less."
        return f"{title}\n{table(columns)}{more if self.unlisted else ''}"

    def _advice(self) -> list[str]:
        if not self.choices:
            return []
        job, settings = self.job, [choice.setting for choice in self.choices]
        dtype = f"param_dtype=torch.{_TORCH_DTYPES[job.dtype]}"
        exact = next((setting for setting in settings if not setting.bits()), settings[0])
        advice = [f"as in sw.shard(model, optimizer, {dtype}, {exact})"]
        if any(map(self._needs_no_sync, self.choices)):
            advice.append("at stages 0 and 1, run all micro-batches but the last in opt.no_sync()")
        if job.is_compressed and not all(c.costs.compressed_traffic for c in self.choices):
            advice.append(
                "a row without a 1-bit figure has one shard group, and compresses nothing"
            )
        if any(setting.offload == "disk" for setting in settings):
            advice.append("point offload_dir at a fast local disk")
        if job.model.parameters * (4 if job.dtype == "fp32" else 2) > job.memory:
            advice.append(
                "no rank can hold the model, so build it on the meta device, and pass weights= or "
                "init_fn="
            )
        return advice

    def _assumptions(self) -> list[str]:
        job = self.job
        found = ["all parameters are trained"]
        if job.optimizer == "muon":
            found.append("all parameters are Muon's; each of AdamW's has twice the state")
        if job.optimizer in WITH_MOMENTUM:
            found.append("the optimizer has momentum")
        if job.optimizer is None:
            found.append(
                "whole tensors divide evenly among the ranks, and the step makes no copies"
            )
        if job.hosts > 1:
            found.append("collectives run in rings, as NCCL's do; others send more between nodes")
        if job.cpu_memory is None and any(choice.costs.host for choice in self.choices):
            found.append("the host has room for the offload (--cpu-memory sets a limit)")
        return found


def _micro_batches(job: Job) -> str:
    return "micro-batch" if job.micro_batches == 1 else f"{job.micro_batches} micro-batches"


def _remedy(remedy: Remedy) -> str:
    flags = (
        f"--{name.replace('_', '-')} {_rounded_up(int(value)) if 'memory' in name else value}"
        for name, value in remedy.change.items()
    )
    return f"with {' '.join(flags)}: {remedy.setting}{' *' if remedy.setting.bits() else ''}"


def _rounded_up(count: int) -> str:
    """So that the figure is enough when it is given back as a flag."""
    if count < 2**30:
        return f"{math.ceil(count / 2**20)}MiB"
    return f"{math.ceil(10 * count / 2**30) / 10}GiB"
