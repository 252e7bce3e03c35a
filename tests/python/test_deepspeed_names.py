"""The names beside `initialize` and its engine, against plain torch."""

import logging
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
import shardwise.deepspeed as deepspeed
from shardwise._model.stage3.units import Units
from shardwise.deepspeed import checkpointing, utils
from shardwise.deepspeed._leaves import units_with_leaves
from shardwise.deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from shardwise.deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from shardwise.deepspeed.runtime import lr_schedules
from shardwise.deepspeed.utils import zero_to_fp32
from support.checks import TOLERANCE, assert_same_bits, distance, message_of, reference
from support.engines import ADAMW, config, masters, start, train
from support.models import Bag, Block, Net, Tower, randn
from support.training import Rule
from support.training import train as plain_training

DATA = Path(__file__).parents[1] / "data" / "deepspeed-0.19"
weights_in = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint


def assert_matches(results, expected):
    for result in results:
        assert distance(result, expected.masters, expected.start) < TOLERANCE


class Recomputed(Tower):
    def body(self, x, batch):
        for block in self.blocks:
            x = checkpointing.checkpoint(block, x=x)
        return x


def trained_with_checkpointing(ctx, stage, in_cpu):
    checkpointing.configure(None, config(activation_checkpointing={"cpu_checkpointing": in_cpu}))
    ctx.callback(checkpointing.configure, None)
    calls = []
    model = Recomputed()
    model.blocks[0].up.register_forward_hook(lambda *_: calls.append(1))
    return masters(train(start(ctx, config(stage), model), 4)), len(calls)


@pytest.mark.parametrize(("stage", "in_cpu"), [(2, False), (3, False), (3, True)])
def test_checkpointing_runs_a_block_twice_and_changes_no_result(ranks, stage, in_cpu):
    results, calls = zip(*ranks.run(3, trained_with_checkpointing, stage, in_cpu), strict=True)
    assert_matches(results, reference(plain_training, Tower()))
    assert calls == (16, 16, 16)


def test_checkpointing_keeps_inputs_on_the_host_only_if_asked(monkeypatch):
    kept = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", lambda: hooks)
    x = torch.ones(3, requires_grad=True)
    section = {"activation_checkpointing": {"cpu_checkpointing": True}}
    for override, expected in ((None, 1), (False, 0)):
        kept.clear()
        checkpointing.configure(None, section, checkpoint_in_cpu=override)
        assert checkpointing.checkpoint(lambda debug: [debug.exp()], debug=x).equal(x.exp())
        assert sum(tensor.numel() == 3 for tensor in kept) == expected
    refusal = message_of(sw.InvalidInput, checkpointing.configure, object(), None, True)
    assert "partition_activations" in refusal


class Mixture(nn.Module):
    """Its experts are of the class that the model's other blocks have."""

    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x, batch):
        return self.experts[batch % 3](x)


class Routed(Tower):
    def __init__(self):
        super().__init__(depth=2)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.mixture = Mixture(self.width)

    def body(self, x, batch):
        return self.mixture(super().body(x, batch), batch)


@pytest.mark.parametrize(
    ("mark", "arguments", "expected"),
    [
        ("set_z3_leaf_modules", [Mixture], "blocks.0 blocks.1 mixture"),
        ("set_z3_leaf_modules", ["Mixture"], "blocks.0 blocks.1 mixture"),
        ("set_z3_leaf_modules", [f"{__name__}.Routed"], ""),
        ("set_z3_leaf_modules_by_name", ["mixture", "blocks.0.up"], "blocks.0 blocks.1 mixture"),
        ("set_z3_leaf_modules_by_suffix", ["experts"], "blocks.0 blocks.1"),
    ],
)
def test_no_unit_lies_inside_a_leaf_and_the_others_stay(mark, arguments, expected):
    model = Routed()
    getattr(utils, mark)(model, arguments)
    units = Units(model, units_with_leaves(model, None)).all[1:]
    assert [unit.name.strip("'") for unit in units] == expected.split()
    assert "the model has no module" in message_of(ValueError, getattr(utils, mark), model, ["X"])


def test_a_leaf_can_be_found_and_unset():
    model = Routed()
    assert utils.set_z3_leaf_modules(model, [Mixture]) == utils.get_z3_leaf_modules(model)
    assert utils.z3_leaf_module(model.mixture)
    assert utils.unset_z3_leaf_modules(model, [Mixture]) == [model.mixture]
    assert units_with_leaves(model, None) is None
    assert "must list" in message_of(sw.InvalidInput, utils.set_z3_leaf_modules, model, Mixture)


def trained_with_a_leaf(ctx):
    model = Routed()
    utils.set_z3_leaf_modules(model, [Mixture])
    engine = train(start(ctx, config(3), model), 4)
    return masters(engine), engine.optimizer.describe()


def test_stage_3_gathers_a_leaf_as_one(ranks):
    results, plans = zip(*ranks.run(3, trained_with_a_leaf), strict=True)
    assert_matches(results, reference(plain_training, Routed()))
    assert "'mixture'" in plans[0]


def edited(ctx, settings, place):
    """Sets a weight, a moment and a gradient, and takes a step from there."""
    model = nn.Linear(7, 5, bias=False)  # Its 35 elements do not divide among the ranks.
    engine, p = start(ctx, settings, model), model.weight

    def backward():
        for last in (False, True):
            engine.backward(engine(torch.ones(7, dtype=p.dtype)).sum() / 16)
            if not last:
                engine.step()

    def put(what, whole, *key):
        value = whole
        if place == "local":
            value = torch.cat([whole.flatten(), torch.zeros(1)]).chunk(3)[dist.get_rank()]
        getattr(utils, f"safe_set_{place}_{what}")(p, value, *key)
        torch.testing.assert_close(
            getattr(utils, f"safe_get_{place}_{what}")(p, *key), value, rtol=1e-6, atol=0
        )

    backward()
    engine.step()
    put("fp32_param", randn((5, 7), 1))
    put("optimizer_state", randn((5, 7), 2), "exp_avg")
    second = "exp_inf" if settings["optimizer"]["type"] == "Adamax" else "exp_avg_sq"
    put("optimizer_state", randn((5, 7), 3).square(), second)
    backward()
    put("grad", randn((5, 7), 4))
    utils.safe_update_full_grad_vectorized([p], lambda gradient, _: gradient * 3)
    engine.step()
    assert "shape [5, 7], not [7, 5]" in message_of(
        sw.InvalidInput, utils.safe_set_full_fp32_param, p, torch.ones(7, 5)
    )
    assert "no gradient" in message_of(sw.InvalidInput, utils.safe_set_full_grad, p, p)
    assert "rank 1's value" in message_of(
        sw.InvalidInput, utils.safe_set_local_fp32_param, p, torch.ones(12 + dist.get_rank())
    )
    return utils.safe_get_full_fp32_param(p)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(
    ("name", "precision", "device", "place"),
    [
        ("AdamW", None, "none", "full"),
        ("AdamW", "bf16", "none", "local"),
        ("AdamW", "fp16", "cpu", "full"),
        ("AdamW", "bf16", "nvme", "full"),
        ("Adamax", "bf16", "none", "local"),
    ],
)
def test_what_is_set_reaches_the_next_step_in_fp32(
    ranks, tmp_path, stage, name, precision, device, place
):
    zero = {"stage": stage, "offload_optimizer": {"device": device, "nvme_path": tmp_path}}
    settings = config(optimizer=ADAMW | {"type": name}, zero_optimization=zero)
    settings |= {precision: {"enabled": True}} if precision else {}

    p = nn.Parameter(randn((5, 7), 1))
    plain = getattr(torch.optim, name)([p], **ADAMW["params"])
    second = "exp_inf" if name == "Adamax" else "exp_avg_sq"
    plain.state[p] = {"step": torch.tensor(1.0), "exp_avg": randn((5, 7), 2)}
    plain.state[p][second] = randn((5, 7), 3).square()
    p.grad = randn((5, 7), 4) * 3
    plain.step()
    for result in ranks.run(3, edited, settings, place):
        torch.testing.assert_close(result, p.detach(), rtol=0, atol=1e-6)


def set_under_compression(ctx):
    engine = train(start(ctx, config(0, optimizer={"type": "OneBitAdam"})), 1)
    p = engine.first.bias
    return message_of(sw.InvalidInput, utils.safe_set_full_optimizer_state, p, p, "exp_avg")


def test_a_1_bit_optimizers_state_cannot_be_set(ranks):
    assert all("each worker has its own" in text for text in ranks.run(3, set_under_compression))


def saved_in_bf16(ctx, stage, folder):
    model = Net()
    model.first.bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(7))
    engine = train(start(ctx, config(stage, bf16={"enabled": True}), model), 1)
    engine.save_checkpoint(folder, "lean", exclude_frozen_parameters=True)
    engine.save_checkpoint(folder)
    return masters(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_to_fp32_gives_the_masters_of_our_checkpoints(ranks, tmp_path, stage):
    expected = ranks.run(3, saved_in_bf16, stage, tmp_path)[0]
    expected |= {"head.weight": expected["embed.weight"], "count": torch.tensor(7)}
    assert_same_bits(weights_in(tmp_path), expected)
    assert expected.keys() - weights_in(tmp_path, "lean", True).keys() == {"first.bias"}
    assert "save_checkpoint()" in message_of(sw.InvalidInput, weights_in, tmp_path, None, True)

    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(Net(seed=1), tmp_path)
    assert model.second.weight.equal(expected["second.weight"])
    assert "none of the names" in message_of(
        sw.InvalidInput, zero_to_fp32.load_state_dict_from_zero_checkpoint, Bag(), tmp_path
    )


@pytest.mark.parametrize("name", ["stage2", "stage3-bf16"])
def test_zero_to_fp32_gives_the_masters_of_deepspeeds_checkpoints(name, tmp_path):
    recorded = load_file(DATA / name / "expected.safetensors")
    expected = {k.removesuffix("/master"): v for k, v in recorded.items() if "/master" in k}
    weights = weights_in(DATA / name)
    assert_same_bits({key: weights[key] for key in expected}, expected)
    assert weights["lm_head.weight"].equal(expected["embed.weight"])
    lean = weights_in(DATA / name, exclude_frozen_parameters=True)
    assert lean.keys() == {*expected, "lm_head.weight", "shift"} < weights.keys()
    for is_safe in (False, True):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(
            DATA / name, tmp_path / "new", safe_serialization=is_safe
        )
    assert_same_bits(torch.load(tmp_path / "new/pytorch_model.bin"), weights)
    assert_same_bits(load_file(tmp_path / "new/model.safetensors"), weights)


def trained_by(ctx, kind, options):
    model = Net()
    optimizer = kind(model.parameters(), **options)
    engine = train(start(ctx, config(optimizer=None), model, optimizer=optimizer), 4)
    return masters(engine), engine.optimizer.describe()


@pytest.mark.parametrize(
    ("kind", "name", "defaults"),
    [
        (DeepSpeedCPUAdagrad, "Adagrad", {"lr": 1e-2}),
        (DeepSpeedCPULion, "Lion", {"lr": 1e-3, "betas": (0.9, 0.999)}),
        (FusedLion, "Lion", {"lr": 1e-3, "betas": (0.9, 0.999)}),
    ],
)
def test_adagrad_and_lion_match_and_offload_by_their_names(ranks, kind, name, defaults):
    options = {"weight_decay": 0.1} | ({"adamw_mode": False} if "CPU" in kind.__name__ else {})
    results, plans = zip(*ranks.run(3, trained_by, kind, options), strict=True)
    rule = Rule(name, weight_decay=0.1, **defaults)
    assert_matches(results, reference(plain_training, rule=rule))
    assert ("host memory" in plans[0]) == ("CPU" in kind.__name__)


@pytest.mark.filterwarnings("ignore:freeze_step=2 is very early")
def test_a_flat_momentum_mask_is_that_of_its_tensor():
    mask = randn((5, 7), 0) > 0

    def stepped(given):
        p = nn.Parameter(torch.zeros(5, 7))
        optimizer = sw.optim.OneBitAdam([{"params": [p], "exp_avg_mask": given}], freeze_step=2)
        for step in range(4):
            p.grad = randn((5, 7), step)
            optimizer.step()
        return p.detach()

    assert stepped(mask.flatten()).equal(stepped(mask))
    assert not stepped(mask).equal(stepped(None))


def test_a_scheduler_class_takes_its_arguments_in_order_and_checks_them():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = lr_schedules.WarmupDecayLR(optimizer, 8, 0.0, (0.4,), 4, "linear")
    rates = [scheduler.step() or optimizer.param_groups[0]["lr"] for _ in range(9)]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.3, 0.2, 0.1, 0])
    with pytest.raises(sw.InvalidInput, match="warmup_type must be one of log, linear"):
        lr_schedules.WarmupLR(optimizer, warmup_type="cosine")
    assert "needs an optimizer" in message_of(sw.InvalidInput, lr_schedules.WarmupLR, Net())


def read_on_a_rank(ctx):
    values = deepspeed.DeepSpeedConfig(config(3, optimizer=ADAMW, bf16={"enabled": True}))
    heard = []
    handler = logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    deepspeed.logger.addHandler(handler)
    ctx.callback(deepspeed.logger.removeHandler, handler)
    for chosen in (None, [1], [-1]):
        deepspeed.log_dist(f"for {chosen}", chosen, logging.ERROR)
    return vars(values), heard


def test_the_config_and_the_log_know_the_ranks(ranks):
    (values, first), (_, second), _ = ranks.run(3, read_on_a_rank)
    assert (values["world_size"], values["gradient_accumulation_steps"]) == (3, 2)
    assert values["optimizer_name"] == deepspeed.runtime.config.ADAMW_OPTIMIZER
    assert (values["zero_config"].stage, values["bfloat16_config"].enabled) == (3, True)
    assert (first, second) == (["[Rank 0] for [-1]"], ["[Rank 1] for [1]", "[Rank 1] for [-1]"])


def test_parts_of_a_model_by_dotted_names():
    model, helper = Tower(), deepspeed.compression.helper
    for name in ("blocks.1.up", "head"):
        helper.recursive_setattr(model, name, layer := nn.Identity())
        assert helper.recursive_getattr(model, name) is model.get_submodule(name) is layer


def test_a_dense_model_keeps_its_groups_and_an_expert_is_refused():
    split = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer
    model = nn.Linear(4, 2)
    expected = [{"params": [model.weight, model.bias], "name": "all"}]
    assert split({"params": model.parameters(), "name": "all"}) == expected
    model.bias.allreduce = False
    assert "no expert parallelism" in message_of(sw.InvalidInput, split, expected)


def test_a_loader_that_cannot_repeat_says_so():
    batches = utils.RepeatingLoader(iter([1]))
    assert next(batches) == 1
    assert "only once" in message_of(sw.InvalidInput, next, batches)


def test_memory_on_a_cpu_is_the_resident_size(monkeypatch, capsys):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    device, see = deepspeed.get_accelerator(), deepspeed.runtime.utils.see_memory_usage
    block = torch.ones(2**27, dtype=torch.uint8)
    held = device.memory_allocated()
    del block
    assert device.max_memory_allocated() >= held > device.memory_allocated() + 2**26
    assert 0 < device.available_memory() < device.total_memory()
    see("silent")
    see("now", force=True)
    assert re.match(r"now: [\d.]+ GiB allocated", capsys.readouterr().out)
    assert device.max_memory_allocated() < held


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("tp_model_init", "initialize(mpu=)"),
        ("runtime.sequence_parallel.ulysses_sp.UlyssesSPAttentionHF", "no sequence parallelism"),
        ("utils.groups", "engine.mpu"),
        ("runtime.pipe.schedule.TrainSchedule", "runs on 1F1B"),
        ("moe.layer.MoE", "no expert parallelism"),
        ("init_inference", "no inference engine"),
        ("ops.transformer.DeepSpeedTransformerLayer", "only optimizers have kernels"),
        ("ops.sparse_attention.SparseSelfAttention", "only optimizers have kernels"),
        ("runtime.data_pipeline.data_routing.helper", "no curriculum learning"),
        ("compression.compress.init_compression", "no model compression"),
        ("utils.zero_to_fp32.get_optim_files", "pickles"),
    ],
)
def test_a_name_without_meaning_is_refused_with_its_reason(name, reason):
    module, _, last = f"shardwise.deepspeed.{name}".rpartition(".")
    assert reason in message_of(ImportError, exec, f"from {module} import {last}", {})
