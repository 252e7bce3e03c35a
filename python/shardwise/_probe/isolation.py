"""Keeps a trial run of an optimizer from leaving a trace in the process, or on other ranks."""

import faulthandler
import os
import pickle
import random
import resource
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import numpy as np
import torch

from shardwise._base.torch_compat import TorchDispatchMode


@contextmanager
def isolated() -> Iterator[None]:
    """Silences the block, and restores the global random generators after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(_gpus()), quiet_and_eager():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def quiet_and_eager() -> Iterator[None]:
    with warnings.catch_warnings(), redirect_stdout(None):
        warnings.simplefilter("ignore")
        # Compiling for stand-ins would take minutes, and use up the real run's recompilations.
        with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            yield


def in_child_process(work: Callable[[], Any], seconds: int) -> Any:
    """Returns the result of `work`, or None if it raises, crashes or takes longer than `seconds`.

    As in a DataLoader's worker, it sees this process's memory, and must leave the GPU alone.
    """
    reading, writing = os.pipe()
    with open(reading, "rb") as results, open(writing, "wb") as to_parent:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python warns of any fork beside other threads.
                child = os.fork()
        except OSError:
            return None
        if child == 0:
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                torch.set_num_threads(1)  # OpenMP's threads have not come along.
                to_parent.write(pickle.dumps(work()))
                to_parent.flush()
            finally:
                os._exit(0)
        to_parent.close()
        pickled = results.read()
    with suppress(ChildProcessError):  # The program may reap children by itself.
        os.waitpid(child, 0)
    return pickle.loads(pickled) if pickled else None


def random_state() -> tuple[Any, ...]:
    """Of all global generators, in a form that `==` can compare."""
    legacy = np.random.get_state(legacy=False)["state"]
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus())]
    in_torch = [state.numpy().tobytes() for state in states]
    return (in_torch, random.getstate(), legacy["key"].tobytes(), legacy["pos"])


def _gpus() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


class Communicates(BaseException):
    """Not an Exception, so that no handler in an optimizer takes it for a failed collective."""


class NoCollectives(TorchDispatchMode):
    """Raises Communicates in place of any call to another rank."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Communicates
        return func(*args, **(kwargs or {}))
