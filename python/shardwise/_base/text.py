"""Wording that several commands share."""

import re


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: object) -> str:
    """Bytes of a path that are not UTF-8 are written out, as the core writes them."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) - 0xDC00:x}", str(text))
