"""Keeps a trial run of an optimizer from leaving a trace in the process, or on other ranks."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import torch

from shardwise._base.torch_compat import TorchDispatchMode


@contextmanager
def isolated() -> Iterator[None]:
    """Silences the block, and restores the global random generators after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(_gpus()), warnings.catch_warnings(), redirect_stdout(None):
            warnings.simplefilter("ignore")
            # Compiling for stand-ins would take minutes, and use up the real run's recompilations.
            with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
                yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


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
