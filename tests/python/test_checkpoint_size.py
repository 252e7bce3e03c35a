"""A manifest grows with tensors alone, and reading JSON takes little more memory than its text.

`tests/cpp/checkpoint_scale_test.cpp` has 405B parameters on 1,024 ranks.
"""

import ctypes
import ctypes.util
import re
import shutil
from pathlib import Path

import pytest
import torch

import shardwise as sw
from shardwise._base.native import core
from shardwise._checkpoint.encoding.attachments import Attachments
from support.checks import message_of
from support.models import Bag
from support.pool import Rank
from support.training import ADAMW, Rule, Run
from test_checkpoint import peak_growth

VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint-v1" / "adamw"
MIB = 2**20


def listed_bytes(ctx, path, rule, rows, **options):
    """Of the manifest's arrays, with one digit for each number."""
    model = Bag([(rows, 100), (rows, 51), (rows, 77)], torch.bfloat16)
    Run(ctx, model, rule, **options).train(3).opt.save(path)
    arrays = (path / "manifest.json").read_text().partition('"arrays":')[2]
    return len(re.sub(r"\d+", "0", arrays))


@pytest.mark.parametrize(
    ("rule", "stage"),
    [(ADAMW, 2), (ADAMW, 3), (Rule("OneBitAdam", freeze_step=2, betas=(0.9, 0.5)), 0)],
    ids=["stage 2", "stage 3", "compressed"],
)
def test_the_manifest_grows_with_neither_parameters_nor_ranks(ranks, tmp_path, rule, stage):
    small = ranks.run(2, listed_bytes, tmp_path, rule, 10, stage=stage)[0]
    large = ranks.run(3, listed_bytes, tmp_path, rule, 300, stage=stage)[0]
    assert large < 1.1 * small


def checksum(data):
    xxh3 = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH3_64bits
    xxh3.restype, xxh3.argtypes = ctypes.c_uint64, (ctypes.c_char_p, ctypes.c_size_t)
    return f"{xxh3(data, len(data)):016x}"


def edit_manifest(folder, old, new):
    first, _, body = (folder / "manifest.json").read_text().partition("\n")
    assert old in body
    body = body.replace(old, new, 1)
    first = re.sub("[0-9a-f]{16}", checksum(body.encode()), first)
    (folder / "manifest.json").write_text(f"{first}\n{body}")


def many(item):
    return (item + ",") * (16 * MIB // (len(item) + 1))


def fresh_growth(work):
    """Memory that an earlier test has freed would hide it."""
    ctypes.CDLL(None).malloc_trim(0)
    return peak_growth(work)


def growth_while_reading(_ctx, folder):
    outcome = ["it was read"]

    def read():
        try:
            core.Checkpoint(folder).verify("weight/a.weight")
        except sw.InvalidInput as error:
            outcome[0] = str(error)

    return fresh_growth(read), outcome[0]


@pytest.mark.parametrize(
    ("after", "item", "outcome"),
    [
        ('"groups":[', "{}", "too many for a manifest of this size"),
        ('"tensors":[', "{}", '["tensors"][0] lacks'),
        ('"shape":[', "1", "has more than 64 items"),
        ('"pieces":[', "[]", "must be [file, begin, size, checksum]"),
    ],
    ids=range(4),
)
def test_a_manifest_of_tiny_values_takes_little_memory(ranks, tmp_path, after, item, outcome):
    folder = shutil.copytree(VERSION_1, tmp_path / "edited")
    edit_manifest(folder, after, after + many(item))
    [(growth, message)] = ranks.run(1, growth_while_reading, folder)
    assert growth < 8 * 16 * MIB
    assert outcome in message


def test_a_header_of_tiny_values_takes_little_memory(ranks, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "edited")
    for part in folder.glob("*.safetensors"):
        content = part.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        header = content[8:end].replace(b'{"format":"pt"}', f"[{many('{}')}0]".encode())
        start = len(header).to_bytes(8, "little") + header
        part.write_bytes(start + content[end:])
        entry = '{},"header_checksum":"{}"'.format
        new = entry(part.stat().st_size, checksum(start))
        edit_manifest(folder, entry(len(content), checksum(content[:end])), new)
    [(growth, message)] = ranks.run(1, growth_while_reading, folder)
    assert growth < 8 * 16 * MIB
    assert message == "it was read"


def growth_while_loading(ctx, folder):
    opt, messages = Run(ctx, Bag()).opt, []
    growth = fresh_growth(lambda: messages.append(message_of(sw.InvalidInput, opt.load, folder)))
    return growth, messages[0]


def test_a_document_of_empty_objects_takes_little_memory(ranks, tmp_path):
    with Rank() as ctx:
        attached = Attachments()
        attached.add_text("extra.json", f"[{many('{}')}0]")
        core.save(Run(ctx, Bag()).opt._engine, tmp_path, core.Model([], {}, set()), attached.arrays)
    [(growth, message)] = ranks.run(1, growth_while_loading, tmp_path)
    assert growth < 8 * 16 * MIB
    assert "an object without a type" in message
