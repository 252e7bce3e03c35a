"""Chooses the cases that `--short` runs."""

import random
from collections import defaultdict


def short_run(items):
    """Leaves out the tests marked slow, and thins out those with several `parametrize` marks."""
    cases_of = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            cases_of[item.nodeid.partition("[")[0]].append(item)
    chosen = {case for name, cases in cases_of.items() for case in _covering(cases, seed=name)}
    return [item for item in items if item in chosen]


def _covering(cases, seed):
    """Returns few cases that still have every row of every mark, and every value of a fixture."""
    if not hasattr(cases[0], "callspec"):
        return cases
    rows = {case: _rows_of(case) for case in cases}
    random.Random(seed).shuffle(cases)  # So that not all tests pair their first row with stage 0.
    chosen, missing = [], set().union(*rows.values())
    while missing:
        chosen.append(max(cases, key=lambda case: len(rows[case] & missing)))
        missing -= rows[chosen[-1]]
    return chosen


def _rows_of(case):
    values = {name: (name, id(value)) for name, value in case.callspec.params.items()}
    rows = set()
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0]
        rows.add(tuple(values.pop(name.strip()) for name in names))
    return rows | set(values.values())
