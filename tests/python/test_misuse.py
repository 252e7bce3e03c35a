"""Things that plain PyTorch allows, and that must either work or raise: never go wrong quietly."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import shardwise as sw
from support.checks import TOLERANCE, assert_matches, distance, message_of, reference
from support.models import Bag, Branching, Net
from support.pool import Rank
from support.training import ADAMW, Run, train, weights_of


@pytest.fixture
def alone():
    with Rank() as ctx:
        yield ctx


def state_on_rank_0_only(ctx):
    model = Bag()
    optimizer = torch.optim.AdamW(model.parameters())
    if ctx.rank == 0:
        model(0).backward()
        optimizer.step()
    return message_of(sw.InvalidInput, ctx.shard, model, optimizer)


def test_state_that_only_one_rank_loaded_is_refused(ranks):
    assert all("rank 0 has optimizer state" in text for text in ranks.run(3, state_on_rank_0_only))


def test_the_plain_optimizer_refuses_to_step_when_the_sharded_one_was_dropped():
    model = Bag()
    optimizer = torch.optim.AdamW(model.parameters())
    sw.shard(model, optimizer, verbose=False)
    gc.collect()
    model(0).backward()
    with pytest.raises(sw.InvalidInput, match=r"what shard\(\) returned"):
        optimizer.step()


@pytest.mark.parametrize("half_first", [True, False])
def test_two_optimizers_of_one_model_cannot_share_a_loss_scale(alone, half_first):
    model = Bag(shapes=((5,), (7,)), dtype=[torch.float16, torch.float32])
    first, second = model.p if half_first else reversed(model.p)
    alone.shard(model, sw.optim.SGD([first]))
    with pytest.raises(sw.InvalidInput, match="share a loss scale"):
        alone.shard(model, sw.optim.SGD([second]))


def two_optimizers(ctx):
    model = Net()
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    optimizers = [ctx.shard(model, sw.optim.SGD(matrices, lr=0.5))]
    optimizers.append(ctx.shard(model, sw.optim.SGD(vectors, lr=0.5)))
    for step in range(4):
        model(3 * step + ctx.rank).backward()
        for optimizer in optimizers:
            optimizer.step()
    return weights_of(model)


def test_two_optimizers_of_one_model(ranks):
    expected = reference(train, window=3)
    for weights in ranks.run(3, two_optimizers):
        assert distance(weights, expected.weights, expected.start) < TOLERANCE


def test_an_optimizer_whose_sharded_form_was_dropped_is_not_sharded_again():
    model = Net()
    optimizer = sw.optim.SGD(model.parameters())
    sw.shard(model, optimizer, verbose=False)
    assert "build a new optimizer" in message_of(sw.InvalidInput, sw.shard, model, optimizer)


def state_on_one_rank(ctx):
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    if ctx.rank == 1:
        model.weight.sum().backward()
        optimizer.step()
    nn.init.constant_(model.weight, ctx.rank)
    assert "optimizer state" in message_of(sw.InvalidInput, ctx.shard, model, optimizer)
    return model.weight.tolist()


def test_ranks_that_differ_in_state_keep_their_weights(ranks):
    assert ranks.run(2, state_on_one_rank) == [[[0, 0]], [[1, 1]]]


def test_a_weight_that_is_the_transpose_of_another_is_refused(alone):
    model = Net()
    model.second.weight.data = model.first.weight.data.t()
    both = "'first.weight' and 'second.weight' share memory"
    assert both in message_of(sw.InvalidInput, Run, alone, model)
    optimizer = alone.shard(model, sw.optim.SGD([model.first.weight]))
    group = {"params": [model.second.weight]}
    assert "share memory" in message_of(sw.InvalidInput, optimizer.add_param_group, group)


def test_stage_3_refuses_a_buffer_that_would_stop_following_its_weight(alone):
    model = Net()
    model.register_buffer("row", model.first.weight.data[3])
    assert "'row' share memory" in message_of(sw.InvalidInput, Run, alone, model, stage=3)
    Run(alone, model, stage=2).train()
    assert torch.equal(model.row, model.first.weight[3])


def columns_of_one_matrix(ctx, stage):
    model = Net()
    joined = torch.cat([model.first.weight.data, model.second.weight.data], dim=1)
    model.first.weight.data, model.second.weight.data = joined.chunk(2, dim=1)
    return train(ctx, model, stage=stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_may_be_columns_of_one_matrix(ranks, stage):
    assert_matches(ranks, 2, columns_of_one_matrix, stage)


def test_every_step_needs_its_loss_scaled(alone):
    run = Run(alone, Bag(dtype=torch.float16)).train()
    run.model(0).backward()
    with pytest.raises(sw.InvalidInput, match="never scaled"):
        run.opt.step()


def test_a_frozen_fp16_weight_gets_a_loss_scale_for_when_it_thaws(alone):
    model = Bag(shapes=((5,), (7,)), dtype=[torch.float16, torch.float32])
    model.p[0].requires_grad_(False)
    assert Run(alone, model).opt.loss_scale == 2**16


def test_a_gradient_that_was_put_aside_cannot_be_put_back(alone):
    run = Run(alone, Bag())
    run.backward()
    earlier = run.model.p[1].grad
    run.model.zero_grad()
    run.backward()
    run.model.p[1].grad = earlier
    with pytest.raises(sw.InvalidInput, match=r"earlier p\.grad"):
        run.opt.step()


def test_batched_gradients_of_a_tied_weight(alone):
    def jacobian(model):
        losses = torch.stack([model(0), model(1)])
        return torch.autograd.grad(losses, model.head.weight, torch.eye(2), is_grads_batched=True)

    torch.testing.assert_close(jacobian(Run(alone).model), jacobian(Net()))


def test_a_graph_through_a_frozen_weight_outlives_a_step(alone):
    model = Bag()
    model.p[1].requires_grad_(False)
    run = Run(alone, model)
    x = torch.ones(5, requires_grad=True)
    product = (x * model.p[1]).sum()
    run.train()
    product.backward()
    assert torch.equal(x.grad, model.p[1])


def count_with_numpy(ctx):
    run = Run(ctx)
    run.opt.step(micro_batches=np.int64(run.backward()))
    return run.outcome()


def test_micro_batches_may_be_any_integer(ranks):
    assert_matches(ranks, 2, count_with_numpy)


def most_gradients_alive(ctx, freeze):
    layers = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(20)))
    optimizer = ctx.shard(layers, sw.optim.SGD(layers.parameters()), bucket_size=1024)
    alive, most = weakref.WeakSet(), 0

    def count(gradient):
        nonlocal most
        fresh = gradient.clone()
        alive.add(fresh.untyped_storage())
        most = max(most, len(alive))
        return fresh

    for parameter in layers.parameters():
        parameter.register_hook(count)
    layers[-1].requires_grad_(not freeze)
    for _ in range(2):
        most = 0
        (layers if freeze else layers[:-1])(torch.ones(32)).sum().backward()
        optimizer.step()
    return most


@pytest.mark.parametrize("freeze", [False, True], ids=["unused", "frozen"])
def test_an_idle_tensor_does_not_hold_the_other_gradients_back(ranks, freeze):
    assert all(1 <= most <= 4 for most in ranks.run(2, most_gradients_alive, freeze))


class Hidden(Branching):
    """The graph does not show whether `extra` will be reached."""

    def body(self, x, batch):
        return torch.utils.checkpoint.checkpoint(super().body, x, batch, use_reentrant=True)


def train_hidden(ctx):
    return Run(ctx, Hidden(used_in=[2, 7, 8, 15]), ADAMW).train(3).outcome()


def test_a_tensor_that_seemed_idle_still_gets_its_gradient(ranks):
    assert_matches(ranks, 3, train_hidden)


def test_state_dict_hooks_fire(alone):
    run, calls = Run(alone, rule=ADAMW).train(), []
    run.opt.register_state_dict_pre_hook(lambda _: calls.append("before saving"))
    run.opt.register_state_dict_post_hook(lambda _, state: state | {"note": 1})
    run.opt.register_load_state_dict_pre_hook(lambda _, state: calls.append(state.pop("note")))
    run.opt.register_load_state_dict_post_hook(lambda _: calls.append("after loading"))
    run.opt.load_state_dict(run.opt.state_dict())
    assert calls == ["before saving", 1, "after loading"]
