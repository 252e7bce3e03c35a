"""The config keys that stand for `master_bits`, `state_bits` and `exchange_bits`."""

import pytest
import torch

import shardwise as sw
from shardwise.deepspeed._config import Config
from shardwise.deepspeed._explain import Job, explain
from shardwise.deepspeed._explain.text import as_text
from support import engines
from support.checks import assert_same_bits, message_of
from support.models import Net

MASTERS, STATES = "bf16_master_weights_and_grads", "bf16_optimizer_states"
WIRE = "communication_data_type"
ALL_THREE = engines.config(
    0,
    optimizer=engines.ADAMW,
    train_batch_size=3,
    bf16={"enabled": True, MASTERS: True, STATES: True},
    communication_data_type="bf16",
)
BITS = {"master_bits": 16, "state_bits": 16, "exchange_bits": 16}


def bits_of(document):
    return {name: n for name, n in Config(document).sharding().items() if name in BITS}


@pytest.mark.parametrize(
    ("document", "keyword"),
    [
        ({"bf16": {"enabled": True, MASTERS: True, STATES: False}}, "master_bits"),
        ({"bfloat16": {"enabled": "auto", STATES: True}}, "state_bits"),
        ({WIRE: "bfp16"}, "exchange_bits"),
        ({WIRE: "bf16", "zero_optimization": {"stage": 3, "mics_shard_size": 2}}, "exchange_bits"),
        (engines.config(1, optimizer={"type": "OneBitLamb"}) | {WIRE: "bf16"}, "exchange_bits"),
    ],
)
def test_a_key_sets_its_keyword_and_says_so(document, keyword):
    assert bits_of(document) == {keyword: 16}
    assert f"means {keyword}=16, which changes the maths" in "".join(Config(document).notes())


@pytest.mark.parametrize(
    ("stage", "dtype", "why"), [(0, "fp16", "never rounded to fp16"), (2, "bf16", "there is one")]
)
def test_a_wire_that_is_not_used_is_listed(stage, dtype, why):
    document = engines.config(stage) | {WIRE: dtype}
    assert bits_of(document) == {}
    assert why in Config(document).no_effect[WIRE]


def test_fp32_and_auto_leave_the_maths_alone():
    for wire in ("fp32", "auto"):
        config = Config({WIRE: wire, "bf16": {MASTERS: "auto", STATES: "auto"}})
        assert (config.bits, config.auto, config.no_effect) == ({}, [], {})


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"bf16": {MASTERS: True}}, "but bf16.enabled is not"),
        (ALL_THREE | {"optimizer": {"type": "OneBitAdam"}}, "OneBitAdam keeps masters and state"),
        (ALL_THREE | {"optimizer": {"type": "Adamax"}}, "Adamax keeps masters and state"),
        ({"fp16": {"fp16_master_weights_and_grads": True}}, MASTERS),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, '"exchange_bits": 8'),
        ({WIRE: "int8"}, "must be fp32, fp16, bf16"),
    ],
)
def test_what_cannot_be_mapped_is_refused_with_a_way_out(document, cause):
    assert cause in message_of(sw.InvalidInput, Config, document)


def test_explain_shows_them_and_what_they_save():
    result = explain(Config(ALL_THREE), Job(parameters=3 * 2**20))
    assert result.bits == BITS
    assert result.bytes_per_rank["state"] == 4 * result.parameters
    assert result.bytes_sent_per_step == 2 * 2 * result.parameters * 2 // 3
    text = " ".join(as_text(result).split())
    assert f"bf16.{STATES} → state_bits=16, which changes the maths" in text
    assert "in bf16 without masters" in text


def by_keys_by_keywords_and_plain(ctx):
    plain = ALL_THREE | {"bf16": {"enabled": True}, WIRE: "fp32"}
    results = []
    for config, sharding in ((ALL_THREE, {}), (plain, BITS), (plain, {})):
        torch.manual_seed(0)
        engine = engines.train(engines.start(ctx, config, sharding=sharding), 3)
        results.append((engine.module.state_dict(), engine.optimizer.memory.state))
    untrained = {key: value for key, value in ALL_THREE.items() if key != "optimizer"}
    assert engines.start(ctx, untrained, Net()).optimizer is None
    return results


def test_the_keys_train_as_the_keywords_do(ranks):
    by_keys, by_keywords, plain = ranks.run(3, by_keys_by_keywords_and_plain)[0]
    assert_same_bits(by_keys[0], by_keywords[0])
    assert 3 * by_keys[1] == plain[1]
