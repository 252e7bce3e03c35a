"""Wording that several messages share."""

import re
from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def first_and_more(names: Sequence[str]) -> str:
    return f"'{names[0]}'" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def printable(text: object) -> str:
    """Bytes of a path that are not UTF-8 are written out, as the core writes them."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) - 0xDC00:x}", str(text))
