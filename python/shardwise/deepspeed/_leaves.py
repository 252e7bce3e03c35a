"""From the modules that a script has marked as leaves to the `units` of `shard`."""

from torch import nn

from shardwise._model.stage3.units import BlockClasses, Units

MARK = "_z3_leaf"


def is_leaf(module: nn.Module) -> bool:
    return bool(vars(module).get(MARK))


def units_with_leaves(model: nn.Module, units: BlockClasses | None) -> BlockClasses | None:
    """No unit lies inside a leaf, and a leaf that is in no unit becomes one. The others stay, or
    the rest of the model would be gathered all at once."""
    if not (leaves := set(filter(is_leaf, model.modules()))):
        return units
    blocks = {unit.module for unit in Units(model, units).all[1:]} - _inside(leaves)
    callable_leaves = {leaf for leaf in leaves if type(leaf).forward is not nn.Module.forward}
    return as_units(blocks | (callable_leaves - _inside(leaves | blocks)))


def as_units(blocks: set[nn.Module]) -> BlockClasses:
    # `units` takes classes, but a class may have modules both among the blocks and outside them.
    class Chosen(type):
        def __instancecheck__(cls, module: object) -> bool:
            return module in blocks

    class Block(nn.Module, metaclass=Chosen):
        pass

    return [Block] if blocks else []


def _inside(modules: set[nn.Module]) -> set[nn.Module]:
    return {part for outer in modules for part in outer.modules() if part is not outer}
