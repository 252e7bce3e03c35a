"""LAMB on bf16 weights with its state on disk, against the disk's own rate. Linux only."""

import argparse
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
from torch import nn

import shardwise as sw
from benchmarks.arguments import add_disk_arguments
from benchmarks.machine import (
    describe_machine,
    import_optimizers,
    peak_resident_bytes,
    reset_peak,
)
from benchmarks.report import Comparison, Target, print_comparison
from benchmarks.timing import milliseconds
from shardwise.cli.arguments import whole_number

STEP = "shardwise step"
MIXED = {"disk, reads and then writes": False, "disk, both at once": True}
BLOCK = 16 << 20
THREADS = 4


class Disk:
    """Direct reads and writes of one file in large blocks, with nothing else to do."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._offsets = range(0, size, BLOCK)
        os.posix_fallocate(descriptor, 0, len(self._offsets) * BLOCK)
        self._run([(os.pwritev, offset) for offset in self._offsets])

    def rate(self, writes_per_read: float, mixed: bool) -> float:
        """Bytes per second, for one pass of reads and that share of writes."""
        calls = [(os.preadv, offset) for offset in self._offsets]
        for i, offset in enumerate(self._offsets):
            if int((i + 1) * writes_per_read) > int(i * writes_per_read):
                calls.append((os.pwritev, offset))
        if mixed:
            calls.sort(key=lambda call: call[1] + (call[0] is os.pwritev) * 2 * THREADS * BLOCK)
        return len(calls) * BLOCK / self._run(calls)

    def _run(self, calls: Sequence[tuple[Callable[..., int], int]]) -> float:
        waiting = iter(calls)

        def work(buffer: mmap.mmap) -> None:
            for call, offset in waiting:
                assert call(self._descriptor, [buffer], offset) == BLOCK

        buffers = [mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(THREADS)]
        for buffer in buffers:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            buffer.write(os.urandom(BLOCK))
        with ThreadPoolExecutor(THREADS) as pool:
            return milliseconds(lambda: list(pool.map(work, buffers))) / 1e3


def disk_traffic() -> tuple[int, int]:
    """The bytes that this process has read from disks and written to them."""
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"]), int(fields["write_bytes"])


def backward(model: nn.ParameterList) -> None:
    sum(weight.sum() for weight in model).backward()


def compare(millions: int, side: int, repeats: int, folder: Path) -> Comparison:
    import_optimizers()
    at_rest = reset_peak()
    tensors = math.ceil(millions * 10**6 / side**2)
    model = nn.ParameterList(
        torch.empty(side, side, dtype=torch.bfloat16).uniform_(-0.1, 0.1) for _ in range(tensors)
    )
    opt = sw.shard(model, sw.optim.Lamb, offload="disk", offload_dir=folder, verbose=False)
    backward(model)
    opt.step()  # It finds zeros without reading them.
    peak = peak_resident_bytes()

    rates: dict[str, list[float]] = {name: [] for name in (STEP, *MIXED)}
    with tempfile.TemporaryFile(dir=folder) as file:
        direct = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_DIRECT)
        disk = Disk(direct, opt.memory.state)
        for turn in range(repeats):
            reset_peak()
            backward(model)
            before = disk_traffic()
            seconds = milliseconds(opt.step) / 1e3
            read, written = (new - old for new, old in zip(disk_traffic(), before, strict=True))
            peak = max(peak, peak_resident_bytes())
            rates[STEP].append((read + written) / seconds)
            for name in list(MIXED)[:: -1 if turn % 2 else 1]:
                rates[name].append(disk.rate(written / read, MIXED[name]))
        os.close(direct)

    use = opt.memory
    best = max(median(samples) for name, samples in rates.items() if name != STEP)
    gradients = use.weights  # A lone micro-batch's stay in bf16, and their sums are never touched.
    beyond = (peak - at_rest - use.weights - gradients) / 1e6
    return Comparison(
        f"LAMB step: {use.weights / 2e6:.0f}M bf16 parameters, {use.state / 1e9:.1f} GB on disk. "
        f"It reads {read / 1e9:.1f} GB and writes {written / 1e9:.1f} GB. Python and PyTorch take "
        f"{at_rest / 1e6:.0f} MB, weights {use.weights / 1e6:.0f} MB and gradients "
        f"{gradients / 1e6:.0f} MB",
        "seconds for that traffic",
        {name: [(read + written) / rate for rate in samples] for name, samples in rates.items()},
        [
            Target(f"Share of {best / 1e9:.2f} GB/s", 100 * median(rates[STEP]) / best, 70, "%"),
            Target("Peak resident beyond those", beyond, 512, " MB", at_most=True),
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.disk", description=__doc__)
    add_disk_arguments(parser, bytes_per_parameter=24)
    parser.add_argument("--side", type=whole_number(1), default=4096, help="of the square tensors")
    args = parser.parse_args()
    print(describe_machine(), flush=True)
    print_comparison(compare(args.millions, args.side, args.repeats, args.folder))


if __name__ == "__main__":
    main()
