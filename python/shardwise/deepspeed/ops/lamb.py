"""DeepSpeed's LAMB."""

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim._base import BuiltIn, Params, Rate, arguments

__all__ = ["FusedLamb"]
__getattr__ = refuse_others(__name__)


class FusedLamb(BuiltIn):
    """LAMB whose trust ratio lies between `min_coeff` and `max_coeff` for every tensor, with the
    bias correction outside that ratio. Rates tuned for it do not suit `shardwise.optim.Lamb`."""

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
