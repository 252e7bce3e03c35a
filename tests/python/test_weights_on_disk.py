"""Stage 3's weights on disk: the same bits, bounded buffers, and no loss that goes unreported."""

import copy
import os
import resource
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwise as sw
from shardwise.deepspeed._config import Config
from support import engines
from support.checks import (
    TOLERANCE,
    assert_close,
    assert_matches,
    assert_same_bits,
    distance,
    message_of,
    reference,
    scratch_files,
)
from support.models import Bag, Net, Tower, randn
from support.optimizers import Own, Shampoo
from support.pool import Rank, as_whole_job
from support.training import ADAMW, LAMB, SGD, Rule, Run, train, weights_of
from test_zero_init import built, bytes_held


def on_disk(folder, offload=None):
    return {"stage": 3, "offload": offload, "offload_weights": "disk", "offload_dir": folder}


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (LAMB, {"master_bits": 24, "state_bits": 8}),
        (ADAMW, {"master_bits": 16, "reshard_after": "step"}),
        (Rule("ZeroOneAdam", lr=0.01, var_freeze_step=2), {"shard_group_size": 1}),
        (Own(Shampoo), {}),
        (Own(Shampoo), {"shard_group_size": 1}),
    ],
    ids=["24 bits", "16 bits", "compressed", "own", "own with replicas"],
)
def test_the_bits_of_weights_in_memory(ranks, tmp_path, rule, options):
    model = Tower().bfloat16()
    model.blocks[1].up.requires_grad_(False)
    expected = ranks.run(2, train, model, rule, stage=3, **options)
    state = None if isinstance(rule, Own) else "disk"
    outcomes = ranks.run(2, train, model, rule, **options, **on_disk(tmp_path, state))
    for outcome, in_memory in zip(outcomes, expected, strict=True):
        assert_same_bits(outcome.masters, in_memory.masters)
        assert_same_bits(outcome.weights, in_memory.weights)


def edit_and_unfreeze(ctx, **options):
    model = Tower()
    model.blocks.requires_grad_(False)
    run = Run(ctx, model, SGD, **options).train()
    with torch.no_grad():
        model.blocks[0].up.weight.mul_(0.5)
        model.blocks[2].down.weight[3] = 1
        with run.opt.gathered(model.blocks[1]):
            model.blocks[1].up.bias.zero_()
    for block in model.blocks:
        block.up.requires_grad_(True)
        run.train()
    return run.outcome()


@pytest.mark.parametrize("n", [1, 3])
def test_edits_and_unfreezing_match_plain_torch(ranks, tmp_path, n):
    assert_matches(ranks, n, edit_and_unfreeze, **on_disk(tmp_path))


def follow_with_an_average(ctx, folder):
    model = Tower()
    average = copy.deepcopy(model)
    if isinstance(ctx, Rank):
        ctx.shard(average, None, stage=3, offload="disk", offload_dir=folder, bucket_size=768)
    run = Run(ctx, model, SGD, **on_disk(folder))
    for _ in range(2):
        run.train()
        with torch.no_grad():
            for mean, p in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(p, 0.25)
    return weights_of(average), average(7).item()


def test_a_running_average_on_disk_matches_plain_torch(ranks, tmp_path):
    expected, loss = reference(follow_with_an_average, tmp_path)
    for weights, its_loss in ranks.run(2, follow_with_an_average, tmp_path):
        assert distance(weights, expected, weights_of(Tower())) < TOLERANCE
        assert its_loss == pytest.approx(loss, rel=TOLERANCE)


# Each layer is a unit of four shards, and the store has at most 32 buffers besides the open ones.
LAYERS, WIDTH, BUCKET = 30, 256, 2**14
LAYER = 4 * WIDTH**2
MOST_BUFFERS = 34 * 4 * BUCKET


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def layers_moved():
    """What this process has read and written so far, in layers."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["rchar"]) / LAYER, int(counts["wchar"]) / LAYER


def traffic_of(work):
    before = layers_moved()
    work()
    return tuple(round(now - then) for now, then in zip(layers_moved(), before, strict=True))


def sharded_stack(ctx, folder, optimizer):
    model = stack()
    opt = ctx.shard(model, optimizer, bucket_size=BUCKET, **on_disk(folder))
    return model, opt, lambda: model(randn((2, WIDTH), 0)).sum()


@pytest.mark.parametrize(("rule", "passes"), [(sw.optim.AdamW, 1), (sw.optim.Lamb, 2)])
def test_only_an_update_or_an_edit_writes(tmp_path, rule, passes):
    def look():
        with opt.gathered():
            pass

    def edit():
        with opt.gathered(), torch.no_grad():
            model[3].weight.add_(1)
        opt.full_parameters()

    with Rank() as ctx:
        model, opt, loss = sharded_stack(ctx, tmp_path, rule)
        loss().backward()
        opt.step()
        # The last layer is still gathered when the backward pass begins.
        assert traffic_of(lambda: loss().backward()) == (2 * LAYERS - 1, 0)
        assert traffic_of(opt.step) == (passes * LAYERS, LAYERS)
        assert traffic_of(opt.full_parameters) == (LAYERS, 0)
        assert traffic_of(look)[1] == 0
        assert traffic_of(edit)[1] == 1


def units_read_in_the_sixth(ctx, folder, due):
    def units_read():
        return round((layers_moved()[0] - start) * ctx.size)

    def wait_for_the_disk(*_):
        deadline = time.monotonic() + 10
        while units_read() < due and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(units_read())

    with torch.no_grad():
        model, _, loss = sharded_stack(ctx, folder, None)
        loss()
        model[5].register_forward_pre_hook(wait_for_the_disk)
        start, seen = layers_moved()[0], []
        loss()
    return seen


# On several ranks, the seventh is already a message.
@pytest.mark.parametrize(("n", "due"), [(1, 7), (2, 8)])
def test_the_disk_reads_ahead_while_a_unit_runs(ranks, tmp_path, n, due):
    assert ranks.run(n, units_read_in_the_sixth, tmp_path, due) == [[due]] * n


@pytest.mark.parametrize("source", ["weights", "init_fn"])
def test_the_weights_never_take_more_than_the_buffers(tmp_path, source):
    def init_fn(module):
        if isinstance(module, nn.Linear):
            module.weight.copy_(plain[list(model).index(module)].weight)

    plain = stack()
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = stack()
    filler = {"weights": tmp_path} if source == "weights" else {"init_fn": init_fn}
    with Rank() as ctx:
        opt = ctx.shard(model, sw.optim.SGD, bucket_size=BUCKET, **filler, **on_disk(tmp_path))
        assert opt.memory.weights == LAYERS * LAYER > 3 * MOST_BUFFERS
        # Buffers are kept for reuse, so what is held after a call is that call's peak.
        for work in (
            lambda: assert_same_bits(opt.full_parameters(), weights_of(plain)),
            lambda: model(randn((2, WIDTH), 0)).sum().backward(),
            opt.step,
            lambda: opt.save(tmp_path / "saved"),
            lambda: opt.load(tmp_path / "saved"),
            lambda: [p.data.mul_(2) for p in model.parameters()],
        ):
            work()
            assert 0 < opt.memory.buffers <= MOST_BUFFERS


def test_unfrozen_weights_reuse_the_space_of_the_frozen(tmp_path):
    model = stack().requires_grad_(False)
    with Rank() as ctx:
        opt = ctx.shard(model, sw.optim.SGD, bucket_size=BUCKET, **on_disk(tmp_path))
        model.requires_grad_(True)
        model(randn((2, WIDTH), 0)).sum().backward()
        opt.step()
        assert [file.stat().st_size for file in scratch_files(tmp_path)] == [LAYERS * LAYER]


def reopen(file, flags):
    descriptor = os.open(file, flags)
    os.dup2(descriptor, int(file.name))
    os.close(descriptor)


def break_reads(ctx, folder):
    for file in scratch_files(folder) if ctx.rank == 1 else ():
        reopen(file, os.O_WRONLY)


def lose_weights_and_recover(ctx, folder, when):
    def forward():
        break_reads(ctx, folder)
        run.model(0)

    def backward():
        loss = run.model(0)
        break_reads(ctx, folder)
        loss.backward()

    def step():
        count = run.backward()
        break_reads(ctx, folder)
        run.opt.step(micro_batches=count)

    def serving():
        break_reads(ctx, folder)
        run.model(0) if ctx.rank == 0 else run.opt.step()

    def edit():
        break_reads(ctx, folder)
        model.blocks[0].up.weight.data.mul_(2)

    model = Tower()
    # By now the passes are replayed.
    run = Run(ctx, model, ADAMW, **on_disk(folder)).train(2)
    run.opt.save(folder / "saved", run.dealt)
    ways = {way.__name__: way for way in (forward, backward, step, serving, edit)}
    messages = [message_of(sw.Error, ways[when]), message_of(sw.Error, run.model, 0)]
    run.dealt = run.opt.load(folder / "saved")
    return run.train(2).outcome(messages)


@pytest.mark.parametrize("when", ["forward", "backward", "step", "serving", "edit"])
def test_a_failed_read_stops_every_rank_until_a_load(ranks, tmp_path, when):
    outcomes = ranks.run(3, lose_weights_and_recover, tmp_path, when)
    for failed, refused in (outcome.notes for outcome in outcomes):
        assert "on rank 1: reading the weights" in failed
        assert "until it loads a checkpoint" in refused
    assert_close(outcomes, reference(train, Tower(), ADAMW))


def lose_frozen_weights(ctx, folder):
    model = Tower()
    model.blocks[1].requires_grad_(False)
    run = Run(ctx, model, SGD, **on_disk(folder)).train()
    run.opt.save(folder / "all")
    run.opt.save(folder / "trained", frozen=False)
    saved = run.outcome()
    break_reads(ctx, folder)
    messages = [
        message_of(sw.InvalidInput, run.opt.save, folder / "all"),
        message_of(sw.InvalidInput, run.opt.load, folder / "trained"),
    ]
    run.opt.load(folder / "all")
    return saved, run.outcome(messages)


def test_lost_weights_are_neither_saved_nor_left_out_of_a_load(ranks, tmp_path):
    for saved, outcome in ranks.run(2, lose_frozen_weights, tmp_path):
        assert "on rank 1: reading the weights" in outcome.notes[0]
        assert "this checkpoint leaves 'blocks.1.norm.weight' out" in outcome.notes[1]
        assert_same_bits(outcome.weights, saved.weights)


def lose_weights_that_move(ctx, folder):
    model = Tower()
    late = list(model.blocks[1].parameters())
    early = Rule("SGD", lambda model: model.embed.parameters(), lr=0.1)
    opt = Run(ctx, model, early, **on_disk(folder)).opt
    break_reads(ctx, folder)
    opt.add_param_group({"params": late})
    message = message_of(sw.Error, model, 0)
    opt.close(keep_weights=False)
    return message


def test_a_failed_read_of_weights_that_are_unfrozen_stops_the_next_pass(ranks, tmp_path):
    for message in ranks.run(2, lose_weights_that_move, tmp_path):
        assert "on rank 1: reading the weights" in message


def average_lost_weights(ctx, folder):
    model, average = Tower(), Tower()
    handles = [
        ctx.shard(model, None, **on_disk(folder), bucket_size=768),
        ctx.shard(average, None, stage=3, bucket_size=768),
    ]
    break_reads(ctx, folder)
    with torch.no_grad():
        message = message_of(sw.Error, average.embed.weight.lerp_, model.embed.weight, 0.5)
    refusal = message_of(sw.Error, average, 0)
    for handle in handles:
        handle.close(keep_weights=False)
    return message, refusal


def test_a_failed_read_does_not_reach_another_model_unnoticed(ranks, tmp_path):
    for message, refusal in ranks.run(2, average_lost_weights, tmp_path):
        assert "on rank 1: reading the weights" in message
        assert "until it loads a checkpoint" in refusal


def test_a_failed_write_fails_its_own_step(tmp_path):
    with Rank() as ctx:
        run = Run(ctx, Tower(), SGD, **on_disk(tmp_path))
        [file] = scratch_files(tmp_path)
        reopen(file, os.O_RDONLY)
        assert "writing the weights" in message_of(sw.Error, run.train)
        run.opt.close(keep_weights=False)


def start_with_little_space(ctx, folder):
    model, before = Bag([(3_000_000,)]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20 if ctx.rank == 1 else before[0], before[1]))
    try:
        options = {"shared_memory": False, **on_disk(folder)}
        return message_of(sw.InvalidInput, ctx.shard, model, None, **options), weights_of(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_too_little_space_leaves_the_model_as_it_was(ranks, tmp_path):
    for message, weights in ranks.run(2, start_with_little_space, tmp_path):
        assert "on rank 1" in message and "for the weights" in message
        assert_same_bits(weights, weights_of(Bag([(3_000_000,)])))


@pytest.mark.parametrize(
    ("optimizer", "options", "files", "plan"),
    [
        (sw.optim.AdamW, {"offload": "disk"}, 2, "weights and state on disk in"),
        (sw.optim.AdamW, {"offload": "disk", "offload_weights": "cpu"}, 1, "weights in host"),
        (sw.optim.AdamW, {"offload_weights": "disk"}, 1, "weights on disk in"),
        (None, {"offload_weights": "disk"}, 1, "weights on disk in"),
    ],
)
def test_the_plan_says_where_they_are(tmp_path, optimizer, options, files, plan):
    with Rank() as ctx:
        opt = ctx.shard(Tower(), optimizer, stage=3, offload_dir=tmp_path, **options)
        assert f"offload     {plan}" in opt.describe()
        assert len(scratch_files(tmp_path)) == files


@pytest.mark.parametrize(
    ("optimizer", "options", "why"),
    [
        (sw.optim.SGD, {"stage": 2, "offload_weights": "cpu"}, "is for stage 3, but stage is 2"),
        (sw.optim.SGD, {"offload_weights": "tape"}, "offload_weights must be None, 'cpu' or"),
        (sw.optim.SGD, {"offload_weights": "disk"}, "needs offload_dir"),
        (sw.optim.SGD, {"offload_weights": "cpu", "offload_dir": "."}, "would not be used"),
        (None, {"offload": "disk", "offload_weights": "cpu"}, "would move nothing"),
    ],
)
def test_refusals(optimizer, options, why):
    assert why in message_of(
        sw.InvalidInput, sw.shard, Tower(), optimizer, **{"stage": 3} | options
    )


def zero(state, weights, folders=("a", "b")):
    return {
        "stage": 3,
        "offload_optimizer": {"device": state, "nvme_path": str(folders[0])},
        "offload_param": {"device": weights, "nvme_path": str(folders[1])},
    }


@pytest.mark.parametrize(
    ("state", "weights", "keywords", "note"),
    [
        ("none", "none", (None, None, None), None),
        ("none", "cpu", ("cpu", None, None), "any state goes to host memory"),
        ("none", "nvme", ("cpu", "disk", "b"), "any state goes to host memory"),
        ("cpu", "none", ("cpu", None, None), "the weight shards go to host memory"),
        ("cpu", "cpu", ("cpu", None, None), None),
        ("cpu", "nvme", ("cpu", "disk", "b"), None),
        ("nvme", "none", ("disk", "cpu", "a"), "the weight shards go to host memory"),
        ("nvme", "cpu", ("disk", "cpu", "a"), None),
        ("nvme", "nvme", ("disk", None, "a"), "the weights are in offload_optimizer.nvme_path"),
    ],
)
def test_each_of_deepspeeds_combinations_has_its_keywords(state, weights, keywords, note):
    config = Config({"gradient_clipping": 0, "zero_optimization": zero(state, weights)})
    sharding = config.sharding()
    assert tuple(map(sharding.get, ("offload", "offload_weights", "offload_dir"))) == keywords
    assert [note in line for line in config.notes()] == ([True] if note else [])


def build_on_disk_and_train(ctx, folder):
    settings = engines.config(zero_optimization=zero("cpu", "nvme", ("unused", folder)))
    with as_whole_job(ctx):
        built(ctx, nn.Identity, config=settings)
        before = bytes_held(nn.Identity())
        model = built(ctx, Net, config=settings)
        held = bytes_held(model) - before
        waiting = len(scratch_files(folder))
        engine = engines.train(engines.start(ctx, settings, model), 2)
        # A second engine takes the shards over from the first, through the disk again.
        again = engines.start(ctx, settings, model)
        again.global_samples = engine.global_samples
        masters = engines.masters(engines.train(again, 2))
        return masters, held, waiting


@pytest.mark.parametrize("n", [1, 3])
def test_zero_init_builds_a_model_on_disk(ranks, tmp_path, n):
    expected = reference(train, Net())
    for masters, held, waiting in ranks.run(n, build_on_disk_and_train, tmp_path / "new"):
        assert distance(masters, expected.masters, expected.start) < TOLERANCE
        assert (held, waiting) == (0, 1)


def evaluate_on_disk(ctx, folder):
    settings = {"train_batch_size": 3, "zero_optimization": zero("none", "nvme", ("a", folder))}
    return engines.start(ctx, settings, Tower()).module(5).item(), len(scratch_files(folder))


def test_initialize_keeps_a_model_without_an_optimizer_on_disk(ranks, tmp_path):
    assert ranks.run(3, evaluate_on_disk, tmp_path) == [(Tower()(5).item(), 1)] * 3


def lose_weights_before_initialize(ctx, folder):
    settings = engines.config(zero_optimization=zero("cpu", "nvme", ("unused", folder)))
    # It has more chunks than the store has buffers.
    model = built(ctx, lambda: nn.Linear(100, 100), config=settings)
    break_reads(ctx, folder)
    return message_of(sw.Error, engines.start, ctx, settings, model)


def test_a_failed_read_of_what_zero_init_has_built_stops_initialize(ranks, tmp_path):
    for message in ranks.run(3, lose_weights_before_initialize, tmp_path):
        assert "on rank 1: reading the weights" in message
