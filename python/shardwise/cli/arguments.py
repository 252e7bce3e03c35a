"""Argument parsing that the subcommands share."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

Value = TypeVar("Value")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, where argparse would print the whole usage first."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see '{self.prog} --help')\n")


def checked(
    convert: Callable[[str], Value], accepts: Callable[[Value], bool], mistake: str
) -> Callable[[str], Value]:
    """Makes an argparse ``type``. ``mistake`` is the message for a bad text, as a format string."""

    def parse(text: str) -> Value:
        with suppress(ValueError):
            if accepts(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(mistake.format(text))

    return parse


def whole_number(low: int, high: float = math.inf) -> Callable[[str], int]:
    """Makes an argparse ``type`` for the integers from ``low`` to ``high``, both included."""
    allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    return checked(
        int, lambda n: low <= n <= high, f"expected a whole number {allowed}, got {{!r}}"
    )
