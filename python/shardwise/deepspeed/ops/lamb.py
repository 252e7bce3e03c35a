"""DeepSpeed's LAMB."""

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim._base import BuiltIn, Params, Rate, arguments

__all__ = ["FusedLamb"]
__getattr__ = refuse_others(__name__)


class FusedLamb(BuiltIn):
    """LAMB in DeepSpeed's form, on the built-in kernel for the CPU or the GPU.

    Every tensor gets a trust ratio between `min_coeff` and `max_coeff`, and the bias correction is
    outside that ratio. So rates that were tuned for it do not suit `shardwise.optim.Lamb`.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        bias_correction: Whether to correct the averages for starting at zero.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        eps_inside_sqrt: Whether `eps` is added to the variance rather than to its root.
        weight_decay: The factor of weight decay, which is inside the trust ratio.
        max_grad_norm: Must be 0. Use the config's `gradient_clipping`.
        max_coeff: The highest trust ratio.
        min_coeff: The lowest trust ratio.
        amsgrad: Must be false.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.ops.lamb import FusedLamb
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = FusedLamb(model.parameters(), lr=1e-2)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _rule_name = "clampedlamb"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if amsgrad:
            raise InvalidInput("FusedLamb does not support amsgrad")
        super().__init__(params, **arguments(locals()))
