"""Under `shardwise run`, the libraries' own trainers give what one plain process gives."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from support import stock_trainers

sys.modules.setdefault("deepspeed", None)  # The plain process is this one.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=37, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(37)}, unk_token="0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="2", pad_token="1"
    ).save_pretrained(folder)
    return str(folder)


def launch(ranks, **choices):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [stock_trainers.__file__, json.dumps(choices, default=str)]
    result = subprocess.run(
        [sys.executable, "-m", "shardwise", "run", *launcher, *script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


def weights_in(folder):
    [file] = Path(folder).glob("*.safetensors")
    return load_file(file)


# Most of a case's time goes to imports, so `make test` runs few of them.
QUICK = [("full", 2), ("lora", 3), ("dpo", 3)]
ALL = list(product(["full", "lora", "sft", "dpo", "loop"], [2, 3]))


@pytest.mark.parametrize(("kind", "stage"), ALL if os.environ.get("SHARDWISE_TRAINERS") else QUICK)
def test_it_trains_on_2_ranks_and_resumes_on_3(kind, stage, source, tmp_path):
    stock_trainers.train(kind, source, str(tmp_path / "plain"))
    expected = weights_in(tmp_path / "plain")

    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"]
    config = dict.fromkeys([*automatic, "gradient_accumulation_steps"], "auto")
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    job = {"kind": kind, "source": source, "config": config | {"zero_optimization": zero}}
    assert f"stage {stage}" in launch(2, folder=tmp_path / "two", **job)
    launch(3, folder=tmp_path / "three", resume=tmp_path / "two/checkpoint-2", **job)
    for name in ("two", "three"):
        torch.testing.assert_close(weights_in(tmp_path / name), expected, rtol=0, atol=1e-5)
