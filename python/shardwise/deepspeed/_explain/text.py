"""An explanation, for a terminal."""

import json
from collections import defaultdict
from typing import Any

from shardwise._base.text import counted
from shardwise._sizing.terminal import labelled, size
from shardwise.deepspeed._config import BITS_KEYS
from shardwise.deepspeed._explain import Explanation


def as_text(e: Explanation) -> str:
    rows = {
        "optimizer": [_optimizer(e)],
        "scheduler": [e.scheduler or "none in the config"],
        "sharding": [_sharding(e)],
        "rounding": [
            f"{BITS_KEYS[keyword]} → {keyword}={bits}, which changes the maths"
            for keyword, bits in e.bits.items()
        ],
        "batch": [
            "{} = {} per micro-batch x {} accumulated".format(*e.batch.values())
            + f" x {counted(e.ranks, 'rank')}"
        ],
        "per rank": [_memory(e)],
        "offload": e.offload_notes,
        "traffic": [_traffic(e)],
        "assumed": e.assumptions,
        "given": _values(e.given),
        "defaults": _values(e.defaults),
        "auto": [f"{path} is left to the trainer" for path in e.left_to_the_trainer],
        "no effect": _no_effect(e.no_effect),
    }
    return labelled(rows)


def _optimizer(e: Explanation) -> str:
    origin = f"{e.optimizer} → " if e.optimizer else ""
    return f"{origin}{e.rule}, {e.kernel}, because {e.kernel_reason}"


def _sharding(e: Explanation) -> str:
    weights = (
        "fp32, unless the model has another dtype"
        if e.weights == "fp32"
        else f"{e.weights} {'without' if 'master_bits' in e.bits else 'with fp32'} masters"
    )
    return (
        f"stage {e.stage} on {counted(e.ranks, 'rank')} and {counted(e.hosts, 'node')}; "
        f"{e.parameters:,} weights in {weights}"
    )


def _memory(e: Explanation) -> str:
    places = {}
    if e.offload:
        places = {"state": " on disk" if e.offload == "disk" else " in host memory"}
        places["gradients"] = " in host memory"
    if e.offload_weights:
        places["weights"] = " on disk" if e.offload_weights == "disk" else " in host memory"
    parts = (f"{name} {size(n)}{places.get(name, '')}" for name, n in e.bytes_per_rank.items())
    return ", ".join(parts) + "; besides activations and messages"


def _traffic(e: Explanation) -> str:
    exact = f"{size(e.bytes_sent_per_step)} sent per rank and step"
    if e.bytes_sent_per_compressed_step is None:
        return exact
    return f"{exact}, or {size(e.bytes_sent_per_compressed_step)} in a compressed step"


def _values(values: dict[str, Any]) -> list[str]:
    return [f"{path} = {json.dumps(value)}" for path, value in values.items()]


def _no_effect(reasons: dict[str, str]) -> list[str]:
    paths = defaultdict(list)
    for path, why in reasons.items():
        paths[why].append(path)
    return [f"{', '.join(group)}: {why}" for why, group in paths.items()]
