"""Optimizers that send one bit per element between shard groups, once their variance is frozen."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise.optim._base import Params, Rate, arguments, evaluate, load_in_fp32
from shardwise.optim._rates import tensor_rates_kept
from shardwise.optim._rules import settings_of
from shardwise.optim._single_rank import SingleRankEngine
from shardwise.optim._state_dict import require_no_loaded_part

_REFUSED = {
    "amsgrad": "a frozen variance has no maximum to follow",
    "bias_correction": "the algorithm has none; use a learning-rate warm-up",
    "eps_inside_sqrt": "the algorithm adds eps outside the root",
    "non_freeze": "give those parameters an optimizer of their own",
}


class Compressed(torch.optim.Optimizer):
    """Without `shard` this is the algorithm with one worker, which has nothing to compress.

    A group's `exp_avg_mask`, of ones and zeros, marks elements that compressed steps must leave
    alone. Elements whose variance is zero are masked without it.
    """

    _rule_name: ClassVar[str]
    _engine: SingleRankEngine | None = None

    def __init__(self, params: Params, **defaults: Any) -> None:
        super().__init__(params, defaults)
        if unwise := self._check(self.param_groups):
            warnings.warn(unwise, UserWarning, stacklevel=3)

    @property
    def _rule(self) -> core.CompressedRule:
        return core.CompressedRule.named(self._rule_name)

    def _check(self, groups: list[dict[str, Any]]) -> str:
        for option, why in _REFUSED.items():
            if any(group.get(option) for group in groups):
                raise InvalidInput(f"{type(self).__name__} does not support {option}: {why}")
        return self._rule.check(settings_of(self._rule, groups))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check([*self.param_groups, self.defaults | param_group])
        super().add_param_group(param_group)
        self._engine = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with tensor_rates_kept(self):
            load_in_fp32(self, self._rule.state, state_dict)
        self._engine = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        if self._engine is None:
            require_no_loaded_part(self.param_groups)
            self._engine = SingleRankEngine(self._rule, self.param_groups, self.state)
        self._engine.step()
        return loss


class OneBitAdam(Compressed):
    """Adam, without bias correction and with decoupled decay, for `freeze_step` steps. From then on
    the variance is frozen, and the workers' momenta are averaged at one bit per element."""

    _rule_name = "onebitadam"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        *,
        freeze_step: int = 100_000,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        bias_correction: bool = False,
        eps_inside_sqrt: bool = False,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class ZeroOneAdam(Compressed):
    """Updates the variance at an interval that doubles every `var_update_scaler` updates, and
    compresses the gradients between. After `var_freeze_step`, workers step on their own and average
    at an interval that doubles every `local_step_scaler` steps, up to `local_step_clipper`."""

    _rule_name = "zerooneadam"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        *,
        var_freeze_step: int = 100_000,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32_678,
        local_step_clipper: int = 16,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        bias_correction: bool = False,
        eps_inside_sqrt: bool = False,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class OneBitLamb(Compressed):
    """LAMB, without bias correction, for `freeze_step` steps. From then on as `OneBitAdam`, with
    each tensor's average trust ratio times a factor that follows the true variance."""

    _rule_name = "onebitlamb"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        *,
        freeze_step: int = 100_000,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        max_coeff: float = 10,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
        amsgrad: bool = False,
        bias_correction: bool = False,
        eps_inside_sqrt: bool = False,
    ) -> None:
        super().__init__(params, **arguments(locals()))
