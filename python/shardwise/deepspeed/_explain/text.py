"""An explanation, for a terminal."""

import json
import textwrap
from collections import defaultdict
from typing import Any

from shardwise._base.text import counted
from shardwise.deepspeed._explain import Explanation

_WIDTH = 100
_LABEL = 12


def as_text(e: Explanation) -> str:
    rows = {
        "optimizer": [_optimizer(e)],
        "scheduler": [e.scheduler or "none in the config"],
        "sharding": [_sharding(e)],
        "batch": [
            "{} = {} per micro-batch x {} accumulated".format(*e.batch.values())
            + f" x {counted(e.ranks, 'rank')}"
        ],
        "per rank": [_memory(e)],
        "traffic": [_traffic(e)],
        "assumed": e.assumptions,
        "given": _values(e.given),
        "defaults": _values(e.defaults),
        "auto": [f"{path} is left to the trainer" for path in e.left_to_the_trainer],
        "no effect": _no_effect(e.no_effect),
    }
    lines = []
    for label, items in rows.items():
        for number, item in enumerate(items):
            first = f"{label if number == 0 else '':{_LABEL}}"
            lines += textwrap.wrap(
                item, _WIDTH, initial_indent=first, subsequent_indent=" " * (_LABEL + 2)
            )
    return "\n".join(lines)


def _optimizer(e: Explanation) -> str:
    origin = f"{e.optimizer} → " if e.optimizer else ""
    return f"{origin}{e.rule}, {e.kernel}, because {e.kernel_reason}"


def _sharding(e: Explanation) -> str:
    weights = (
        "fp32, unless the model has another dtype"
        if e.weights == "fp32"
        else f"{e.weights} with fp32 masters"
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
        places["weights"] = " in host memory" if e.stage == 3 else ""
    parts = (f"{name} {_size(n)}{places.get(name, '')}" for name, n in e.bytes_per_rank.items())
    return ", ".join(parts) + "; besides activations and messages"


def _traffic(e: Explanation) -> str:
    exact = f"{_size(e.bytes_sent_per_step)} sent per rank and step"
    if e.bytes_sent_per_compressed_step is None:
        return exact
    return f"{exact}, or {_size(e.bytes_sent_per_compressed_step)} in a compressed step"


def _values(values: dict[str, Any]) -> list[str]:
    return [f"{path} = {json.dumps(value)}" for path, value in values.items()]


def _no_effect(reasons: dict[str, str]) -> list[str]:
    paths = defaultdict(list)
    for path, why in reasons.items():
        paths[why].append(path)
    return [f"{', '.join(group)}: {why}" for why, group in paths.items()]


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 2}f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"
