"""Paths that users give, and files that are written outside a checkpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core


def as_folder(path: object) -> Path:
    # Path("") would be the working directory.
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InvalidInput(f"path must name a folder, but is {path!r}")
    return Path(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is on the disk."""
    unfinished = path.with_name(f"{path.name}.new")
    try:
        # An object store writes only new files.
        unfinished.unlink(missing_ok=True)
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        unfinished.unlink(missing_ok=True)
        raise
    core.replace_file(unfinished, path)
