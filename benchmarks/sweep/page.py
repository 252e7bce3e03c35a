"""The sweep's results as a page of the docs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from textwrap import fill

import shardwise as sw
from benchmarks.sweep.run import Results
from shardwise._check.problem import STEPS

_LIBRARIES = ("torch", "timm", "pytorch-optimizer")

_INTRODUCTION = """\
# Optimizer sweep

`make sweep` writes this page. It trains every optimizer of {libraries} for {steps} steps: in one
process, and under `shard` at stage 2 on 2 and on 3 CPU ranks. The problem and the measures are
those of [`shardwise check`](../guides/custom-optimizers.md#checking-an-optimizer). timm's optimizers get a
rate and a weight decay of 0.01; the others keep their defaults, and wrappers go around AdamW.

{summary}

| Column | Meaning |
|---|---|
| Needs | `element`: right on flat slices too. `tensor`: each tensor whole on one owner. `all`: every rank holds all state, for the reason given. |
| Distance | ‖w − w_ref‖ / ‖w_ref − w_start‖ under `shard`: the worst tensor, on the worst of the five ranks. 0 means the same bits. |
| Flat | The same distance when the optimizer gets a flat slice of each tensor, as it does from a ZeRO that flattens. shardwise never does this to them. |
| State | Bytes per parameter in one process. |
| Resumes | Whether the optimizer's own `state_dict` restores it, in one process. |
"""  # noqa: E501, RUF001


def summary(results: Results) -> str:
    reports = results.reports.values()
    needs = Counter(report.needs for report in reports)
    exact = sum(report.distance == 0 for report in reports)
    matching = sum(report.matches for report in reports)
    by_spread = sum(report.matches and report.spread is not None for report in reports)
    return (
        f"{len(reports) + len(results.failed)} optimizers and variants run in a plain loop. "
        f"Sharded, {exact} give the same bits as one process, {matching - exact - by_spread} are "
        f"within rounding and {by_spread} within their own spread; {len(reports) - matching} "
        f"differ and {len(results.failed)} raise an error. {needs['element']} need one element, "
        f"{needs['tensor']} their whole tensor and {needs['all']} all tensors."
    )


def page(results: Results) -> str:
    *others, last = (f"{name} {version(name).partition('+')[0]}" for name in _LIBRARIES)
    libraries = f"{', '.join(others)} and {last}"
    parts = [
        _INTRODUCTION.format(libraries=libraries, steps=STEPS, summary=fill(summary(results), 100))
    ]
    headings = ("Optimizer", "Needs", "Distance", "Flat", "State", "Resumes", "Why all")
    for library in _LIBRARIES:
        rows = [_row(e.label, r) for e, r in results.reports.items() if e.library == library]
        parts.append(_section(library, headings, rows))
    for title, reasons in (("Errors on ranks", results.failed), ("Not run", results.left_out)):
        alike: dict[str, list[str]] = {}
        for entry, reason in reasons.items():
            alike.setdefault(reason, []).append(f"`{entry}`")
        rows = [[", ".join(names), reason] for reason, names in alike.items()]
        parts.append(_section(title, ("Optimizer", "Reason"), rows))
    return "\n".join(filter(None, parts))


def _row(label: str, report: sw.CheckReport) -> list[str]:
    spread = "" if report.spread is None else f" (own spread {report.spread:.1g})"
    return [
        f"`{label}`",
        report.needs,
        f"{report.distance:.1g}{spread}{'' if report.matches else ' **differs**'}",
        "raises" if report.flat_distance is None else f"{report.flat_distance:.2g}",
        f"{report.state_bytes_per_parameter:.1f}",
        "yes" if report.state_dict_restores else "no",
        report.reason.removeprefix("the probe ").removeprefix("found that ")
        if report.needs == "all"
        else "",
    ]


def _section(title: str, headings: Sequence[str], rows: Sequence[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(c.replace('|', '/') for c in row)} |\n" for row in (headings, *rows)]
    lines.insert(1, f"{'|---' * len(headings)}|\n")
    return f"## {title}\n\n{''.join(lines)}" if rows else ""
