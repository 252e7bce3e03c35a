"""Optimizers that send one bit per element between shard groups, once their variance is frozen."""

import warnings
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise.optim._base import Params, Rate, RuleOptimizer, arguments
from shardwise.optim._rules import settings_of
from shardwise.optim._single_rank import SingleRankEngine
from shardwise.optim._state_dict import require_no_loaded_part

_REFUSED = {
    "amsgrad": "a frozen variance has no maximum to follow",
    "bias_correction": "the algorithm has none; use a learning-rate warm-up",
    "eps_inside_sqrt": "the algorithm adds eps outside the root",
    "non_freeze": "give those parameters an optimizer of their own",
}


class Compressed(RuleOptimizer):
    """Without `shard` this is the algorithm with one worker, which has nothing to compress.

    A group's `exp_avg_mask`, of ones and zeros, marks elements that compressed steps must leave
    alone. Elements whose variance is zero are masked without it.
    """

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

    def _note_change(self) -> None:
        self._engine = None

    def _step(self) -> None:
        if self._engine is None:
            require_no_loaded_part(self.param_groups)
            self._engine = SingleRankEngine(self._rule, self.param_groups, self.state)
        self._engine.step()


class OneBitAdam(Compressed):
    """1-bit Adam, which sends one bit per element between nodes once its variance is frozen.

    For `freeze_step` steps it is Adam without bias correction. From then on the variance is frozen,
    and the workers average their momenta at one bit per element. Freezing after 15 to 25% of the
    run is usual. It pays only where slow links hold the step up.

    Under `shard`, each shard group is one worker of the algorithm, and by default a shard group is
    one node's ranks. With one worker, or without `shard`, nothing is compressed. `StepReport.phase`
    says what a step did.

    A group's `exp_avg_mask`, a tensor of ones and zeros, marks with zeros the elements that
    compressed steps must leave alone. Elements whose variance is zero are masked without it.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        freeze_step: How many exact steps come before the variance is frozen. It must be at least 2,
            and the same in all groups.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of decoupled decay, which shrinks the weights directly.
        amsgrad: Must be false.
        bias_correction: Must be false. Use a learning-rate warm-up instead.
        eps_inside_sqrt: Must be false.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.OneBitAdam(model.parameters(), lr=1e-3, freeze_step=2000)
        >>> opt = sw.shard(model, opt, verbose=False)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> opt.last_step.phase
        'exact'
    """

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
    """0/1 Adam, which compresses from early on, and later also skips communication.

    Until `var_freeze_step` it updates the variance at growing intervals, and compresses the steps
    between. From then on the workers step alone, and average at growing intervals. To end with one
    model on all ranks, set `local_step_clipper` to 1 in all groups before the last step.

    Under `shard`, each shard group is one worker of the algorithm, and by default a shard group is
    one node's ranks. With one worker, or without `shard`, nothing is compressed. `StepReport.phase`
    says what a step did.

    A group's `exp_avg_mask`, a tensor of ones and zeros, marks with zeros the elements that
    compressed steps must leave alone. Elements whose variance is zero are masked without it.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        var_freeze_step: The step at which the variance is frozen.
        var_update_scaler: The interval between updates of the variance doubles after this many.
        local_step_scaler: The interval between averages doubles after this many steps.
        local_step_clipper: The longest interval between averages.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of decoupled decay, which shrinks the weights directly.
        amsgrad: Must be false.
        bias_correction: Must be false. Use a learning-rate warm-up instead.
        eps_inside_sqrt: Must be false.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.ZeroOneAdam(model.parameters(), lr=1e-3, var_freeze_step=2000)
        >>> opt = sw.shard(model, opt, verbose=False)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> opt.last_step.phase
        'exact'
    """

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
    """1-bit LAMB, which sends one bit per element between nodes once its variance is frozen.

    For `freeze_step` steps it is LAMB without bias correction. From then on it works as
    `OneBitAdam` does, and scales each tensor's step by its average trust ratio times a factor that
    follows the true variance.

    Under `shard`, each shard group is one worker of the algorithm, and by default a shard group is
    one node's ranks. With one worker, or without `shard`, nothing is compressed. `StepReport.phase`
    says what a step did.

    A group's `exp_avg_mask`, a tensor of ones and zeros, marks with zeros the elements that
    compressed steps must leave alone. Elements whose variance is zero are masked without it.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        freeze_step: How many exact steps come before the variance is frozen. It must be at least 2,
            and the same in all groups.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of weight decay, which is added to the update and not to the
            gradient.
        max_coeff: The highest trust ratio.
        min_coeff: The lowest trust ratio.
        coeff_beta: The decay rate of the average of the trust ratio.
        factor_max: The highest factor.
        factor_min: The lowest factor.
        factor_threshold: The most that the factor moves in a step, as a share of itself.
        amsgrad: Must be false.
        bias_correction: Must be false. Use a learning-rate warm-up instead.
        eps_inside_sqrt: Must be false.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.OneBitLamb(model.parameters(), lr=1e-3, freeze_step=2000)
        >>> opt = sw.shard(model, opt, verbose=False)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> opt.last_step.phase
        'exact'
    """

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
