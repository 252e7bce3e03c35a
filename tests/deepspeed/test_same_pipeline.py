"""One pipeline script under both packages, on 4 ranks."""

import random
from pathlib import Path

import pytest
from deepspeed.runtime import utils
from deepspeed.runtime.pipe import topology
from torch import nn

from shardwise.deepspeed.runtime.pipe import LayerSpec
from shardwise.deepspeed.runtime.pipe import topology as our_topology
from shardwise.deepspeed.runtime.pipe._partition import partition

SCRIPT = Path(__file__).with_name("pipeline_script.py")
ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1, "torch_adam": True}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}}


def job(stage=0, module=None, **sections):
    # DeepSpeed's default of 5e8 allocates gigabytes.
    zero = {"stage": stage, "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
    config = {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "optimizer": ADAMW,
        "scheduler": WARMUP,
        "zero_optimization": zero,
    }
    return {"config": config | sections, "module": {"num_stages": 2} | (module or {}), "steps": 10}


# With any other method, DeepSpeed hands Python's generator a NumPy integer, which it refuses.
SEEDED = {"seed_layers": True, "partition_method": "uniform"}
FP32 = {
    "stage 0": job() | {"loader": True},
    "stage 1": job(1),
    "clipped, stage 0": job(gradient_clipping=0.3),
    "clipped, stage 1": job(1, gradient_clipping=0.3),
    "4 pipeline stages": job(0, {"num_stages": 4, "partition_method": "type:block"}),
    "fewer micro-batches than stages": job(0, {"num_stages": 4}, train_batch_size=4),
    "dropout": job() | {"dropout": 0.2},
    "seeded dropout": job(0, SEEDED) | {"dropout": 0.2},
    "seeded dropout, recomputed": job(
        0, SEEDED, pipeline={"activation_checkpoint_interval": 2, "use_reentrant": False}
    )
    | {"dropout": 0.2},
}
BF16 = {f"bf16, stage {stage}": job(stage, bf16={"enabled": True}) for stage in range(4)}


@pytest.fixture(scope="module")
def theirs(launch):
    return launch("deepspeed", 4, FP32, SCRIPT)


@pytest.fixture(scope="module")
def ours(launch):
    return launch("shardwise.deepspeed", 4, FP32 | BF16, SCRIPT)


def difference(actual, expected):
    return max(abs(a / b - 1) for a, b in zip(actual["losses"], expected["losses"], strict=True))


@pytest.mark.parametrize("name", [name for name in FP32 if name != "clipped, stage 0"])
def test_the_losses_are_the_same_in_fp32(name, theirs, ours):
    print(f"{name}: {difference(ours[name], theirs[name]):.1e}")
    assert ours[name]["cuts"] == theirs[name]["cuts"]
    assert ours[name]["counters"] == theirs[name]["counters"]
    assert difference(ours[name], theirs[name]) < 1e-5


def test_stage_0_clips_as_deepspeeds_stage_1(theirs, ours):
    """In fp32 at stage 0, DeepSpeed takes the norm of the first pipeline stage alone."""
    assert difference(theirs["clipped, stage 0"], theirs["clipped, stage 1"]) > 1e-3
    assert difference(ours["clipped, stage 0"], theirs["clipped, stage 1"]) < 1e-5


@pytest.mark.parametrize("name", BF16)
def test_bf16_follows_deepspeeds_fp32_at_every_stage(name, theirs, ours):
    print(f"{name}: {difference(ours[name], theirs['stage 1']):.1e}")
    assert ours[name]["losses"][-1] < 0.9 * ours[name]["losses"][0]
    assert difference(ours[name], theirs["stage 1"]) < 1e-2


def test_the_cuts_are_the_same():
    draw = random.Random(0)
    for _ in range(300):
        sizes = draw.choices([0, 1, 1, 2, 7, 30], k=draw.randint(1, 14))
        stages = draw.randint(1, len(sizes))
        layers = [LayerSpec(nn.Embedding, size, 1) if size else abs for size in sizes]
        assert partition(layers, stages, "parameters") == utils.partition_balanced(sizes, stages)
        assert partition(layers, stages, "uniform") == utils.partition_uniform(len(sizes), stages)


@pytest.mark.parametrize("axis", ["pipe", "data", "model", "other"])
def test_the_ranks_lie_in_the_same_places(axis):
    mine, real = (m.PipeModelDataParallelTopology(2, 3, 4) for m in (our_topology, topology))
    assert mine.mapping == real.mapping
    assert mine.get_dim(axis) == real.get_dim(axis)
    assert mine.get_axis_comm_lists(axis) == real.get_axis_comm_lists(axis)
