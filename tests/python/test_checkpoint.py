"""A run that is saved and loaded goes on as if unbroken, wherever it is loaded."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise._base.native import core
from shardwise._checkpoint.encoding.attachments import Attachments
from support.checks import assert_same_bits
from support.models import Bag, Net, fill, randn
from support.pool import Rank
from support.training import ADAMW, EVERY_RULE, LAMB, SGD, WINDOW, Rule, Run, train, weights_of

VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint-v1"
MIXED = [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16]


def save_after(ctx, path, model, rule, steps, **options):
    run = Run(ctx, model, rule, **options).train(steps)
    run.opt.save(path, {"dealt": run.dealt})


def resume(ctx, path, model, rule, steps, **options):
    run = Run(ctx, fill(model, seed=5 + ctx.rank), rule, **options)
    run.dealt = run.opt.load(path)["dealt"]
    return run.train(steps).outcome()


def assert_same_run(outcomes, expected):
    for outcome in outcomes:
        assert_same_bits(outcome.weights, expected.weights)
        assert_same_bits(outcome.masters, expected.masters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("rule", [*EVERY_RULE, Rule("RangerLars", lr=0.02, k=2)], ids=repr)
def test_other_ranks_and_stages_go_on_with_the_same_bits(ranks, tmp_path, rule, dtype):
    model = Net().to(dtype)
    [unbroken] = ranks.run(1, train, model, rule, steps=6)
    ranks.run(2, save_after, tmp_path, model, rule, 3, stage=2)
    assert_same_run(ranks.run(1, resume, tmp_path, model, rule, 3, stage=0), unbroken)
    assert_same_run(
        ranks.run(3, resume, tmp_path, model, rule, 3, stage=1, bucket_size=384), unbroken
    )


def test_awkward_tensors_in_three_dtypes(ranks, tmp_path, stage):
    model = Bag([(0, 8), (), (7,), (3, 129)], MIXED)
    [unbroken] = ranks.run(1, train, model, LAMB, steps=4, loss_scale=1)
    ranks.run(3, save_after, tmp_path, model, LAMB, 2, stage=stage, loss_scale=1)
    assert_same_run(ranks.run(2, resume, tmp_path, model, LAMB, 2, loss_scale=1), unbroken)


def test_a_checkpoint_from_before_the_first_step(ranks, tmp_path):
    model = Bag(dtype=torch.bfloat16)
    ranks.run(2, save_after, tmp_path, model, ADAMW, 0)
    [unbroken] = ranks.run(1, train, model, ADAMW, steps=2)
    assert_same_run(ranks.run(3, resume, tmp_path, model, ADAMW, 2), unbroken)


def scheduled(ctx, path=None, save_at=None, scheduler_first=True):
    """In fp16, with overflows at steps 0 to 2, under a scheduler that also moves a beta."""
    model = Bag(dtype=torch.float16)
    inner = torch.optim.AdamW(model.parameters())

    def schedule(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=9)

    scheduler = schedule(inner) if scheduler_first else None
    run = Run(ctx, model, lambda *_: inner)
    scheduler = scheduler or schedule(run.opt)
    if path and not save_at:
        scheduler.load_state_dict(run.opt.load(path))
        run.dealt = scheduler.last_epoch * WINDOW
    for step in range(scheduler.last_epoch, save_at or 8):
        if step < 3 and ctx.rank == 0:
            run.opt.scale(model.loss_for({"p.1": torch.inf})).backward()
        run.train()
        scheduler.step()
    if save_at:
        run.opt.save(path, scheduler.state_dict())
    return run.outcome(notes=(run.opt.loss_scale, run.opt.param_groups[0]["betas"]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("save_at", "scheduler_first"), [(1, True), (5, False)])
def test_loss_scale_step_counts_and_scheduler_are_restored(
    ranks, tmp_path, save_at, scheduler_first
):
    [unbroken] = ranks.run(1, scheduled)
    assert unbroken.notes[0] == 65536 / 4
    ranks.run(2, scheduled, tmp_path, save_at)
    resumed = ranks.run(3, scheduled, tmp_path, scheduler_first=scheduler_first)
    assert_same_run(resumed, unbroken)
    assert resumed[2].notes == unbroken.notes


def roll_back(ctx, path):
    run = Run(ctx, Net().bfloat16(), ADAMW).train(2)
    run.backward()
    run.opt.save(path)
    # The gradient outlasts a save.
    run.opt.step(micro_batches=WINDOW // ctx.size)
    first = run.outcome()

    run.opt.param_groups[0]["lr"] = 9.0
    run.train(1).backward()
    assert run.opt.load(path) is None
    assert all(p.grad is None for p in run.model.parameters())
    run.dealt = 2 * WINDOW
    return first, run.train(1).outcome()


def test_loading_into_a_running_optimizer_drops_its_gradients(ranks, tmp_path):
    [unbroken] = ranks.run(1, train, Net().bfloat16(), ADAMW, steps=3)
    for outcomes in ranks.run(2, roll_back, tmp_path):
        assert_same_run(outcomes, unbroken)


def adafactor(_optim, model):
    return torch.optim.Adafactor(model.parameters(), lr=0.05)


def thawing(ctx, rule, path=None, save=False):
    model = Net().bfloat16()
    model.first.requires_grad_(False)
    model.second.bias.requires_grad_(False)
    run = Run(ctx, model, rule)
    if path and not save:
        run.dealt = run.opt.load(path)
    else:
        run.train(1)
        model.first.requires_grad_(True)
        run.train(2)
    if save:
        return run.opt.save(path, run.dealt)
    model.first.requires_grad_(True)
    return run.train(2).outcome()


@pytest.mark.parametrize("rule", [ADAMW, adafactor], ids=["built-in", "custom"])
def test_a_tensor_that_was_unfrozen_gets_its_state_back(ranks, tmp_path, rule):
    [unbroken] = ranks.run(1, thawing, rule)
    ranks.run(2, thawing, rule, tmp_path, save=True)
    assert_same_run(ranks.run(3, thawing, rule, tmp_path), unbroken)


class WithBuffers(Net):
    def __init__(self):
        super().__init__()
        self.image = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.table = nn.Parameter(torch.zeros(5, dtype=torch.int8), requires_grad=False)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("phases", torch.zeros(2, 3, dtype=torch.complex128).T)
        self.register_buffer("mask", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.notes = {}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def save_buffers(ctx, path):
    model = WithBuffers()
    run = Run(ctx, model).train(1)
    model.seen = model.seen + 7 + ctx.rank
    model.phases.copy_(randn((3, 2), ctx.rank) * 1j)
    model.mask[ctx.rank] = True
    model.table.data = torch.arange(5, dtype=torch.int8)
    model.cache = torch.ones(9)
    model.notes = {"rank": ctx.rank}
    run.opt.save(path)
    return model.state_dict()


def load_buffers(ctx, path):
    model = WithBuffers()
    run = Run(ctx, model)
    model.mask = model.mask.clone()
    run.opt.load(path)
    assert model.image.weight.is_contiguous(memory_format=torch.channels_last)
    return model.state_dict(), model.cache


def test_buffers_are_rank_0s_as_they_were_at_the_save(ranks, tmp_path):
    saved = ranks.run(2, save_buffers, tmp_path)[0]
    assert saved.pop("_extra_state") == {"rank": 0}
    for loaded, cache in ranks.run(3, load_buffers, tmp_path):
        assert loaded.pop("_extra_state") == {"rank": 0}
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        assert cache.tolist() == [0, 0]


def test_a_weight_that_was_edited_since_the_last_step_outranks_its_master(tmp_path):
    with Rank() as ctx:
        run = Run(ctx, Bag(dtype=torch.bfloat16), SGD).train(1)
        with torch.no_grad():
            run.model.p[1].fill_(3)
        run.opt.save(tmp_path)
        other = Run(ctx, Bag(dtype=torch.bfloat16), SGD)
        other.opt.load(tmp_path)
        assert other.opt.full_parameters()["p.1"].tolist() == [3] * 5
        assert_same_bits(other.opt.full_parameters(), run.opt.full_parameters())


def test_loading_is_seen_by_autograd(tmp_path):
    with Rank() as ctx:
        run = Run(ctx)
        run.opt.save(tmp_path)
        loss = run.model(0)
        run.opt.load(tmp_path)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_compiled_model_and_torchs_class_share_checkpoints_with_plain_ones(tmp_path):
    with Rank() as ctx:
        saved = Run(ctx, Net(), ADAMW).train(1)
        saved.opt.save(tmp_path)
        model = Net(seed=3)
        ctx.shard(torch.compile(model), torch.optim.AdamW(model.parameters())).load(tmp_path)
        assert_same_bits(weights_of(model), weights_of(saved.model))


def test_the_safetensors_package_finds_what_torch_would_hold(ranks, tmp_path):
    ranks.run(3, save_after, tmp_path, Bag(), ADAMW, 2)
    model = Bag()
    plain = ADAMW(torch.optim, model)
    for step in range(2):
        sum(model(step * WINDOW + batch) for batch in range(WINDOW)).div(WINDOW).backward()
        plain.step()
        plain.zero_grad()

    manifest = json.loads((tmp_path / "manifest.json").read_text())
    files = [load_file(tmp_path / file["name"]) for file in manifest["files"]]
    assert len(files) == 3

    def whole(key):
        entries = [item for file in files for item in file.items() if item[0].startswith(f"{key}@")]
        entries.sort(key=lambda item: int(item[0].rpartition("@")[2]))
        flat = torch.cat([values.flatten() for _, values in entries])
        return flat.view(manifest["arrays"][key]["shape"])

    for name, p in model.named_parameters():
        torch.testing.assert_close(whole(f"weight/{name}"), p.detach())
        torch.testing.assert_close(whole(f"state/exp_avg/0/{name}"), plain.state[p]["exp_avg"])


def test_a_save_replaces_the_last_one_and_spares_other_files(ranks, tmp_path):
    path = tmp_path / "runs" / "latest"
    ranks.run(3, save_after, path, Net(), SGD, 1)
    (path / "notes.txt").write_text("mine")
    ranks.run(1, save_after, path, Net(), SGD, 2)
    names = ["manifest.json", "notes.txt", "save2-rank0.safetensors"]
    assert sorted(file.name for file in path.iterdir()) == names
    moved = shutil.move(path, tmp_path / "elsewhere")
    [unbroken] = ranks.run(1, train, Net(), SGD, steps=3)
    assert_same_run(ranks.run(2, resume, moved, Net(), SGD, 1), unbroken)


def version_1_run(ctx, optimizer):
    """Its gradients are exact in any dtype, so every platform computes the same ones."""
    model = nn.ModuleDict({"a": nn.Linear(20, 15).bfloat16(), "b": nn.BatchNorm1d(3)})
    with torch.no_grad():
        for p in model.parameters():
            p.copy_(ramp(p))
    return model, ctx.shard(model, optimizer(model.parameters(), lr=0.01), loss_scale="dynamic")


def ramp(like, shift=0):
    return ((torch.arange(like.numel()) + shift) % 13 - 6).view_as(like) / 8


def version_1_steps(model, opt, steps):
    for step in steps:
        opt.scale(sum((p * ramp(p, step)).sum() for p in model.parameters())).backward()
        opt.step()
    return opt.full_parameters()


VERSION_1_OPTIMIZERS = {
    "adamw": sw.optim.AdamW,
    "adafactor": torch.optim.Adafactor,  # From before documents had `ran_on_cpu`.
    "adafactor-released": torch.optim.Adafactor,
}
VERSION_1_EXTRA = {"step": 2, 3: (float("inf"), b"\0"), "rng": [0, 1, 2]}


def write_version_1(ctx, name):
    """How the files were made, on two ranks. They must never be made again."""
    model, opt = version_1_run(ctx, VERSION_1_OPTIMIZERS[name])
    version_1_steps(model, opt, range(2))
    model["b"].num_batches_tracked += 5
    opt.save(VERSION_1 / name, VERSION_1_EXTRA | {"rng": torch.arange(3)})


@pytest.mark.parametrize("name", VERSION_1_OPTIMIZERS)
def test_checkpoints_of_format_version_1_still_load(name):
    with Rank() as ctx:
        expected = version_1_steps(*version_1_run(ctx, VERSION_1_OPTIMIZERS[name]), range(4))
        model, opt = version_1_run(ctx, VERSION_1_OPTIMIZERS[name])
        extra = opt.load(VERSION_1 / name)
        assert extra | {"rng": extra["rng"].tolist()} == VERSION_1_EXTRA
        assert model["b"].num_batches_tracked == 5
        torch.testing.assert_close(version_1_steps(model, opt, range(2, 4)), expected)


def test_a_checkpoint_with_only_what_a_cpp_program_saves(tmp_path):
    with Rank() as ctx:
        saved = Run(ctx, Bag(), Rule("AdamW", lr=0.3, betas=(0.5, 0.6))).train(1)
        extra = Attachments()
        extra.add_text("extra", "step 1")
        core.save(saved.opt._engine, tmp_path, core.Model([], {}, set()), extra.arrays)

        loaded = Run(ctx, fill(Bag(), seed=1), Rule("AdamW"))
        assert loaded.opt.load(tmp_path) == b"step 1"
        loaded.dealt = saved.dealt
        assert_same_run([loaded.train(1).outcome()], saved.train(1).outcome())


def peak_growth(work):
    def kibibytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    work()
    return (kibibytes("VmHWM") - before) * 1024


def measure_peaks(ctx, path, rule):
    opt = Run(ctx, Bag([(2048, 1024)] * 6), rule, bucket_size=None).train(1, window=1).opt
    return peak_growth(lambda: opt.save(path)), peak_growth(lambda: opt.load(path))


def adamax(_optim, model):
    return torch.optim.Adamax(model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("rule", "mebibytes"),
    # Of 96 MiB of state. A user's optimizer gets one new tensor before it loses the old one.
    [(ADAMW, 4), (adamax, 4 + 8)],
    ids=["built-in", "custom"],
)
def test_saving_and_loading_take_a_bounded_buffer(ranks, tmp_path, rule, mebibytes):
    [peaks] = ranks.run(1, measure_peaks, tmp_path, rule)
    assert max(peaks) < mebibytes * 2**20
