"""Which of a model's parameters are Muon's, and which AdamW's."""

from typing import Any

import torch
from torch import nn

_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def embeddings_in(model: nn.Module) -> set[torch.Tensor]:
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}


def is_matrix(parameter: torch.Tensor) -> bool:
    return sum(side > 1 for side in parameter.shape) >= 2


def groups_of(model: nn.Module) -> list[dict[str, Any]]:
    """Returns Muon's groups and then AdamW's, leaving out any that would be empty."""
    head = _output_head(model)
    for_adamw = embeddings_in(model)
    kernels: set[torch.Tensor] = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            # Vision models keep position embeddings, and experts their biases, in bare parameters.
            is_table = "embed" in name or name.endswith("bias")
            if is_table or module is head or not is_matrix(parameter):
                for_adamw.add(parameter)
            elif isinstance(module, _CONVOLUTIONS) and parameter.ndim == 3:
                kernels.add(parameter)  # Its shape alone would make it a stack of matrices.

    parameters = list(model.parameters())
    for_muon = [p for p in parameters if p not in for_adamw]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in for_muon if p not in kernels], "use_muon": True},
        {"params": [p for p in for_muon if p in kernels], "use_muon": True, "flatten": True},
        {"params": [p for p in parameters if p in for_adamw], "use_muon": False},
    ]
    return [group for group in groups if group["params"]]


def _output_head(model: nn.Module) -> nn.Module | None:
    """A Transformers model names its own. Any other's is its last linear layer outside a list of
    blocks."""
    named = getattr(model, "get_output_embeddings", lambda: None)()
    if isinstance(named, nn.Module):
        return named
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    in_blocks = {module for blocks in lists for module in blocks.modules()}
    outside = [m for m in model.modules() if isinstance(m, nn.Linear) and m not in in_blocks]
    return outside[-1] if outside else None


def halves_of(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Cuts a group that does not say `use_muon` by its members' shapes."""
    given = group["params"]
    if isinstance(given, set):
        return [group]  # torch refuses this in its own words.
    members = [given] if isinstance(given, torch.Tensor) else list(given)
    if group.get("use_muon") is not None or not members:
        return [group | {"params": members}]

    def suits_muon(member: Any) -> bool:
        parameter = member[1] if isinstance(member, tuple) else member
        return not isinstance(parameter, torch.Tensor) or is_matrix(parameter)

    halves = {use: [m for m in members if suits_muon(m) == use] for use in (True, False)}
    return [group | {"params": half, "use_muon": use} for use, half in halves.items() if half]
