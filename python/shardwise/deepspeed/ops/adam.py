"""DeepSpeed's two Adams. They are one rule, whose kernel follows the state."""

from shardwise._base.native import core
from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim._base import BuiltIn, Params, Rate

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
__getattr__ = refuse_others(__name__)


class FusedAdam(BuiltIn):
    """AdamW, or without `adam_w_mode` Adam with L2 decay. There is no decay by default."""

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
        self.adam_w_mode, self.set_grad_none = adam_w_mode, set_grad_none
        super().__init__(
            params,
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
        )

    @property
    def _rule(self) -> core.Rule:
        return core.Rule.named("adamw" if self.adam_w_mode else "adam")

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, object]:
        own = {"adam_w_mode": self.adam_w_mode, "set_grad_none": self.set_grad_none}
        return super().__getstate__() | own


class DeepSpeedCPUAdam(FusedAdam):
    """As `FusedAdam`. Given to `initialize`, it keeps its state in host memory."""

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
