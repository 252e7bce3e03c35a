"""Counts what a piece of work did, from the ranges that it leaves in torch.profiler."""

from collections import Counter

import torch


def ranges_in(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    names = (event.name for event in profile.events())
    return Counter(n.removeprefix("shardwise::") for n in names if n.startswith("shardwise::"))
