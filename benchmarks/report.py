"""Tables of medians and spread, and the targets that they meet or miss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Samples = Mapping[str, Sequence[float]]  # by contender


@dataclass(frozen=True)
class Target:
    """A measured value and the bound that it should respect."""

    label: str
    value: float
    bound: float
    unit: str
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.bound if self.at_most else self.value >= self.bound


@dataclass(frozen=True)
class Comparison:
    """One table. Lower samples are better."""

    title: str
    unit: str
    samples: Samples
    targets: Sequence[Target] = ()
    is_charted: bool = True


def share(samples: Samples, ours: str, other: str, at_most: float, what: str = "Time") -> Target:
    """The time or memory of ``ours`` as a multiple of the other's."""
    ratio = median(samples[ours]) / median(samples[other])
    return Target(f"{what} against {other}", ratio, at_most, "x", at_most=True)


def speedup(times: Samples, ours: str, rivals: Iterable[str], at_least: float) -> Target:
    """The speed of ``ours`` as a multiple of its fastest rival's."""
    fastest = min(rivals, key=lambda name: median(times[name]))
    ratio = median(times[fastest]) / median(times[ours])
    return Target(f"Speed against {fastest}", ratio, at_least, "x")


def print_comparison(comparison: Comparison) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column(comparison.unit)
    for heading in ("median", "min to max", "n", "ratio"):
        table.add_column(heading, justify="right")
    first = median(next(iter(comparison.samples.values())))
    for name, samples in comparison.samples.items():
        middle = median(samples)
        digits = 1 if middle >= 10 else 2  # A GPU's step takes about a millisecond.
        spread = f"{min(samples):.{digits}f} to {max(samples):.{digits}f}"
        ratio = f"{middle / first:.2f}" if first else "-"
        table.add_row(name, f"{middle:.{digits}f}", spread, str(len(samples)), ratio)

    console = Console(highlight=False, markup=False)
    console.print()
    console.print(comparison.title, style="bold", soft_wrap=True)
    console.print(table)
    for target in comparison.targets:
        relation = "at most" if target.at_most else "at least"
        line = Text.assemble(
            f"{target.label}: {target.value:.2f}{target.unit}; ",
            f"target {relation} {target.bound:g}{target.unit}: ",
            ("met", "bold green") if target.met else ("missed", "bold red"),
        )
        console.print(line, soft_wrap=True)
