"""Reads a file of `torch.save`, and runs nothing that it names.

The reader is torch's restricted one. Each class or function that it does not know is replaced by
an inert record of the arguments and fields that the file has for it.
"""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from shardwise._base.errors import InvalidInput

_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


class Inert:
    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    fields: Any = None

    def __new__(cls, *arguments: Any) -> "Inert":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields


def _stand_in(name: str) -> Any:
    # Each needs an identity of its own, since torch keeps them in a set.
    if name in _NUMPY_SCALARS:
        return lambda dtype, content: _numpy_scalar(dtype, content)
    if name == "collections.defaultdict":
        return lambda *_: {}
    return type("Inert", (Inert,), {"origin": name})


def _numpy_scalar(dtype: Inert, content: bytes) -> Any:
    code = str(dtype.arguments[0])
    return np.frombuffer(content, code)[0] if re.fullmatch(r"[biufc]\d+", code) else dtype


def _verify(path: Path) -> None:
    """torch writes checksums, unless told to leave them 0, but does not compare them."""
    with zipfile.ZipFile(path) as archive:
        if any(member.CRC for member in archive.infolist()) and (name := archive.testzip()):
            raise InvalidInput(f"it is damaged: {name[:80]!r} does not match its checksum")


def read(path: Path) -> dict[str, Any]:
    """Tensors are mapped from the file, not read."""
    try:
        if not path.is_file() or not zipfile.is_zipfile(path):
            raise InvalidInput("it is cut short, or torch.save did not write it")
        _verify(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(_stand_in(name), name) for name in names]
        with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
            # torch maps a file only by its name, and only if that is UTF-8.
            alias = f"/proc/self/fd/{file.fileno()}"
            content = torch.load(alias, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        # torch's text goes on to suggest loading without the restriction.
        detail = re.search(r"(Trying to load|WeightsUnpickler error:)[^\n]*", str(error))
        cause = f" ({detail[0][:200]})" if detail else ""
        raise InvalidInput(f"'{path}' cannot be read without running code{cause}") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise InvalidInput(
            f"'{path}' cannot be read: {str(error)[:200] or type(error).__name__}"
        ) from error
    if not isinstance(content, dict):
        raise InvalidInput(f"'{path}' is not a DeepSpeed checkpoint file")
    return content
