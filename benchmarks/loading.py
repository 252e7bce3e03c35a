"""What `weights=` and `zero.Init` cost each of 4 ranks, for Hugging Face folders and GPT-2's."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import shardwise as sw
from benchmarks.machine import peak_resident_bytes, reset_peak
from benchmarks.report import Comparison, Target
from shardwise._distributed.launch import run_on_ranks
from shardwise.deepspeed import _alias

RANKS = 4
TOKENS = torch.arange(16)[None]
_COMMON = {"vocab_size": 8000, "num_attention_heads": 8, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, int]] = {
    "llama": {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 20},
    "mixtral": {"hidden_size": 512, "intermediate_size": 640, "num_hidden_layers": 16},
}


def run(_args: argparse.Namespace) -> Iterator[Comparison]:
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    for kind, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON, **shape))
            model.save_pretrained(folder, max_shard_size="200MB")
            del model
            yield _compare(kind, folder)
    files = ["config.json", "model.safetensors"]
    yield _compare("gpt2", snapshot_download("openai-community/gpt2", allow_patterns=files))


def _compare(name: str, folder: str) -> Comparison:
    size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    [expected] = run_on_ranks(partial(_pretrained_logits, folder), 1)
    loaded, used, logits = zip(*run_on_ranks(partial(_load, folder), RANKS), strict=True)
    built, more_logits = zip(*run_on_ranks(partial(_load_in_init, folder), RANKS), strict=True)
    difference = (torch.tensor(logits + more_logits) - torch.tensor(expected)).abs().max()
    return Comparison(
        f"Growth of each rank's peak: {name}, {size / 1e6:.0f} MB, {RANKS} ranks, no optimizer",
        "% of the files",
        {
            "loading": [100 * peak / size for peak in loaded],
            "and a forward pass": [100 * peak / size for peak in used],
            "from_pretrained under zero.Init": [100 * peak / size for peak in built],
        },
        [
            Target("Highest growth in loading", 100 * max(loaded) / size, 50, "%", at_most=True),
            Target(
                "Highest growth under zero.Init", 100 * max(built) / size, 50, "%", at_most=True
            ),
            Target("Logits' distance from from_pretrained's", float(difference), 0, "", True),
        ],
    )


@torch.no_grad()
def _logits(model: Any) -> list[Any]:
    torch.set_num_threads(1)
    return model.eval()(TOKENS).logits.tolist()


def _pretrained_logits(folder: str) -> list[Any]:
    from transformers import AutoModelForCausalLM

    return _logits(AutoModelForCausalLM.from_pretrained(folder))


def _load(folder: str) -> tuple[int, int, list[Any]]:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    shard = sw.shard  # It is imported on first use.
    idle = reset_peak()
    shard(model, None, stage=3, weights=folder, verbose=False)
    loaded = peak_resident_bytes() - idle
    logits = _logits(model)
    return loaded, peak_resident_bytes() - idle, logits


def _load_in_init(folder: str) -> tuple[int, list[Any]]:
    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.path.insert(0, _alias.with_alias({})["PYTHONPATH"])  # As `shardwise run` does.
    import deepspeed
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.integrations import HfDeepSpeedConfig

    config = {"train_batch_size": RANKS, "zero_optimization": {"stage": 3}}
    with torch.device("meta"):  # This imports the model's code.
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    initialize, _kept_alive = deepspeed.initialize, HfDeepSpeedConfig(config)
    idle = reset_peak()
    model = AutoModelForCausalLM.from_pretrained(folder)
    loaded = peak_resident_bytes() - idle
    initialize(model=model, config=config, sharding={"verbose": False})
    return loaded, _logits(model)
