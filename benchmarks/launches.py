"""Training steps that are timed on fresh ranks, where a peak of memory is one contender's own."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from torch import Tensor

from benchmarks.machine import peak_resident_bytes
from benchmarks.report import Samples
from benchmarks.timing import take_turns

WARM_UP_STEPS = 4  # stage 3 takes this long to reach its steady state


@dataclass(frozen=True)
class Measurement:
    """One rank's figures from one launch."""

    milliseconds: list[float]
    peak_bytes_per_parameter: float
    last_loss: float


def measure_steps(
    step: Callable[[], Tensor], steps: int, idle_bytes: int, parameters: int
) -> Measurement:
    """Runs on each rank. A step returns its loss."""
    # With overlap_step, weights still travel when a step returns. So the clock never stops, and
    # each step pays for what the one before it left, the first timed step included.
    ends = []
    for _ in range(WARM_UP_STEPS + steps):
        loss = step().item()
        ends.append(time.perf_counter())
    milliseconds = [(end - start) * 1e3 for start, end in pairwise(ends[WARM_UP_STEPS - 1 :])]
    return Measurement(milliseconds, (peak_resident_bytes() - idle_bytes) / parameters, loss)


def launch_in_turns(
    launch: Callable[[str], list[Measurement]],
    names: Sequence[str],
    launches: int,
    untrained: str | None = None,
) -> tuple[Samples, Samples]:
    """Returns each contender's times and peaks. All but `untrained` should end at one loss."""
    times: dict[str, list[float]] = {name: [] for name in names}
    peaks: dict[str, list[float]] = {name: [] for name in names}
    losses: dict[str, float] = {}
    for name in take_turns(names, launches):
        print(f"running {name}", file=sys.stderr)
        ranks = launch(name)
        # A rank that ends one step late has a short next one, so the longest would count it twice.
        times[name] += map(fmean, zip(*(rank.milliseconds for rank in ranks), strict=True))
        peaks[name].append(max(rank.peak_bytes_per_parameter for rank in ranks))
        if name != untrained:
            losses[name] = ranks[0].last_loss
    _warn_unless_equal(losses)
    return times, peaks


def _warn_unless_equal(losses: Mapping[str, float]) -> None:
    """All start from the same weights and tokens, so another loss means other work was timed."""
    for (first, expected), (name, loss) in pairwise(losses.items()):
        if not math.isclose(loss, expected, rel_tol=1e-3):
            print(f"warning: {name} ended at loss {loss:.4f}, but {first} at {expected:.4f}")
