"""The values of tensors, of which every rank of the job keeps an equal part.

Ranks work in rounds. In each, every rank says what it writes, what it reads and where it waits.
All take part in every transfer, so one rank may read while the others wait in `meet`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardwise._base.errors import Error, InvalidInput
from shardwise._base.heap import return_free_heap, unmap_weight_files
from shardwise._distributed.transport import job_communicator
from shardwise._model.presharding.chunks import Chunk, Home, InMemory, keep

# A tensor travels in chunks of this many elements, which bounds the memory in flight.
CHUNK = 1 << 21
_TRIM_EVERY = 16 << 20


@dataclass
class _Shards:
    numel: int
    dtype: torch.dtype
    chunks: list[Chunk | None] = field(default_factory=list)
    """This rank's bytes of each chunk. One of zeros, as fresh memory is, needs none."""


@dataclass
class Read:
    key: int
    begin: int
    target: torch.Tensor
    """It is flat, and may have another dtype or device than what was written."""


class Store:
    def __init__(self, device: torch.device) -> None:
        """Messages are on `device`."""
        self.device = device
        self.home: Home = device
        """New shards are kept here."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._ranks = job_communicator()
        self._tensors: dict[int, _Shards] = {}
        self._writes: dict[int, tuple[torch.Tensor, torch.dtype]] = {}
        self._drops: list[int] = []
        self._dropped_by: dict[int, int] = {}
        self._moved = 0
        self._uses_disk, self._failure = False, ""

    def __contains__(self, key: int) -> bool:
        return key in self._tensors

    def is_zero(self, key: int) -> bool:
        return all(chunk is None for chunk in self._tensors[key].chunks)

    def write(self, key: int, values: torch.Tensor, dtype: torch.dtype) -> None:
        """They are converted and sent in the next round."""
        self._writes[key] = values, dtype

    def drop(self, key: int) -> None:
        """The shards go once every rank has said so, since the others may still read them."""
        self._drops.append(key)

    def read(self, reads: Sequence[Read]) -> None:
        """Takes one round, in which the other ranks may read something else, or wait."""
        if failure := self._round(reads, None)[1]:
            raise Error(failure)

    def meet(self, place: str, note: Any = None) -> list[Any]:
        """Serves the other ranks until all are at this place. Returns each one's note."""
        places: list[str | None] = [None]
        failure = ""
        while None in places:
            # A rank that has raised may still come here, so this one must stay until it has.
            ranks, latest = self._round((), place, note)
            failure = failure or latest
            places = [rank["place"] for rank in ranks]
        if failure:
            raise Error(failure)
        if other := next((rank for rank, at in enumerate(places) if at != places[0]), 0):
            raise InvalidInput(
                "every rank must build and gather a sharded model in the same way, but rank 0 "
                f"{places[0]} while rank {other} {places[other]}"
            )
        return [rank["note"] for rank in ranks]

    def _round(
        self, reads: Sequence[Read], place: str | None, note: Any = None
    ) -> tuple[list[Any], str]:
        """Returns what each rank has said, and why a rank's disk has failed, if one has."""
        self._uses_disk |= isinstance(self.home, Path)
        writes, drops, self._writes, self._drops = self._writes, self._drops, {}, []
        readers: dict[tuple[int, int], list[Read]] = {}
        for read in reads:
            for chunk in range(read.begin // CHUNK, -(-(read.begin + len(read.target)) // CHUNK)):
                readers.setdefault((read.key, chunk), []).append(read)
        own = {
            "place": place,
            "note": note,
            "writes": [
                [key, values.numel(), str(dtype)] for key, (values, dtype) in writes.items()
            ],
            "reads": list(readers),
            "drops": drops,
            "uses_disk": self._uses_disk,
        }
        ranks = self._exchange(own)
        for writer, rank in enumerate(ranks):
            for key, numel, dtype in rank["writes"]:
                shards = self._tensors[key] = _Shards(numel, getattr(torch, dtype.split(".")[1]))
                flat = writes.pop(key)[0].reshape(-1) if writer == self.rank else None
                self._scatter(shards, writer, flat)
        for key, chunk in sorted({tuple(read) for rank in ranks for read in rank["reads"]}):
            values = self._gather(self._tensors[key], chunk)
            for read in readers.get((key, chunk), ()):
                start = chunk * CHUNK - read.begin
                target = read.target[max(start, 0) : start + len(values)]
                target.copy_(values[max(-start, 0) :][: len(target)])
        for key in (key for rank in ranks for key in rank["drops"]):
            self._dropped_by[key] = self._dropped_by.get(key, 0) + 1
            if self._dropped_by[key] == self.size:
                del self._dropped_by[key]
                self._tensors.pop(key, None)
        has_moved = any(rank["writes"] or rank["reads"] for rank in ranks)
        if not (has_moved and any(rank["uses_disk"] for rank in ranks)):
            return ranks, ""
        failure, self._failure = self._failure, ""
        return ranks, self._ranks.first_error(failure)

    def _exchange(self, own: Any) -> list[Any]:
        return [json.loads(text) for text in self._ranks.gather_texts(json.dumps(own))]

    def _scatter(self, shards: _Shards, writer: int, values: torch.Tensor | None) -> None:
        for begin in range(0, shards.numel, CHUNK):
            given = None if values is None else values[begin : begin + CHUNK]
            data = None if given is None else given.to(shards.dtype).contiguous().view(torch.uint8)
            kept = None
            if self._exchange(data is not None and bool(data.any()))[writer]:
                size = -(-min(CHUNK, shards.numel - begin) * shards.dtype.itemsize // self.size)
                own, parts = torch.empty(size, dtype=torch.uint8, device=self.device), None
                if data is not None:
                    padded = own.new_empty(self.size * size)
                    padded[: len(data)] = data
                    parts = list(padded.view(self.size, size))
                dist.scatter(own, parts, writer)
                kept = self._keep(own)
            shards.chunks.append(kept)
            self._count_moved(min(CHUNK, shards.numel - begin) * shards.dtype.itemsize)

    def _keep(self, values: torch.Tensor) -> Chunk:
        try:
            return keep(values, self.home)
        except InvalidInput as error:
            self._failure = self._failure or str(error)
            return InMemory(values)

    def _values_of(self, chunk: Chunk) -> torch.Tensor:
        """The other ranks wait for this one's part, so a failure waits for the round's end."""
        try:
            return chunk.read()
        except Error as error:
            self._failure = self._failure or str(error)
            return torch.zeros(chunk.size, dtype=torch.uint8, device=self.device)

    def _count_moved(self, size: int) -> None:
        """What the values came from would pile up to the whole model, in the heap or as a file."""
        self._moved += size
        if self._moved > _TRIM_EVERY:
            self._moved = 0
            return_free_heap()
            unmap_weight_files()

    def _gather(self, shards: _Shards, chunk: int) -> torch.Tensor:
        numel, own = min(CHUNK, shards.numel - chunk * CHUNK), shards.chunks[chunk]
        if own is None:
            return torch.zeros(1, dtype=shards.dtype, device="cpu").expand(numel)
        whole = torch.empty(self.size, own.size, dtype=torch.uint8, device=self.device)
        dist.all_gather(list(whole), self._values_of(own).to(self.device))
        return whole.view(-1)[: numel * shards.dtype.itemsize].view(shards.dtype)
