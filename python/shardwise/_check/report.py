"""What `check` returns."""

from dataclasses import dataclass
from typing import Literal

# Of the way travelled. fp32 runs that differ only in rounding land near 1e-6.
ROUNDING = 1e-5
# Two runs that differ by chance are seldom this many times further apart than two others.
SPREADS = 3

_NEEDS = {
    "element": "one element at a time",
    "tensor": "whole tensors",
    "all": "all tensors together, so every rank holds all state",
}


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. Print it for a summary.

    A distance is `|w - w_ref| / |w_ref - w_start|`, where `w_ref` is from one process, for the
    tensor where that is largest. So 0 means the same bits, and 1 as far off as training moved it.

    Attributes:
        optimizer: The name of the optimizer's class.
        needs: What its step must see: each `"element"` alone, each whole `"tensor"`, or `"all"`
            tensors. A ZeRO that flattens tensors, as DeepSpeed's does, is right only for the first.
        reason: Why the probe decided so.
        flat_distance: The distance when it gets a flat slice of each tensor, or `None` if it
            raises on those.
        state_bytes_per_parameter: The size of its state on this small problem.
        state_dict_restores: Whether a new optimizer that loads its `state_dict` goes on in the
            same way.
        distance: The distance under `shard`, at stage 2 on two ranks. Expect 0.
        spread: The distance between two runs in one process, with other seeds and another order
            of summing. It is measured only if `distance` is above 1e-5.
        matches: Whether `distance` is at most 1e-5, or at most three times `spread`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> print(sw.check(torch.optim.Adafactor, lr=0.01))  # doctest: +SKIP
        Adafactor
          Needs to see    whole tensors
          Because         the probe found each tensor's step independent of the others
          On flat slices  distance 0.46 from one process
          State           0.1 bytes per parameter
          Its state_dict  restores it
          On 2 ranks      matches: distance 0 from one process
    """

    optimizer: str
    needs: Literal["element", "tensor", "all"]
    reason: str
    flat_distance: float | None
    state_bytes_per_parameter: float
    state_dict_restores: bool
    distance: float
    spread: float | None
    matches: bool

    def __str__(self) -> str:
        if self.flat_distance is None:
            flat = "raises an error"
        elif self.needs == "element":
            flat = "the same algorithm"
        else:
            flat = f"distance {self.flat_distance:.2g} from one process"
        spread = "" if self.spread is None else f"; its own runs differ by {self.spread:.2g}"
        result = "matches" if self.matches else "DIFFERS"
        rows = {
            "Needs to see": _NEEDS[self.needs],
            "Because": self.reason,
            "On flat slices": flat,
            "State": f"{self.state_bytes_per_parameter:.1f} bytes per parameter",
            "Its state_dict": "restores it" if self.state_dict_restores else "does NOT restore it",
            "On 2 ranks": f"{result}: distance {self.distance:.2g} from one process{spread}",
        }
        return "\n".join([self.optimizer, *(f"  {key:<16}{text}" for key, text in rows.items())])
