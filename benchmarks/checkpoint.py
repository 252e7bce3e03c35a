"""Saving and loading GPT-2 small with AdamW on 2 ranks, against torch.distributed.checkpoint."""

import argparse
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shardwise as sw
from benchmarks.machine import confine_to_one_core, peak_resident_bytes, reset_peak
from benchmarks.models import MODELS
from benchmarks.report import Comparison, Target, speedup
from benchmarks.timing import milliseconds, take_turns
from shardwise._distributed.launch import run_on_ranks
from shardwise.cli.arguments import whole_number

RANKS = 2
OURS = "shardwise"
RIVALS = {"DCP, state sharded": False, "DCP, weights sharded too": True}
SAVE = "Saving into a new folder, synced to the disk"
BLOCKED = "Saving in the background, until the call returns"
WARM_LOAD = "Loading from the page cache"
COLD_LOAD = "Loading after the files have left the page cache"


@dataclass(frozen=True)
class Contender:
    save: Callable[[Path], object]
    load: Callable[[Path], object]
    start_save: Callable[[Path], Callable[[], object]]  # returns what waits for the end


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    extra_bytes: int


Measurements = dict[tuple[str, str], list[Measurement]]  # by operation and contender


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--saves",
        type=whole_number(1),
        default=5,
        metavar="N",
        help="turns that each contender gets (default: %(default)s)",
    )
    group.add_argument(
        "--folder",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="a folder on the disk to measure, with 2 GB free (default: the working directory)",
    )


def run(args: argparse.Namespace) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory(prefix="shardwise-benchmark-", dir=args.folder) as folder:
        ranks = run_on_ranks(partial(_measure, Path(folder).resolve(), args.saves), RANKS)

    names = [OURS, *RIVALS]
    extra: dict[str, list[float]] = {name: [] for name in names}
    copies: dict[str, list[float]] = {name: [] for name in names}
    for operation in (SAVE, BLOCKED, WARM_LOAD, COLD_LOAD):
        times, peaks = {}, copies if operation == BLOCKED else extra
        for name in names:
            turns = list(zip(*(rank[operation, name] for rank in ranks), strict=True))
            times[name] = [max(m.milliseconds for m in turn) for turn in turns]
            peaks[name] += [max(m.extra_bytes for m in turn) / 1e6 for turn in turns]
        yield Comparison(
            f"{operation}: GPT-2 small, fp32, AdamW, {RANKS} ranks of one core",
            "ms",
            times,
            [speedup(times, OURS, [rival], at_least=1) for rival in RIVALS],
        )
    yield Comparison(
        "Peak resident memory of the fuller rank above its level before the call",
        "MB",
        extra,
        [Target("Highest peak", max(extra[OURS]), 256, " MB", at_most=True)],
    )
    yield Comparison("The same for the call that saves in the background", "MB", copies)


def _measure(folder: Path, turns: int) -> Measurements:
    """Runs on each rank."""
    confine_to_one_core(dist.get_rank())
    torch.manual_seed(0)
    model = MODELS["gpt2"].build()
    contenders = {name: _torch_contender(model, sharded) for name, sharded in RIVALS.items()}
    contenders[OURS] = _our_contender(model)

    path = folder / "checkpoint"
    measurements: Measurements = defaultdict(list)
    for name in take_turns(list(contenders), turns):
        contender = contenders[name]
        measurements[SAVE, name].append(_observe(partial(contender.save, path)))
        measurements[WARM_LOAD, name].append(_observe(partial(contender.load, path)))
        _evict(path)
        measurements[COLD_LOAD, name].append(_observe(partial(contender.load, path)))
        _remove(path)
    # These come last, so that the heap that their copies leave behind hides no peak above.
    for name in take_turns(list(contenders), turns):
        measurements[BLOCKED, name].append(_observe_start(contenders[name], path))
        _remove(path)
    return measurements


def _observe_start(contender: Contender, path: Path) -> Measurement:
    waits = []
    measurement = _observe(lambda: waits.append(contender.start_save(path)))
    waits[0]()
    return measurement


def _remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        os.sync()


def _our_contender(model: torch.nn.Module) -> Contender:
    optimizer = sw.shard(model, sw.optim.AdamW(model.parameters()), verbose=False)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return Contender(
        optimizer.save, optimizer.load, lambda path: optimizer.save(path, wait=False).wait
    )


def _torch_contender(model: torch.nn.Module, shard_weights: bool) -> Contender:
    """The same tensors, held as under ZeRO-2 or as under FSDP2."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (RANKS,))

    def sharded(tensor: torch.Tensor) -> torch.Tensor:
        return distribute_tensor(tensor, mesh, [Shard(0)])

    state = {
        name: {
            "weight": sharded(p.detach()) if shard_weights else p.detach(),
            "exp_avg": sharded(torch.randn_like(p)),
            "exp_avg_sq": sharded(torch.rand_like(p)),
        }
        for name, p in model.named_parameters()
    }
    background = dist.new_group()  # Its thread must not share a group with the barriers here.

    def start_save(path: Path) -> Callable[[], object]:
        writer = dcp.FileSystemWriter(path, sync_files=True)
        future = dcp.async_save(state, storage_writer=writer, process_group=background)
        assert isinstance(future, Future)
        return future.result

    return Contender(
        lambda path: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=True)),
        lambda path: dcp.load(state, storage_reader=dcp.FileSystemReader(path)),
        start_save,
    )


def _observe(action: Callable[[], object]) -> Measurement:
    dist.barrier()
    before = reset_peak()
    measurement = Measurement(milliseconds(action), peak_resident_bytes() - before)
    dist.barrier()
    return measurement


def _evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
