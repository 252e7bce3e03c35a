"""Pipeline parallelism: a model as a list of layers, which `initialize` runs in stages."""

from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.pipe import LayerSpec, PipelineModule, TiedLayerSpec

__all__ = ["LayerSpec", "PipelineModule", "TiedLayerSpec"]
__getattr__ = refuse_others(__name__)
