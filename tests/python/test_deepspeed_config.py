"""The config reader: files as people save them, and the fate of each key."""

import inspect
import json
import runpy
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise as sw
from shardwise.deepspeed._config import Config, source, types
from shardwise.deepspeed._config.keys import Fate
from shardwise.deepspeed._config.schema import KEYS
from shardwise.deepspeed._explain import Job, explain
from support.checks import message_of

PLAIN = {
    "train_batch_size": 500,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.0002, "betas": [0.8, 0.9]}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "bf16": {"enabled": True},
}
TEXT = json.dumps(PLAIN, indent=2)
BY_HAND = """\
// Tuned on Monday
{
\t"train_batch_size": 5e2,  # "per step"
\t"_comment": "see the wiki",
\t/* was: "fp16": {"enabled": true}, */
\t"bfloat16": {"enabled": true,},
\t"optimizer": {"type": "AdamW", "params": {"lr": "2e-4", "betas": [0.8, 0.9,],},},
\t"zero_optimization": {"stage": 2.0, "cpu_offload": true, "offload_param": null},
}
"""


def nested(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


def refusal(document):
    return message_of(sw.InvalidInput, Config, document)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        BY_HAND,
        BY_HAND.replace("\n", "\r\n"),
        BY_HAND.replace("\n", "\r"),
        BY_HAND.replace("Monday", "lundi, déjà").encode("cp1252"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
    ],
    ids=["by hand", "CRLF", "CR", "code page", "BOM", "UTF-16", "UTF-16 without BOM"],
)
def test_a_file_reads_the_same_however_it_was_saved(content, saved):
    assert Config(saved(content)).given == {
        "train_batch_size": 500,
        "optimizer.type": "AdamW",
        "optimizer.params.lr": 2e-4,
        "optimizer.params.betas": (0.8, 0.9),
        "zero_optimization.stage": 2,
        "zero_optimization.offload_optimizer.device": "cpu",
        "bf16.enabled": True,
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("[1, 2]", "must be an object"),
        (TEXT[:-1], "line 2"),
        (TEXT + "}", "line 2"),
        ('{"train_batch_size": 1 /* never closed', "middle of a value or a comment"),
        ('{"fp16": {"enabled": true, "enabled": true}}', "'enabled' is given twice"),
        ('{"gradient_clipping": 1e999}', "out of range"),
        ('{"train_batch_size": ' + "9" * 5000 + "}", "without quotes is longer than 1024"),
        ('{"train_batch_size": ' + "9" * 125_000 + "x" + "," * 125_000, "line 1, column 22: a v"),
        ('{"aio": [' + "'''a'''," * 30_000 + "]}\n", "triple quotes starts past column 1024"),
        ('{"gradient_clipping": NaN\n}', "gradient_clipping must be a number"),
        ('{"optimizer": {"type": "Adäm"}}'.encode("cp1252"), "not UTF-8"),
        (" " * source.MAX_BYTES + "{}", "larger than 256 KiB"),
        ('{"aio": ' + "[" * 17 + "]" * 17 + "}", "more than 16 deep"),
        ('{"a":' * 40_000, "more than 16 deep"),
        ('{"aio": [' + "0," * 100_000 + "]}", "more than 10,000 values"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_refused_quickly_by_name_and_cause(content, cause, saved):
    start = time.process_time()
    message = refusal(saved(content))
    assert time.process_time() - start < 1
    assert "config.json" in message
    assert cause in message


def test_what_is_no_file_or_never_ends_is_refused(tmp_path):
    endless = {}
    endless["aio"] = endless
    assert "more than 16 deep" in refusal(endless)
    assert "larger than" in refusal("/dev/zero")
    assert "No such file" in refusal(tmp_path / "missing.json")
    assert "directory" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("document", "nearest"),
    [
        ({"zero_optimisation": {}}, "zero_optimization"),
        ({"gradient_cliping": 1}, "gradient_clipping"),
        ({"FP16": {}}, "fp16"),
        ({"stage": 2}, "zero_optimization.stage"),
        ({"bf16": {"enable": True}}, "bf16.enabled"),
        (
            nested("zero_optimization.offload_param.devise", "cpu"),
            "zero_optimization.offload_param.device",
        ),
        ({"optimizer": {"type": "Lion", "params": {"beta": 1}}}, "optimizer.params.betas"),
        ({"optimizer": {"type": "Adamm"}}, "Adam"),
        ({"scheduler": {"type": "WarmupCosine"}}, "WarmupCosineLR"),
    ],
    ids=str,
)
def test_an_unknown_name_is_refused_with_the_nearest(document, nearest):
    assert f"is unknown; the nearest is '{nearest}'" in refusal(document)


@pytest.mark.parametrize(
    ("path", "off", "on"),
    [
        ("tensorboard", {"enabled": False, "job_name": "a"}, {"enabled": True}),
        ("amp", {"enabled": "auto"}, {"enabled": True, "opt_level": "O1"}),
        ("sparse_attention", None, {"mode": "fixed"}),
        ("compression_training", nested("a.b.enabled", False), nested("a.b.enabled", True)),
        ("tensor_parallel", {"autotp_size": 1}, {"autotp_size": 2}),
        ("compile", {"deepcompile": False}, {"deepcompile": True}),
        ("gradient_allreduce_op", "mean", "sum"),
        ("fp16.consecutive_hysteresis", False, True),
        ("zero_optimization.zero_quantized_weights", False, True),
        ("zero_optimization.offload_optimizer.ratio", 1.0, 0.3),
    ],
)
def test_an_unsupported_feature_is_refused_only_when_switched_on(path, off, on):
    assert not Config(nested(path, off)).given
    assert f"{path} is switched on, but shardwise does not have" in refusal(nested(path, on))


def test_keys_without_effect_are_listed_once_in_any_spelling():
    zero = {"overlap_comm": True, "stage3_max_reuse_distance": "auto", "max_reuse_distance": 1e9}
    config = Config({"zero_optimization": zero | {"offload_param": {"device": "cpu"}}})
    assert config.notes()[1:] == [
        "these keys have no effect here: zero_optimization.overlap_comm, "
        "zero_optimization.stage3_max_reuse_distance, zero_optimization.offload_param.device"
    ]
    assert config.auto == []
    assert config.sharding()["offload"] is None


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"train_batch_size": 2.5}, "must be a whole number of at least 1, but is 2.5"),
        ({"train_batch_size": True}, "must be a whole number"),
        ({"gradient_clipping": None}, "must be a number"),
        ({"fp16": True}, "fp16 must be an object"),
        ({"fp16.enabled": True}, "has a dot"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "two spellings"),
        (
            {"zero_optimization": {"cpu_offload": True, "offload_optimizer": {"device": "none"}}},
            "two spellings",
        ),
        ({"data_types": {"param_dtype": "bf16"}}, "sections give fp32"),
        (nested("zero_optimization.stage", 4), "from 0 to 3"),
        (nested("zero_optimization.offload_optimizer.device", "nvme"), "nvme_path"),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}},
            "offload_param.nvme_path must name a folder",
        ),
        ({"optimizer": {"params": {}}}, "needs a 'type'"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "gradient_clipping"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps is missing"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cos"}}}, "log, linear"),
    ],
    ids=str,
)
def test_a_bad_value_or_a_contradiction_is_named(document, cause):
    assert cause in refusal(document)


def test_several_mistakes_are_reported_together():
    message = refusal({"train_batch_sise": 1, "gradient_clipping": -1})
    assert "train_batch_sise" in message
    assert "gradient_clipping" in message


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((24, 2, 4), (24, 2, 4)),
        ((24, 2, None), (24, 2, 4)),
        ((24, None, 4), (24, 2, 4)),
        ((None, 2, 4), (24, 2, 4)),
        ((24, None, None), (24, 8, 1)),
        ((None, 2, None), (6, 2, 1)),
        ((None, None, 4), "it needs train_batch_size or"),
        ((24, 2, 3), "must equal"),
        ((25, None, None), "multiple of the number of data-parallel ranks (3)"),
        ((3, 2, None), "must be a multiple of train_micro_batch_size_per_gpu (2)"),
    ],
    ids=str,
)
def test_the_batch_triangle_on_3_ranks(sizes, expected):
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = Config(dict(zip(names, sizes, strict=True)))
    if isinstance(expected, str):
        assert expected in message_of(sw.InvalidInput, config.batch, 3)
    else:
        batch = config.batch(3)
        assert (batch.total, batch.micro, batch.accumulation) == expected


@pytest.mark.parametrize(
    ("name", "params", "rule", "decay", "offload"),
    [
        ("adam", {}, "adamw", 0, None),
        ("ADAM", {"adam_w_mode": False}, "adam", 0, None),
        ("AdamW", {"adam_w_mode": False}, "adamw", 0, None),
        ("Adam", {"torch_adam": True}, "adamw", 0.01, None),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, "adam", 0, None),
        ("CPUAdam", {}, "adamw", 0, "cpu"),
        ("DeepSpeedCPUAdam", {"adamw_mode": False}, "adam", 0, "cpu"),
        ("cpu_lion", {}, "lion", 0, "cpu"),
        ("FusedLamb", {}, "clampedlamb", 0, None),
        ("OnebitAdam", {}, "onebitadam", 0, None),
    ],
)
def test_what_an_optimizer_type_means(name, params, rule, decay, offload):
    config = Config({"optimizer": {"type": name, "params": params}})
    assert (config.rule, config["optimizer.params.weight_decay"]) == (rule, decay)
    assert config.sharding()["offload"] == offload


@pytest.mark.parametrize("name", ["SGD", "Lars", "RAdam", "Ralamb", "RangerLars", "OneBitLamb"])
def test_our_own_rules_keep_their_defaults(name):
    params = Config({"optimizer": {"type": name}}).params("optimizer")
    own = inspect.signature(getattr(sw.optim, name)).parameters
    assert params == {key: own[key].default for key in params}


def test_the_reference_page_is_up_to_date():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "config_reference.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", "cpu", ""]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["enabled", "type", "tp"]), inner)
    ),
    max_leaves=3,
)
PATHS = [path for path, key in KEYS.items() if key.fate is not Fate.NO_EFFECT]
PATHS += [f"optimizer.params.{key.name}" for key in types.optimizer_type("OneBitLamb").keys]


def explained_or_refused(given):
    try:
        assert explain(Config(given), Job(parameters=1000)).bytes_per_rank["weights"] > 0
    except sw.InvalidInput as error:
        assert str(error).startswith("the config")


@settings(max_examples=300)
@given(st.sampled_from(PATHS), ANYTHING)
def test_any_value_anywhere_is_explained_or_refused(path, value):
    document = section = {"train_batch_size": 8, "optimizer": {"type": "OneBitLamb"}}
    *parents, name = path.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[name] = value
    explained_or_refused(document)


@settings(max_examples=300)
@given(
    st.integers(0, len(BY_HAND)), st.integers(0, 400), st.text("{}[]\"'\\/*#:,\n1e-u\0", max_size=4)
)
def test_any_damage_to_a_file_is_explained_or_refused(tmp_path_factory, at, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(BY_HAND[:at] + inserted + BY_HAND[at + cut :])
    explained_or_refused(path)


def test_a_flag_of_torchs_own_class_is_read_as_a_flag():
    def centered(value):
        settings = Config({"optimizer": {"type": "RMSprop", "params": {"centered": value}}})
        return settings.params("optimizer")["centered"]

    assert centered("false") is False
    with pytest.raises(sw.InvalidInput, match="centered must be true or false"):
        centered("maybe")


def test_a_long_line_of_short_values_is_read(saved):
    comments = {f"_comment{number}": number for number in range(2000)}
    assert Config(saved(json.dumps(comments | PLAIN))).given == Config(PLAIN).given


@pytest.mark.parametrize("dtype", ["torch.bfloat16", "BF16", torch.bfloat16], ids=repr)
def test_a_dtype_may_have_torchs_name(dtype):
    assert Config({"torch_autocast": {"dtype": dtype}}).dtype("torch_autocast.dtype") == "bf16"
    assert "must be fp32" in refusal({"torch_autocast": {"dtype": "torch.int8"}})


def test_sections_that_deepspeed_never_reads_have_no_effect():
    sections = {"comms_config": {"enabled": True}, "monitor_config": {"wandb": {"enabled": True}}}
    assert Config(sections).no_effect.keys() == sections.keys()


LIGHTNINGS = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "activation_checkpointing": {
        "partition_activations": False,
        "cpu_checkpointing": False,
        "contiguous_memory_optimization": False,
        "synchronize_checkpoint_boundary": False,
    },
    "aio": {"block_size": 2**20, "queue_depth": 8, "single_submit": False, "thread_count": 1},
    "zero_optimization": {
        "sub_group_size": 10**12,
        "offload_optimizer": {"device": "cpu", "nvme_path": "/local_nvme", "buffer_count": 4},
        "offload_param": {"device": "cpu", "nvme_path": "/local_nvme", "max_in_cpu": 10**9},
    },
}
ACCELERATES = {
    "train_batch_size": "auto",
    "steps_per_print": float("inf"),
    "zero_optimization": {
        "offload_optimizer": {"device": "cpu", "nvme_path": None},
        "offload_param": {"device": "none", "nvme_path": None},
        "stage3_gather_16bit_weights_on_model_save": False,
    },
}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("document", [LIGHTNINGS, ACCELERATES], ids=["lightning", "accelerate"])
def test_the_configs_that_trainers_generate_are_accepted(document, stage):
    zero = document["zero_optimization"] | {"stage": stage}
    keywords = Config(document | {"zero_optimization": zero}).sharding()
    assert (keywords["stage"], keywords["offload"], keywords["offload_dir"]) == (stage, "cpu", None)
