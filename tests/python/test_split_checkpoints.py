"""Checkpoints, state dicts and files of weights hold whole tensors, however a model is split."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.cli import main
from support.checks import TOLERANCE, assert_same_bits, distance, message_of
from support.models import fill, randn
from support.optimizers import Layerwise, Own
from support.pool import Rank
from support.reference import PLAIN
from support.split import Gated, Net, Run, Ways, error_of, joined, train, whole
from support.training import ADAMW, LAMB

TWO_BY_TWO = Ways(dp=2, tp=2, ep=2)
OWN = Own(Layerwise, lr=0.02)


def resume(ctx, rule, ways, folder, steps, dtype=None, **options):
    """Takes `steps` more from the checkpoint in `folder`, if there is one, and saves there."""
    run = Run(ctx, rule, ways, Net(experts=True).to(dtype), **options)
    if folder.exists():
        run.dealt = run.opt.load(folder)
    handle = run.train(steps).opt.save(folder, run.dealt, wait=options["stage"] != 1)
    if handle:
        handle.wait()
    return run.result()


@pytest.mark.parametrize("rule", [ADAMW, OWN], ids=["AdamW", "custom"])
def test_a_run_goes_on_under_any_other_split(rule, four_ranks, tmp_path):
    folder = tmp_path / "run"
    for stage, ways in enumerate([Ways(dp=4), Ways(tp=4), Ways(dp=4, ep=4), Ways(dp=2, tp=2)]):
        four_ranks.run(4, resume, rule, TWO_BY_TWO, folder, 1, stage=3 - stage)
        four_ranks.run(4, resume, rule, ways, folder, 1, stage=stage)
    with Rank() as alone:
        resume(alone, rule, None, folder, 1, stage=2)
    results = four_ranks.run(4, resume, rule, TWO_BY_TWO, folder, 1, stage=2)
    assert error_of(results, rule, experts=True, steps=10) < TOLERANCE


@pytest.mark.parametrize("rule", [LAMB, OWN], ids=["LAMB", "custom"])
def test_the_same_split_resumes_to_the_bit(rule, four_ranks, tmp_path):
    def bits(folder, steps, stage):
        options = {"dtype": torch.bfloat16, "stage": stage}
        return joined(
            four_ranks.run(4, resume, rule, TWO_BY_TWO, tmp_path / folder, steps, **options)
        )

    bits("stopped", 1, stage=3)
    assert_same_bits(bits("stopped", 1, stage=0), bits("unbroken", 2, stage=2))


def test_an_export_has_whole_tensors(four_ranks, tmp_path):
    results = four_ranks.run(4, resume, ADAMW, TWO_BY_TWO, tmp_path / "run", 1, stage=3)
    main(["export", str(tmp_path / "run"), str(tmp_path / "plain")])
    assert_same_bits(load_file(tmp_path / "plain" / "model.safetensors"), joined(results))


def test_a_stored_checkpoint_of_slices_loads_into_a_plain_model():
    """It is one step of AdamW on 2 x 2 ranks, for one `Gated` layer and a gradient of `randn`."""
    model, expected = fill(Gated()), fill(Gated())
    reference = torch.optim.AdamW(expected.parameters())
    with Rank() as alone:
        opt = alone.shard(model, torch.optim.AdamW(model.parameters()))
        opt.load(Path(__file__).parents[1] / "data" / "checkpoint-v2" / "split")
        for module, optimizer, steps in ((model, opt, [1]), (expected, reference, [0, 1])):
            for step in steps:
                for weight in module.parameters():
                    weight.grad = randn(weight.shape, step)
                optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def through_state_dicts(ctx, rule, stage):
    first = Run(ctx, rule, TWO_BY_TWO, Net(experts=True), stage=stage).train(1)
    runs = []
    for state in (first.opt.state_dict(), first.opt.full_state_dict()):
        runs.append(run := Run(ctx, rule, TWO_BY_TWO, Net(experts=True), stage=stage))
        run.model.load_state_dict(first.model.state_dict())
        run.opt.load_state_dict(state)
        run.dealt = first.dealt
        run.train(1)
    return [run.result() for run in runs], state


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("rule", [ADAMW, OWN], ids=["AdamW", "custom"])
def test_state_dicts_resume(rule, stage, four_ranks):
    results = four_ranks.run(4, through_state_dicts, rule, stage)
    for resumed in zip(*(own for own, _ in results), strict=True):
        assert error_of(resumed, rule, experts=True, steps=2) < TOLERANCE
    plain = Net(experts=True)
    optimizer = rule(torch.optim, plain)
    optimizer.load_state_dict(results[0][1])
    for weight, state in optimizer.state.items():
        assert all(t.shape in ((), weight.shape) for t in state.values() if torch.is_tensor(t))


def load_anothers_part(ctx, folder):
    run = Run(ctx, ADAMW, Ways(tp=4), stage=0).train(1)
    torch.save(run.opt.state_dict(), folder / f"{ctx.rank}.pt")
    torch.distributed.barrier()
    theirs = torch.load(folder / f"{ctx.rank ^ 1}.pt")
    return message_of(sw.InvalidInput, run.opt.load_state_dict, theirs)


def test_the_state_of_another_slice_is_refused(four_ranks, tmp_path):
    assert all("its own" in text for text in four_ranks.run(4, load_anothers_part, tmp_path))


def from_file(ctx, rule, file, **options):
    with torch.device("meta"):
        model = Net(experts=True)
    run = Run(ctx, rule, TWO_BY_TWO, model, weights=file, **options)
    start = run.result()
    run.opt.close()
    return start, {name: whole(weight) for name, weight in model.named_parameters()}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rule", [ADAMW, OWN], ids=["AdamW", "custom"])
def test_weights_fill_a_split_model_with_all_their_bits(rule, stage, four_ranks, tmp_path):
    stored = Net(experts=True).state_dict()
    save_file(stored, file := tmp_path / "model.safetensors")
    options = {"stage": stage, "param_dtype": torch.bfloat16}
    for masters, closed in four_ranks.run(4, from_file, rule, file, **options):
        assert_same_bits(masters, stored)
        assert_same_bits(closed, stored)


def partly_frozen(ctx, rule, ways, folder, **options):
    def freezing(optim, model):
        model.blocks["0"].requires_grad_(False)  # Splitting makes trainable parameters.
        return rule(optim, model)

    run = Run(ctx, freezing, ways, Net(experts=True), **options).train(1)
    if ways:
        run.opt.save(folder)
        run.opt.load(folder)
    run.model.requires_grad_(True)
    return run.train(2).result()


@pytest.mark.parametrize("stage", [1, 3])
def test_frozen_slices_are_saved_and_can_thaw(stage, four_ranks, tmp_path):
    results = four_ranks.run(4, partly_frozen, ADAMW, TWO_BY_TWO, tmp_path, stage=stage)
    expected, start = (
        partly_frozen(PLAIN, ADAMW, None, None),
        train(PLAIN, ADAMW, steps=0, experts=True),
    )
    assert distance(joined(results), expected, start) < TOLERANCE
