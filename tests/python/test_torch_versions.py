"""The declared versions of PyTorch, and what stands in for the calls that some of them lack."""

import ctypes
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._base import native, torch_compat
from support.checks import assert_same_bits, message_of
from support.models import Tower
from support.pool import Rank
from support.training import Run, train

ROOT = Path(__file__).parents[2]


def import_under(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    runpy.run_path(native.__file__)


@pytest.mark.parametrize("version", ["2.7.1+cpu", "2.6.0", "1.13.1"])
def test_an_older_torch_is_refused_by_name(monkeypatch, version):
    message = message_of(ImportError, import_under, monkeypatch, version)
    assert f"needs PyTorch 2.8 or later, but this is {version}" in message


def test_the_package_and_the_manual_declare_the_version_that_is_checked(monkeypatch):
    [oldest] = re.findall(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert tuple(map(int, oldest.split("."))) == native.OLDEST_TORCH
    assert f"PyTorch {oldest} or later" in (ROOT / "docs/start/install.md").read_text()
    for version in (f"{oldest}.0a0+5228986c39.nv25.06", "2.11.0+cu130", "3.0.0"):
        import_under(monkeypatch, version)


@pytest.fixture
def without_switches(monkeypatch):
    """As in a build of 2.8 to 2.13 without CUDA."""
    monkeypatch.setattr(torch_compat, "_set_message", None)
    monkeypatch.setattr(torch_compat, "_clear_message", None)


@pytest.mark.skipif(not torch_compat._set_message, reason="this build has no such call")
def test_the_flags_are_those_that_torch_sets():
    storage = torch.UntypedStorage(0)
    before = ctypes.string_at(storage._cdata, 64)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "no")
    after = ctypes.string_at(storage._cdata, 64)
    assert torch_compat._flag_offsets() == tuple(i for i in range(64) if before[i] != after[i])


def test_an_unknown_layout_is_refused_and_left_alone(monkeypatch, without_switches):
    monkeypatch.setattr(torch_compat, "_LAYOUTS", {})
    torch_compat._flag_offsets.cache_clear()
    tensor = torch.ones(2)
    forbid = torch_compat.forbid_access
    assert "use stage 2" in message_of(sw.Error, forbid, tensor.untyped_storage(), "no")
    assert tensor.sum() == 2


@pytest.mark.parametrize(
    "use",
    [
        torch.sum,
        torch.clone,
        torch.Tensor.zero_,
        lambda v: v * 2,
        lambda v: torch.mm(v, torch.ones(48, 1)),
    ],
    ids=["sum", "clone", "write", "multiply", "matmul"],
)
def test_a_view_of_a_released_weight_raises_without_the_switches(without_switches, use):
    with Rank() as ctx:
        run, views = Run(ctx, Tower(), stage=3), []
        run.model.blocks[0].up.register_forward_hook(lambda m, *_: views.append(m.weight.data.t()))
        run.train()
        assert "Storage that is invalid" in message_of(RuntimeError, use, views[0])


def test_autograd_raises_for_a_released_weight_without_the_switches(without_switches):
    side_losses = []

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            side_losses.append((x * self.weight[:4]).sum())
            return x.detach()

    model = nn.Sequential(Scale())
    with Rank() as ctx:
        ctx.shard(model, sw.optim.SGD, stage=3, units=[Scale])
        model(torch.ones(4, requires_grad=True))
        with torch.no_grad():
            model(torch.ones(4))
        with pytest.raises(RuntimeError, match=r"Storage that is invalid|storage of size 0"):
            side_losses[0].backward()


def test_stage_3_trains_without_the_switches(without_switches):
    with Rank() as ctx:
        at_2, at_3 = (train(ctx, Tower(), stage=stage).masters for stage in (2, 3))
    assert_same_bits(at_3, at_2)
