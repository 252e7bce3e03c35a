"""Lookahead around any optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise.optim._base import BuiltIn, evaluate, step_alone
from shardwise.optim._rules import MASTER, MUON


class Lookahead(torch.optim.Optimizer):
    """Lookahead around any optimizer. Its slow weights take 4 more bytes per parameter.

    After every `k`-th step it moves the slow weights a share `alpha` of the way to the weights, and
    sets the weights to them. The slow weights start as the weights of step `k`, so the first pull
    comes at step `2 * k`.

    It shares the groups and the state of `optimizer`, so one `state_dict` restores both. Around a
    built-in rule it runs in the same pass over memory. Wrap first, and then call `shard`.

    Args:
        optimizer: The optimizer that takes the steps.
        alpha: The share of the way that the slow weights move, from 0 to 1. In a group it is named
            `lookahead_alpha`.
        k: The steps between two such moves. In a group it is named `lookahead_k`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.Lookahead(torch.optim.AdamW(model.parameters()), alpha=0.5, k=6)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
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
        """The default options of the inner optimizer, to which Lookahead has added its own.

        Examples:
            >>> opt.defaults["lookahead_k"]
            6
        """
        return self.optimizer.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of the inner optimizer, not copies.

        Examples:
            >>> opt.param_groups[0]["lookahead_alpha"] = 0.8
        """
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:
        """The state of the inner optimizer. The slow weights join it as `"lookahead_slow"`.

        Examples:
            >>> opt.state is opt.optimizer.state
            True
        """
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "_prefix": self._prefix}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as in torch.

        Args:
            param_group: The parameters under `"params"`, and any options of their own.

        Examples:
            >>> head = torch.nn.Linear(2, 1)
            >>> opt.add_param_group({"params": head.parameters(), "lr": 1e-4})
        """
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Returns the inner optimizer's `state_dict()`, which includes the slow weights.

        Examples:
            >>> opt.state_dict()["param_groups"][0]["lookahead_step"]
            1
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state and the groups' options. Unlike in torch, slow weights stay fp32.

        Args:
            state_dict: What `state_dict()` returned.

        Examples:
            >>> torch.save(opt.state_dict(), "optimizer.pt")
            >>> opt.load_state_dict(torch.load("optimizer.pt"))
        """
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
        """Updates the weights in this process. After `shard`, step what that returned instead.

        Args:
            closure: A function that computes the loss, calls `backward()` and returns the loss.

        Returns:
            The closure's loss, or `None` without a closure.

        Examples:
            >>> opt.zero_grad()
            >>> model(torch.ones(4)).sum().backward()
            >>> opt.step()
        """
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
        if inner is not None and "lookahead_k" not in inner.settings and inner.name != MUON:
            return core.Rule.named(f"lookahead+{inner.name}")
    return None
