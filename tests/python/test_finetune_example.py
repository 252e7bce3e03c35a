"""examples/finetune.py on a tiny random model: stop, resume on other ranks, export, load."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from examples import finetune
from support.checks import assert_same_bits, message_of

TEXT = "to be sharded , or not to be sharded : that is the Frage für uns .\n" * 26


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(dict.fromkeys(TEXT.split()))}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "tiny")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        attention_dropout=0.1,
        tie_word_embeddings=True,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "tiny")
    return folder


def arguments(inputs, output, *more):
    # On 3 ranks one has no micro-batch, and the 5 sequences held out divide among neither 2 nor 3.
    flags = ["--steps=7", "--save-every=3", "--context=8", "--micro-batches=2", "--lr=0.02"]
    return [str(output), f"--model={inputs}/tiny", f"--text={inputs}/text.txt", *flags, *more]


def run(argv):
    finetune.finetune(finetune.parse_arguments(argv))


def stop_in_step_5(ctx, argv):
    def train_step(model, opt, batches, step, original=finetune.train_step):
        if step == 5:
            opt.close(keep_weights=False)
            raise KeyboardInterrupt
        return original(model, opt, batches, step)

    with mock.patch.multiple(finetune, RANK=ctx.rank, RANKS=ctx.size, train_step=train_step):
        message_of(KeyboardInterrupt, run, argv)


def validation_losses(output):
    return [float(loss) for loss in re.findall(r"validation loss ([\d.]+)", output)]


@pytest.mark.slow
def test_a_stopped_run_resumes_on_other_ranks_and_ends_as_an_unbroken_one(
    ranks, inputs, tmp_path, capsys
):
    run(arguments(inputs, tmp_path / "unbroken"))
    unbroken = validation_losses(capsys.readouterr().out)
    assert unbroken[-1] < unbroken[0] - 0.3

    argv = arguments(inputs, tmp_path / "run")
    ranks.run(3, stop_in_step_5, argv)
    with pytest.raises(finetune.UsageError, match=r"had --lr 0\.02, not 0\.01"):
        run([*argv, "--lr=0.01"])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(
        [*launcher, "--local-addr=127.0.0.1", finetune.__file__, *argv],
        env=os.environ | environment,
        text=True,
        timeout=300,
    )
    assert re.findall(r"step (\d)/7  loss", output) == ["4", "5", "6", "7"]
    assert validation_losses(output) == pytest.approx(unbroken[2:], abs=2e-4)
    assert "\x1b" not in output
    assert (tmp_path / "run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert_same_bits(
        *(load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "unbroken"))
    )

    tuned, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "run/model", output_loading_info=True
    )
    assert not any(report.values())
    assert tuned.dtype == torch.bfloat16
    _, held_out = finetune.split_text(
        TEXT, AutoTokenizer.from_pretrained(tmp_path / "run/model"), 8
    )
    assert tuned(held_out, labels=held_out).loss.item() == pytest.approx(unbroken[-1], abs=1e-2)


@mock.patch.object(subprocess, "run")  # The test above has the export.
def test_the_plot_covers_the_steps_before_a_resume(_export, inputs, tmp_path):
    argv = arguments(inputs, tmp_path)
    stop_in_step_5(mock.Mock(rank=0, size=1), argv)
    with mock.patch.object(finetune, "plot") as plot:
        run(argv)
    history = plot.call_args.args[0]
    assert list(history.training) == [1, 2, 3, 4, 5, 6, 7]
    assert list(history.validation) == [0, 3, 6, 7]
    assert history.resumed_after == [3]


def test_a_text_from_windows_reads_the_same(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert finetune.read_text(tmp_path / "text.txt") == TEXT


@pytest.mark.parametrize(
    ("content", "flag", "message"),
    [
        (TEXT.encode("latin-1"), "--context=8", "is not UTF-8 at byte 58"),
        ("to be".encode("utf-16-le"), "--context=8", "has zero bytes"),
        (b"to be", "--context=8", "has 2 tokens, and --context 8 needs 80"),
        (TEXT.encode(), "--context=65", "must be from 2 to 64"),
        (TEXT.encode(), "--model=./no/such/folder", "is no folder"),
    ],
    ids=["latin-1", "utf-16", "short", "context", "model"],
)
def test_bad_input_is_refused_before_anything_is_written(content, flag, message, inputs, tmp_path):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(finetune.UsageError, match=message):
        run(arguments(inputs, tmp_path / "run", f"--text={tmp_path}/text.txt", flag))
    assert not (tmp_path / "run").exists()
