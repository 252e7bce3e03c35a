"""Rank processes that outlive a test, because starting them costs seconds."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._base import torch_compat
from shardwise._model import param_registry

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Forking from a server that has done the slow imports makes a restart nearly free.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.tensor.parallel",
        "pytest",
        "hypothesis",
        "shardwise._api.shard",
    ]
)


class Rank(contextlib.ExitStack):
    """One rank's view of a test. Leaving it closes the optimizers that it sharded."""

    optim = sw.optim

    def __init__(self, rank=0, size=1, group=None):
        super().__init__()
        self.rank, self.size, self.group = rank, size, group

    def shard(self, model, optimizer, **options):
        options = {"group": self.group, "verbose": False, "timeout": 30} | options
        sharded = sw.shard(model, optimizer, **options)
        self.callback(sharded.close)
        return sharded


@contextlib.contextmanager
def as_under_torchrun(ctx):
    place = {
        "RANK": ctx.rank,
        "LOCAL_RANK": ctx.rank,
        "WORLD_SIZE": ctx.size,
    }
    place |= {"LOCAL_WORLD_SIZE": ctx.size, "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}):
        yield


@contextlib.contextmanager
def as_whole_job(ctx):
    """For libraries that know only the default group: the test's ranks are all that there are."""
    world, dist.group.WORLD = dist.group.WORLD, ctx.group
    try:
        with as_under_torchrun(ctx):
            yield
    finally:
        dist.group.WORLD = world


@dataclass
class Failure:
    """Stands for the result of a rank that raised, died or hung."""

    report: str


class RankError(AssertionError):
    pass


class Pool:
    """Calls `fn(Rank, *args, **kwargs)` on the first `n` ranks; `fn` must be importable."""

    def __init__(self, size, timeout=60):
        self.size, self.timeout = size, timeout
        self._workers, self._pipes, self._folder = [], [], None

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stop()

    def run(self, n, fn, /, *args, **kwargs):
        """Returns each rank's result, or raises with the traceback of each rank that failed."""
        __tracebackhide__ = True
        # The peers of a failed rank usually wait for it, so they get only a moment to report.
        results = self._call(n, fn, args, kwargs, grace=1)
        reports = [f"rank {i}: {r.report}" for i, r in enumerate(results) if isinstance(r, Failure)]
        if reports:
            self._stop()
            raise RankError("\n".join(reports))
        return results

    def wreck(self, n, fn, /, *args, **kwargs):
        """Like `run`, for scenarios that break the ranks: takes new ones, and returns failures."""
        with Pool(self.size, self.timeout) as pool:
            return pool._call(n, fn, args, kwargs, grace=self.timeout)

    def _call(self, n, fn, args, kwargs, grace):
        if not 1 <= n <= self.size:
            raise ValueError(f"asked for {n} ranks of a pool of {self.size}")
        # Plain pickle: multiprocessing's own would put tensors in memory that all ranks share.
        request = pickle.dumps((n, fn, args, kwargs))
        if not self._workers:
            self._start()
        try:
            for pipe in self._pipes[:n]:
                pipe.send_bytes(request)
            return self._collect(n, grace)
        except BaseException:
            self._stop()
            raise

    def _collect(self, n, grace):
        results = [None] * n
        pending = self._pipes[:n]
        deadline = time.monotonic() + self.timeout
        while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                pending.remove(pipe)
                rank = self._pipes.index(pipe)
                try:
                    results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self._workers[rank].join(5)
                    results[rank] = Failure(f"died with code {self._workers[rank].exitcode}")
                if isinstance(results[rank], Failure):
                    deadline = min(deadline, time.monotonic() + grace)
        for rank in map(self._pipes.index, pending):
            results[rank] = Failure(f"gave no answer in time\n{self._stacks_of(rank)}")
        return results

    def _stacks_of(self, rank):
        os.kill(self._workers[rank].pid, signal.SIGUSR2)
        file, deadline = Path(self._folder.name, f"stacks{rank}"), time.monotonic() + 5
        while "in _serve" not in file.read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        return file.read_text()

    def _start(self):
        # On a disk, another test's fsync could hold up the store for longer than a time-out.
        self._folder = tempfile.TemporaryDirectory(prefix="shardwise-ranks-", dir="/dev/shm")
        folder = Path(self._folder.name)
        for rank in range(self.size):
            (folder / f"stacks{rank}").touch()
            ours, theirs = _processes.Pipe()
            worker = _processes.Process(
                target=_serve, args=(rank, self.size, folder, theirs), daemon=True
            )
            worker.start()
            theirs.close()
            self._workers.append(worker)
            self._pipes.append(ours)

    def _stop(self):
        for worker, pipe in zip(self._workers, self._pipes, strict=True):
            worker.kill()
            worker.join()
            pipe.close()
        self._workers, self._pipes = [], []
        if self._folder:
            self._folder.cleanup()


def _serve(rank, size, folder, pipe):
    faulthandler.register(signal.SIGUSR2, os.open(folder / f"stacks{rank}", os.O_WRONLY))
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    groups = {n: dist.new_group(list(range(n))) for n in range(1, size)} | {size: dist.group.WORLD}
    gc.freeze()
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            reply = _answer(rank, groups, request)
            _forget_zero_init()
            _close_open_optimizers()
            collect_garbage()
        except BaseException:  # pytest's own failures are not Exceptions
            reply = pickle.dumps(Failure(traceback.format_exc()))
        pipe.send_bytes(reply)


def _answer(rank, groups, request):
    n, fn, args, kwargs = pickle.loads(request)
    dist.barrier(groups[n])  # A rank that is slow to import `fn` must not look absent.
    with Rank(rank, n, groups[n]) as ctx:
        return pickle.dumps(fn(ctx, *args, **kwargs))


def collect_garbage():
    """One test's garbage must not be finalized in the middle of another test. What a library has
    imported stays for good, and would make each collection take a second."""
    gc.collect()
    if len(gc.get_objects()) > 2000:
        gc.freeze()


def _close_open_optimizers():
    """A trainer may keep its own in a global, where it would affect whichever test comes next."""
    for runtime in list(param_registry.open_optimizers):
        runtime.close()


def _forget_zero_init():
    """A test on fewer ranks would replace the job's store on some ranks only."""
    if module := sys.modules.get("shardwise._model.presharding.parameters"):
        module._current = None


def forget_compiled_graphs(_ctx):
    if torch_compat.has_compiled():
        torch.compiler.reset()
