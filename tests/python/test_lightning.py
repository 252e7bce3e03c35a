"""The Lightning strategy on 2 and 3 ranks, against plain PyTorch or Lightning in one process."""

import argparse
import copy
import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.cli import main
from support import small_task
from support.checks import TOLERANCE, assert_same_bits, distance, is_in_memory, message_of
from support.pool import as_whole_job
from support.small_task import plain_run, weights

START = weights(small_task.network())


def module(kind="Module", **options):
    from support import lightning_module

    return getattr(lightning_module, kind)(**options)


def loader():
    return torch.utils.data.DataLoader(small_task.samples(), small_task.BATCH)


def make(ctx, folder, sharding=None, saving=None, **options):
    """Without `ctx` this is the stock Trainer in one process."""
    import lightning.pytorch as pl

    from shardwise.lightning import ShardedStrategy

    usual = {"max_epochs": 3, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1}
    usual |= {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    usual["callbacks"] = [pl.callbacks.ModelCheckpoint(folder, "{epoch}", **saving or {})]
    if ctx:
        ctx.enter_context(as_whole_job(ctx))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        strategy = ShardedStrategy(**{"verbose": False, "timeout": 30} | (sharding or {}))
        # Lightning would start ranks of its own.
        ctx.enter_context(mock.patch.object(strategy, "_configure_launcher"))
        usual |= {"strategy": strategy, "devices": ctx.size, "use_distributed_sampler": False}
    return pl.Trainer(default_root_dir=folder, **usual | options)


def share(ctx):
    return torch.utils.data.DataLoader(
        small_task.samples()[ctx.rank :: ctx.size], small_task.BATCH // ctx.size
    )


def closed(trainer):
    for optimizer in trainer.optimizers:
        optimizer.close()
    return weights(trainer.lightning_module.net)


def fit(ctx, folder, stage, model=None, resume=None, sharding=None, **options):
    trainer = make(ctx, folder, {"stage": stage} | (sharding or {}), **options)
    trainer.fit(module(**model or {}), share(ctx), share(ctx), ckpt_path=resume)
    assert is_in_memory(trainer.lightning_module.net[2].weight) == (stage < 3)
    return closed(trainer), trainer.callback_metrics["loss"].item()


def assert_same(results, expected):
    for actual, loss in results:
        assert distance(actual, expected[0], START) < TOLERANCE
        assert loss == pytest.approx(expected[1], rel=TOLERANCE)


@pytest.mark.parametrize(
    ("stage", "rule", "clip", "by_value"),
    [
        *((stage, "sgd", None, False) for stage in range(4)),
        (1, "sgd", 0.05, True),
        (2, "adamw", 0.1, False),
        (3, "sgd", 0.1, False),
        (3, "rmsprop", 0.1, False),
    ],
)
def test_it_trains_on_2_ranks_and_resumes_on_3(ranks, tmp_path, stage, rule, clip, by_value):
    expected = plain_run(rule, 3, clip, by_value)[-1]
    options = {"gradient_clip_val": clip, "gradient_clip_algorithm": "value" if by_value else None}
    first = {"model": {"rule": rule}, "saving": {"save_top_k": -1}}
    assert_same(ranks.run(2, fit, tmp_path, stage, **first, **options), expected)
    again = {"model": {"rule": rule, "seed": 1}, "resume": tmp_path / "epoch=0.ckpt"}
    assert_same(ranks.run(3, fit, tmp_path / "again", 3 - stage, **again, **options), expected)


def fit_and_evaluate(ctx, folder, stage):
    saving = {"monitor": "loss", "mode": "max", "save_top_k": 2, "save_last": True}
    trainer, model = make(ctx, folder, {"stage": stage}, saving), module()
    before = trainer.validate(model, share(ctx), verbose=False)
    trainer.fit(model, share(ctx), share(ctx))
    last = trainer.test(model, share(ctx), verbose=False)
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    trainer.save_checkpoint(folder / "end.ckpt")
    chosen = trainer.test(dataloaders=share(ctx), ckpt_path="best", verbose=False)
    other = make(ctx, folder / "other", {"stage": stage})
    fresh = other.test(module(seed=1), share(ctx), ckpt_path=folder / "end.ckpt", verbose=False)
    # Another Trainer takes the module over while the first one's optimizer is open.
    other.fit(model, share(ctx), share(ctx), ckpt_path=folder / "epoch=1.ckpt")
    assert not copy.deepcopy(model._shardwise)
    return [result[0]["loss"] for result in (before, last, chosen, fresh)], closed(other)


@pytest.mark.parametrize("stage", [2, 3])
def test_evaluating_around_fit_and_getting_the_weights_out(ranks, tmp_path, stage):
    epochs = plain_run()
    assert epochs[0][1] > epochs[1][1] > epochs[2][1]
    first = small_task.loss(small_task.network(), small_task.samples()).item()
    for losses, final in ranks.run(3, fit_and_evaluate, tmp_path, stage):
        assert losses == pytest.approx([first, *(epochs[n][1] for n in (2, 0, 2))], rel=TOLERANCE)
        assert distance(final, epochs[2][0], START) < TOLERANCE

    plain = type(module()).load_from_checkpoint(tmp_path / "weights.ckpt")
    assert distance(weights(plain.net), epochs[2][0], START) < TOLERANCE
    assert main(["export", str(tmp_path / "end.ckpt"), str(tmp_path / "exported")]) == 0
    assert_same_bits(load_file(tmp_path / "exported/model.safetensors"), plain.state_dict())


def test_only_the_best_checkpoints_stay_and_last_resumes(ranks, tmp_path):
    saving = {"monitor": "loss", "save_top_k": 2, "save_last": "link"}
    ranks.run(2, fit, tmp_path, 3, saving=saving)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    results = ranks.run(3, fit, tmp_path, 2, {"seed": 1}, "last", saving=saving, max_epochs=4)
    assert_same(results, plain_run(epochs=4)[-1])


@pytest.mark.parametrize("stage", [1, 3])
def test_it_resumes_from_the_stock_trainers_file(ranks, tmp_path, stage):
    make(None, tmp_path, max_epochs=1).fit(module(rule="adamw"), loader(), loader())
    model, file = {"rule": "adamw", "late": True}, tmp_path / "epoch=0.ckpt"
    assert_same(ranks.run(3, fit, tmp_path / "again", stage, model, file), plain_run("adamw")[-1])


def evaluate_from_meta(ctx, folder, sharding, checkpoint):
    trainer = make(ctx, folder, sharding)
    return trainer.test(module(late=True), share(ctx), checkpoint, verbose=False)[0]["loss"]


@pytest.mark.parametrize("stage", [2, 3])
def test_configure_model_may_build_on_the_meta_device(ranks, tmp_path, stage):
    save_file(module().state_dict(), file := tmp_path / "start.safetensors")
    late, expected = {"late": True}, plain_run()[-1]
    results = ranks.run(2, fit, tmp_path, stage, late, sharding={"weights": file})
    assert_same(results, expected)
    losses = ranks.run(3, evaluate_from_meta, tmp_path, {"stage": stage}, tmp_path / "epoch=2.ckpt")
    assert losses == pytest.approx([expected[1]] * 3, rel=TOLERANCE)


@pytest.mark.parametrize(("kind", "stage"), [("TwoOptimizers", 2), ("Manual", 3)])
def test_manual_optimization(ranks, tmp_path, kind, stage):
    options = {"accumulate_grad_batches": 1, "saving": {"save_top_k": -1}}
    stock = make(None, tmp_path / "stock", **options)
    stock.fit(model := module(kind), loader(), loader())
    expected = weights(model.net), stock.callback_metrics["loss"].item()
    assert_same(ranks.run(2, fit, tmp_path, stage, {"kind": kind}, **options), expected)
    again = {"kind": kind, "seed": 1}, tmp_path / "epoch=0.ckpt"
    assert_same(ranks.run(3, fit, tmp_path / "again", stage, *again, **options), expected)


def precision_options(precision):
    from lightning.pytorch.plugins import MixedPrecision

    if precision == "16-mixed":  # By its name, Lightning would turn it into bf16 on a CPU.
        return {"plugins": MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 256))}
    return {"precision": precision}


def fit_in(ctx, folder, stage, precision):
    sharding = {"loss_scale": sw.DynamicLossScale(initial=256)} if precision == "16-true" else {}
    options = precision_options(precision) | {"gradient_clip_val": 0.5}
    return fit(ctx, folder, stage, sharding=sharding, **options)[0]


def by_hand(precision, ranks):
    """Each rank's part of each batch in 16 bits, and the sums and the weights in fp32."""
    dtype, scale = (torch.bfloat16, 1) if precision.startswith("bf") else (torch.float16, 256)
    model, is_mixed = small_task.network(), precision.endswith("mixed")
    optimizer = small_task.optimizer("sgd", model.parameters())
    schedule = small_task.scheduler(optimizer)
    for window in small_task.samples().split(2 * small_task.BATCH) * 3:
        sums = [torch.zeros_like(p) for p in model.parameters()]
        for part in (b[r::ranks] for b in window.split(small_task.BATCH) for r in range(ranks)):
            twin = copy.deepcopy(model).to(torch.float32 if is_mixed else dtype)
            with torch.autocast("cpu", dtype, enabled=is_mixed):
                loss = small_task.loss(twin, part if is_mixed else part.to(dtype)) / 2
            gradients = torch.autograd.grad(loss.float() * scale, list(twin.parameters()))
            sums = [total + gradient for total, gradient in zip(sums, gradients, strict=True)]
        for parameter, total in zip(model.parameters(), sums, strict=True):
            parameter.grad = total / ranks / scale
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    return weights(model)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "16-true"])
def test_precision(ranks, tmp_path, precision, stage):
    for actual in ranks.run(2, fit_in, tmp_path, stage, precision):
        assert distance(actual, by_hand(precision, 2), START) < TOLERANCE


def with_hooks(ctx, folder):
    options = {"kind": "WithHooks", "note": argparse.Namespace(path=Path("data"))}
    trained, _ = fit(ctx, folder, 3, options)
    trainer, model = make(ctx, folder, {"stage": 3}), module(**options, seed=1)
    test = partial(trainer.test, model, share(ctx), folder / "epoch=2.ckpt", verbose=False)
    assert "pass weights_only=False" in message_of(sw.InvalidInput, test)
    with mock.patch.dict(os.environ, SHARDWISE_TRUST_CHECKPOINTS="1"):
        test()
    test(weights_only=False)
    return trained, weights(model.net), model.saved_norm


def test_checkpoint_hooks_and_hyperparameters_of_any_type(ranks, tmp_path):
    for trained, loaded, norm in ranks.run(2, with_hooks, tmp_path):
        assert_same_bits(loaded, trained | {"0.bias": 2 * trained["0.bias"]})
        assert norm == trained["0.weight"].norm()


def refusals(ctx, folder):
    from lightning.pytorch.plugins import AsyncCheckpointIO

    def of(sharding=None, kind="Module", **options):
        def run():
            make(ctx, folder, sharding, **options).fit(module(kind), share(ctx))

        return message_of(sw.InvalidInput, run)

    assert "'stages' is not one" in of({"stages": 3})
    assert "cannot take model_group" in of({"model_group": None})
    assert "precision='bf16-true'" in of({"param_dtype": torch.bfloat16})
    assert "DoublePrecision" in of(precision="64-true")
    assert "leave loss_scale out" in of({"loss_scale": 8}, **precision_options("16-mixed"))
    assert "AsyncCheckpointIO" in of(plugins=AsyncCheckpointIO())
    assert "would both clip" in of({"clip_norm": 1}, gradient_clip_val=1)
    assert "combine with stage 3" in of({"stage": 3}, "TwoOptimizers", accumulate_grad_batches=1)

    trainer = make(ctx, folder, {"stage": 3}, max_epochs=1)
    trainer.fit(module(), share(ctx))
    save = trainer.save_checkpoint
    assert "is a URL" in message_of(sw.InvalidInput, save, "memory://run.ckpt")
    assert "cannot be saved" in message_of(sw.InvalidInput, save, folder, weights_only=True)
    assert (folder / "epoch=0.ckpt").is_dir()
    closed(trainer)
    assert "was closed" in message_of(sw.InvalidInput, save, folder / "late.ckpt")


def test_what_cannot_be_honoured_is_refused_by_name(ranks, tmp_path):
    ranks.run(2, refusals, tmp_path)


def replace_each_kind(ctx, folder):
    trainer, model = make(ctx, folder, {"stage": 3}, max_epochs=1), module()
    trainer.fit(model, share(ctx))
    path = folder / "epoch=0.ckpt"
    for weights_only in (True, False):
        with mock.patch.object(model, "on_save_checkpoint", lambda c: c.update(bad=lambda: 0)):
            message = message_of(sw.InvalidInput, trainer.save_checkpoint, path, weights_only)
        assert "cannot be saved" in message
        assert (os.listdir(folder), path.is_dir()) == ([path.name], weights_only)
        trainer.save_checkpoint(path, weights_only)
        assert (os.listdir(folder), path.is_file()) == ([path.name], weights_only)
    alone = model.net[2].weight.detach().clone() if ctx.rank == 0 else None
    trainer.strategy.barrier()
    return alone, closed(trainer)["2.weight"]


def test_a_failed_save_keeps_the_old_one_and_a_waiting_rank_serves(ranks, tmp_path):
    assert torch.equal(*ranks.run(2, replace_each_kind, tmp_path)[0])


def resume_a_mixture(ctx, folder):
    options = {"model": {"kind": "TwoOptimizers"}, "accumulate_grad_batches": 1}
    fit(ctx, folder, 2, saving={"save_top_k": -1}, max_epochs=2, **options)
    if ctx.rank == 0:
        shutil.rmtree(older := folder / "epoch=0.ckpt/optimizer1")
        shutil.copytree(folder / "epoch=1.ckpt/optimizer1", older)
    resume = partial(fit, ctx, folder, 2, resume=folder / "epoch=0.ckpt", **options)
    assert "from two saves" in message_of(sw.InvalidInput, resume)


def test_optimizers_from_two_saves_are_refused(ranks, tmp_path):
    ranks.run(2, resume_a_mixture, tmp_path)
