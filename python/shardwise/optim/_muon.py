"""Muon, with AdamW for the parameters that are not its own."""

from typing import Any

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise.optim import _rules
from shardwise.optim._base import BuiltIn, Params, Rate, arguments
from shardwise.optim._muon_groups import groups_of, halves_of

_ADAMW_OPTIONS = ("lr", "betas", "eps", "weight_decay")


class Muon(BuiltIn):
    """Muon for a model's hidden matrices, and AdamW for its other parameters.

    Muon steps along the momentum of each matrix, with its singular values brought near 1 by a
    Newton-Schulz iteration. The formula and the first nine arguments are `torch.optim.Muon`'s. Its
    state is 4 bytes per parameter. Under `shard`, one rank of the job orthogonalizes each matrix.

    Given a module, it leaves to AdamW the embeddings and what is tied to them, the output head,
    biases, and all that has fewer than two dimensions above 1. Given parameters, it can only go by
    that last test. Either way it makes separate groups for the two rules. A group of your own may
    have these keys:

    - `use_muon`: whether the group is Muon's. If false, its `lr`, `betas`, `eps` and `weight_decay`
      are AdamW's.
    - `split`: a list of row counts, which cuts each tensor into matrices, as fused QKV needs.
    - `flatten`: whether a tensor is one matrix of its first dimension by the rest, as a
      convolution's kernel is, or a stack of matrices in its last two. By default tensors of 4 or 5
      dimensions are flattened, and so are the kernels of a given module's 1-D convolutions.

    Args:
        params: A module; or parameters, named parameters, or groups of them.
        lr: The learning rate, which `adjust_lr_fn` scales for each matrix.
        weight_decay: The factor of decoupled weight decay.
        momentum: The decay rate of the average of the gradient.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The coefficients of the iteration's odd polynomial.
        eps: The least norm that a matrix is divided by.
        ns_steps: The number of iterations.
        adjust_lr_fn: `None` or `"original"`, `"match_rms_adamw"`, under which one learning rate
            suits both rules, or `"spectral_unclamped"`.
        ns_gram: Whether a matrix with one side over 1.5 times the other is iterated in Gram form,
            which takes fewer operations. It computes in fp16 on a GPU, and in fp32 on a CPU.
        ns_fp32: Whether matrices travel and are iterated in fp32, in place of bf16.
        adamw_lr: AdamW's learning rate. By default it is `lr`.
        adamw_betas: AdamW's decay rates of the averages of the gradient and of its square.
        adamw_eps: Added to AdamW's denominator, to keep it from zero.
        adamw_weight_decay: AdamW's weight decay. By default it is `weight_decay`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> muon = sw.optim.Muon(model, lr=1e-3, adjust_lr_fn="match_rms_adamw")
        >>> [(group["use_muon"], len(group["params"])) for group in muon.param_groups]
        [(True, 1), (False, 3)]
        >>> opt = sw.shard(model, muon, clip_norm=1.0, verbose=False)
    """

    _rule_name = "muon"

    def __init__(
        self,
        params: nn.Module | Params,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_gram: bool = False,
        ns_fp32: bool = False,
        adamw_lr: Rate | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
    ) -> None:
        defaults = arguments(locals())
        super().__init__(
            _sorted(params, adamw_lr), **defaults, use_muon=True, split=None, flatten=None
        )

    def _check(self, groups: list[dict[str, Any]]) -> None:
        for option in ("amsgrad", "maximize"):
            if any(group.get(option) for group in groups):
                raise InvalidInput(f"Muon does not support {option}")
        super()._check(groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as in torch. All of it must be for one of the two rules.

        Args:
            param_group: The parameters under `"params"`, and any options of their own.

        Examples:
            >>> head = torch.nn.Linear(2, 2)
            >>> opt.add_param_group({"params": head.parameters(), "use_muon": False})
        """
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)
        group, *more = halves_of(param_group)
        if more:
            raise InvalidInput(
                "this group has matrices for Muon and other tensors for AdamW; add them as two "
                "groups, or set use_muon=False"
            )
        if not group.get("use_muon", True):
            group = _for_adamw(self.defaults) | group | _for_adamw(group)
        rate = group.get("lr", self.defaults["lr"])
        if isinstance(rate, torch.Tensor) and any(g["lr"] is rate for g in self.param_groups):
            group["lr"] = rate.clone()  # Schedulers edit it in place, once for each group.
        param_group.update(group)
        super().add_param_group(param_group)
        # These have done their work, and an edit of them would do nothing.
        for name in _ADAMW_OPTIONS:
            del param_group[f"adamw_{name}"]
        try:
            self._check_shapes(param_group)
        except InvalidInput:
            self.param_groups.pop()
            raise
        return None

    def _check_shapes(self, group: dict[str, Any]) -> None:
        number, members = len(self.param_groups) - 1, group["params"]
        names = [f"'{name}'" for name in group.get("param_names", ())] or [
            f"parameter {position} of group {number}" for position in range(len(members))
        ]
        shapes = {name: list(member.shape) for name, member in zip(names, members, strict=True)}
        core.check_muon_shapes(shapes, _rules.settings_of(self._rule, [group])[0])


def _for_adamw(options: dict[str, Any]) -> dict[str, Any]:
    given = {name: options.get(f"adamw_{name}") for name in _ADAMW_OPTIONS}
    return {name: value for name, value in given.items() if value is not None}


def _sorted(params: nn.Module | Params, adamw_lr: Rate | None) -> Any:
    if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
        return groups_of(params)
    if isinstance(params, torch.Tensor) or not (items := list(params)):
        return params  # torch refuses these in its own words.
    given: list[Any] = items if isinstance(items[0], dict) else [{"params": items}]
    groups: list[Any] = []
    for group in given:
        halves = halves_of(group) if isinstance(group, dict) else [group]
        if len(halves) == 2:  # The rate of such a group is one for Muon.
            halves[1].setdefault("adamw_lr", adamw_lr)
        groups += halves
    return groups
