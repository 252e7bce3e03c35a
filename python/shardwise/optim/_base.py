"""What the built-in optimizers share: a step on the core's kernels, in one process."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core_for_call
from shardwise.optim import _rules
from shardwise.optim._newton_schulz import orthogonalize
from shardwise.optim._rates import tensor_rates_kept
from shardwise.optim._state_dict import KEY, require_no_loaded_part

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
Rate = float | torch.Tensor

# Options of torch and timm that these rules do not have, with what to do instead.
_REFUSED = {
    "differentiable": "use torch's own class, without shard()",
    "caution": "use timm's own class",
    "max_grad_norm": "pass clip_norm= to shard(), or call clip_grad_norm_ when not sharding",
}


def arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """The options among a constructor's `locals()`."""
    return {k: v for k, v in scope.items() if k not in ("self", "params", "__class__")}


class RuleOptimizer(torch.optim.Optimizer):
    """Its maths is a rule of the C++ core, and its state is fp32 whatever the weights are."""

    _rule_name: ClassVar[str]

    @property
    def _rule(self) -> _rules.AnyRule:
        raise NotImplementedError

    def _check(self, groups: list[dict[str, Any]]) -> object:
        raise NotImplementedError

    def _step(self) -> None:
        raise NotImplementedError

    def _note_change(self) -> None:
        """Called when a group was added, or the state was replaced."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as in torch.

        Args:
            param_group: The parameters under `"params"`, and any options of their own.

        Examples:
            >>> head = torch.nn.Linear(2, 1)
            >>> opt.add_param_group({"params": head.parameters(), "lr": 1e-4})
        """
        if isinstance(param_group, dict):
            self._check([*self.param_groups, self.defaults | param_group])
        super().add_param_group(param_group)
        self._note_change()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state and the groups' options. Unlike in torch, the state stays fp32.

        Args:
            state_dict: What `state_dict()` returned.

        Examples:
            >>> torch.save(opt.state_dict(), "optimizer.pt")
            >>> opt.load_state_dict(torch.load("optimizer.pt"))
        """
        with tensor_rates_kept(self):
            _load_in_fp32(self, self._rule.state, state_dict)
        self._note_change()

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
        loss = evaluate(closure)
        self._step()
        return loss


class BuiltIn(RuleOptimizer):
    """An uncompressed rule, which keeps nothing in the core between its steps.

    torch's `foreach`, `fused` and `capturable` choose among its implementations of one formula.
    There is only one here, so they are accepted and change nothing.
    """

    def __init__(self, params: Params, **defaults: Any) -> None:
        if "corrected_weight_decay" in defaults:
            defaults["max_lr_snapshot"] = float(defaults["lr"])
        self._check([defaults])
        super().__init__(params, defaults)

    @property
    def _rule(self) -> core.Rule:
        return core.Rule.named(self._rule_name)

    def _check(self, groups: list[dict[str, Any]]) -> None:
        for option, remedy in _REFUSED.items():
            if any(group.get(option) for group in groups):
                raise InvalidInput(f"{type(self).__name__} does not support {option}; {remedy}")
        self._rule.state_in_use(_rules.settings_of(self._rule, groups))

    def _step(self) -> None:
        step_alone(self._rule, self.param_groups, self.state)


def _load_in_fp32(
    optimizer: torch.optim.Optimizer, names: list[str], state_dict: dict[str, Any]
) -> None:
    if KEY in state_dict and KEY not in state_dict["param_groups"][0]:
        raise InvalidInput("this state is one rank's part; load it into what shard() returns")
    # torch would cast the arrays to each parameter's dtype, and so round them to 16 bits.
    arrays = (_rules.MASTER, *names)
    states = state_dict["state"]
    counts = {n: {k: v for k, v in s.items() if k not in arrays} for n, s in states.items()}
    # torch would replace the groups by the saved ones, which lack options if they are timm's.
    groups = [{k: v for k, v in group.items() if k != KEY} for group in optimizer.param_groups]
    torch.optim.Optimizer.load_state_dict(optimizer, {**state_dict, "state": counts})
    optimizer.param_groups[:] = groups
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        _rules.restore_group(group, copy.deepcopy(saved))
        for parameter, number in zip(group["params"], saved["params"], strict=True):
            for key, value in states.get(number, {}).items():
                if key in arrays and isinstance(value, torch.Tensor):
                    optimizer.state[parameter][key] = _zeros(parameter, value.shape).copy_(value)
                elif key in arrays and value is not None:  # It stands for sharded state.
                    optimizer.state[parameter][key] = value


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def step_alone(
    rule: core.Rule, groups: list[dict[str, Any]], states: dict[torch.Tensor, Any]
) -> None:
    require_no_loaded_part(groups)
    settings = _rules.settings_of(rule, groups)
    looks_ahead = "lookahead_k" in rule.settings

    arrays: list[torch.Tensor | None] = []
    counts: list[int] = []
    stepped, stepped_states, stand_ins = [], [], []
    for number, in_use in enumerate(rule.state_in_use(settings)):
        names = [name if used else None for name, used in zip(rule.state, in_use, strict=True)]
        with_master, without_master = (_rules.MASTER, *names), (None, *names)
        steps = int(groups[number].get("lookahead_step", 0))
        for parameter in groups[number]["params"]:
            if (gradient := parameter.grad) is None:
                continue
            _rules.check_steppable(parameter, gradient)
            state = states[parameter]
            # Written now, or new arrays would pass for ones that have seen a step.
            state["step"], syncs = _rules.updates_of(state), 0
            if looks_ahead:
                state["lookahead_syncs"] = syncs = _rules.syncs_of(state)
            counts += (number, state["step"], steps, syncs)
            weight = parameter
            if not parameter.is_contiguous():
                weight = parameter.detach().contiguous()
                stand_ins.append((parameter, weight))
            arrays += (weight, gradient.contiguous())
            for name in without_master if parameter.dtype is torch.float32 else with_master:
                array = state.get(name)
                if array is None and name:
                    array = state[name] = _zeros(parameter, parameter.shape)
                arrays.append(array)
            stepped.append(parameter)
            stepped_states.append(state)

    step = rule.step
    if rule.name == _rules.MUON:
        step = partial(core.step_muon, [p.shape for p in stepped], orthogonalize)
    new_counts = step(settings, to_core_for_call(arrays), counts, torch.get_num_threads())
    for state, updates, syncs in zip(stepped_states, *new_counts, strict=True):
        state["step"] = updates
        if looks_ahead:
            state["lookahead_syncs"] = syncs
    for group in groups if looks_ahead else ():
        group["lookahead_step"] = group.get("lookahead_step", 0) + 1
    for parameter, weight in stand_ins:
        parameter.detach().copy_(weight)
    torch.autograd.graph.increment_version(stepped)


def _zeros(parameter: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=parameter.device)
