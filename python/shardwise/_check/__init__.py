"""`check`: what an optimizer needs under sharding, and whether it gets it."""

import pickle
import pickletools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._check import alone
from shardwise._check.alone import Baseline
from shardwise._check.problem import Model, Weights, distance
from shardwise._check.report import ROUNDING, SPREADS, CheckReport
from shardwise._check.sharded import train_sharded
from shardwise._distributed.launch import run_on_ranks
from shardwise._probe.isolation import isolated
from shardwise._probe.probe import Finding, probe

Factory = Callable[..., torch.optim.Optimizer]


def check(optimizer: Factory, /, **kwargs: Any) -> CheckReport:
    """Finds out what an optimizer needs under sharding, and whether `shard` gives the same result.

    It trains a small problem for 32 steps, in this process and on two new CPU ranks, and compares
    the weights. Call it from one process; it takes some seconds.

    Args:
        optimizer: An optimizer's class, or a function from parameters to an optimizer. The ranks
            import it, so it cannot be a lambda or be defined in the running script.
        **kwargs: The options to pass to `optimizer`, after the parameters.

    Returns:
        The findings. Print them for a summary.

    Raises:
        InvalidInput: The optimizer cannot be imported, cannot be sharded, or fails in a plain
            training loop.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> report = sw.check(torch.optim.Adafactor, lr=0.01)  # doctest: +SKIP
        >>> report.needs, report.matches  # doctest: +SKIP
        ('tensor', True)
    """
    if not callable(optimizer):
        raise InvalidInput(
            "check() takes an optimizer's class, or a function from parameters to an optimizer, "
            f"not an instance of {type(optimizer).__name__}"
        )
    make = partial(_from_parameters, partial(optimizer, **kwargs))
    _require_importable(make)
    baseline, finding = examine(make)
    return conclude(baseline, finding, run_on_ranks(partial(train_sharded, baseline.setup), 2))


def examine(make: Callable[[Model], torch.optim.Optimizer]) -> tuple[Baseline, Finding]:
    """What comes before the ranks. Raises InvalidInput if there is no point in starting them."""
    with _as_on_a_rank():
        try:
            baseline = alone.find_baseline(make)
        except InvalidInput:
            _refuse_as_shard_would(make)
            raise
        return baseline, probe(baseline.setup.build()[1])


def conclude(baseline: Baseline, finding: Finding, ranks: Sequence[Weights]) -> CheckReport:
    """`ranks` holds the weights that each rank ended with."""
    farthest = max(distance(weights, baseline.weights) for weights in ranks)
    with _as_on_a_rank():
        spread = alone.spread(baseline) if farthest > ROUNDING else None
        flat, resumed = alone.flat_distance(baseline), alone.resumed_distance(baseline)
    elementwise = finding.needs == "tensor" and flat is not None and flat <= ROUNDING
    return CheckReport(
        optimizer=baseline.name,
        needs="element" if elementwise else finding.needs,
        reason=f"the probe {finding.reason}",
        flat_distance=flat,
        state_bytes_per_parameter=baseline.state_bytes_per_parameter,
        state_dict_restores=resumed is not None and resumed <= ROUNDING,
        distance=farthest,
        spread=spread,
        matches=farthest <= ROUNDING or (spread is not None and farthest <= SPREADS * spread),
    )


def _from_parameters(factory: Factory, model: Model) -> torch.optim.Optimizer:
    return factory(list(model.parameters()))


def _refuse_as_shard_would(make: Callable[[Model], torch.optim.Optimizer]) -> None:
    """The probe knows better reasons than the error of a loop, such as second derivatives."""
    try:
        optimizer = make(Model(matrices_only=False))
    except Exception:
        return
    if hasattr(optimizer, "param_groups"):
        probe(optimizer)


def _require_importable(make: object) -> None:
    remedy = "the ranks must import the optimizer, so define it at the top level of a module"
    try:
        opcodes = pickletools.genops(pickle.dumps(make))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidInput(f"{remedy}: {error}") from error
    if any(argument == "__main__" for _, argument, _ in opcodes):
        raise InvalidInput(f"{remedy} other than the running script")


@contextmanager
def _as_on_a_rank() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with isolated():
            yield
    finally:
        torch.set_num_threads(threads)
