"""Rules that look at one element at a time."""

from shardwise.optim._base import BuiltIn, Params, Rate, arguments


class Adam(BuiltIn):
    """Adam, with the formula of `torch.optim.Adam`. Its state is 8 bytes per parameter.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of weight decay, which by default is added to the gradient.
        amsgrad: Whether to divide by the largest variance so far. It costs 4 more bytes.
        foreach: Accepted as in torch, and has no effect.
        maximize: Whether to maximize the loss.
        capturable: Accepted as in torch, and has no effect.
        differentiable: Must be false.
        fused: Accepted as in torch, and has no effect.
        decoupled_weight_decay: Whether the decay shrinks the weights directly, as in `AdamW`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.Adam(model.parameters(), lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "adam"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class AdamW(BuiltIn):
    """AdamW, with the formula of `torch.optim.AdamW`. Its state is 8 bytes per parameter.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of decoupled decay, which shrinks the weights directly.
        amsgrad: Whether to divide by the largest variance so far. It costs 4 more bytes.
        maximize: Whether to maximize the loss.
        foreach: Accepted as in torch, and has no effect.
        capturable: Accepted as in torch, and has no effect.
        differentiable: Must be false.
        fused: Accepted as in torch, and has no effect.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "adamw"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **arguments(locals()), decoupled_weight_decay=True)


class SGD(BuiltIn):
    """SGD, with the formula of `torch.optim.SGD`. Momentum takes 4 bytes per parameter.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The share of the gradient that is kept out of the momentum.
        weight_decay: The factor of L2 decay, which is added to the gradient.
        nesterov: Whether to use Nesterov momentum.
        maximize: Whether to maximize the loss.
        foreach: Accepted as in torch, and has no effect.
        differentiable: Must be false.
        fused: Accepted as in torch, and has no effect.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "sgd"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class Adagrad(BuiltIn):
    """Adagrad, with the formula of `torch.optim.Adagrad`. Its state is 4 bytes per parameter.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        lr_decay: The rate at step `t` is `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: The factor of L2 decay, which is added to the gradient.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Added to the denominator, to keep it from zero.
        foreach: Accepted as in torch, and has no effect.
        maximize: Whether to maximize the loss.
        differentiable: Must be false.
        fused: Accepted as in torch, and has no effect.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.Adagrad(model.parameters(), lr=0.01)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "adagrad"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class Lion(BuiltIn):
    """Lion, with the formula of `timm.optim.Lion`. Its state is 4 bytes per parameter.

    It steps by the sign of a blend of the momentum and the gradient.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The momentum's share in the blend, and the momentum's own decay rate.
        weight_decay: The factor of decoupled decay, which shrinks the weights directly.
        caution: Must be false. For cautious updates, shard timm's own class.
        corrected_weight_decay: Whether decoupled decay falls with the square of the learning rate,
            relative to the initial `lr`.
        maximize: Whether to maximize the loss.
        foreach: Accepted as in torch, and has no effect.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "lion"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, **arguments(locals()))


class RAdam(BuiltIn):
    """RAdam, with the formula of `torch.optim.RAdam`. Its state is 8 bytes per parameter.

    It is Adam with a warm-up of its own, for the steps in which the variance is still uncertain.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of weight decay, which by default is added to the gradient.
        decoupled_weight_decay: Whether the decay shrinks the weights directly, as in `AdamW`.
        foreach: Accepted as in torch, and has no effect.
        maximize: Whether to maximize the loss.
        capturable: Accepted as in torch, and has no effect.
        differentiable: Must be false.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.optim.RAdam(model.parameters(), lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "radam"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, **arguments(locals()))
