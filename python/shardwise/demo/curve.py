"""The training loss as a chart of characters."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

_ROWS = 8
# Each character fills its cell further than the one before it.
_BLOCKS, _ASCII = " ▁▂▃▄▅▆▇█", " .:"


def loss_curve(losses: Sequence[float], last_step: int, width: int, *, ascii_only: bool) -> str:
    """Draws the losses of the steps up to `last_step`, in lines of at most `width` characters.

    A column shows the mean of its steps, and stays empty if that is not finite.
    """
    finite = [loss for loss in losses if math.isfinite(loss)]
    margin = len(f"{max(finite, default=0):.2f} ")
    means = _column_means(losses, max(1, width - margin))
    drawn = [mean for mean in means if math.isfinite(mean)]
    if not drawn:
        return "No finite loss to draw." if losses else "The checkpoint has no losses to draw."

    marks = _ASCII if ascii_only else _BLOCKS
    low, high, per_row = min(drawn), max(drawn), len(marks) - 1
    # The lowest loss still gets the smallest mark, to tell it from an empty column.
    scale = (_ROWS * per_row - 1) / (high - low) if high > low else 0
    heights = [1 + round((mean - low) * scale) if math.isfinite(mean) else 0 for mean in means]

    labels = {_ROWS - 1: f"{high:.2f} " if high > low else "", 0: f"{low:.2f} "}
    lines = [
        labels.get(row, "").rjust(margin)
        + "".join(marks[min(max(height - row * per_row, 0), per_row)] for height in heights)
        for row in reversed(range(_ROWS))
    ]
    first = f"step {last_step - len(losses) + 1} "
    lines.append(" " * margin + first + str(last_step).rjust(len(means) - len(first)))
    return "\n".join(line.rstrip() for line in lines)


def _column_means(losses: Sequence[float], columns: int) -> list[float]:
    """With fewer steps than columns, a step takes several."""
    if not losses:
        return []
    edges = [column * len(losses) // columns for column in range(columns + 1)]
    return [fmean(losses[begin : max(end, begin + 1)]) for begin, end in pairwise(edges)]
