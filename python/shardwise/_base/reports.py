"""What a sharded optimizer tells about itself."""

from dataclasses import dataclass, fields
from typing import TypeVar


@dataclass(frozen=True)
class StepReport:
    """What a step did. Apart from `bytes_sent`, it is the same on every rank; but where a
    compressed optimizer forms no mean gradient, each shard group has its own norm and factor."""

    grad_norm: float
    """Of the unscaled mean gradient, before clipping."""
    clip_factor: float
    skipped: bool
    """A gradient was not finite, so no weight and no state changed."""
    skipped_in_a_row: int
    bytes_sent: int
    """By this rank, since the step before."""
    phase: str
    """Either "exact", or under a compressed optimizer also "compressed", "local" or "frozen"."""
    trust_ratios: dict[str, float]
    """By parameter name, for built-in layer-wise rules."""


@dataclass(frozen=True)
class MemoryUse:
    """Bytes on this rank."""

    weights: int
    state: int
    """Master weights and the optimizer's state."""
    gradients: int
    buffers: int
    """Messages on their way."""


Report = TypeVar("Report", StepReport, MemoryUse)


def copy_report(kind: type[Report], native: object) -> Report:
    return kind(*(getattr(native, field.name) for field in fields(kind)))
