"""Tensors that are not in memory, and of which any run of elements can be read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.text import printable
from shardwise._model.parallel.splits import Split


class Source(ABC):
    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: str
    """This names the tensor and its file, for messages."""

    @abstractmethod
    def read(self, begin: int, size: int) -> torch.Tensor:
        """Returns these elements of the flattened tensor, on the CPU."""

    def read_all(self) -> torch.Tensor:
        return self.read(0, math.prod(self.shape)).view(self.shape)


class Stored(Source):
    def __init__(self, path: Path, file: core.SafetensorsFile, entry: core.FileEntry) -> None:
        self._file, self._offset = file, entry.offset
        self.shape, self.origin = tuple(entry.shape), f"'{entry.name}' in '{printable(path)}'"
        if not hasattr(torch, entry.dtype):
            raise InvalidInput(f"{self.origin} is {entry.dtype}, which this PyTorch lacks")
        self.dtype = getattr(torch, entry.dtype)

    def read(self, begin: int, size: int) -> torch.Tensor:
        values = torch.empty(size, dtype=self.dtype, device="cpu")
        if size > 0:
            self._file.read_into(self._offset + begin * self.dtype.itemsize, to_core(values))
        return values


class Joined(Source):
    """This is `torch.cat` or `torch.stack` of its parts, as a layer's experts often are."""

    def __init__(self, parts: Sequence[Source], dim: int, *, stacks: bool) -> None:
        blanks = [torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts]
        self.origin = f"{parts[0].origin}, joined with {len(parts) - 1} more,"
        try:
            joined = (torch.stack if stacks else torch.cat)(blanks, dim)
        except (RuntimeError, IndexError) as error:
            shapes = [part.shape for part in parts]
            odd = min(reversed(parts), key=lambda part: shapes.count(part.shape))
            raise InvalidInput(
                f"{odd.origin} has shape {list(odd.shape)}, unlike those that it is joined with"
            ) from error
        self.shape, self.dtype = tuple(joined.shape), joined.dtype
        # Flattened before `dim`, each row of the result is one row of each part in turn.
        rows = math.prod(self.shape[:dim])
        self._parts = [(part, math.prod(part.shape) // max(rows, 1)) for part in parts]
        self._width = sum(width for _, width in self._parts)

    def read(self, begin: int, size: int) -> torch.Tensor:
        values, done = torch.empty(size, dtype=self.dtype, device="cpu"), 0
        while done < size:
            row, first = divmod(begin + done, self._width)
            rows = max((size - done) // self._width, 1) if first == 0 else 1
            last = min(self._width, first + size - done)
            target, start = values[done : done + rows * (last - first)].view(rows, -1), 0
            for part, width in self._parts:
                low, high = max(first, start), min(last, start + width)
                if low < high:
                    read = part.read(row * width + low - start, rows * (high - low))
                    target[:, low - first : high - first] = read.view(rows, -1)
                start += width
            done += target.numel()
        return values


class Sliced(Source):
    """This is one rank's slice of a split tensor. It reads whole rows of the first dimension."""

    def __init__(self, whole: Source, split: Split) -> None:
        self._whole, self._split = whole, split
        self.shape = tuple(sum(map(len, runs)) for runs in split.runs)
        self.dtype, self.origin = whole.dtype, whole.origin

    def read(self, begin: int, size: int) -> torch.Tensor:
        if size == 0:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        row_shape, width = self._whole.shape[1:], math.prod(self.shape[1:])
        first, end = begin // width, -(-(begin + size) // width)
        parts, before = [], 0
        for run in self._split.runs[0]:
            if rows := run[max(first - before, 0) : max(end - before, 0)]:
                stride = math.prod(row_shape)
                read = self._whole.read(rows.start * stride, len(rows) * stride)
                parts.append(self._split.slice_of(read.view(-1, *row_shape), first_dim=1))
            before += len(run)
        return torch.cat(parts).view(-1)[begin - first * width :][:size]


@dataclass
class Computed(Source):
    """This has no such simple relation to what is stored, so it is whole while it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: str
    compute: Callable[[], torch.Tensor]

    def read(self, begin: int, size: int) -> torch.Tensor:
        return self.compute().view(-1)[begin : begin + size].clone()
