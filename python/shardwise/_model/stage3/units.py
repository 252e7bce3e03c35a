"""Which weights are gathered together, and in which module's forward."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from inspect import getattr_static

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import FLOATING
from shardwise._model.tensors import plain_name

BlockClasses = type[nn.Module] | Iterable[type[nn.Module]]

ROOT = 0
_LISTS = nn.ModuleList | nn.ModuleDict | nn.Sequential


@dataclass
class Unit:
    name: str
    module: nn.Module
    parent: int | None
    parameters: list[torch.Tensor] = field(default_factory=list)


class Units:
    """A model's units, in its order. The root has what no block has, and a weight that several
    use belongs to the one that encloses them all."""

    def __init__(self, model: nn.Module, classes: BlockClasses | None) -> None:
        self._blocks = _default_blocks(model) if classes is None else _instances(model, classes)
        self.all = [Unit("the model's root", model, None)]
        self._numbers = {model: ROOT}
        chains: dict[torch.Tensor, list[int]] = {}
        self._visit(model, "", [ROOT], chains)
        self.of = {parameter: chain[-1] for parameter, chain in chains.items()}
        for parameter, unit in self.of.items():
            self.all[unit].parameters.append(parameter)

    def units_by_module(self) -> dict[nn.Module, list[int]]:
        """The units that each module's forward needs, outermost first.

        The root's parts are entrances too, since methods such as `generate` call them directly.
        """
        needs = {unit.module: {number} for number, unit in enumerate(self.all)}
        for number, unit in enumerate(self.all):
            for module in self.parts_of(unit.module):
                used = {self.of[p] for p in module.parameters(recurse=False) if p in self.of}
                needs[unit.module] |= used
                if number == ROOT and self._reaches_root(module):
                    needs.setdefault(module, set()).add(ROOT)
        return {module: sorted(units) for module, units in needs.items()}

    def _reaches_root(self, module: nn.Module) -> bool:
        return any(self.of.get(parameter) == ROOT for parameter in module.parameters())

    def parts_of(self, module: nn.Module) -> list[nn.Module]:
        """It, and what lies in it but in no further block."""
        inner = (child for child in module.children() if child not in self._numbers)
        return [module, *(part for child in inner for part in self.parts_of(child))]

    def _visit(
        self, module: nn.Module, name: str, chain: list[int], chains: dict[torch.Tensor, list[int]]
    ) -> None:
        if module in self._blocks and module is not self.all[ROOT].module:
            if module not in self._numbers:
                self._numbers[module] = len(self.all)
                self.all.append(Unit(f"'{plain_name(name)[:-1]}'", module, chain[-1]))
            chain = [*chain, self._numbers[module]]
        for parameter in module.parameters(recurse=False):
            if parameter.dtype in FLOATING:
                chains[parameter] = [unit for unit in chains.get(parameter, chain) if unit in chain]
        for child_name, child in module.named_children():
            self._visit(child, f"{name}{child_name}.", chain, chains)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.dtype in FLOATING for parameter in module.parameters())


def _instances(model: nn.Module, classes: BlockClasses) -> Collection[nn.Module]:
    given = list(classes) if isinstance(classes, Iterable) else [classes]
    # MultiheadAttention reads the weights of its out_proj without calling it.
    attentions = (m for m in model.modules() if isinstance(m, nn.MultiheadAttention))
    uncalled = {torch_compat.own_modules(attention).get("out_proj") for attention in attentions}
    blocks: set[nn.Module] = set()
    for kind in given:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise InvalidInput(f"units must be module classes, but one is {kind!r}")
        found = [module for module in model.modules() if isinstance(module, kind)]
        if not found:
            raise InvalidInput(f"units has {kind.__name__}, but the model has no such module")
        if not _has_forward(found[0]):
            raise InvalidInput(f"units has {kind.__name__}, which has no forward to gather in")
        blocks.update(filter(_has_weights, found))
    return {block for block in blocks if block not in uncalled}


def _default_blocks(model: nn.Module) -> Collection[nn.Module]:
    """A Transformers model's own block classes, or else the outermost children of module lists."""
    listed = (getattr_static(module, "_no_split_modules", None) for module in model.modules())
    names = {name for some in listed if isinstance(some, Collection) for name in some}
    named = {m for m in model.modules() if type(m).__name__ in names and _has_weights(m)}
    return named or set(_listed(model))


def _listed(module: nn.Module) -> Iterable[nn.Module]:
    for child in filter(_has_weights, module.children()):
        if isinstance(module, _LISTS) and _has_forward(child) and not _is_chain_of_blocks(child):
            yield child
        else:
            yield from _listed(child)


def _is_chain_of_blocks(module: nn.Module) -> bool:
    """As a stage of a ResNet is."""
    blocks = list(filter(_has_weights, module.children()))
    return isinstance(module, nn.Sequential) and all(list(block.children()) for block in blocks)
