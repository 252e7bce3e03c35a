"""The text to learn from: reading it, holding some out, and cutting it into sequences."""

import codecs
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardwise import InvalidInput
from shardwise.demo.settings import CONTEXT

Bytes = NDArray[np.uint8]

_WINDOW = CONTEXT + 1  # the last byte is only a target
_HELD_OUT = 10  # one part in this many
MIN_BYTES = _HELD_OUT * _WINDOW
MAX_BYTES = 64 * 2**20  # every rank holds a copy, and a run reads far less

# UTF-32's little-endian mark is covered too, because it begins with UTF-16's.
_BYTE_ORDER_MARKS = (codecs.BOM_UTF32_BE, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF8)


@dataclass(frozen=True)
class Corpus:
    """A text as bytes, its last tenth held out for validation."""

    name: str
    training: Bytes
    validation: Bytes

    @classmethod
    def from_bytes(cls, name: str, text: bytes) -> "Corpus":
        if not text.strip():
            raise InvalidInput(f"{name} is empty; the demo needs {MIN_BYTES} bytes of text or more")
        if len(text) < MIN_BYTES:
            raise InvalidInput(
                f"{name} is too short: it has {len(text)} bytes, "
                f"and the demo needs {MIN_BYTES} or more"
            )
        data = np.frombuffer(text, dtype=np.uint8)
        cut = len(data) - len(data) // _HELD_OUT
        return cls(name, data[:cut], data[cut:])

    @classmethod
    def from_file(cls, path: Path) -> "Corpus":
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_BYTES)
                whole = not file.read(1)
        except IsADirectoryError:
            raise InvalidInput(f"{path} is a folder; name one text file") from None
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
        text = _normalize(raw)
        if b"\0" in text:
            raise InvalidInput(f"{path} is not plain text: it has zero bytes; save it as UTF-8")
        name = str(path) if whole else f"the first {MAX_BYTES // 2**20} MiB of {path}"
        return cls.from_bytes(name, text)

    @classmethod
    def python_reference(cls) -> "Corpus":
        """The topics that Python's ``help()`` shows."""
        from pydoc_data.topics import topics

        # Topics quote each other at length, which would leak training text into validation.
        text = "\n\n".join(dict.fromkeys("\n".join(topics.values()).split("\n\n")))
        # Drop rules and padding: a small model that starts on a run of them never leaves it.
        text = re.sub(r"(?m)^[-+=*~ ]{4,}\n", "", text)
        text = re.sub(r" {2,}", " ", text)
        return cls.from_bytes("Python's reference topics", text.encode())

    def training_batch(self, size: int, *, seed: int, step: int) -> Bytes:
        """``size`` random sequences. They depend on nothing else, so any process can draw them."""
        windows = sliding_window_view(self.training, _WINDOW)
        return windows[np.random.default_rng([seed, step]).integers(len(windows), size=size)]

    def validation_batch(self, limit: int) -> Bytes:
        """Up to ``limit`` sequences, spread evenly over the held-out text."""
        windows = sliding_window_view(self.validation, _WINDOW)[::CONTEXT]
        return windows[np.linspace(0, len(windows) - 1, min(limit, len(windows)), dtype=int)]


def _normalize(raw: bytes) -> bytes:
    """Give one text the same bytes whichever editor saved it. Unmarked encodings stay as is."""
    if raw.startswith(_BYTE_ORDER_MARKS):
        raw = raw.decode(json.detect_encoding(raw), errors="replace").encode()
    return raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
