"""NFS, mounted object stores and names that are not UTF-8.

`support/file_systems.c` stands in for the first two, in processes of their own.
"""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load

import shardwise as sw
from shardwise._base.native import core
from shardwise.cli import main
from shardwise.deepspeed._engine import checkpoints
from support import pool
from support.checks import assert_same_bits, message_of
from support.models import Bag, Net, Tower, fill
from support.pool import Rank
from support.training import ADAMW, Rule, Run, train

DEEPSPEEDS = Path(__file__).parents[1] / "data" / "deepspeed-0.19" / "stage2"
TAG = "global_step4"


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "file_systems.so"
    source = Path(pool.__file__).with_name("file_systems.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    with (
        mock.patch.object(pool, "_processes", multiprocessing.get_context("spawn")),
        mock.patch.dict(os.environ, LD_PRELOAD=str(library)),
        pool.Pool(2, timeout=180) as ranks,
    ):
        yield ranks


@contextmanager
def before_each_change(react):
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "before_change")
    errors = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def callback(call):
        try:
            react(call.decode())
        except Exception as error:  # ctypes would only print it.
            errors.append(error)

    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None
    assert not errors


def save_during_a_save(ctx, path):
    first, second = Run(ctx).opt, Run(ctx).opt
    refusals = []

    def intrude(call):
        if call == "rename" and not refusals:
            refusals.append("it was let in")
            try:
                second.save(path, "second")
            except sw.InvalidInput as error:
                refusals[0] = str(error)

    with before_each_change(intrude):
        first.save(path, "first")
    assert second.load(path) == "first"
    second.save(path, "second")
    return refusals


@pytest.mark.slow
def test_a_job_on_another_nfs_client_cannot_save_at_the_same_time(mounted, tmp_path):
    [refusals] = mounted.run(1, save_during_a_save, tmp_path / "nfs")
    assert refusals == [f"another job is saving to '{tmp_path}/nfs'"]
    assert sorted(os.listdir(tmp_path / "nfs")) == ["manifest.json", "save2-rank0.safetensors"]


def mixed():
    model = Tower(depth=2).bfloat16()
    model.blocks[0].up.requires_grad_(False)
    model.register_buffer("seen", torch.arange(3))
    model.register_buffer("mask", torch.ones(3, dtype=torch.bool))
    return model


def saved_twice_and_resumed(ctx, path, rule, **options):
    run = Run(ctx, mixed(), rule, **options)
    for wait in (True, False):
        run.train(2).opt.save(path, run.dealt, wait=wait)
    resumed = Run(ctx, fill(mixed(), seed=3), rule, **options)
    resumed.dealt = resumed.opt.load(path)
    assert_same_bits(resumed.train(1).outcome().masters, run.train(1).outcome().masters)


def adamax(_optim, model):
    return torch.optim.Adamax(model.parameters())


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (ADAMW, {"stage": 3}),
        (ADAMW, {"offload": "disk"}),
        (Rule("OneBitAdam", freeze_step=2, betas=(0.9, 0.5)), {"stage": 0}),
        (adamax, {}),
    ],
    ids=["stage 3", "disk", "compressed", "own"],
)
def test_saving_to_an_object_store(mounted, tmp_path, rule, options):
    if "offload" in options:
        options = options | {"offload_dir": tmp_path}
    mounted.run(2, saved_twice_and_resumed, tmp_path / "bucket" / "run", rule, **options)
    names = sorted(os.listdir(tmp_path / "bucket" / "run"))
    assert names == ["manifest.json", "save2-rank0.safetensors", "save2-rank1.safetensors"]


def interrupted_everywhere(ctx, root):
    """A copy of the folder before each change is what a kill at that moment would leave."""
    path, left = root / "bucket", []
    run = Run(ctx, Bag([(5,)]), ADAMW).train(1)
    run.opt.save(path, "old")

    def keep(_call):
        left.append(shutil.copytree(path, root / str(len(left))))

    with before_each_change(keep):
        run.opt.save(path, "new")
    found = []
    for folder in left:
        shutil.rmtree(path)
        shutil.copytree(folder, path)
        found.append(run.opt.load(path))
        # The save that tidies up after it leaves a checkpoint at every moment too.
        with before_each_change(lambda _call: core.Checkpoint(path).verify_all()):
            run.opt.save(path, "next")
        assert run.opt.load(path) == "next"
        assert len(os.listdir(path)) == 2
    return found


def test_without_rename_a_kill_still_leaves_the_old_or_the_new_checkpoint(mounted, tmp_path):
    [found] = mounted.run(1, interrupted_everywhere, tmp_path)
    assert found == sorted(found, reverse=True)
    assert found.count("old") > 5
    assert found.count("new") > 3


def command(_ctx, *arguments):
    sys.modules.setdefault("deepspeed", None)
    # The pool's processes have a process group, which a user's command would not.
    with mock.patch.object(torch.distributed, "is_initialized", return_value=False):
        return main([*map(str, arguments), "--traceback"])


def test_exporting_to_an_object_store(mounted, tmp_path):
    with Rank() as ctx:
        Run(ctx, mixed(), ADAMW).train(1).opt.save(tmp_path / "saved")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "local"), "--optimizer"]) == 0
    for _ in range(2):
        arguments = tmp_path / "saved", tmp_path / "bucket", "--optimizer"
        assert mounted.run(1, command, "export", *arguments) == [0]
    assert files_in(tmp_path / "bucket") == files_in(tmp_path / "local")


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_importing_to_an_object_store(mounted, tmp_path):
    for name in ("local", "bucket"):
        assert mounted.run(1, command, "import", DEEPSPEEDS, tmp_path / name) == [0]
    assert files_in(tmp_path / "bucket") == files_in(tmp_path / "local")


def offload_to(ctx, folder):
    return message_of(sw.InvalidInput, Run, ctx, offload="disk", offload_dir=folder)


def test_offload_refuses_an_object_store(mounted, tmp_path):
    (tmp_path / "bucket").mkdir()
    for message in mounted.run(2, offload_to, tmp_path / "bucket"):
        assert "writes files only from start to end" in message
        assert "use a folder on a local disk" in message
    assert not os.listdir(tmp_path / "bucket")


@pytest.fixture
def latin_1(tmp_path):
    """Its name is shown as é\\xe9."""
    folder = tmp_path / os.fsdecode("é".encode() + "é".encode("latin-1"))
    folder.mkdir()
    return folder


def test_commands_take_a_folder_whose_name_is_not_utf_8(latin_1, capsys):
    with Rank() as ctx:
        run = Run(ctx, Net(), ADAMW).train(1)
        run.opt.save(latin_1 / "saved")
    source = shutil.copytree(DEEPSPEEDS, latin_1 / "source")
    (source / TAG).rename(source / latin_1.name)
    (source / "latest").write_bytes(os.fsencode(latin_1.name))
    for status, *arguments in [
        (0, "inspect", latin_1 / "saved", "--tensors", "--verify"),
        (0, "export", latin_1 / "saved", latin_1 / "out", "--optimizer"),
        (0, "import", source, latin_1 / "imported"),
        (1, "inspect", latin_1),
        (1, "export", latin_1, latin_1),
        (1, "import", latin_1, latin_1),
        (1, "explain", latin_1),
    ]:
        assert main(list(map(str, arguments))) == status, capsys.readouterr()
        text = "".join(capsys.readouterr())
        assert "Unicode" not in text
        assert "é\\xe9" in text, text
    assert checkpoints.read_latest(latin_1 / "imported") == latin_1.name
    exported = load((latin_1 / "out" / "model.safetensors").read_bytes())
    assert_same_bits(exported, run.model.state_dict())


def use_and_misuse(ctx, folder):
    run = Run(ctx, Net(), ADAMW, offload="disk", offload_dir=folder).train(1)
    run.opt.save(folder / "saved")
    run.opt.load(folder / "saved")

    class Stateful(Net):
        def get_extra_state(self):
            return 1

    texts = [
        run.opt.describe(),
        message_of(sw.InvalidInput, run.opt.load, folder),
        message_of(sw.InvalidInput, Run(ctx, Stateful(), ADAMW).opt.load, folder / "saved"),
        offload_to(ctx, folder / "missing"),
    ]
    return run.train(1).outcome(notes=texts)


def test_messages_name_a_folder_whose_name_is_not_utf_8(ranks, latin_1):
    [unbroken] = ranks.run(1, train, Net(), ADAMW, steps=2)
    for outcome in ranks.run(2, use_and_misuse, latin_1):
        assert_same_bits(outcome.masters, unbroken.masters)
        assert all("é\\xe9" in text for text in outcome.notes), outcome.notes
