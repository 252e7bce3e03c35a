"""Copies stored tensors into a model, or at stage 3 into this rank's shards."""

from collections.abc import Iterator

import torch

from shardwise._base.torch_compat import local_of
from shardwise._model.loading.sources import Source
from shardwise._model.stage3.unsharding import unsharding_of

_ELEMENTS_PER_READ = 1 << 22


def fill(sources: dict[torch.Tensor, Source], shows_progress: bool) -> None:
    # Most programs never get here, and need not wait for this import.
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("shardwise: reading weights", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True))
    bar.add_task("", total=sum(local_of(tensor).nbytes for tensor in sources))
    if shows_progress:
        bar.start()
    try:
        for tensor, source in sources.items():
            for begin, target in _targets(tensor):
                target.copy_(source.read(begin, target.numel()).view(target.shape))
            torch.autograd.graph.increment_version(tensor)
            bar.advance(bar.task_ids[0], local_of(tensor).nbytes)
    finally:
        if shows_progress:
            bar.stop()


def _targets(tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields the parts that this rank holds, each with the position of its first element."""
    if unsharding := unsharding_of(tensor):
        yield from unsharding.pieces_to_fill(tensor)
    elif (local := local_of(tensor).detach()).is_contiguous():
        for begin in range(0, local.numel(), _ELEMENTS_PER_READ):
            yield begin, local.view(-1)[begin : begin + _ELEMENTS_PER_READ]
    else:
        yield 0, local
