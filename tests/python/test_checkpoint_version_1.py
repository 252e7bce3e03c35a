"""What release 0.1.0 wrote loads whole, and resumes to where an unbroken run ends.

`write_all` is how that release made the files. They must never be made again.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise import deepspeed
from shardwise._base.native import core
from shardwise.cli import main
from support.checks import TOLERANCE, distance
from support.pool import Pool, Rank

DATA = Path(__file__).parents[1] / "data" / "checkpoint-v1"
SAVED_AT, STEPS = 3, 6
ADAMW = {"lr": 0.01, "weight_decay": 0.1}


def ramp(like, shift=0):
    """Exact in any dtype, and never zero, so every platform computes the same gradients."""
    return (((torch.arange(like.numel()) + shift) % 14 - 6.5) / 8).view(like.shape)


class Model(nn.Module):
    """With a tied weight, a frozen one and buffers. `rows` of 37 make several slices."""

    def __init__(self, dtype=torch.float32, rows=37):
        super().__init__()
        self.embed = nn.Embedding(rows, 11)
        self.frozen = nn.Linear(11, 13).requires_grad_(False)
        self.norm = nn.BatchNorm1d(5)
        self.head = nn.Linear(11, rows)
        self.head.weight = self.embed.weight
        with torch.no_grad():
            for number, p in enumerate(self.parameters()):
                p.copy_(ramp(p, number))
        self.to(dtype)

    def forward(self, shift):
        trained = (p for p in self.parameters() if p.requires_grad)
        return sum((p.float() * ramp(p, shift)).sum() for p in trained)


def steps(model, opt, numbers, shift=0):
    for number in numbers:
        opt.scale(model(number + shift)).backward()
        opt.step()
        opt.zero_grad()
    return opt.full_parameters()


def in_torch(count):
    model = Model()
    opt = torch.optim.AdamW(model.parameters(), **ADAMW)
    for number in range(count):
        model(number).backward()
        opt.step()
        opt.zero_grad()
    return {name: p.detach() for name, p in model.named_parameters()}


def assert_ends_as_in_torch(weights, count=STEPS):
    expected = in_torch(count)
    assert distance({name: weights[name] for name in expected}, expected, in_torch(0)) < TOLERANCE


def adamw(ctx, model, **options):
    return ctx.shard(model, sw.optim.AdamW(model.parameters(), **ADAMW), **options)


def write_stage_3(ctx):
    model = Model(torch.bfloat16)
    opt = adamw(ctx, model, stage=3, units=[], bucket_size=256)
    steps(model, opt, range(SAVED_AT))
    model.norm.running_mean += 0.5
    model.norm.num_batches_tracked += 7
    opt.save(DATA / "stage3-bf16", "extra")


def resume(ctx, name, dtype, **options):
    model = Model(dtype)
    with torch.no_grad():
        for p in model.parameters():
            p.zero_()
    opt = adamw(ctx, model, **options)
    extra = opt.load(DATA / name)
    scales = [opt.loss_scale]
    weights = steps(model, opt, range(SAVED_AT, STEPS))
    return weights, dict(model.named_buffers()), extra, [*scales, opt.loss_scale]


@pytest.mark.parametrize(("count", "options"), [(1, {"stage": 0}), (3, {"stage": 3, "units": []})])
def test_bf16_masters_at_stage_3(ranks, count, options):
    for weights, buffers, extra, _ in ranks.run(
        count, resume, "stage3-bf16", torch.bfloat16, **options
    ):
        assert_ends_as_in_torch(weights)
        assert buffers["norm.running_mean"].tolist() == [0.5] * 5
        assert (buffers["norm.num_batches_tracked"], extra) == (7, "extra")


def test_export_has_masters_and_both_names_of_a_tied_weight(tmp_path):
    assert main(["export", str(DATA / "stage3-bf16"), str(tmp_path), "--fp32"]) == 0
    exported = load_file(tmp_path / "model.safetensors")
    assert exported.keys() == Model().state_dict().keys()
    assert torch.equal(exported["head.weight"], exported["embed.weight"])
    assert_ends_as_in_torch(exported, SAVED_AT)


SCALE = sw.DynamicLossScale(initial=1024, window=5, hysteresis=1)


def fp16_after_an_overflow(ctx):
    """On one rank, whose slices of a tensor are several pieces of one safetensors entry."""
    model = Model(torch.float16)
    opt = adamw(ctx, model, loss_scale=SCALE, bucket_size=128)
    opt.scale(model(0) * torch.inf).backward()
    opt.step()
    opt.zero_grad()
    steps(model, opt, range(SAVED_AT))
    return model, opt


def test_fp16_with_its_loss_scale(ranks):
    for weights, _, _, scales in ranks.run(2, resume, "fp16", torch.float16, loss_scale=SCALE):
        assert_ends_as_in_torch(weights)
        # The fifth clean step since the overflow is the second after the load.
        assert scales == [512, 1024]


def test_a_state_dict():
    with Rank() as ctx:
        model = Model(torch.float16)
        saved = torch.load(DATA / "state_dict.pt", weights_only=True)
        model.load_state_dict(saved["model"])
        opt = adamw(ctx, model, loss_scale=SCALE, bucket_size=128)
        opt.load_state_dict(saved["optimizer"])
        assert opt.loss_scale == 512
        assert_ends_as_in_torch(steps(model, opt, range(SAVED_AT, STEPS)))
        assert opt.loss_scale == 1024


def compressed(ctx, first=0, end=STEPS, save=False, folder=DATA):
    """Each rank has its own gradients, and so its own compression errors."""
    model = Model(rows=17)
    optimizer = sw.optim.OneBitLamb(model.parameters(), lr=0.01, freeze_step=2)
    opt = ctx.shard(model, optimizer, stage=0)
    if first:
        opt.load(folder / "onebitlamb")
    weights = steps(model, opt, range(first, end), shift=2 * ctx.rank)
    if save:
        opt.save(folder / "onebitlamb")
    return weights


@pytest.mark.parametrize("version", [1, 2])
def test_a_compressed_optimizer_gets_each_ranks_errors_back(ranks, version):
    """The same run is kept in version 2, where it has every kind of stripe."""
    folder = DATA.with_name(f"checkpoint-v{version}")
    [start, _] = ranks.run(2, compressed, end=0)
    [unbroken, _] = ranks.run(2, compressed)
    for weights in ranks.run(2, compressed, first=SAVED_AT, folder=folder):
        assert distance(weights, unbroken, start) < TOLERANCE


def write_pipeline(ctx):
    model = Model()
    for name in [("norm", "head"), ("embed", "frozen")][ctx.rank]:
        delattr(model, name)
    alone = dist.new_subgroups(1)[0]
    tied = (model.head if ctx.rank else model.embed).weight
    opt = adamw(ctx, model, group=alone, model_group=ctx.group, tied=[tied])
    # The stages' gradients of the tied weight add up.
    tied.register_hook(lambda gradient: gradient / 2)
    steps(model, opt, range(SAVED_AT))
    opt.save(DATA / "pipeline")


def test_a_pipeline_loads_into_the_unsplit_model(ranks):
    for weights, *_ in ranks.run(2, resume, "pipeline", torch.float32):
        assert_ends_as_in_torch(weights)


def deepspeeds_muon(ctx, first=0, end=STEPS, stage=2, save=False):
    """That release ran it as a custom optimizer."""
    model = Model(torch.bfloat16)
    model.embed.weight = nn.Parameter(model.embed.weight.detach().clone())
    model.kernel = nn.Parameter(ramp(torch.empty(9, 2, 2, 1)))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Muon", "params": {"adam_lr": 0.01, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 9}},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, config=config, sharding={"verbose": False})
    ctx.callback(engine.destroy)
    if first:
        engine.load_checkpoint(DATA, "deepspeed-muon")
    for number in range(first, end):
        engine.backward(engine(number))
        engine.step()
    if save:
        engine.save_checkpoint(DATA, "deepspeed-muon", save_latest=False)
    return engine.optimizer.full_parameters()


@pytest.mark.parametrize("stage", [0, 3])
def test_the_deepspeed_layers_muon_takes_its_state_from_the_old_owners(ranks, stage):
    start, unbroken = (ranks.run(3, deepspeeds_muon, end=end)[0] for end in (0, STEPS))
    for weights in ranks.run(3, deepspeeds_muon, first=SAVED_AT, stage=stage):
        # The gradients have a low rank, where the iteration magnifies rounding errors.
        assert distance(weights, unbroken, start) < 1e-3


@pytest.mark.parametrize("name", sorted(p.parent.name for p in DATA.glob("*/manifest.json")))
def test_every_byte_is_as_it_was_written(name):
    checkpoint = core.Checkpoint(DATA / name)
    checkpoint.verify_all()
    assert "version 1, written by shardwise 0.1.0" in checkpoint.summary()


def write_all():
    with Pool(2) as pool:
        pool.run(2, write_stage_3)
        pool.run(2, compressed, end=SAVED_AT, save=True)
        pool.run(2, write_pipeline)
        pool.run(2, deepspeeds_muon, end=SAVED_AT, save=True)
    with Rank() as ctx:
        model, opt = fp16_after_an_overflow(ctx)
        opt.save(DATA / "fp16")
        state = {"model": model.state_dict(), "optimizer": opt.state_dict()}
        torch.save(state, DATA / "state_dict.pt")
