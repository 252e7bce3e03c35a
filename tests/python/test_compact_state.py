"""`state_bits` and `master_bits` through PyTorch. The C++ tests have the matrix of rules."""

import pytest
import torch

import shardwise as sw
from support.checks import assert_in_step, assert_same_bits, distance, message_of, reference
from support.models import Bag
from support.training import ADAMW, LAMB, Rule, Run, resumed, train

BITS = {"master_bits": 24, "state_bits": 8}


def bag():
    return Bag(dtype=torch.bfloat16)


@pytest.mark.parametrize("rule", [ADAMW, LAMB], ids=repr)
def test_it_stays_near_plain_torch(rule, ranks):
    outcomes, expected = ranks.run(3, train, bag(), rule, **BITS), reference(train, bag(), rule)
    assert_in_step(outcomes)
    assert 1e-4 < distance(outcomes[0].masters, expected.masters, expected.start) < 0.03


def test_a_real_model_resumes_with_the_same_bits(ranks, tmp_path):
    [expected] = ranks.run(1, resumed, ADAMW, None, None, **BITS)
    ranks.run(2, resumed, ADAMW, tmp_path, "save", stage=3, **BITS)
    for way, options in [
        ("load", {"stage": 1, "offload": "disk", "offload_dir": tmp_path}),
        ("load", {"stage": 3, "offload": "cpu"}),
        ("state_dict", {"overlap_step": True}),
        ("full_state_dict", {"stage": 3}),
    ]:
        [actual, *_] = ranks.run(3, resumed, ADAMW, tmp_path, way, **options, **BITS)
        assert_same_bits(actual, expected)


def edited(ctx):
    run = Run(ctx, bag(), ADAMW, **BITS).train(2)
    first, second = (run.opt.state[p] for p in run.model.p[:2])
    before = {name: array.clone() for name, array in first.items()}
    first["exp_avg"].mul_(0.5)
    second["exp_avg_sq"].fill_(0.25)
    after = run.opt.full_state_dict()["state"]
    return before, after[0], after[1]["exp_avg_sq"]


def test_state_is_read_and_edited_as_fp32(ranks):
    before, after, filled = ranks.run(2, edited)[0]
    assert before["exp_avg"].dtype == torch.float32 and before["exp_avg"].any()
    assert torch.equal(after["exp_avg"], before["exp_avg"] / 2)
    assert torch.equal(after["exp_avg_sq"], before["exp_avg_sq"])
    torch.testing.assert_close(filled, torch.full_like(filled, 0.25), rtol=0.04, atol=0)


@pytest.mark.parametrize(("master_bits", "most"), [(24, 5.2), (16, 4.2)])
def test_adamw_holds_few_bytes(master_bits, most):
    model = torch.nn.Linear(256, 256).bfloat16()
    adamw = torch.optim.AdamW(model.parameters())
    opt = sw.shard(model, adamw, master_bits=master_bits, state_bits=8, verbose=False)
    model(torch.ones(256).bfloat16()).sum().backward()
    opt.step()
    assert opt.memory.weights + opt.memory.state <= most * (256 * 257)


def test_what_cannot_have_it_is_told_what_to_use():
    def refusal(make, **options):
        model = bag()
        return message_of(sw.InvalidInput, sw.shard, model, make(model), **options)

    def own(model):
        return torch.optim.RMSprop(model.parameters())

    assert "RMSprop does not run as one; use the rule's class" in refusal(own, state_bits=8)
    assert "leave master_bits at 32" in refusal(own, master_bits=24)
    one_bit = Rule("OneBitAdam")
    assert "compressed" in refusal(lambda model: one_bit(sw.optim, model), state_bits=16)
    assert "whole number" in refusal(own, state_bits="8")
    assert "there is none" in refusal(lambda _: None, stage=3, state_bits=8)
