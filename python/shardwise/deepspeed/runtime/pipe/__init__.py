"""The modules in which DeepSpeed defines its pipelines."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.pipe import engine, module, topology
from shardwise.deepspeed.runtime.pipe.module import LayerSpec, PipelineModule, TiedLayerSpec
from shardwise.deepspeed.runtime.pipe.topology import ProcessTopology

__all__ = [
    "LayerSpec",
    "PipelineModule",
    "ProcessTopology",
    "TiedLayerSpec",
    "engine",
    "module",
    "topology",
]
__getattr__ = refuse_others(__name__)
