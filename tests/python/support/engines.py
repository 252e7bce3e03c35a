"""Engines of `initialize`, for the pool. One spans the whole job, so all three ranks take part."""

import shardwise.deepspeed as deepspeed
from support.models import Net
from support.training import WINDOW

SGD = {"type": "SGD", "params": {"lr": 0.5}}
ADAMW = {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.1}}


def config(stage=2, **sections):
    """A micro-batch counts as one sample."""
    plain = {"train_batch_size": WINDOW, "train_micro_batch_size_per_gpu": 1, "optimizer": SGD}
    return plain | {"gradient_clipping": 0, "zero_optimization": {"stage": stage}} | sections


def start(ctx, settings, model=None, sharding=None, **arguments):
    sharding = {"verbose": False, "timeout": 30} | (sharding or {})
    model = Net() if model is None else model
    engine, *_ = deepspeed.initialize(model=model, config=settings, sharding=sharding, **arguments)
    ctx.callback(engine.destroy)
    ctx.callback(engine._sharded.close, keep_weights=False)
    return engine


def batches(engine, steps=1):
    """This rank's numbers for the next updates."""
    first, total = engine.global_samples, engine.train_batch_size()
    return range(first + engine.global_rank, first + steps * total, engine.world_size)


def train(engine, steps):
    for batch in batches(engine, steps):
        engine.backward(engine(batch))
        engine.step()
    return engine


def masters(engine):
    named = engine.module.named_parameters()
    return {name: deepspeed.utils.safe_get_full_fp32_param(p) for name, p in named}
