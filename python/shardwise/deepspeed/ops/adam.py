"""DeepSpeed's two Adam classes. They are one rule, which runs wherever its state is."""

import sys

from shardwise._base.native import core
from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim._base import BuiltIn, Params, Rate, arguments

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
__getattr__ = refuse_others(__name__)

# DeepSpeed has a module for each class, and scripts import from those too.
cpu_adam = fused_adam = sys.modules[__name__]
sys.modules[f"{__name__}.cpu_adam"] = sys.modules[f"{__name__}.fused_adam"] = cpu_adam


class FusedAdam(BuiltIn):
    """AdamW or Adam with DeepSpeed's arguments, on the built-in kernel for the CPU or the GPU.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        bias_correction: Whether to correct the averages for starting at zero.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        adam_w_mode: Whether weight decay is decoupled, as in AdamW, or added to the gradient.
        weight_decay: The factor of weight decay.
        amsgrad: Whether to divide by the largest variance so far.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.ops.adam import FusedAdam
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = FusedAdam(model.parameters(), lr=1e-3, weight_decay=0.01)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        options = arguments(locals())
        self.adam_w_mode = options.pop("adam_w_mode")
        self.set_grad_none = options.pop("set_grad_none")
        super().__init__(params, **options)

    @property
    def _rule(self) -> core.Rule:
        return core.Rule.named("adamw" if self.adam_w_mode else "adam")

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clears the gradients, as in torch.

        Args:
            set_to_none: Whether they become `None` or zero. By default `set_grad_none` decides.

        Examples:
            >>> opt.zero_grad()
        """
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, object]:
        own = {"adam_w_mode": self.adam_w_mode, "set_grad_none": self.set_grad_none}
        return super().__getstate__() | own


class DeepSpeedCPUAdam(FusedAdam):
    """The same rule as `FusedAdam`. Given to `initialize`, it keeps its state in CPU memory.

    Args:
        model_params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        bias_correction: Whether to correct the averages for starting at zero.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: The factor of weight decay.
        amsgrad: Whether to divide by the largest variance so far.
        adamw_mode: Whether weight decay is decoupled, as in AdamW, or added to the gradient.
        fp32_optimizer_states: Has no effect, since the state is always fp32.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.ops.adam import DeepSpeedCPUAdam
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = DeepSpeedCPUAdam(model.parameters(), lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        model_params: Params,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )
