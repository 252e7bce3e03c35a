"""The names that trainers and examples use on the engine and on its optimizer."""

import math
import os
from argparse import Namespace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.deepspeed._engine import throughput
from shardwise.deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from shardwise.deepspeed.runtime.config import ONEBIT_LAMB_OPTIMIZER
from support import engines
from support.checks import TOLERANCE, assert_same_bits, distance, message_of, reference
from support.engines import ADAMW, config, masters, start, train
from support.models import Bag, Net
from support.training import train as plain_training

STAGES = pytest.mark.parametrize("stage", range(4))


def assert_match_plain_training(results):
    expected = reference(plain_training)
    for result in results:
        assert distance(result, expected.masters, expected.start) < TOLERANCE


def with_every_call(ctx, stage):
    engine = start(ctx, config(stage))
    for batch in engines.batches(engine, 4):
        with engine.coalesce_grad_reduction():
            engine.backward(engine(batch))
        engine.allreduce_gradients()
        engine.optimizer.check_overflow()
        assert not engine.optimizer.overflow
        if stage >= 2:
            engine.optimizer.zero_grad()
        engine.empty_partition_cache()
        engine.offload_states()
        engine.reload_states()
        engine.step()
    return masters(engine)


@STAGES
def test_calls_between_micro_batches_change_no_result(stage, ranks):
    assert_match_plain_training(ranks.run(3, with_every_call, stage))


def stepping_the_optimizer(ctx, stage):
    """As Fabric does."""
    engine = start(ctx, config(stage, managed_gradient_accumulation=False))
    for number, batch in enumerate(engines.batches(engine, 4), 1):
        engine.backward(engine(batch))
        if number % 2 == 0:
            engine.optimizer.step()
            engine.module.zero_grad()
    return masters(engine)


@STAGES
def test_the_optimizers_own_step_divides_by_the_accumulation_steps(stage, ranks):
    assert_match_plain_training(ranks.run(3, stepping_the_optimizer, stage))


def after_a_discarded_pass(ctx, stage):
    engine = start(ctx, config(stage))
    engine.backward(engine(100))
    engine.optimizer.zero_grad()
    return masters(train(engine, 4))


@pytest.mark.parametrize("stage", [0, 1])
def test_zero_grad_discards_below_stage_2(stage, ranks):
    assert_match_plain_training(ranks.run(3, after_a_discarded_pass, stage))


def checked_for_overflow(ctx, stage, **sections):
    fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
    engine = start(ctx, config(stage, fp16=fp16, **sections), Bag())
    optimizer, log = engine.optimizer, []
    for batch in range(4):
        engine.backward(engine(batch) * (math.inf if batch == 0 and ctx.rank == 2 else 1))
        optimizer.check_overflow()
        log.append(optimizer.overflow)
        engine.step()
    assert "cannot be set" in message_of(sw.InvalidInput, setattr, optimizer, "cur_scale", 2)
    return log, engine.skipped_steps, optimizer.cur_scale, optimizer.loss_scaler.loss_scale


@pytest.mark.parametrize(
    ("stage", "sections"),
    [
        *((stage, {}) for stage in range(4)),
        (2, {"optimizer": {"type": "CPUAdam"}}),
        (0, {"optimizer": {"type": "OneBitAdam"}}),
    ],
)
def test_one_ranks_overflow_is_seen_on_all_before_the_step(stage, sections, ranks):
    results = ranks.run(3, checked_for_overflow, stage, **sections)
    assert results == [([True, True, False, False], 1, 8, 8)] * 3


def described(ctx):
    def description(engine):
        optimizer = engine.optimizer
        assert isinstance(optimizer, DeepSpeedOptimizer)
        assert optimizer.module is engine.module
        assert optimizer.optimizer is engine.basic_optimizer
        assert engine.data_parallel_group.size() == 3
        dynamic = {engine.dynamic_loss_scale(), optimizer.dynamic_loss_scale}
        return engine.optimizer_name(), *dynamic | {optimizer.loss_scaler.dynamic}

    assert start(ctx, config(optimizer=None)).optimizer_name() is None
    return [
        description(start(ctx, config(optimizer=ADAMW, fp16={"enabled": True}))),
        description(start(ctx, config(fp16={"enabled": True, "loss_scale": 8}))),
        description(start(ctx, config(torch_autocast={"enabled": True, "dtype": "float16"}))),
        description(start(ctx, config(optimizer=None), optimizer=torch.optim.Adamax)),
    ]


def name_of_optimizer(ctx, kind):
    return start(ctx, config(0, optimizer={"type": kind})).optimizer_name()


def test_a_1_bit_optimizer_has_the_name_of_its_constant(ranks):
    assert ranks.run(3, name_of_optimizer, "OneBitLamb") == [ONEBIT_LAMB_OPTIMIZER] * 3


def test_the_optimizer_is_described(ranks):
    expected = [("adamw", True), ("SGD", False), ("SGD", True), ("Adamax", False)]
    assert ranks.run(3, described)[0] == expected


def unmanaged_samples(ctx):
    engine = start(ctx, config(managed_gradient_accumulation=False))
    log = []
    for passes, backward in (
        (3, engine.backward),
        (1, engine.backward),
        (5, torch.Tensor.backward),
    ):
        engine(0)
        for batch in range(passes):
            backward(engine(batch) + engine(batch + 1))
        engine.step()
        log.append(engine.global_samples)
    return log


def test_unmanaged_accumulation_counts_the_micro_batches_that_ran(ranks):
    assert ranks.run(3, unmanaged_samples) == [[9, 12, 27]] * 3


def timed(ctx):
    engine = start(ctx, config())
    timer, ticks = engine.tput_timer, iter(range(100))
    with patch.object(throughput, "time", Namespace(perf_counter=lambda: next(ticks))):
        assert train(engine, 2).tput_timer.avg_samples_per_sec() == -math.inf
        timer.update_epoch_count()
        train(engine, 3)
    return timer.epoch_count, timer.micro_step_count, timer.avg_samples_per_sec()


def test_the_timer_gives_the_samples_of_all_ranks_per_second(ranks):
    assert ranks.run(3, timed) == [(1, 6, 3)] * 3


def compiled(ctx, stage):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    engine = start(ctx, config(stage))
    ctx.callback(torch.compiler.reset)
    assert "no DeepCompile" in message_of(sw.InvalidInput, partial(engine.compile, schedule=[]))
    assert "offload_optimizer" in message_of(sw.InvalidInput, engine.offload_states, None, "nvme")
    engine.compile(backend=backend, compile_kwargs={"dynamic": True})
    result = masters(train(engine, 4))
    assert graphs
    return result


def test_a_compiled_engine_matches(ranks):
    assert_match_plain_training(ranks.run(3, compiled, 3))


def loaded_loosely(ctx, folder, stage):
    def engine_with(name, seed):
        model = Net(seed=seed)
        model.register_buffer(f"{name}_count", torch.tensor([seed]))
        frozen = nn.Parameter(torch.full((5,), float(seed)), requires_grad=False)
        model.register_parameter(f"{name}_table", frozen)
        return start(ctx, config(stage, optimizer=ADAMW), model)

    state = {"args": Namespace(data=Path("a/b"))}
    saved, loaded = train(engine_with("old", 0), 2), engine_with("new", 1)
    saved.save_checkpoint(folder, client_state=state)
    assert "of another model" in message_of(sw.InvalidInput, loaded.load_checkpoint, folder)
    assert loaded.load_checkpoint(folder, load_module_strict=False)[1] == state
    assert loaded.new_count == 1
    assert (loaded.new_table == 1).all()
    expected, actual = (train(engine, 2).optimizer.full_parameters() for engine in (saved, loaded))
    trained = dict(Net().named_parameters())
    assert_same_bits({name: actual[name] for name in trained}, {n: expected[n] for n in trained})

    wider = Net()
    wider.more = nn.Linear(2, 2)
    load = partial(start(ctx, config(stage, optimizer=ADAMW), wider).load_checkpoint, folder)
    assert "no 'more.weight'" in message_of(sw.InvalidInput, load, None, False)


@STAGES
def test_a_load_that_is_not_strict_restores_the_optimizer(stage, ranks, tmp_path):
    ranks.run(3, loaded_loosely, tmp_path, stage)


def with_a_module_in_the_client_state(ctx, folder):
    """Lightning's `save_hyperparameters` does this with a module that is an argument."""
    engine = train(start(ctx, config(3)), 1)
    engine.save_checkpoint(folder, client_state={"backbone": engine.module.first})
    with patch.dict(os.environ, SHARDWISE_TRUST_CHECKPOINTS="1"):
        _, state = engine.load_checkpoint(folder)
    torch.testing.assert_close(state["backbone"].weight, masters(engine)["first.weight"])


def test_client_state_may_hold_a_part_of_a_stage_3_model(ranks, tmp_path):
    ranks.run(3, with_a_module_in_the_client_state, tmp_path)
