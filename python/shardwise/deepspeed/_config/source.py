"""From a config file, as people save them, to plain dicts."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import hjson
from hjson.decoder import make_scanner, mlscanstring, scantfnns

from shardwise._base.errors import InvalidInput

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000
MAX_UNQUOTED = 1024

Source = str | os.PathLike[str] | Mapping[str, Any]

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


def read(source: Source) -> dict[str, Any]:
    """A copy, with lists for tuples and strings for paths."""
    if isinstance(source, str | os.PathLike):
        source = _parse(_text_of(Path(source)))
    if not isinstance(source, Mapping):
        raise InvalidInput(f"it must be an object of keys, but is {type(source).__name__}")
    document: dict[str, Any] = _copy(source, depth=1, counter=itertools.count(1))
    return document


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(getattr(error, "strerror", None) or str(error)) from None
    if len(content) > MAX_BYTES:
        raise InvalidInput(f"it is larger than {MAX_BYTES // 1024} KiB")
    # A comment may be in any code page. Anywhere else, what cannot be decoded is refused later.
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text.strip():
        raise InvalidInput("it is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str) -> Any:
    try:
        return _Decoder().decode(text)
    except hjson.HjsonDecodeError as error:
        # Its messages may quote a whole line, and lack the argument of their own format.
        cause = error.msg.replace(" %r", "").removesuffix(" at")[:200]
        raise InvalidInput(f"line {error.lineno}, column {error.colno}: {cause}") from None
    except RecursionError:
        raise InvalidInput(_TOO_DEEP) from None
    except InvalidInput:
        raise
    except (OverflowError, ValueError):
        raise InvalidInput("it has a number that is out of range") from None
    except IndexError:
        raise InvalidInput("it ends in the middle of a value or a comment") from None


class _Decoder(hjson.HjsonDecoder):  # type: ignore[misc]
    """Bounds the two places where hjson's time is quadratic in the length of a line."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=_without_duplicates)
        self.parse_tfnns, self.parse_mlstring = _unquoted, _multiline
        self.scan_once, self.scan_object_once = make_scanner(self)


def _unquoted(context: Any, text: str, start: int) -> Any:
    """At each comma or bracket in such a value, hjson reads it again from its start."""
    end = 0
    with suppress(hjson.HjsonDecodeError):  # It comes again below, with its true position.
        _, end = scantfnns(context, text[start : start + MAX_UNQUOTED + 1], 0)
    if end > MAX_UNQUOTED:
        cause = f"a value without quotes is longer than {MAX_UNQUOTED} characters"
        raise hjson.HjsonDecodeError(cause, text, start)
    return scantfnns(context, text, start)


def _multiline(text: str, start: int) -> Any:
    """For each such string, hjson walks back to the start of its line."""
    if start > MAX_UNQUOTED and "\n" not in text[start - MAX_UNQUOTED : start]:
        cause = f"a string in triple quotes starts past column {MAX_UNQUOTED}"
        raise hjson.HjsonDecodeError(cause, text, start)
    return mlscanstring(text, start)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise InvalidInput(f"the key {key[:80]!r} is given twice; remove one")
        document[key] = value
    return document


def _copy(value: Any, depth: int, counter: Iterator[int]) -> Any:
    """Counts as it goes, since a dict from a program may hold itself, or one list many times."""
    if next(counter) > MAX_VALUES:
        raise InvalidInput(f"it has more than {MAX_VALUES:,} values")
    if isinstance(value, Mapping | list | tuple) and depth > MAX_DEPTH:
        raise InvalidInput(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): _copy(item, depth + 1, counter) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, depth + 1, counter) for item in value]
    if isinstance(value, str) and _UNDECODABLE in value:
        raise InvalidInput(f"{value[:80]!r} is not UTF-8; save the file as that")
    return os.fspath(value) if isinstance(value, os.PathLike) else value
