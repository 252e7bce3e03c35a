"""`initialize` and its engine, against one process of plain torch."""

import argparse
import copy
import json
import math
from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
import shardwise.deepspeed as deepspeed
from support import engines
from support.checks import TOLERANCE, assert_same_bits, distance, message_of, reference
from support.engines import ADAMW, config, masters, start, train
from support.models import Bag, Net
from support.training import SGD, Rule, Run, weights_of
from support.training import train as plain_training

STAGES = pytest.mark.parametrize("stage", range(4))


def assert_matches(results, expected):
    for result in results:
        assert distance(result, expected.masters, expected.start) < TOLERANCE


def trained(ctx, settings, model=None, steps=4, **arguments):
    return masters(train(start(ctx, settings, model, **arguments), steps))


@STAGES
@pytest.mark.parametrize("clipping", [0, 0.2])
def test_accumulation_and_clipping_match(stage, clipping, ranks):
    results = ranks.run(3, trained, config(stage, gradient_clipping=clipping))
    assert_matches(results, reference(plain_training, clip_norm=clipping or None))


@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_offload_matches(device, ranks, tmp_path):
    zero = {"stage": 2, "offload_optimizer": {"device": device, "nvme_path": tmp_path / "new"}}
    results = ranks.run(3, trained, config(optimizer=ADAMW, zero_optimization=zero))
    assert_matches(results, reference(plain_training, rule=Rule("AdamW", **ADAMW["params"])))
    assert (tmp_path / "new").is_dir() == (device == "nvme")


def test_nvme_takes_one_of_torchs_optimizers(ranks, tmp_path):
    zero = {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": tmp_path}}
    adamax = {"type": "Adamax", "params": {"lr": 0.02}}
    model = Bag([(40, 48), (1100,)])
    results = ranks.run(3, trained, config(optimizer=adamax, zero_optimization=zero), model)
    assert_matches(results, reference(plain_training, model, rule=Rule("Adamax", lr=0.02)))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_16_bit_weights_get_masters(name, dtype, ranks):
    results = ranks.run(3, trained, config(**{name: {"enabled": True}}), Bag(dtype=dtype).float())
    assert_matches(results, reference(plain_training, Bag(dtype=dtype)))


def unscaled_fp16(ctx):
    settings = config(fp16={"enabled": True, "loss_scale": 1})
    engine = start(ctx, settings, Bag(dtype=torch.half))
    for batch in engines.batches(engine, 4):
        engine(batch).backward()
        engine.step()
    return masters(engine)


def test_a_plain_backward_is_averaged_where_there_is_no_loss_scale(ranks):
    assert_matches(ranks.run(3, unscaled_fp16), reference(plain_training, Bag(dtype=torch.half)))


def driven_by_hand(ctx, way):
    engine = start(ctx, config(1, managed_gradient_accumulation=way != "unmanaged"))
    for _ in range(4):
        for number, batch in enumerate(engines.batches(engine)):
            if way == "own backward":
                engine.scale(engine(batch)).backward()
            elif way == "divided":
                engine.backward(engine(batch) / 2, scale_wrt_gas=False)
            elif way == "no_sync":
                with engine.no_sync():
                    engine.backward(engine(batch))
            else:
                if way == "forced":
                    engine.set_gradient_accumulation_boundary(number == 1)
                engine.backward(engine(batch))
            if number == 1 or way not in ("forced", "unmanaged"):
                engine.step()
    return masters(engine)


@pytest.mark.parametrize("way", ["own backward", "divided", "no_sync", "forced", "unmanaged"])
def test_every_way_to_accumulate_matches(way, ranks):
    assert_matches(ranks.run(3, driven_by_hand, way), reference(plain_training))


def counted(ctx):
    engine = start(ctx, config(gradient_clipping=0.1))
    log = [engine.get_global_grad_norm()]
    for batch in engines.batches(engine):
        loss = engine(batch)
        assert engine.backward(loss) == loss / 2
        log.append(engine.is_gradient_accumulation_boundary())
        gradient = deepspeed.utils.safe_get_full_grad(engine.first.weight)
        engine.step()
        log.append((engine.was_step_applied(), engine.micro_steps, engine.global_steps))
    log += [engine.global_samples, engine.get_batch_info(), engine.get_lr()]
    norm = engine.get_global_grad_norm()
    engine.set_train_batch_size(9)
    log.append((train(engine, 1).micro_steps, engine.global_steps, engine.global_samples))
    return log, gradient, norm


def plain_gradients(ctx):
    run = Run(ctx)
    return run.opt.full_gradients(micro_batches=run.backward())


def test_counters_and_getters(ranks):
    expected = reference(plain_gradients)
    for log, gradient, norm in ranks.run(3, counted):
        assert log == [
            None,
            False,
            (False, 1, 0),
            True,
            (True, 2, 1),
            6,
            (6, 1, 2),
            [0.5],
            (5, 2, 15),
        ]
        torch.testing.assert_close(gradient, expected["first.weight"])
        assert norm == pytest.approx(math.hypot(*(g.norm() for g in expected.values())))


def overflowing(ctx):
    fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1, "loss_scale_window": 2}
    warmup = {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_type": "linear"}}
    engine = start(ctx, config(fp16=fp16, scheduler=warmup, train_batch_size=3), Bag())
    log = []
    for step in range(5):
        engine.backward(engine(step) * (math.inf if step == 1 and ctx.rank == 2 else 1))
        engine.step()
        assert engine.optimizer.overflow == (step == 1)
        log.append((engine.skipped_steps, engine.optimizer.loss_scale, *engine.get_lr()))
    return log


def test_an_overflow_skips_the_update_and_the_schedule_and_moves_the_scale(ranks):
    expected = [(0, 16, 0), (1, 8, 0), (1, 8, 0.05), (1, 8, 0.1), (1, 16, 0.15)]
    assert ranks.run(3, overflowing) == [expected] * 3


def with_clients(ctx, as_functions):
    model = Net()
    optimizer = partial(torch.optim.SGD, lr=0.5)
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    if not as_functions:
        optimizer = optimizer(model.parameters())
        scheduler = scheduler(optimizer)
    return trained(ctx, config(optimizer=None), model, optimizer=optimizer, lr_scheduler=scheduler)


def with_halving_rate(ctx):
    run = Run(ctx, rule=SGD)
    for _ in range(4):
        run.train().opt.param_groups[0]["lr"] /= 2
    return run.outcome()


@pytest.mark.parametrize("as_functions", [False, True])
def test_a_client_optimizer_and_scheduler_match(as_functions, ranks):
    assert_matches(ranks.run(3, with_clients, as_functions), reference(with_halving_rate))


def loaded_samples(ctx, path):
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
    engine = start(ctx, None, args=args, training_data=range(30), collate_fn=tuple)
    return list(engine.training_dataloader)


def test_the_config_comes_from_args_and_the_data_is_divided(ranks, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config(train_micro_batch_size_per_gpu=2)))
    batches = [batch for rank in ranks.run(3, loaded_samples, path) for batch in rank]
    assert {len(batch) for batch in batches} == {2}
    assert sorted(sample for batch in batches for sample in batch) == list(range(30))


def refusals(ctx):
    def refused(settings=None, **arguments):
        return message_of(sw.InvalidInput, start, ctx, settings or config(), **arguments)

    other = torch.optim.SGD(Net().parameters())
    step_lr = torch.optim.lr_scheduler.StepLR(other, 1)
    return {
        "its own optimizer, and the config has one too": refused(optimizer=other),
        "its own scheduler": refused(config(scheduler={"type": "WarmupLR"}), lr_scheduler=step_lr),
        "belongs to another optimizer": refused(lr_scheduler=step_lr),
        "exactly one of config": refused(args=argparse.Namespace(deepspeed_config="other.json")),
        'train_batch_size cannot be "auto"': refused(config(train_batch_size="auto")),
        "sharding has stage": refused(sharding={"stage": 1}),
        "or model_group": refused(sharding={"model_group": ctx.group}),
        "mpu has no get_data_parallel_group": refused(mpu=object()),
        "mesh_param is for sequence parallelism": refused(mesh_param=(1, 3)),
        "no trainable parameter": refused(model_parameters=iter([])),
        "has 2 values, but the optimizer has 1 groups": refused(
            config(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": [1, 2]}})
        ),
    }


def test_a_conflict_between_code_and_config_is_an_error(ranks):
    for cause, message in ranks.run(3, refusals)[0].items():
        assert cause in message


def clearing_too_often(ctx):
    engine = start(ctx, config())
    for batch in engines.batches(engine, 4):
        engine.zero_grad()
        engine.backward(engine(batch))
        engine.step()
    result = masters(engine)
    engine.backward(engine(0))
    engine.step()
    engine.module.zero_grad()
    assert "Remove the call" in message_of(sw.InvalidInput, engine.backward, engine(1))
    return result


def test_zero_grad_inside_an_update_never_loses_gradients_silently(ranks):
    assert_matches(ranks.run(3, clearing_too_often), reference(plain_training))


def unfreezing(ctx):
    model = Net()
    model.first.requires_grad_(False)
    engine = train(start(ctx, config(train_batch_size=3), model), 1)
    model.first.requires_grad_(True)
    assert "'first.weight' was frozen" in message_of(sw.InvalidInput, engine.step)
    engine.optimizer.add_param_group({"params": list(model.first.parameters())})
    return masters(train(engine, 1))["first.weight"]


def test_a_parameter_that_is_unfrozen_later_must_be_added(ranks):
    first, *others = ranks.run(3, unfreezing)
    assert not torch.equal(first, Net().first.weight)
    assert all(torch.equal(first, other) for other in others)


def without_optimizer(ctx, stage):
    engine = start(ctx, config(stage, optimizer=None))
    assert engine.optimizer is None
    assert "needs an optimizer" in message_of(sw.InvalidInput, engine.step)
    with torch.no_grad():
        return engine(0), engine._sharded.memory.weights


def test_an_engine_without_an_optimizer_runs_forward_and_is_sharded_at_stage_3(ranks):
    (loss, whole), *_ = ranks.run(3, without_optimizer, 0)
    (sharded_loss, part), *_ = ranks.run(3, without_optimizer, 3)
    assert loss == sharded_loss == Net()(0)
    assert part < whole * 0.6


def casting(ctx):
    def dtypes(**sections):
        engine = start(ctx, config(**sections), nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
        return engine.module[0].weight.dtype, engine(torch.ones(2)).dtype

    return [
        dtypes(fp16={"enabled": True, "auto_cast": True}),
        dtypes(torch_autocast={"enabled": True, "dtype": "bfloat16"}),
    ]


def test_inputs_and_operations_are_cast_on_request(ranks):
    assert ranks.run(3, casting)[0] == [(torch.half, torch.half), (torch.float, torch.bfloat16)]


def edited(ctx, stage):
    with deepspeed.zero.Init(config_dict_or_path={"bf16": {"enabled": True}}):
        model = Net()
    assert (model.first.weight.dtype, torch.get_default_dtype()) == (torch.bfloat16, torch.float)
    engine = start(ctx, config(stage), model)
    with deepspeed.zero.GatheredParameters(model.first.weight, modifier_rank=1):
        if ctx.rank == 1:
            nn.init.constant_(model.first.weight, 7)
    return masters(engine)["first.weight"]


@pytest.mark.parametrize("stage", [2, 3])
def test_one_ranks_edit_of_gathered_parameters_reaches_all(stage, ranks):
    assert all((weight == 7).all() for weight in ranks.run(3, edited, stage))


def edited_without_an_engine(ctx, stage):
    """As under the Trainer."""
    run = Run(ctx, stage=stage)
    with deepspeed.zero.GatheredParameters(run.model.first.weight, modifier_rank=0):
        if ctx.rank == 0:
            nn.init.constant_(run.model.first.weight, 7)
    return run.outcome().weights["first.weight"]


@pytest.mark.parametrize("stage", [2, 3])
def test_gathered_parameters_need_no_engine(stage, ranks):
    assert all((weight == 7).all() for weight in ranks.run(3, edited_without_an_engine, stage))


def from_the_meta_device(ctx):
    def fill(module):
        for parameter in module.parameters(recurse=False):
            nn.init.constant_(parameter, 0.5)

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    engine = start(ctx, config(3, bf16={"enabled": True}), model, {"init_fn": fill})
    return engine(torch.ones(3, dtype=torch.bfloat16)).item()


def test_a_model_can_come_from_the_meta_device(ranks):
    assert ranks.run(3, from_the_meta_device) == [2.5] * 3


def first_moment(ctx, stage, optimizer):
    engine = train(start(ctx, config(stage, optimizer=optimizer)), 1)
    get = partial(deepspeed.utils.safe_get_full_optimizer_state, engine.embed.weight)
    assert "no state 'nothing'" in message_of(sw.InvalidInput, get, "nothing")
    return get("exp_avg")


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("name", ["Adam", "Adamax"])
def test_optimizer_state_comes_back_whole(stage, name, ranks):
    for moment in ranks.run(3, first_moment, stage, {"type": name}):
        torch.testing.assert_close(moment, 0.1 * reference(plain_gradients)["embed.weight"])


def saved_and_resumed(ctx, folder, stage):
    cosine = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": 9}}
    settings = partial(config, optimizer=ADAMW, scheduler=cosine)
    engine = start(ctx, settings(2))
    with pytest.warns(match="nothing was loaded"):
        assert engine.load_checkpoint(folder) == (None, None)
    train(engine, 3).save_checkpoint(folder, client_state={"epoch": 7})
    train(engine, 2).save_checkpoint(folder, tag="best", save_latest=False)

    resumed = start(ctx, settings(stage), Net(seed=1))
    assert resumed.load_checkpoint(folder) == (str(folder / "global_step3"), {"epoch": 7})
    assert_same_bits(masters(train(resumed, 2)), masters(engine))
    assert (resumed.global_steps, resumed.micro_steps) == (5, 10)

    weights_only = start(ctx, config(stage), Net(seed=2))
    weights_only.load_checkpoint(folder, "best", load_module_only=True)
    assert_same_bits(masters(weights_only), masters(engine))
    assert weights_only.global_steps == 0

    assert "one tag" in message_of(sw.InvalidInput, engine.save_checkpoint, folder, ctx.rank)
    other = partial(start(ctx, config(stage), Bag()).load_checkpoint, folder, load_module_only=True)
    assert "of another model" in message_of(sw.InvalidInput, other)


@pytest.mark.parametrize("stage", [2, 3])
def test_checkpoints_have_tags_latest_and_client_state(stage, ranks, tmp_path):
    ranks.run(3, saved_and_resumed, tmp_path, stage)
    assert (tmp_path / "latest").read_text() == "global_step3"


def exported(ctx, folder, stage):
    model = Net()
    model.first.requires_grad_(False)
    engine = train(start(ctx, config(stage, bf16={"enabled": True}), model), 1)
    engine.save_16bit_model(folder)
    engine.save_16bit_model(folder, "tuned.bin", exclude_frozen_parameters=True)
    blocked = folder / "tuned.bin"
    assert "could not write" in message_of(sw.InvalidInput, engine.save_16bit_model, blocked)
    return masters(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_16_bit_model_loads_into_the_plain_one(stage, ranks, tmp_path):
    expected, *_ = ranks.run(3, exported, tmp_path, stage)
    model = Net(seed=1).bfloat16()
    model.load_state_dict(torch.load(tmp_path / "pytorch_model.bin"))
    assert_same_bits(weights_of(model), {name: w.bfloat16() for name, w in expected.items()})
    left_out = model.state_dict().keys() - torch.load(tmp_path / "tuned.bin").keys()
    assert left_out == {"first.weight", "first.bias"}


def resumed_without_frozen(ctx, folder, stage):
    def engine_with(frozen_value):
        model = Net()
        nn.init.constant_(model.first.requires_grad_(False).bias, frozen_value)
        return start(ctx, config(stage), model)

    saved = train(engine_with(1), 2)
    saved.save_checkpoint(folder, exclude_frozen_parameters=True)
    loaded = engine_with(2)
    loaded.load_checkpoint(folder)
    return [engine._zero3_consolidated_16bit_state_dict() for engine in (saved, loaded)]


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_parameters_can_stay_out_of_a_checkpoint(stage, ranks, tmp_path):
    (saved, loaded), others, _ = ranks.run(3, resumed_without_frozen, tmp_path, stage)
    assert others == [None, None]
    assert_same_bits(loaded, saved | {"first.bias": torch.full_like(saved["first.bias"], 2)})


def test_without_a_launcher_there_is_one_rank_and_the_plan_is_printed_once(capsys, monkeypatch):
    settings = config(optimizer={"type": "Adam"}, prescale_gradients=True, steps_per_print=2)
    before = copy.deepcopy(settings)
    with monkeypatch.context() as patch:
        patch.setenv("OMPI_COMM_WORLD_SIZE", "4")
        assert "torchrun" in message_of(sw.InvalidInput, deepspeed.init_distributed)
    try:
        engine, *_ = deepspeed.initialize(model=Net(), config=settings)
        assert train(engine, 3).gradient_accumulation_steps() == 6
        assert "use a PipelineModule" in message_of(AttributeError, getattr, engine, "train_batch")
        engine.destroy()
    finally:
        torch.distributed.destroy_process_group()
    printed = capsys.readouterr().err
    assert printed.count('"Adam" means AdamW') == printed.count("prescale_gradients") == 1
    assert printed.count("step=") == printed.count("step=2, skipped=0, lr=[0.001]") == 1
    assert settings == before


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("deepspeed.init_inference", "the model itself"),
        ("deepspeed.zero.TiledLinear", "one of GatheredParameters, Init"),
        ("from shardwise.deepspeed.pipe import DualPipeVModule", "torch.distributed.pipelining"),
        ("from shardwise.deepspeed.utils import OnDevice", "torch.device('meta')"),
        ("import shardwise.deepspeed.runtime.pipe.schedule", "torch.distributed"),
        ("deepspeed.get_accelerator().Stream", "one of device_name"),
    ],
)
def test_any_other_name_says_what_to_use(statement, advice):
    message = message_of((AttributeError, ImportError), exec, statement, {"deepspeed": deepspeed})
    assert f"does not exist here; use {advice}" in message
