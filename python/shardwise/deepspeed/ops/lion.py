"""DeepSpeed's two Lion classes. They are one rule, which runs wherever its state is."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.optim import Lion
from shardwise.optim._base import Params, Rate

__all__ = ["DeepSpeedCPULion", "FusedLion"]
__getattr__ = refuse_others(__name__)


class FusedLion(Lion):
    """Lion with DeepSpeed's defaults, which are not the paper's.

    Args:
        params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The momentum's share in the blend, and the momentum's own decay rate.
        weight_decay: The factor of decoupled decay.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.ops.lion import FusedLion
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = FusedLion(model.parameters(), lr=1e-4)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        self.set_grad_none = set_grad_none
        super().__init__(params, lr, betas, weight_decay)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clears the gradients, as in torch.

        Args:
            set_to_none: Whether they become `None` or zero. By default `set_grad_none` decides.

        Examples:
            >>> opt.zero_grad()
        """
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"set_grad_none": self.set_grad_none}


class DeepSpeedCPULion(FusedLion):
    """The same rule as `FusedLion`. Given to `initialize`, it keeps its state in CPU memory.

    Args:
        model_params: Parameters, named parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The momentum's share in the blend, and the momentum's own decay rate.
        weight_decay: The factor of decoupled decay.
        fp32_optimizer_states: Has no effect, since the state is always fp32.
        adamw_mode: Has no effect. Accelerate passes it to every class that it swaps in.

    Examples:
        >>> import torch
        >>> from shardwise.deepspeed.ops.lion import DeepSpeedCPULion
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = DeepSpeedCPULion(model.parameters(), lr=1e-4)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        model_params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay)
