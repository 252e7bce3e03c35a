"""torch.distributed passes the suite that tests/cpp runs on the other transports."""

import gc
import os
import signal
from datetime import timedelta

import pytest

from shardwise._distributed.transport import connect


def passed_checks(ctx, shared_memory):
    ranks = connect(ctx.group, timedelta(seconds=30))
    return (ranks.with_shared_memory(30) if shared_memory else ranks).check_conformance()


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("n", [2, 3])
def test_gloo_conforms(ranks, n, shared_memory):
    for passed in ranks.run(n, passed_checks, shared_memory):
        assert {"uneven_all_to_all", "transfers_overlap", "subgroups_are_separate"} <= set(passed)


def collect_in_a_child(ctx):
    cycle = [connect(ctx.group, timedelta(seconds=30))]
    cycle.append(cycle)
    gc.collect()  # From the oldest generation, only an explicit call takes it.
    del cycle
    if (child := os.fork()) == 0:
        signal.alarm(10)
        gc.collect()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_leaves_dropped_connections_alone(ranks):
    assert ranks.run(2, collect_in_a_child) == [0, 0]
