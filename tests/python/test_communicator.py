"""torch.distributed passes the suite that tests/cpp runs on the other transports."""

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
