"""Schedules, Muon, signatures and the list of keys, against DeepSpeed's own."""

import inspect
from pathlib import Path

import deepspeed
import pytest
import torch
from deepspeed.runtime import lr_schedules, precision_config
from deepspeed.runtime.zero import config as zero_config
from deepspeed.runtime.zero import offload_config
from deepspeed.utils import zero_to_fp32

import shardwise.deepspeed as ours
from shardwise.deepspeed._build import make_scheduler
from shardwise.deepspeed._config import Config

CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": [0.5, 0.9], "cycle_first_step_size": 6}
SCHEDULES = [
    ("WarmupLR", {}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_min_lr": 0.01}),
    ("WarmupLR", {"warmup_num_steps": 7, "warmup_max_lr": [0.1, 0.2], "warmup_type": "linear"}),
    ("WarmupDecayLR", {"total_num_steps": 20, "warmup_num_steps": 5, "warmup_min_lr": 1e-4}),
    ("WarmupDecayLR", {"total_num_steps": 3, "warmup_num_steps": 5, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"total_num_steps": 20, "warmup_num_steps": 5, "warmup_min_ratio": 0.1}),
    ("WarmupCosineLR", {"total_num_steps": 20, "warmup_num_steps": 5, "warmup_type": "linear"}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_step_rate": 0.5}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
    ("OneCycle", CYCLE),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 9, "cycle_first_stair_count": 3}),
    ("OneCycle", CYCLE | {"decay_step_size": 4, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 0, "cycle_momentum": False}),
]


def settings_over_time(make):
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (0.3, 0.7)]
    scheduler = make(optimizer := torch.optim.Adam(groups))
    rates, momenta = [], []
    for _ in range(30):
        rates += [group["lr"] for group in optimizer.param_groups]
        momenta.append(optimizer.param_groups[0]["betas"][0])
        scheduler.step()
    # OneCycle's first momentum differs on purpose.
    return [*rates, *momenta[1:]]


@pytest.mark.parametrize(("name", "params"), SCHEDULES, ids=str)
def test_a_schedule_is_the_same(name, params):
    config = Config({"scheduler": {"type": name, "params": params}})
    expected = settings_over_time(lambda o: getattr(lr_schedules, name)(o, **params))
    assert settings_over_time(lambda o: make_scheduler(config, o)) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (3, 8, 5)], ids=str)
def test_muon_takes_the_same_direction(shape):
    from deepspeed.runtime.zero.muon.original_muon import muon_update

    from shardwise.deepspeed._muon import Muon

    torch.manual_seed(0)
    weight, momentum = torch.nn.Parameter(torch.zeros(shape)), torch.zeros(shape)
    options = {"muon_lr": None, "adam_lr": None, "betas": (0.9, 0.95), "eps": 1e-10}
    # With this rate and decay, a step leaves minus its direction in the weight.
    muon = Muon([{"params": [weight]}], {}, lr=1, weight_decay=1, **options)
    for _ in range(3):
        weight.grad = gradient = torch.randn(shape)
        muon.step()
        actual = -weight.detach()
        with torch.compiler.set_stance("force_eager"):
            expected = muon_update(gradient.clone(), momentum).view(shape)
        # DeepSpeed iterates in 16 bits.
        assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "path",
    [
        "initialize",
        "init_distributed",
        "ops.adam.FusedAdam",
        "ops.adam.DeepSpeedCPUAdam",
        "ops.lamb.FusedLamb",
        "ops.adagrad.DeepSpeedCPUAdagrad",
        "ops.lion.DeepSpeedCPULion",
        "ops.lion.FusedLion",
        "DeepSpeedConfig",
        "checkpointing.configure",
        "moe.utils.split_params_into_different_moe_groups_for_optimizer",
        "runtime.utils.see_memory_usage",
        *(f"runtime.lr_schedules.{name}" for name in ours.runtime.lr_schedules.VALID_LR_SCHEDULES),
        *(f"utils.{name}" for name in ours.utils.__all__ if callable(getattr(ours.utils, name))),
    ],
)
def test_arguments_have_the_same_order_and_defaults(path):
    def signature(package):
        for name in path.split("."):
            package = getattr(package, name)
        parameters = inspect.signature(package).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert signature(ours) == signature(deepspeed)


@pytest.mark.parametrize(
    ("path", "section"),
    [
        (["fp16"], precision_config.DeepSpeedFP16Config),
        (["bf16"], precision_config.DeepSpeedBF16Config),
        (["zero_optimization"], zero_config.DeepSpeedZeroConfig),
        (["zero_optimization", "offload_param"], offload_config.DeepSpeedZeroOffloadParamConfig),
        (
            ["zero_optimization", "offload_optimizer"],
            offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("by_alias", [True, False])
def test_every_key_is_accepted_at_its_default_and_means_the_same(path, section, by_alias):
    document = section().model_dump(mode="json", by_alias=by_alias)
    for name in reversed(path):
        document = {name: document}
    config, empty = Config(document), Config({})
    assert config.given
    assert config.given == {key: empty[key] for key in config.given}


@pytest.mark.parametrize("name", ["stage2", "stage3-bf16"])
@pytest.mark.parametrize("exclude_frozen", [False, True])
def test_zero_to_fp32_gives_the_same_weights(name, exclude_frozen):
    folder = str(Path(__file__).parents[1] / "data" / "deepspeed-0.19" / name)
    actual, expected = (
        module.get_fp32_state_dict_from_zero_checkpoint(folder, None, exclude_frozen)
        for module in (ours.utils.zero_to_fp32, zero_to_fp32)
    )
    # DeepSpeed leaves a frozen weight in 16 bits.
    expected = {key: value.float() for key, value in expected.items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
