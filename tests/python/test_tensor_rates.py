"""A rate that is a tensor stays that tensor, which a compiled step or a CUDA graph has captured."""

import copy

import pytest
import torch

import shardwise as sw
from shardwise.deepspeed import _build
from shardwise.deepspeed._config import Config
from support.models import Bag
from support.pool import Rank

CLASSES = [sw.optim.AdamW, torch.optim.AdamW, torch.optim.Adamax]


def two_groups(kind, model, rate):
    return kind([{"params": model.p[:2]}, {"params": model.p[2:]}], lr=rate)


@pytest.mark.parametrize("way", ["load", "load_state_dict"])
@pytest.mark.parametrize("saved_rate", [0.25, torch.tensor(0.25)], ids=["float", "tensor"])
@pytest.mark.parametrize("kind", CLASSES, ids=["built-in", "torch", "own"])
def test_a_load_fills_the_tensor(tmp_path, kind, saved_rate, way):
    with Rank() as ctx:
        first, second, rate = Bag(), Bag(), torch.tensor(1.0)
        saved = ctx.shard(first, two_groups(kind, first, saved_rate))
        opt = ctx.shard(second, two_groups(kind, second, rate))
        if way == "load":
            saved.save(tmp_path)
            opt.load(tmp_path)
        else:
            opt.load_state_dict(copy.deepcopy(saved.state_dict()))
        assert [group["lr"] is rate for group in opt.param_groups] == [True, True]
        assert rate == 0.25


def test_groups_that_share_a_tensor_get_their_own_saved_rates():
    saved = two_groups(sw.optim.AdamW, Bag(), 0.25)
    saved.param_groups[1]["lr"] = 0.5
    opt = two_groups(sw.optim.AdamW, Bag(), rate := torch.tensor(1.0))
    opt.load_state_dict(saved.state_dict())
    assert opt.param_groups[0]["lr"] is rate
    assert [group["lr"].item() for group in opt.param_groups] == [0.25, 0.5]


def test_a_configs_scheduler_fills_the_tensors():
    params = {"cycle_min_lr": 0.25, "cycle_max_lr": 0.75, "cycle_first_step_size": 2}
    config = Config({"scheduler": {"type": "OneCycle", "params": params}})
    rate, betas = torch.tensor(1.0), (torch.tensor(0.5), torch.tensor(0.75))
    opt = torch.optim.AdamW(Bag().parameters(), lr=rate, betas=betas)
    _build.make_scheduler(config, opt).step()
    [group] = opt.param_groups
    assert list(map(id, (group["lr"], *group["betas"]))) == list(map(id, (rate, *betas)))
    assert [rate.item(), *map(float, betas)] == pytest.approx([0.5, 0.85, 0.75])
