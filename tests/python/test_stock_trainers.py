"""Under `shardwise run`, the libraries' own trainers give what one plain process gives."""

import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version
from itertools import product
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from support import stock_trainers

pytestmark = pytest.mark.slow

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


def launch(ranks, script=stock_trainers.__file__, **choices):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(launcher, script, choices)


def run(launcher, script, choices):
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "shardwise",
            "run",
            *launcher,
            script,
            json.dumps(choices, default=str),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def weights_in(folder):
    [file] = Path(folder).glob("*.safetensors")
    return load_file(file)


# Most of a case's time goes to imports, so `make test-full` runs few of them.
QUICK = [("full", 2), ("lora", 3)]
ALL = list(product(["full", "lora", "sft", "dpo", "grpo", "loop"], [2, 3]))
IN_FULL = bool(os.environ.get("SHARDWISE_TRAINERS"))
only_in_full = pytest.mark.skipif(not IN_FULL, reason="set SHARDWISE_TRAINERS=all")


@pytest.mark.parametrize(("kind", "stage"), ALL if IN_FULL else QUICK)
def test_it_trains_on_2_ranks_and_resumes_on_3(kind, stage, source, tmp_path):
    stock_trainers.train(kind, source, str(tmp_path / "plain"))
    expected = weights_in(tmp_path / "plain")
    if kind == "grpo":  # Equal rewards would leave only the weight decay.
        assert (expected["lm_head.weight"] - weights_in(source)["lm_head.weight"]).max() > 0.01

    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"]
    config = dict.fromkeys([*automatic, "gradient_accumulation_steps"], "auto")
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    job = {"kind": kind, "source": source, "config": config | {"zero_optimization": zero}}
    assert f"stage {stage}" in launch(2, folder=tmp_path / "two", **job)
    if version("transformers").startswith(("5.0.", "5.1.")):  # They would keep the batch size.
        state = tmp_path / "two/checkpoint-2/trainer_state.json"
        saved = json.loads(state.read_text())
        saved["train_batch_size"] = saved["train_batch_size"] * 2 // 3
        state.write_text(json.dumps(saved))
    launch(3, folder=tmp_path / "three", resume=tmp_path / "two/checkpoint-2", **job)
    for name in ("two", "three"):
        torch.testing.assert_close(weights_in(tmp_path / name), expected, rtol=0, atol=1e-5)


@only_in_full
@pytest.mark.parametrize(("kind", "stage"), list(product(["trainer", "fabric"], [2, 3])))
def test_lightning_trains_on_2_ranks_and_resumes_on_3(kind, stage, tmp_path):
    from support import stock_lightning

    job = {"script": stock_lightning.__file__, "kind": kind, "stage": stage}
    printed = launch(2, folder=tmp_path / "two", **job)
    assert f"stage {stage}" in printed
    assert ("Params per Device" in printed) == (kind == "trainer" and stage == 3)
    launch(3, folder=tmp_path / "three", resume=tmp_path / "two/epoch=1.ckpt", **job)
    assert not (tmp_path / "three/epoch=1.ckpt").exists()
    expected = stock_lightning.plain(kind)
    for name in ("two", "three"):
        torch.testing.assert_close(weights_in(tmp_path / name), expected, rtol=0, atol=1e-5)


@only_in_full
def test_accelerate_launch_with_its_config_file(source, tmp_path):
    stock_trainers.train("loop", source, str(tmp_path / "plain"))
    zero = {"zero_stage": 3, "zero3_init_flag": True, "zero3_save_16bit_model": True}
    zero |= {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": zero,
        "mixed_precision": "no",
        "num_processes": 2,
        "main_process_port": port,
    }
    (file := tmp_path / "zero3.yaml").write_text(json.dumps(settings))
    job = {"kind": "loop", "source": source, "folder": tmp_path / "two"}
    launcher = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file", file]
    assert "stage 3" in run(launcher, stock_trainers.__file__, job)
    torch.testing.assert_close(
        weights_in(tmp_path / "two"), weights_in(tmp_path / "plain"), rtol=0, atol=1e-5
    )
