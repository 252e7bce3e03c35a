"""Rules that scale each tensor's step by a trust ratio of its norms."""

from shardwise.optim._base import BuiltIn, Params, Rate, arguments


class Lamb(BuiltIn):
    """LAMB, with the formula of `timm.optim.Lamb`. Its state is 8 bytes per parameter.

    It scales each tensor's Adam step by a trust ratio: the norm of the weights over the norm of
    that step. As in timm, a group without weight decay gets no trust ratio unless `always_adapt` is
    set. Unlike timm's, it does not clip, and it counts steps per tensor rather than per group.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        bias_correction: Whether to correct the averages for starting at zero.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of weight decay, which by default is inside the trust ratio.
        grad_averaging: Whether the gradient enters its average times `1 - betas[0]`, or whole.
        max_grad_norm: Must be `None`. For timm's default, pass `clip_norm=1.0` to `shard`.
        trust_clip: Whether to limit the trust ratio to 1.
        always_adapt: Whether groups without weight decay get a trust ratio too.
        caution: Must be false. For cautious updates, shard timm's own class.
        decoupled_decay: Whether the decay shrinks the weights directly, as in `AdamW`.
        corrected_weight_decay: Whether decoupled decay falls with the square of the learning rate,
            relative to the initial `lr`.
        foreach: Accepted as in torch, and has no effect.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.Lamb(model.parameters(), lr=1e-2, weight_decay=0.01)
        >>> opt = sw.shard(model, opt, clip_norm=1.0, verbose=False)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.last_step.trust_ratios)
        ['bias', 'weight']
    """

    _rule_name = "lamb"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: None = None,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class Lars(BuiltIn):
    """LARS, with the formula of `timm.optim.Lars`. Momentum takes 4 bytes per parameter.

    It is SGD with each tensor's gradient scaled by a trust ratio: `trust_coeff` times the norm of
    the weights over the norm of the gradient. As in timm, a group without weight decay gets no
    trust ratio unless `always_adapt` is set.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The share of the gradient that is kept out of the momentum.
        weight_decay: The factor of L2 decay, which is added to the gradient.
        nesterov: Whether to use Nesterov momentum.
        trust_coeff: The factor of the trust ratio.
        eps: Added to the denominator, to keep it from zero.
        trust_clip: Whether the trust ratio caps the rate rather than scales it, as in LARC.
        always_adapt: Whether groups without weight decay get a trust ratio too.
        foreach: Accepted as in torch, and has no effect.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.Lars(model.parameters(), lr=1.0, momentum=0.9, weight_decay=1e-4)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "lars"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class Ralamb(BuiltIn):
    """RAdam, slowed on tensors whose norm is above 10. Its state is 8 bytes per parameter.

    This is the formula of over9000. With RAdam's direction `a` and the decayed weights `w`, it
    steps to `w - lr * q * a`, where `q = min(|w|, 10) / |w - lr * a|`.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of decoupled decay, which shrinks the weights directly.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.Ralamb(model.parameters(), lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "ralamb"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class RangerLars(BuiltIn):
    """`Lookahead` around `Ralamb`. Its state is 12 bytes per parameter.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of decoupled decay, which shrinks the weights directly.
        alpha: The share of the way that the slow weights move, from 0 to 1. In a group it is named
            `lookahead_alpha`.
        k: The steps between two such moves. In a group it is named `lookahead_k`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.RangerLars(model.parameters(), lr=1e-3, k=6)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "lookahead+ralamb"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        alpha: float = 0.5,
        k: int = 6,
    ) -> None:
        options = arguments(locals())
        options["lookahead_alpha"] = options.pop("alpha")
        options["lookahead_k"] = options.pop("k")
        super().__init__(params, **options)
