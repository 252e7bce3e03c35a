"""Sizes, labelled paragraphs and tables, as `explain` prints them."""

import textwrap
from collections.abc import Mapping, Sequence

_WIDTH = 100
_LABEL = 12


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 2}f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"


def labelled(rows: Mapping[str, Sequence[str]]) -> str:
    lines = []
    for label, items in rows.items():
        for number, item in enumerate(items):
            first = f"{label if number == 0 else '':{_LABEL}}"
            lines += textwrap.wrap(
                item, _WIDTH, initial_indent=first, subsequent_indent=" " * (_LABEL + 2)
            )
    return "\n".join(lines)


def table(columns: Mapping[str, Sequence[str]]) -> str:
    """The last column is text, and is never wrapped, so that it can be copied."""
    *numbers, text = ([title, *cells] for title, cells in columns.items())
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in numbers]
    return "\n".join("  ".join(row) for row in zip(*aligned, text, strict=True))
