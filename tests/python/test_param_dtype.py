"""`param_dtype`: the model computes in 16 bits, and the weights that it came with lose no bit."""

import copy
import pickle

import pytest
import torch
from torch import nn

import shardwise as sw
from support.checks import TOLERANCE, assert_same_bits, distance, message_of
from support.loops import OPTIMIZERS, PLACEMENTS, Loop, label
from support.models import Bag, fill, randn
from support.pool import Rank
from support.training import weights_of

BF16 = torch.bfloat16


def trained(ctx, optimizer, dtype, **options):
    model = fill(Bag(), seed=ctx.rank)  # Rank 0's count.
    loop = Loop(ctx, optimizer, model, param_dtype=dtype, **options)
    assert {p.dtype for p in model.parameters()} == {dtype}
    first = loop.opt.full_parameters()
    for _ in range(3):
        loop.backward(loop.opt.scale)
        loop.opt.step()
        loop.opt.zero_grad()
    masters = loop.opt.full_parameters()
    loop.opt.close()
    return first, masters, weights_of(model)


def plainly_trained(optimizer, dtype):
    """In fp32, on the gradients that a model in `dtype` has."""
    model, rounded = Bag(), Bag(dtype=dtype)
    plain = OPTIMIZERS[optimizer](model)
    for step in range(3):
        for name, p in model.named_parameters():
            p.grad = sum(rounded.gradients(3 * step + r)[name].float() for r in range(3)) / 3
        plain.step()
    return weights_of(model)


@pytest.mark.parametrize("placement", PLACEMENTS, ids=label)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_weights_given_are_the_masters_and_come_back(ranks, placement, dtype):
    optimizer, options = placement
    start, expected = weights_of(Bag()), plainly_trained(optimizer, dtype)
    for first, masters, after_close in ranks.run(3, trained, optimizer, dtype, **options):
        assert_same_bits(first, start)
        assert distance(masters, expected, start) < TOLERANCE
        assert_same_bits(after_close, masters)


def thawed(ctx, make, stage):
    model = Bag()
    model.p[1].requires_grad_(False)
    model.p[2].requires_grad_(False)
    opt = ctx.shard(model, make(model.p[:2].parameters(), lr=0), param_dtype=BF16, stage=stage)
    while_frozen = opt.full_parameters()
    model.requires_grad_()
    opt.add_param_group({"params": [model.p[2]]})
    model(0).backward()
    opt.step()
    return while_frozen, opt.full_parameters()


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.RMSprop])
@pytest.mark.parametrize("stage", [1, 3])
def test_weights_that_are_frozen_or_in_no_group_keep_their_bits(ranks, make, stage):
    for while_frozen, later in ranks.run(3, thawed, make, stage):
        assert_same_bits(while_frozen, weights_of(Bag()))
        assert_same_bits(later, weights_of(Bag()))


def loaded(ctx, optimizer, stage):
    loop = Loop(ctx, optimizer, Bag(), param_dtype=BF16, stage=stage)
    state = loop.train(1).opt.full_state_dict()
    del state["masters"]
    with loop.opt.gathered():
        loop.model.load_state_dict(fill(Bag(), seed=9).state_dict())
    loop.opt.load_state_dict(state)
    return loop.opt.full_parameters()


@pytest.mark.parametrize("optimizer", ["AdamW", "custom"])
@pytest.mark.parametrize("stage", [2, 3])
def test_fp32_weights_that_are_loaded_later_keep_their_bits(ranks, optimizer, stage):
    for masters in ranks.run(3, loaded, optimizer, stage):
        assert_same_bits(masters, weights_of(fill(Bag(), seed=9)))


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.register_buffer("table", randn(3, 0))
        fill(self).to(memory_format=torch.channels_last)

    def forward(self, x, *, more, cache):
        cache.append((x.dtype, more["shift"][0].dtype, more["labels"].dtype))
        return self.norm(self.conv(x + more["shift"][0])).sum()


@pytest.mark.parametrize("stage", [2, 3])
def test_floating_inputs_are_cast_and_buffers_are_not(stage):
    model, cache = Picture(), []
    start = weights_of(model)
    with Rank() as ctx:
        opt = ctx.shard(model, torch.optim.SGD, param_dtype=BF16, stage=stage)
        assert_same_bits(
            {n: w.flatten() for n, w in opt.full_parameters().items()},
            {n: w.flatten() for n, w in start.items()},
        )
        more = {"shift": [torch.ones(())], "labels": torch.arange(2)}
        model(randn((2, 3, 5, 5), 0), more=more, cache=cache).backward()
        opt.step()
        assert cache == [(BF16, BF16, torch.int64)]
        assert model.table.dtype == model.norm.running_mean.dtype == torch.float32
    model(randn((2, 3, 5, 5), 0), more=more, cache=cache)
    assert cache[1][0] == model.conv.weight.dtype == torch.float32


def test_the_model_can_still_be_copied_and_pickled():
    with Rank() as ctx:
        model = nn.Linear(3, 2)
        opt = ctx.shard(model, torch.optim.SGD, param_dtype=BF16)
        before = opt.full_parameters()
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin.load_state_dict(nn.Linear(3, 2).state_dict())
            assert twin(torch.ones(3)).dtype == BF16
        assert_same_bits(opt.full_parameters(), before)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_on_the_meta_device_is_filled_in_that_dtype(stage):
    with Rank() as ctx:
        model = nn.Linear(3, 2, device="meta")
        ctx.shard(
            model,
            torch.optim.SGD,
            param_dtype=BF16,
            stage=stage,
            init_fn=nn.Linear.reset_parameters,
        )
        assert model(torch.ones(3)).dtype == BF16


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"param_dtype": "bf16"}, "param_dtype must be"),
        ({"param_dtype": BF16, "stage": 7}, "stage"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, cause):
    model = Bag()
    assert cause in message_of(sw.InvalidInput, sw.shard, model, torch.optim.SGD, **options)
    assert_same_bits(weights_of(model), weights_of(Bag()))


def test_a_copy_that_was_converted_takes_its_own_dtype():
    model = nn.Linear(2, 2)
    optimizer = sw.shard(model, sw.optim.SGD, param_dtype=BF16, verbose=False)
    assert copy.deepcopy(model).float()(torch.ones(2)).dtype == torch.float32
    optimizer.close()
