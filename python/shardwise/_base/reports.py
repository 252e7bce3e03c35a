"""What a sharded optimizer tells about itself."""

from dataclasses import dataclass, field, fields
from typing import TypeVar


@dataclass(frozen=True)
class StepReport:
    """What a step did, from `ShardedOptimizer.last_step`.

    It is the same on every rank, apart from `bytes_sent` and `wait_seconds`. In a compressed or
    local step there is no mean gradient, so each shard group also has its own `grad_norm` and
    `clip_factor`.

    Attributes:
        grad_norm: The global norm of the unscaled mean gradient, before clipping.
        clip_factor: What the gradient was multiplied by: `min(1, clip_norm / (grad_norm + 1e-6))`.
        skipped: Whether the gradient was not finite, so that no weight and no state changed.
        skipped_in_a_row: How many steps in a row were skipped, up to and including this one.
        bytes_sent: What this rank sent since the step before, without the transport's framing.
        phase: `"exact"` for a step on the mean gradient. A compressed optimizer also has
            `"compressed"` (one bit per element), `"local"` (each shard group stepped alone) and
            `"frozen"` (it would have compressed, but there is one shard group).
        trust_ratios: The trust ratios of a built-in layer-wise rule, by parameter name.
        wait_seconds: How long this rank's CPU spent on exchanges with other ranks since the step
            before. The rank with the least is the one that the others wait for. What a GPU waits
            for NCCL is not in it, but shows in `torch.profiler`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(3, 1)
        >>> opt = sw.shard(model, torch.optim.AdamW, clip_norm=1.0, verbose=False)
        >>> model(torch.ones(3)).backward()
        >>> opt.step()
        >>> opt.last_step.grad_norm, round(opt.last_step.clip_factor, 3)
        (2.0, 0.5)
    """

    grad_norm: float
    clip_factor: float
    skipped: bool
    skipped_in_a_row: int
    bytes_sent: int
    phase: str
    trust_ratios: dict[str, float]
    wait_seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class MemoryUse:
    """The bytes that this rank uses, from `ShardedOptimizer.memory`. Activations are not counted.

    Attributes:
        weights: The model's weights, or at stage 3 this rank's shards, in memory or on disk.
        state: The fp32 master weights and the optimizer's state.
        gradients: The sums of the gradients.
        buffers: The buffers for messages between ranks, and for weights that are kept on disk.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(1024, 1024, bias=False)
        >>> opt = sw.shard(model, torch.optim.AdamW, verbose=False)
        >>> opt.memory.weights / 2**20, opt.memory.state / 2**20  # On N ranks, the state is 1/N.
        (4.0, 8.0)
    """

    weights: int
    state: int
    gradients: int
    buffers: int


Report = TypeVar("Report", StepReport, MemoryUse)


def copy_report(kind: type[Report], native: object) -> Report:
    return kind(*(getattr(native, member.name) for member in fields(kind)))
