"""The manual's DDP script, changed by the manual's diff, trains as it does under DDP."""

import contextlib
import io
import os
import re
from pathlib import Path

import pytest
import torch

from support.checks import TOLERANCE

PAGE = (Path(__file__).parents[2] / "docs/migrate/ddp.md").read_text(encoding="utf-8")
[DIFF] = re.findall(r"^```diff\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
[SCRIPT] = re.findall(r"^```python\n(# train.py.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def replaced(script, old, new):
    assert script.count(old) == 1, old
    return script.replace(old, new)


def ported(stage):
    script = SCRIPT
    for hunk in DIFF.split("\n\n"):
        lines = hunk.splitlines()
        old, new = ("\n".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
        script = replaced(script, old, new)
    script = replaced(script, "shard(model, optimizer)", f"shard(model, optimizer, {stage=})")
    if stage == 3:
        script = replaced(script, "step % 4 == 0 and is_master", "step % 4 == 0")
        script = re.sub(r"torch\.save.*", 'optimizer.save("run")', script)
    return script


def run(ctx, script, folder):
    """On the pool's ranks, which have their process group already. Returns what rank 0 printed."""
    scope, before = {}, os.getcwd()
    os.chdir(folder)
    ctx.callback(os.chdir, before)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(re.sub(r"dist\.\w+_process_group.*", "", script), scope)
    if hasattr(scope["optimizer"], "close"):
        scope["optimizer"].close()
    printed = [float(line.split()[-1]) for line in output.getvalue().splitlines()]
    return printed, scope["raw_model"].state_dict()


@pytest.fixture(scope="module")
def under_ddp(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return *ranks.run(3, run, SCRIPT, folder)[0], torch.load(folder / "run.pt")


@pytest.mark.parametrize("stage", range(4))
def test_the_ported_script_matches_ddp(ranks, under_ddp, stage, tmp_path):
    printed, weights, saved = under_ddp
    results = ranks.run(3, run, ported(stage), tmp_path)
    assert results[0][0] == pytest.approx(printed, rel=TOLERANCE)
    for _, actual in results:
        torch.testing.assert_close(actual, weights, rtol=0, atol=TOLERANCE)
    if stage < 3:
        ours = torch.load(tmp_path / "run.pt")
        assert ours["optimizer"].pop("param_groups") == saved["optimizer"]["param_groups"]
        theirs = saved | {"optimizer": {"state": saved["optimizer"]["state"]}}
        torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)
