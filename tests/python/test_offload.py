"""Offload changes no bit, and its failures have names. tests/cpp has the same on a GPU."""

import os
import resource
import shutil
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise._base.native import core
from support.checks import (
    assert_close,
    assert_in_step,
    assert_same_bits,
    message_of,
    reference,
    scratch_files,
)
from support.models import Bag, Tower
from support.optimizers import Own, Prepared, Shampoo
from support.pool import Rank
from support.training import ADAMW, LAMB, Rule, Run, train


def placed(offload, folder):
    return {"offload": offload, "offload_dir": folder if offload == "disk" else None}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("rule", [ADAMW, Rule("RangerLars", lr=0.05, k=2)], ids=repr)
def test_the_bits_of_no_offload(ranks, tmp_path, rule, stage):
    options = {"model": Tower().bfloat16(), "rule": rule, "stage": stage, "clip_norm": 0.05}
    [expected] = ranks.run(1, train, **options)
    for n, offload in [(3, "cpu"), (3, "disk"), (1, "disk")]:
        outcomes = ranks.run(n, train, **options, **placed(offload, tmp_path))
        assert_in_step(outcomes)
        assert_same_bits(outcomes[0].masters, expected.masters)


def test_lamb_on_disk_matches_timm(ranks, tmp_path):
    model = Bag(dtype=torch.bfloat16)
    outcomes = ranks.run(3, train, model, LAMB, **placed("disk", tmp_path))
    assert_close(outcomes, reference(train, model, LAMB))


def train_as_if_on_a_gpu(ctx, *args, **options):
    with mock.patch.object(core, "offloads", return_value=True):
        return train(ctx, *args, **options)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("rule", [Own(Shampoo), Own(Prepared)], ids=repr)
def test_an_own_optimizer_takes_offload_with_no_flag(ranks, rule, stage):
    options = {"model": Tower().bfloat16(), "rule": rule, "stage": stage, "steps": 2}
    expected = ranks.run(3, train, **options)[0]
    for scenario in (train, train_as_if_on_a_gpu):
        outcomes = ranks.run(3, scenario, **options, offload="cpu")
        assert_same_bits(outcomes[0].masters, expected.masters)


def save_halfway(ctx, path, **options):
    run = Run(ctx, Tower().bfloat16(), LAMB, **options).train(2)
    run.opt.save(path, run.dealt)
    return run.train(2).outcome()


def resume(ctx, path, **options):
    run = Run(ctx, Tower(seed=4).bfloat16(), LAMB, **options)
    run.dealt = run.opt.load(path)
    return run.train(2).outcome()


@pytest.mark.parametrize(("saved", "loaded"), [("disk", None), ("disk", "cpu"), (None, "disk")])
def test_checkpoints_move_and_stand_alone(ranks, tmp_path, saved, loaded):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    expected = ranks.run(2, save_halfway, tmp_path / "saved", stage=3, **placed(saved, scratch))
    shutil.rmtree(scratch)
    outcomes = ranks.run(3, resume, tmp_path / "saved", stage=1, **placed(loaded, tmp_path))
    assert_same_bits(outcomes[0].masters, expected[0].masters)


def test_a_state_dict_from_disk_outlives_later_steps(tmp_path):
    with Rank() as ctx:
        run = Run(ctx, Bag(dtype=torch.bfloat16), ADAMW, **placed("disk", tmp_path)).train(2)
        state, halfway, dealt = run.opt.state_dict(), run.outcome(), run.dealt
        expected = run.train(2).outcome()
        for offload in (None, "disk"):
            other = Run(ctx, Bag(dtype=torch.bfloat16), ADAMW, **placed(offload, tmp_path))
            other.model.load_state_dict(halfway.weights)
            other.opt.load_state_dict(state)
            other.dealt = dealt
            assert_same_bits(other.train(2).outcome().masters, expected.masters)


def test_scratch_files_have_no_name_and_go_with_close(tmp_path):
    with Rank() as ctx:
        run = Run(ctx, rule=ADAMW, **placed("disk", tmp_path)).train()
        assert f"state on disk in '{tmp_path}'" in run.opt.describe()
        assert (os.listdir(tmp_path), len(scratch_files(tmp_path))) == ([], 1)
    assert scratch_files(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"offload": "disk"}, "needs offload_dir"),
        ({"offload": "cpu", "offload_dir": "."}, "would not be used"),
        ({"offload": "disk", "offload_dir": "no/such"}, "'no/such': No such file"),
        ({"offload": "disk", "offload_dir": "/proc/self"}, "can be written"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, why):
    monkeypatch.chdir(tmp_path)
    with Rank() as ctx, pytest.raises(sw.InvalidInput, match=why):
        Run(ctx, **options)


def start_with_little_space(ctx, folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if ctx.rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, before[1]))
    try:
        options = {"bucket_size": None, "shared_memory": False, **placed("disk", folder)}
        return message_of(sw.InvalidInput, Run, ctx, Bag([(3_000_000,)]), ADAMW, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_too_little_space_on_one_rank_stops_shard_on_all(ranks, tmp_path):
    for message in ranks.run(3, start_with_little_space, tmp_path):
        assert "on rank 2" in message and "too little space" in message


def lose_state_and_recover(ctx, folder, stage):
    options = placed("disk", folder) | ({"offload_weights": "cpu"} if stage == 3 else {})
    run = Run(ctx, Tower().bfloat16(), LAMB, stage=stage, **options).train(2)
    run.opt.save(folder / "saved", run.dealt)
    for file in scratch_files(folder) if ctx.rank == 1 else ():
        os.truncate(file, 0)
    messages = [message_of(sw.Error, run.train), message_of(sw.Error, run.opt.step)]
    run.dealt = run.opt.load(folder / "saved")
    return run.train(2).outcome(messages)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_failed_read_blocks_every_rank_until_a_load(ranks, tmp_path, stage):
    [expected] = ranks.run(1, train, Tower().bfloat16(), LAMB)
    for outcome in ranks.run(3, lose_state_and_recover, tmp_path, stage):
        failed, refused = outcome.notes
        assert "on rank 1: reading the optimizer's state" in failed
        assert "until it loads a checkpoint" in refused
        assert_same_bits(outcome.masters, expected.masters)
