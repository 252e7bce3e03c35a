"""Lookahead around any optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise.optim._base import BuiltIn, evaluate, step_alone
from shardwise.optim._rules import MASTER


class Lookahead(torch.optim.Optimizer):
    """After every `k`-th step of `optimizer`, moves slow weights a share `alpha` of the way to the
    weights, and starts again from there. The slow weights are the weights of the first such step.

    It shares the groups and the state of `optimizer`, so one `state_dict` restores both. Around a
    built-in rule it runs in the same pass over memory.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, alpha: float = 0.5, k: int = 6) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InvalidInput(f"Lookahead wraps an optimizer, not {type(optimizer).__name__}")
        if hasattr(type(optimizer), "full_parameters"):
            raise InvalidInput("wrap the optimizer in Lookahead first, then shard the result")
        if not 0 <= alpha <= 1:
            raise InvalidInput(f"alpha must be between 0 and 1, but is {alpha}")
        if not isinstance(k, int) or k < 1:
            raise InvalidInput(f"k must be a whole number of at least 1, but is {k}")
        prefix = "lookahead_"
        while f"{prefix}k" in optimizer.defaults:
            prefix = f"outer_{prefix}"
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.update({f"{prefix}alpha": alpha, f"{prefix}k": k})
        self.__setstate__({"optimizer": optimizer, "_prefix": prefix})

    optimizer: torch.optim.Optimizer
    _prefix: str

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "_prefix": self._prefix}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        # torch has cast the slow weights to each parameter's dtype.
        slow, states = f"{self._prefix}slow", state_dict.get("state", {})
        for group, saved in zip(
            self.param_groups, state_dict.get("param_groups", ()), strict=False
        ):
            for parameter, number in zip(group["params"], saved["params"], strict=True):
                if isinstance(values := states.get(number, {}).get(slow), torch.Tensor):
                    self.state[parameter][slow] = _widened(values.to(parameter.device))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if isinstance(self.optimizer, BuiltIn) and (rule := fused_rule(self)):
            loss = evaluate(closure)
            step_alone(rule, self.param_groups, self.state)
        else:
            loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
            for group in self.param_groups:
                self._follow(group)
        torch_compat.note_step_for_schedulers(self.optimizer)
        return loss

    @torch.no_grad()
    def _follow(self, group: dict[str, Any]) -> None:
        step, slow = f"{self._prefix}step", f"{self._prefix}slow"
        group[step] = group.get(step, 0) + 1
        if group[step] % group[f"{self._prefix}k"]:
            return
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            fast = _widened(parameter)
            # A master counts where it rounds to the weight.
            if (master := state.get(MASTER)) is not None:
                fast = master.where(master.to(parameter.dtype) == parameter, fast)
            if slow in state:
                fast = state[slow].lerp_(fast, group[f"{self._prefix}alpha"])
                parameter.copy_(fast)
                if master is not None:
                    master.copy_(fast)
            else:
                state[slow] = fast


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in at least fp32. In 16 bits, the small moves of a slow weight would round to none."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


_TORCH_RULES = {torch.optim.Adam: "adam", torch.optim.AdamW: "adamw", torch.optim.SGD: "sgd"}


def fused_rule(optimizer: torch.optim.Optimizer) -> core.Rule | None:
    """The built-in rule that does exactly what `optimizer` does, if there is one."""
    kind = type(optimizer)
    own_step = vars(optimizer).get("step")
    if own_step is not None and not torch_compat.is_schedulers_patch(own_step):
        return None
    if kind in _TORCH_RULES:
        return core.Rule.named(_TORCH_RULES[kind])
    # A subclass from elsewhere may do more, and may expect its state in `self.state`.
    if not kind.__module__.startswith("shardwise."):
        return None
    if isinstance(optimizer, BuiltIn):
        return optimizer._rule
    if isinstance(optimizer, Lookahead):
        inner = fused_rule(optimizer.optimizer)
        if inner is not None and "lookahead_k" not in inner.settings:
            return core.Rule.named(f"lookahead+{inner.name}")
    return None
