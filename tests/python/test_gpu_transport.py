"""The lines for GPU memory pass the transports' suite, with host memory standing in for it."""

from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from shardwise import _lines, _transport


def passed_checks(ctx, kind):
    def line_for(transport, _buffer):
        if kind == "through the host":
            return _lines.ThroughHost(transport._host, "this is a test")
        return _lines.BackendLine("NCCL's calls", transport._host.backend)

    with mock.patch.object(_transport.Transport, "_line_for", line_for):
        return _transport.connect(ctx.group, timedelta(seconds=30)).check_conformance()


@pytest.mark.parametrize("kind", ["on a backend", "through the host"])
def test_a_line_conforms(ranks, kind):
    for passed in ranks.run(3, passed_checks, kind):
        assert {"uneven_all_to_all", "transfers_overlap"} <= set(passed)


@pytest.mark.parametrize(
    ("other_gpu", "has_nccl", "name"),
    [("b", True, "NCCL, and Gloo"), ("a", True, "share a GPU"), ("b", False, "has no NCCL")],
)
def test_nccl_is_used_where_it_can_be_and_the_name_says_so(other_gpu, has_nccl, name):
    store = dist.HashStore()
    store.set("gpu/1", other_gpu)
    host = _lines.BackendLine("Gloo", None)
    with (
        mock.patch.object(dist, "is_nccl_available", return_value=has_nccl),
        mock.patch.object(dist, "ProcessGroupNCCL", create=True) as nccl,
    ):
        line = _lines.open_gpu_line(host, "a", store, 0, 2, timedelta(seconds=1))
    assert name in line.name
    assert nccl.called == name.startswith("NCCL")
