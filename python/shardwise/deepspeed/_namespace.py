"""Says what to use in place of a DeepSpeed name that this package does not have."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from typing import Any, NoReturn

_PACKAGE = "shardwise.deepspeed"

_ALTERNATIVES = [
    ("torch.distributed", "dist"),
    ("torch.utils.checkpoint", "checkpointing"),
    ("torch.distributed.pipelining with shardwise.shard", "pipe PipelineModule train_batch"),
    ("the model itself, in eval mode", "init_inference inference"),
    ("the config's scheduler section", "add_tuning_arguments WarmupLR WarmupDecayLR OneCycle"),
    ("the config's optimizer section", "lion adagrad"),
    ("utils.logger", "log_dist"),
    ("torch.device('meta'), with sharding={'init_fn': ...}", "OnDevice"),
    ("a loop around the loader", "RepeatingLoader"),
    ("torch.utils.data.DataLoader", "deepspeed_io"),
    ("`shardwise export --fp32`", "zero_to_fp32"),
    ("`shardwise explain`", "DeepSpeedConfig"),
    ("shardwise.InvalidInput", "DeepSpeedConfigError"),
    ("__version__", "version"),
    ("torch.profiler", "profiling"),
    ("sharding={'units': [...]}", "set_z3_leaf_modules"),
    ("zero.GatheredParameters", "register_external_parameter safe_set_full_fp32_param"),
    ("engine.step(), which reduces and clips", "allreduce_gradients clip_fp32_gradients"),
    ("engine.optimizer.loss_scale", "loss_scale"),
]
_ADVICE = {name: other for other, names in _ALTERNATIVES for name in names.split()}


def missing(path: str, available: list[str]) -> str:
    if advice := _ADVICE.get(path.rpartition(".")[2]):
        return f"{path} does not exist here; use {advice}"
    return f"{path} does not exist here; use one of {', '.join(available)}, or else shardwise.shard"


def refuse_others(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module, which must have an `__all__`."""
    # `from module import name` hides an AttributeError's text. But from a package it first tries
    # to import the name, and so gets to the finder below.
    vars(sys.modules[module]).setdefault("__path__", [])

    def refuse(name: str) -> NoReturn:
        raise AttributeError(missing(f"{module}.{name}", sys.modules[module].__all__))

    return refuse


class _LastFinder(MetaPathFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        parent = sys.modules.get(fullname.rpartition(".")[0])
        if fullname.startswith(f"{_PACKAGE}.") and hasattr(parent, "__all__"):
            raise ImportError(missing(fullname, vars(parent)["__all__"]), name=fullname)


sys.meta_path.append(_LastFinder())
