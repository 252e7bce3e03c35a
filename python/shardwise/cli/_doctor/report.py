"""What the checks of a job found, and its text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from shardwise._base.text import counted
from shardwise._sizing.terminal import size
from shardwise.cli._doctor.storage import BYTES_PER_RANK


def spans(ranks: Sequence[int]) -> str:
    """Such as "ranks 0-3, 8"."""
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    texts = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(texts)}"


@dataclass
class Report:
    """Its fields are the keys of the JSON, which docs/reference/cli.md describes."""

    world_size: int
    ranks: list[dict[str, Any]] = field(default_factory=list)
    links: list[dict[str, Any]] = field(default_factory=list)
    storage: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def hosts(self) -> dict[str, list[int]]:
        return self._ranks_by([rank["host"] for rank in self.ranks])

    def add_problems(self, texts: Sequence[str]) -> None:
        """Takes a text for each of `ranks`, which is empty where all is well."""
        for text, ranks in self._ranks_by(texts).items():
            if text:
                self.problems.append(f"on {self._where(ranks)}: {' '.join(text.split())}")

    def grouped(self, texts: Sequence[str]) -> list[str]:
        """Takes a text for each of `ranks`. If they differ, each says where it holds."""
        groups = self._ranks_by(texts)
        if len(groups) == 1:
            return list(groups)
        return [f"{text} on {self._where(ranks)}" for text, ranks in groups.items()]

    def _ranks_by(self, texts: Sequence[str]) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for rank, text in zip(self.ranks, texts, strict=True):
            groups.setdefault(text, []).append(rank["rank"])
        return groups

    def _where(self, ranks: list[int]) -> str:
        if len(ranks) == self.world_size:
            return "all ranks"
        hosts = (name for name, there in self.hosts.items() if not set(there).isdisjoint(ranks))
        return f"{', '.join(hosts)} ({spans(ranks)})"

    def __str__(self) -> str:
        return "\n".join(
            f"{'' if number else name:12}{line}"
            for name, lines in self._sections()
            for number, line in enumerate(lines)
        )

    def _sections(self) -> Iterator[tuple[str, list[str]]]:
        arrived = "" if len(self.ranks) == self.world_size else f"{len(self.ranks)} of "
        job = f"{arrived}{counted(self.world_size, 'rank')} on {counted(len(self.hosts), 'host')}"
        yield "job", [job]
        yield "hosts", list(self._host_lines())
        for name in self.ranks[0]["versions"]:
            yield name, self.grouped([rank["versions"][name] for rank in self.ranks])
        for name in ("cpu", "gpu"):
            yield name, self.grouped([rank[name] or "none" for rank in self.ranks])
        unmeasured = "not measured" if self.world_size > 1 else "none, for one rank"
        yield "transport", list(map(_link_line, self.links)) or [unmeasured]
        yield "storage", [_storage_line(self.storage)] if self.storage else []
        yield from (("warning", [text]) for text in self.warnings)
        yield from (("PROBLEM", [text]) for text in self.problems)
        yield "result", [counted(len(self.problems), "problem") if self.problems else "no problems"]

    def _host_lines(self) -> Iterator[str]:
        places = [
            ", ".join(f"{name} {address}" for address, name in rank["addresses"].items())
            for rank in self.ranks
        ]
        pairs = zip(self.ranks, places, strict=True)
        texts = [f"{rank['host']}: Gloo on {place or 'no address'}" for rank, place in pairs]
        return (f"{text}; {spans(ranks)}" for text, ranks in self._ranks_by(texts).items())


def _link_line(link: dict[str, Any]) -> str:
    figures = f"{link['latency_seconds'] * 1e6:,.0f} us, {size(link['bytes_per_second'])}/s"
    return f"{link['name']}, {link['device'].upper()} tensors: {figures} over {link['transport']}"


def _storage_line(storage: dict[str, Any]) -> str:
    speeds = storage["bytes_per_second"]
    span = " to ".join(dict.fromkeys(f"{size(speed)}/s" for speed in (min(speeds), max(speeds))))
    verdict = "shared" if storage["usable"] else "NOT usable"
    return (
        f"{storage['folder']} is {verdict}; each rank wrote {BYTES_PER_RANK >> 20} MiB at {span}; "
        f"{size(storage['free_bytes'])} free"
    )
