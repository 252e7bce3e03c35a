"""Which of a model's parameters are Muon's, and which AdamW's."""

from typing import Any

import torch
from torch import nn

from shardwise._base.text import first_and_more

_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def is_matrix(parameter: torch.Tensor) -> bool:
    return sum(side > 1 for side in parameter.shape) >= 2


def groups_of(model: nn.Module) -> list[dict[str, Any]]:
    """Returns Muon's groups and then AdamW's, leaving out any that would be empty."""
    head = _named_head(model) or _last_linear(model)
    for_adamw: set[torch.Tensor] = set(head.parameters() if head else ())
    kernels: set[torch.Tensor] = set()
    for path, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for key, parameter in module.named_parameters(recurse=False):
            # Position embeddings, LoRA's tables and the biases of experts are bare parameters.
            name = path.rpartition(".")[2] if isinstance(module, nn.ParameterDict) else key
            if is_table or "embed" in name or name.endswith("bias") or not is_matrix(parameter):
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


def notes_on(model: nn.Module, groups: list[dict[str, Any]]) -> list[str]:
    """For the plan: where `groups` differ from those of the model, and what was a guess."""
    group_of = {p: group for group in groups for p in group["params"] if p.requires_grad}
    usual = {p: group for group in groups_of(model) for p in group["params"]}
    tables, kernels, notes = [], [], []
    for name, parameter in model.named_parameters():
        if parameter in group_of and group_of[parameter]["use_muon"]:
            if not usual[parameter]["use_muon"]:
                tables.append(name)
            elif usual[parameter].get("flatten") and group_of[parameter]["flatten"] is None:
                kernels.append(name)
    for names, how in ((tables, "leave to AdamW"), (kernels, "flatten as a kernel")):
        if names:
            notes.append(f"Muon has {first_and_more(names)}, which Muon(model) would {how}")
    guess = None if _named_head(model) else _last_linear(model)
    if guess is not None and not group_of.get(guess.weight, {}).get("use_muon", True):
        name = next(name for name, module in model.named_modules() if module is guess)
        notes.append(f"AdamW has '{name}', the last linear layer, as the output head")
    return notes


def _named_head(model: nn.Module) -> nn.Module | None:
    """A Transformers model says which module is its output head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return head if isinstance(head, nn.Module) else None


def _last_linear(model: nn.Module) -> nn.Linear | None:
    """It is looked for outside the lists of blocks."""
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
