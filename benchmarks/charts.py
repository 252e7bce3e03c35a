"""The charts of the docs. Equal data gives an equal file."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from benchmarks.report import Comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[1] / "docs" / "results"


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # Here, so that ranks need not import it.

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", name: str) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardwise"}):
        figure.savefig(_DOCS / f"{name}.svg", metadata={"Date": None})


def draw_comparisons(comparisons: Sequence[Comparison], name: str) -> None:
    """A panel for each: bars to the medians, and whiskers over all samples."""
    bars = [len(comparison.samples) for comparison in comparisons]
    figure = new_figure(7.5, 0.24 * sum(bars) + len(bars))
    panels = figure.subplots(len(bars), height_ratios=bars, squeeze=False)[:, 0]
    for panel, comparison in zip(panels, comparisons, strict=True):
        for contender, samples in comparison.samples.items():
            middle = median(samples)
            spread = [[middle - min(samples)], [max(samples) - middle]]
            colour = "tab:blue" if contender.startswith("shardwise") else "silver"
            panel.barh(contender, middle, xerr=spread, color=colour, error_kw={"lw": 0.8})
        panel.invert_yaxis()
        panel.set_title(textwrap.fill(comparison.title, 70), loc="left", fontsize="medium")
        panel.set_xlabel(comparison.unit)
        panel.spines[["top", "right"]].set_visible(False)
    save_figure(figure, name)
