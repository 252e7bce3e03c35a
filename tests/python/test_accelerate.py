"""An Accelerate loop on 2 and 3 ranks, against plain PyTorch in one process."""

import os
import sys

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from support import small_task
from support.checks import TOLERANCE, distance, is_in_memory, message_of
from support.pool import as_whole_job
from support.small_task import plain_run, weights

sys.modules.setdefault("deepspeed", None)

START = weights(small_task.network())


def make(ctx, sharding=None, **options):
    """With no `sharding`, this is the stock class."""
    import accelerate

    from shardwise.accelerate import Accelerator

    def forget():  # Accelerate keeps its settings in the process.
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    forget()
    ctx.callback(forget)
    ctx.enter_context(as_whole_job(ctx))
    options = {"cpu": True, "gradient_accumulation_steps": 2} | options
    if sharding is None:
        return accelerate.Accelerator(**options)
    return Accelerator(sharding={"verbose": False, "timeout": 30} | sharding, **options)


def loop(ctx, folder, sharding, rule="sgd", clip=None, resume=None, **options):
    accelerator = make(ctx, sharding, **options)
    model = small_task.network(seed=1 if resume else 0)
    optimizer = small_task.optimizer(rule, model.parameters())
    schedule = small_task.scheduler(optimizer)
    loader = torch.utils.data.DataLoader(small_task.samples(), small_task.BATCH // ctx.size)
    optimizer, loader, model = accelerator.prepare(optimizer, loader, model)
    accelerator.register_for_checkpointing(schedule)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(1 if resume else 0, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(small_task.loss(model, batch))
                if accelerator.sync_gradients and clip:
                    accelerator.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                schedule.step()
        accelerator.save_state(folder / f"epoch{epoch}")
    accelerator.save_model(model, folder)
    if sharding is not None:
        assert is_in_memory(model[2].weight) == (sharding["stage"] < 3)
        optimizer.optimizer.close()
    return weights(accelerator.unwrap_model(model))


def assert_same(results, folder, expected):
    for actual in (*results, load_file(folder / "model.safetensors")):
        assert distance(actual, expected, START) < TOLERANCE


@pytest.mark.parametrize(
    ("stage", "rule", "clip"),
    [(0, "sgd", None), (1, "sgd", 0.1), (2, "adamw", 0.1), (3, "sgd", None), (3, "rmsprop", 0.1)],
)
def test_it_trains_on_2_ranks_and_resumes_on_3(ranks, tmp_path, stage, rule, clip):
    expected, again = plain_run(rule, 3, clip)[-1][0], tmp_path / "again"
    assert_same(ranks.run(2, loop, tmp_path, {"stage": stage}, rule, clip), tmp_path, expected)
    results = ranks.run(3, loop, again, {"stage": 3 - stage}, rule, clip, tmp_path / "epoch0")
    assert_same(results, again, expected)


def test_it_resumes_from_the_stock_classs_state(ranks, tmp_path):
    ranks.run(2, loop, tmp_path, None, "adamw")
    again = tmp_path / "again"
    results = ranks.run(3, loop, again, {"stage": 3}, "adamw", None, tmp_path / "epoch0")
    assert_same(results, again, plain_run("adamw")[-1][0])


def test_autocast_matches_ddps(ranks, tmp_path):
    expected = ranks.run(2, loop, tmp_path / "ddp", None, mixed_precision="bf16")[0]
    assert distance(expected, plain_run()[-1][0], START) > 10 * TOLERANCE
    results = ranks.run(2, loop, tmp_path, {"stage": 3}, mixed_precision="bf16")
    assert_same(results, tmp_path, expected)


def prepared(accelerator):
    model = small_task.network()
    optimizer = small_task.optimizer("sgd", model.parameters())
    return accelerator.prepare(model, optimizer, small_task.scheduler(optimizer))


def overflow(ctx):
    sharding = {"param_dtype": torch.float16, "loss_scale": sw.DynamicLossScale(initial=256)}
    accelerator = make(ctx, sharding, gradient_accumulation_steps=1)
    model, optimizer, schedule = prepared(accelerator)
    seen = []
    for factor in (torch.inf if ctx.rank else 1, 1):
        accelerator.backward(factor * small_task.loss(model, small_task.samples()))
        optimizer.step()
        schedule.step()
        seen.append((accelerator.optimizer_step_was_skipped, schedule.scheduler.last_epoch))
    return seen, optimizer.optimizer.last_step.grad_norm


def test_fp16_weights_are_scaled_and_a_skipped_step_holds_the_schedule_back(ranks):
    small_task.loss(model := small_task.network(), small_task.samples()).backward()
    expected = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    for seen, norm in ranks.run(2, overflow):
        assert seen == [(True, 0), (False, 2)]
        assert norm == pytest.approx(expected, rel=2 * torch.finfo(torch.float16).eps)


def save_or_load(ctx, folder, saves):
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = make(ctx, {"stage": 3}, project_config=project)
    model, *_ = prepared(accelerator)
    if not saves:
        with pytest.warns(UserWarning, match="its pace changes from 2 to 3"):
            accelerator.load_state()
        return accelerator.step
    seen = []
    accelerator.register_save_state_pre_hook(lambda models, *_: seen.append(list(models)))
    accelerator.step = 6
    for _ in range(2):
        accelerator.save_state()
    assert seen == [[model], [model]]
    return None


def test_automatic_names_hooks_and_a_prepared_scheduler(ranks, tmp_path):
    ranks.run(2, save_or_load, tmp_path, True)
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]
    assert ranks.run(3, save_or_load, tmp_path, False) == [0, 0, 0]


def refusals(ctx):
    from accelerate.utils import ProjectConfiguration

    def of(*args, **options):
        return message_of(sw.InvalidInput, make, ctx, *args, **options)

    assert "'stages' is not one" in of({"stages": 3})
    assert "cannot take group" in of({"group": None})
    each_node = ProjectConfiguration(save_on_each_node=True)
    assert "save_on_each_node" in of({}, project_config=each_node)

    accelerator, model = make(ctx, {"stage": 3}), small_task.network()
    first, second = (small_task.optimizer("sgd", model[n].parameters()) for n in (0, 2))
    assert "model before it" in message_of(sw.InvalidInput, accelerator.prepare, first)
    loss = small_task.loss(accelerator.prepare(model), small_task.samples())
    assert "prepare the optimizer" in message_of(sw.InvalidInput, accelerator.backward, loss)
    ctx.callback(accelerator.prepare(first).optimizer.close)
    assert "combine with stage 3" in message_of(sw.InvalidInput, accelerator.prepare, second)


def test_what_cannot_be_honoured_is_refused_by_name(ranks):
    ranks.run(2, refusals)


def with_the_stock_class(ctx, folder):
    def save(sharding):
        accelerator = make(ctx, sharding)
        model, *_ = prepared(accelerator)
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return accelerator, model

    save(None)
    accelerator, model = save({"stage": 3})
    assert not {"model.safetensors", "optimizer.bin"} & set(os.listdir(folder))
    accelerator.save_model(model, folder)
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    assert (folder / "model.safetensors").exists()
    if accelerator.is_main_process:
        assert torch.equal(model[2].weight.detach().clone(), START["2.weight"])
    accelerator.wait_for_everyone()
    save(None)
    accelerator = make(ctx, {"stage": 3})
    prepared(accelerator)
    assert "has two states" in message_of(sw.InvalidInput, accelerator.load_state, folder)


def test_a_folder_never_gives_a_stale_state_and_a_waiting_rank_serves(ranks, tmp_path):
    ranks.run(2, with_the_stock_class, tmp_path)


def with_an_unprepared_head(ctx, stage):
    accelerator, model = make(ctx, {"stage": stage}), small_task.network()
    accelerator.prepare(model, small_task.optimizer("sgd", model[0].parameters()))
    with pytest.warns(UserWarning, match="'2.weight' of model 0 gets a gradient") as seen:
        for _ in range(2):
            accelerator.backward(small_task.loss(model, small_task.samples()))
    return len(seen)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_gradient_that_is_not_averaged_warns_once(ranks, stage):
    assert ranks.run(2, with_an_unprepared_head, stage) == [1, 1]
