"""DeepSpeed's Adagrad."""

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim import Adagrad
from shardwise.optim._base import Params, Rate

__all__ = ["DeepSpeedCPUAdagrad"]
__getattr__ = refuse_others(__name__)


class DeepSpeedCPUAdagrad(Adagrad):
    """Adagrad with torch's formula. Given to `initialize`, it keeps its state in CPU memory.

    Args:
        model_params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of L2 decay, which is added to the gradient.
        amsgrad: Must be false.
        fp32_optimizer_states: Has no effect, since the state is always fp32.
        adamw_mode: Has no effect. Accelerate passes it to every class that it swaps in.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = DeepSpeedCPUAdagrad(model.parameters(), lr=0.01)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        model_params: Params,
        lr: Rate = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,
    ) -> None:
        if amsgrad:
            raise InvalidInput("DeepSpeedCPUAdagrad does not support amsgrad")
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)
