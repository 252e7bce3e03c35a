"""`shardwise import`, on checkpoints that DeepSpeed wrote on 2 ranks."""

import argparse
import collections
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise import cli
from shardwise._base.native import core
from shardwise._checkpoint.encoding.attachments import read_document
from shardwise._checkpoint.encoding.codec import Decoder
from shardwise._checkpoint.groups import read_groups
from shardwise.deepspeed._engine import checkpoints
from shardwise.deepspeed._import import unpickle
from support.checks import assert_same_bits, message_of

DATA = Path(__file__).parents[1] / "data" / "deepspeed-0.19"
TAG = "global_step4"
MODEL = "mp_rank_00_model_states.pt"
STATE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt".format


@pytest.fixture(autouse=True)
def no_deepspeed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(DATA / "stage2", tmp_path / "source")


def run(*arguments):
    return cli.main(["import", *map(str, arguments)])


def edit(path, change):
    """Objects of DeepSpeed's classes are dropped, since they cannot be written again."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        return None if isinstance(value, unpickle.Inert) else value

    content = plain(unpickle.read(path))
    change(content)
    torch.save(content, path)


@pytest.mark.parametrize("name", ["stage2", "stage3-bf16"])
def test_weights_masters_and_moments_arrive_bit_for_bit(name, tmp_path, capsys):
    assert run(DATA / name, tmp_path) == 0
    assert "client_state['args'] holds an object" in capsys.readouterr().out
    assert sorted(os.listdir(tmp_path)) == [TAG, "latest"]

    assert cli.main(["export", str(tmp_path / TAG), str(tmp_path), "--optimizer"]) == 0
    weights, optimizer = (
        load_file(tmp_path / "model.safetensors"),
        torch.load(tmp_path / "optimizer.pt"),
    )
    groups = read_groups(core.Checkpoint(tmp_path / TAG), torch.device("cpu"))
    actual = {f"{key}/weight": weight.float() for key, weight in weights.items()}
    order = [name for group in groups for name in group["params"]]
    for number, key in enumerate(order):
        state = {"master": weights[key]} | optimizer["state"][number]
        actual |= {f"{key}/{array}": values for array, values in state.items()}
        assert state["step"] == 4

    expected = load_file(DATA / name / "expected.safetensors")
    assert_same_bits({key: actual[key] for key in expected}, expected)
    assert sorted(order) == sorted(k[:-7] for k in expected if k.endswith("/master"))
    assert torch.equal(weights["lm_head.weight"], weights["embed.weight"])
    assert "shift" in weights
    assert [group["weight_decay"] for group in optimizer["param_groups"]] == [0.1, 0]


def test_loading_one_of_deepspeeds_says_how_to_convert_it_in_place(source):
    message = message_of(sw.InvalidInput, checkpoints.require_ours, source, TAG)
    assert run(*message.partition("shardwise import ")[2].split()) == 0
    assert core.Checkpoint(checkpoints.require_ours(source, TAG)).manifest.optimizer == "adamw"
    assert (source / TAG / MODEL).read_bytes() == (DATA / "stage2" / TAG / MODEL).read_bytes()


def test_the_source_may_be_a_tags_folder_and_the_rule_may_be_given(source, tmp_path):
    assert run(source / TAG, tmp_path / "out", "--rule", "adam") == 0
    assert core.Checkpoint(tmp_path / "out" / TAG).manifest.optimizer == "adam"


class Call:
    """Unpickling this calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    "function", [os.mkdir, shutil.copytree, Path.mkdir], ids=["os", "shutil", "method"]
)
def test_no_code_of_the_file_runs(function, source, tmp_path, capsys):
    marker = tmp_path / "ran"
    arguments = (source, marker) if function is shutil.copytree else (marker,)
    edit(source / TAG / MODEL, lambda model: model.update(note=Call(function, *arguments)))
    status = run(source, tmp_path / "out")
    out, err = capsys.readouterr()
    assert not marker.exists()
    assert (
        "without running code" in err if status else "client_state['note'] holds an object" in out
    )
    torch.load(source / TAG / MODEL, weights_only=False)
    assert marker.exists()


def test_progress_and_plain_client_state_are_kept(source, tmp_path):
    state = {
        "best": np.float64(0.25),
        "seen": collections.defaultdict(int, a=2),
        "args": argparse.Namespace(),
    }
    edit(source / TAG / MODEL, lambda model: model.update(state))
    assert run(source, tmp_path) == 0
    checkpoint = core.Checkpoint(tmp_path / TAG)
    assert Decoder(checkpoint, torch.device("cpu")).decode(read_document(checkpoint, "extra")) == {
        "global_steps": 4,
        "global_samples": 48,
        "skipped_steps": 0,
        "lr_scheduler": {"last_batch_iteration": 3},
        "client_state": {"epoch": 3, "best": 0.25, "seen": {"a": 2}},
    }


def test_a_dynamic_loss_scale_is_kept(source, tmp_path):
    scaler = argparse.Namespace(cur_scale=1024, cur_hysteresis=2, cur_iter=9, last_overflow_iter=3)
    dynamic = {"dynamic_loss_scale": True, "loss_scaler": scaler}
    edit(source / TAG / STATE(0), lambda rank: rank["optimizer_state_dict"].update(dynamic))
    assert run(source, tmp_path) == 0
    saved = json.loads((tmp_path / TAG / "manifest.json").read_text())["loss_scale"]
    assert (saved["scale"], saved["credit"], saved["clean_in_a_row"]) == (1024, 2, 5)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    values = unpickle.read(path)["optimizer_state_dict"]["single_partition_of_fp32_groups"][0]
    content = bytearray(path.read_bytes())
    content[content.index(values.detach().numpy().tobytes())] ^= 1
    del values
    path.write_bytes(content)


def enlarge(model):
    model["param_shapes"][0]["embed.weight"] = torch.Size([2**40, 7])


def to_lion(rank):
    del rank["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg_sq"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda folder: (folder / STATE(1)).unlink(),
            "2 ranks wrote it, but it has the files of 1",
        ),
        (lambda folder: (folder / STATE(0)).unlink(), "optim_states file of rank 0"),
        (lambda folder: [(folder / STATE(r)).unlink() for r in (0, 1)], "stage 0"),
        (lambda folder: (folder / MODEL).unlink(), "no model_states file"),
        (lambda folder: cut_short(folder / STATE(1)), "cut short"),
        (lambda folder: flip_a_bit(folder / STATE(1)), "does not match its checksum"),
        (lambda folder: (folder / MODEL).write_text("version https://git-lfs"), "did not write it"),
        (lambda folder: torch.save({}, folder / MODEL), "not laid out as DeepSpeed"),
        (lambda folder: edit(folder / MODEL, enlarge), "its shapes need"),
        (lambda folder: edit(folder / STATE(0), to_lion), "only Adam's state"),
        (lambda folder: (folder / "mp_rank_01_model_states.pt").touch(), "tensor parallelism"),
        (lambda folder: (folder / "offloaded_tensors").mkdir(), "NVMe"),
        (lambda folder: (folder.parent / "latest").unlink(), "--tag"),
        (
            lambda folder: (folder.parent / "latest").write_text("../source"),
            "no folder for the tag",
        ),
    ],
    ids=range(14),
)
def test_a_bad_checkpoint_is_refused_in_one_line(damage, cause, source, tmp_path, capsys):
    damage(source / TAG)
    assert run(source, tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "--traceback" not in line
    assert not list(tmp_path.glob("out/*"))
