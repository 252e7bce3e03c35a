"""Says what to use in place of a DeepSpeed name that this package does not have."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import MetaPathFinder
from typing import Any

_PACKAGE = "shardwise.deepspeed"

_ALTERNATIVES = [
    ("comm, or torch.distributed", "dist"),
    ("a PipelineModule, for which initialize() returns a PipelineEngine", "train_batch eval_batch"),
    (
        "torch.distributed.pipelining with shardwise.shard, since a PipelineModule runs on 1F1B",
        "schedule p2p dualpipev DualPipeVModule DualPipeVEngine",
    ),
    (
        "layers that the script splits, with initialize(mpu=), since nothing splits them here",
        "tp_model_init tensor_parallel module_inject set_autotp_mode",
    ),
    (
        "Megatron's own, since checkpoint() keeps whole inputs and only torch's random state",
        "get_cuda_rng_tracker model_parallel_cuda_manual_seed partition_activations_in_checkpoint",
    ),
    (
        "activation checkpointing for long sequences, since there is no sequence parallelism",
        "sequence sequence_parallel",
    ),
    ("engine.data_parallel_group and engine.mpu, since each engine has its own groups", "groups"),
    (
        "experts that stage 3 shards, or DTensor experts under shardwise.shard, since this layer "
        "has no expert parallelism",
        "layer experts sharded_moe",
    ),
    (
        "the model itself, in eval mode, since there is no inference engine",
        "init_inference inference InferenceEngine default_inference_config DeepSpeedHybridEngine",
    ),
    (
        "torch's layers and scaled_dot_product_attention, since only optimizers have kernels here",
        "transformer sparse_attention DeepSpeedTransformerLayer DeepSpeedTransformerConfig "
        "replace_transformer_layer",
    ),
    ("the classes in ops as they are, since nothing is compiled at run time", "op_builder"),
    ("a sampler of your own, since there is no curriculum learning", "data_pipeline"),
    ("torchao or torch.nn.utils.prune, since there is no model compression", "compress"),
    (
        "get_fp32_state_dict_from_zero_checkpoint for the weights, since shardwise neither writes "
        "DeepSpeed's pickles nor has the classes in them",
        "get_model_state_file get_model_state_files get_optim_files",
    ),
    ("the config's scheduler section", "add_tuning_arguments"),
    ("torch.device('meta'), with sharding={'init_fn': ...}", "OnDevice"),
    ("torch.utils.data.DataLoader", "deepspeed_io"),
    ("shardwise.InvalidInput", "DeepSpeedConfigError"),
    ("__version__", "version"),
    ("torch.profiler", "profiling log_summary"),
    ("engine.step(), which reduces and clips", "clip_fp32_gradients"),
    ("engine.optimizer.loss_scale", "loss_scale"),
]
_ADVICE = {name: other for other, names in _ALTERNATIVES for name in names.split()}


def missing(path: str, available: list[str]) -> str:
    if advice := _ADVICE.get(path.rpartition(".")[2]):
        return f"{path} does not exist here; use {advice}"
    return f"{path} does not exist here; use one of {', '.join(available)}, or else shardwise.shard"


def refuse_others(module: str, **homes: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module, which must have an `__all__`.

    Each name in `homes` is imported on use from that module of this package, which may in turn
    import this one.
    """
    # `from module import name` hides an AttributeError's text. But from a package it first tries
    # to import the name, and so gets to the finder below.
    vars(sys.modules[module]).setdefault("__path__", [])

    def find(name: str) -> Any:
        if name in homes:
            return getattr(import_module(f"{_PACKAGE}.{homes[name]}"), name)
        raise AttributeError(missing(f"{module}.{name}", sys.modules[module].__all__))

    return find


class _LastFinder(MetaPathFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        parent = sys.modules.get(fullname.rpartition(".")[0])
        if fullname.startswith(f"{_PACKAGE}.") and hasattr(parent, "__all__"):
            raise ImportError(missing(fullname, vars(parent)["__all__"]), name=fullname)


sys.meta_path.append(_LastFinder())
