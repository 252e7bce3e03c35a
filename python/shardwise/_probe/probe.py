"""Finds out what an optimizer needs to see, by running copies of it on small tensors.

One copy gets the gradients of all tensors, as in one process. Others get those of one owner each,
as ranks would. Any difference, down to a bit, means that the optimizer looks across tensors.
"""

import inspect
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from textwrap import shorten
from typing import Any, Literal, get_args

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._probe.isolation import Communicates, NoCollectives, isolated, random_state
from shardwise._probe.numbers import numbers_of, owner_of
from shardwise._probe.stand_in import CannotCopy
from shardwise._probe.trial import Gradients, Run, Trial, agree

Needs = Literal["element", "tensor", "all"]
NEEDS: tuple[Needs, ...] = get_args(Needs)


@dataclass(frozen=True)
class Finding:
    needs: Needs
    reason: str
    """Completes 'the probe ...'."""
    reevaluates: bool = False
    """It may call its closure again, or only after it has changed something."""
    conclusive: bool = True
    """The probe saw this, rather than being told or giving up."""

    @staticmethod
    def unknown(why: str) -> "Finding":
        return Finding("all", f"could not tell, since {why}", reevaluates=True, conclusive=False)


def probe(optimizer: torch.optim.Optimizer, declared: Needs | None = None) -> Finding:
    """Leaves `optimizer` and all random state untouched. Raises if it cannot be sharded at all."""
    with isolated():
        try:
            finding = _examine(optimizer)
        except Communicates:
            finding = Finding("all", "found that it talks to other ranks itself", reevaluates=True)
    if declared is None:
        return finding
    if declared != "all" and finding.reevaluates and finding.conclusive:
        raise InvalidInput(f"needs={declared!r} cannot be honoured: the probe {finding.reason}")
    reevaluates = finding.reevaluates and declared == "all"
    return Finding(declared, f"was overridden by needs={declared!r}", reevaluates, conclusive=False)


def _examine(optimizer: torch.optim.Optimizer) -> Finding:
    first = Trial(sample_of(optimizer))
    trainable = [i for i, p in enumerate(parameters_of(optimizer)) if p.requires_grad]
    failures = []
    # It may insist on the true shapes or on every gradient, and its state may not cut down.
    for trial in (first, replace(first, large=True), Trial(trainable)):
        for keep_state in (True, False):
            try:
                return _judge(optimizer, replace(trial, keep_state=keep_state))
            except Exception as error:
                failures.append(error)
    if isinstance(failures[0], CannotCopy):
        return Finding.unknown(f"the optimizer {failures[0]}")
    _refuse_if_hopeless(optimizer, first, failures[0])
    return Finding.unknown(f"its trial raised {brief(failures[0])}")


def _judge(optimizer: torch.optim.Optimizer, trial: Trial) -> Finding:
    """Raises only if the optimizer fails on all of the stand-ins together."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        alone = Run(optimizer, replace(trial, steps=1), trial.sample)
        # For one step only, since it slows every operation.
        with NoCollectives():  # type: ignore[no-untyped-call]
            alone.train()

    small = _Comparison(optimizer, trial)
    if finding := small.advance(Run.train):
        return finding
    has_moved = small.whole.has_moved
    # Clipping, warm-up, factoring and projection show only with large gradients, after a while, or
    # on large tensors. What fails on all tensors together says nothing about splitting them.
    with suppress(Exception):
        steep = _Comparison(optimizer, replace(trial, size=1e3))
        if finding := steep.advance(Run.train) or steep.advance(Run.train_late):
            return finding
        has_moved = has_moved or steep.whole.has_moved
    with suppress(Exception):
        wide = _Comparison(
            optimizer, replace(trial, sample=sample_of(optimizer), large=True, size=1, steps=2)
        )
        if finding := wide.advance(Run.train):
            return finding
    if trial.sample and not has_moved:
        return Finding.unknown("its trial changed no weight")
    return Finding("tensor", "found each tensor's step independent of the others")


class _Comparison:
    """One process, beside three owners: two with half of the tensors each, and one with none."""

    def __init__(self, optimizer: torch.optim.Optimizer, trial: Trial) -> None:
        self.whole = Run(optimizer, trial, trial.sample)
        self._parts = [Run(optimizer, trial, owned) for owned in (*trial.halves, ())]

    def advance(self, phase: Callable[[Run], None]) -> Finding | None:
        """Runs `phase` on all. Returns what speaks against owners, if anything does."""
        before = random_state()
        try:
            phase(self.whole)
        except Exception:
            # A late draw counts even if the step then trips over a tensor that took no part.
            if phase is not Run.train_late or random_state() == before:
                raise
        if self.whole.reevaluates:
            return Finding("all", "found that it evaluates the loss again", reevaluates=True)
        if random_state() != before:
            return Finding("all", "found that it draws random numbers")
        try:
            for part in self._parts:
                phase(part)
        except Exception as error:
            return Finding("all", f"found that it fails on some tensors alone: {brief(error)}")
        return self._difference()

    def _difference(self) -> Finding | None:
        parts = [numbers_of(part.optimizer) for part in self._parts]
        owners = {i: parts[n] for n, part in enumerate(self._parts) for i in part.owned}
        for path, number in numbers_of(self.whole.optimizer).items():
            if (position := owner_of(path)) is None:
                # A sum over tensors may matter only much later, but shows now: no owner has it.
                theirs = [agree(number.value, part[path].value) for part in parts if path in part]
                if theirs and not reduce(torch.logical_or, theirs).all():
                    name = next(step for step in reversed(path) if isinstance(step, str))
                    return Finding("all", f"found that it gathers {name!r} over all tensors")
            elif position in owners:
                own = owners[position].get(path)
                if own is None or not agree(number.value, own.value).all():
                    return Finding("all", "found that one tensor's step depends on the others")
        return None


def _refuse_if_hopeless(optimizer: torch.optim.Optimizer, trial: Trial, failure: Exception) -> None:
    name = type(optimizer).__name__
    if inspect.unwrap(type(optimizer).step) is inspect.unwrap(torch.optim.Optimizer.step):
        raise InvalidInput(f"{name} cannot be sharded: it has no step() of its own")
    needs = {
        Gradients.WITH_GRAPH: "second derivatives, but sharded gradients carry no graph",
        Gradients.SPARSE: "sparse gradients, but sharded gradients are dense",
    }

    def works_with(gradients: Gradients) -> bool:
        try:
            Run(optimizer, replace(trial, gradients=gradients, steps=2), trial.sample).train()
        except Exception:
            return False
        return True

    for gradients, reason in needs.items():
        if works_with(gradients) and not works_with(Gradients.DENSE):
            raise InvalidInput(f"{name} cannot be sharded: it needs {reason}") from failure


def sample_of(optimizer: torch.optim.Optimizer) -> list[int]:
    """Positions of the largest and the smallest parameter of each kind, side by side."""
    positions = itertools.count()
    groups = [(g, [(next(positions), p) for p in g["params"]]) for g in optimizer.param_groups]
    sample: dict[int, None] = {}
    seen: set[Any] = set()
    # Large groups first, and never one tensor of a group alone: some look across their group only.
    for group, members in sorted(groups, key=lambda pair: -len(pair[1])):
        by_size = [(i, p) for i, p in members if p.is_floating_point() and p.numel() > 0]
        by_size.sort(key=lambda member: member[1].numel())
        switches = switches_of(group)
        kinds: dict[Any, list[int]] = {}
        for position, p in by_size:
            kinds.setdefault((switches, p.ndim, p.requires_grad, *vars(p)), []).append(position)
        chosen = {i: None for k, of in kinds.items() if k not in seen for i in (of[-1], of[0])}
        if len(chosen) == 1:
            chosen |= {by_size[0][0]: None, by_size[-1][0]: None}
        sample |= chosen
        seen.update(kinds)
    return list(sample)


def switches_of(group: dict[str, Any]) -> str:
    """What may send a group down another path of the code. Of a rate, only its being 0 does."""
    settings = {k: v == 0 if isinstance(v, float) else v for k, v in group.items() if k != "lr"}
    return repr([(k, v) for k, v in settings.items() if isinstance(v, int | str | None)])


def brief(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {shorten(first_line, 120, placeholder=' ...')}"
