"""The config's "Muon": the built-in one, with DeepSpeed's groups, defaults and scale."""

from typing import Any

import torch

from shardwise import optim
from shardwise.deepspeed._job import device

# DeepSpeed flattens tensors of just 4 dimensions, and scales even those by their last two.
_SHAPES = {"flatten_up_to_dims": 4, "adjust_by_last_dims": True}


class Muon(optim.Muon):
    """Splits each group in two. `names` has the model's name for each parameter.

    The stages of a pipeline need the same groups, so there `keeps_empty` is set.
    """

    _name_as_custom = "Muon"

    def __init__(
        self,
        groups: list[dict[str, Any]],
        names: dict[torch.Tensor, str],
        *,
        lr: float | None,
        muon_lr: float | None,
        adam_lr: float | None,
        betas: tuple[float, float],
        eps: float,
        keeps_empty: bool = False,
        **defaults: Any,
    ) -> None:
        rates = {True: _first_given(muon_lr, lr, 0.02), False: _first_given(adam_lr, lr, 3e-4)}
        halves = []
        for group in groups:
            for use_muon, rate in rates.items():
                half = [p for p in group["params"] if _is_matrix(p, names.get(p, "")) == use_muon]
                if half or keeps_empty:
                    options = {"lr": rate, "betas": betas, **group}
                    halves.append(options | {"params": half, "use_muon": use_muon})
        # Most CPUs multiply bf16 matrices far more slowly.
        on_cpu = device().type == "cpu"
        adamw: dict[str, Any] = {"adamw_betas": betas, "adamw_eps": eps}
        super().__init__(halves, rates[False], ns_fp32=on_cpu, **adamw, **defaults)
        self.defaults["betas"] = betas  # DeepSpeed's OneCycle looks for them there.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A group is AdamW's unless it says `use_muon`."""
        for key, value in {"use_muon": False, **_SHAPES}.items():
            param_group.setdefault(key, value)
        super().add_param_group(param_group)


def _first_given(*rates: float | None) -> float:
    return next(rate for rate in rates if rate is not None)


def _is_matrix(parameter: torch.Tensor, name: str) -> bool:
    is_table = "embed" in name.lower() or "lm_head" in name.lower()
    return parameter.ndim >= 2 and parameter.numel() > 0 and not is_table
