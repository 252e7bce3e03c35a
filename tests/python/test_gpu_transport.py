"""The lines for GPU memory pass the transports' suite, with host memory standing in for it."""

from datetime import timedelta
from unittest import mock

import pytest

from shardwise._distributed import backends, transport


def passed_checks(ctx, kind):
    def backend_for(transport, _buffer):
        if kind == "through the host":
            return backends.ThroughHost(transport._host, "this is a test")
        return backends.TorchBackend("NCCL's calls", transport._host.backend)

    with mock.patch.object(transport.Transport, "_backend_for", backend_for):
        return transport.connect(ctx.group, timedelta(seconds=30)).check_conformance()


@pytest.mark.parametrize("kind", ["on a backend", "through the host"])
def test_a_line_conforms(ranks, kind):
    for passed in ranks.run(3, passed_checks, kind):
        assert {"uneven_all_to_all", "transfers_overlap"} <= set(passed)
