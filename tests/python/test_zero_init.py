"""`zero.Init` shards a model as it is built, and gives the model that one process would build."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
import shardwise.deepspeed as deepspeed
from shardwise._model.presharding import parameters, store
from shardwise._model.presharding.chunks import InMemory
from support.checks import TOLERANCE, distance, reference
from support.engines import ADAMW, config, masters, start, train
from support.models import Bag, Tower
from support.training import train as plain_training

Init, Gathered = deepspeed.zero.Init, deepspeed.zero.GatheredParameters


def with_small_chunks(ctx):
    ctx.callback(setattr, store, "CHUNK", store.CHUNK)
    store.CHUNK = 250


def built(ctx, make=Tower, **options):
    with_small_chunks(ctx)
    with Init(**options):
        return make()


def values_of(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def assert_equal(results, model):
    for result in results:
        torch.testing.assert_close(result, values_of(model), rtol=0, atol=0)


def bytes_held(model):
    with torch._C.DisableTorchFunctionSubclass():
        whole = sum(p.untyped_storage().nbytes() for p in model.parameters())
    tensors = parameters._current.store._tensors.values()
    return whole + sum(c.size for t in tensors for c in t.chunks if isinstance(c, InMemory))


class Habits(nn.Module):
    """Initialises itself in the ways that models do."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, None, False)
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.embed, self.lstm = nn.Embedding(11, 8), nn.LSTM(8, 4)
        self.scalar = nn.Parameter(torch.tensor(2.0))
        self.counts = nn.Parameter(torch.arange(7), requires_grad=False)
        self.lazy = nn.Parameter(torch.empty(0))
        row = self.embed.weight.data[3]
        self.head = nn.Linear(8, 11)
        self.apply(lambda m: isinstance(m, nn.Linear) and nn.init.normal_(m.weight))
        row.zero_()
        self.head.bias.data.fill_(-0.0)
        self.head.weight.data = self.embed.weight.data * self.scalar.detach()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
        first, second, grown = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 4)
        self.layers = nn.ModuleList([first, second, grown, nn.Linear(2, 2)])
        first.weight.data, second.weight.data = second.weight.data, first.weight.data
        old, grown.weight.data = grown.weight.data, torch.zeros(6, 3)
        grown.weight.data[:4] = old
        self.wrapped = nn.Parameter(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))[0].weight)
        self.of_data = nn.Parameter(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))[0].bias.data)
        self.encoder.load_state_dict(copy.deepcopy(self.encoder.state_dict()))
        with torch.no_grad():
            self.lstm.weight_ih_l0[:4] = self.head.weight[:4]


def seeded(rank=0):
    torch.manual_seed(rank)
    return Habits()


def built_with_habits(ctx, stage):
    model = built(ctx, lambda: seeded(ctx.rank))
    start(ctx, config(stage), model)
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    return {name: p.data for name, p in torch.load(io.BytesIO(file.getvalue())).items()}


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_initialises_itself_as_on_rank_0_alone(stage, ranks):
    assert_equal(ranks.run(3, built_with_habits, stage), seeded())


def held_while_built(ctx):
    gc.collect()
    built(ctx, nn.Identity)
    layers, held = nn.Sequential(), []
    before = bytes_held(layers)
    with Init():
        for _ in range(6):
            layers.append(nn.Linear(30, 30, bias=False))
            held.append(bytes_held(layers) - before)
    layers.state_dict()
    held.append(bytes_held(layers) - before)
    start(ctx, config(3), layers)
    return held, bytes_held(nn.Identity()) - before


def test_a_rank_holds_its_share_and_one_layer(ranks):
    layer = 30 * 30 * 4
    for held, left in ranks.run(3, held_while_built):
        expected = [*(layer + count * layer / 3 for count in range(6)), 6 * layer / 3]
        assert held == pytest.approx(expected, rel=0.01)
        assert left == 0


def trained(ctx, settings, make, sharding=None):
    return masters(train(start(ctx, settings, built(ctx, make), sharding), 4))


def assert_trained(results, model):
    expected = reference(plain_training, model)
    for result in results:
        assert distance(result, expected.masters, expected.start) < TOLERANCE


@pytest.mark.parametrize(
    "zero",
    [
        *({"stage": stage} for stage in range(4)),
        {"stage": 3, "offload_param": {"device": "cpu"}},
    ],
    ids=str,
)
def test_it_trains_as_a_plain_model(zero, ranks):
    assert_trained(ranks.run(3, trained, config(zero_optimization=zero), Tower), Tower())


def test_initialize_casts_it(ranks):
    results = ranks.run(3, trained, config(3, bf16={"enabled": True}), Bag)
    assert_trained(results, Bag().bfloat16())


def with_param_dtype(ctx):
    model = built(ctx)
    model.embed.requires_grad_(False)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    sw.shard(model, sgd, stage=3, param_dtype=torch.bfloat16, verbose=False).close()
    return values_of(model)


def test_shard_takes_it_too_and_keeps_every_bit_in_the_masters(ranks):
    assert_equal(ranks.run(3, with_param_dtype), Tower())


def after_a_refusal(ctx):
    model = built(ctx)
    sgd = torch.optim.SGD([*model.parameters()], lr=0.1, differentiable=True)
    with pytest.raises(sw.InvalidInput, match="differentiable"):
        sw.shard(model, sgd, stage=3, param_dtype=torch.bfloat16)
    return masters(train(start(ctx, config(3), model), 4))


def test_a_refused_call_loses_nothing(ranks):
    assert_trained(ranks.run(3, after_a_refusal), Tower())


def used_by_rank_0(ctx, stage):
    model, file = built(ctx), io.BytesIO()
    if ctx.rank == 0:
        model.embed.weight.data.mul_(2)
        torch.save([model.state_dict(), copy.deepcopy(model).state_dict()], file)
    result = masters(start(ctx, config(stage), model))
    return result, torch.load(io.BytesIO(file.getvalue())) if ctx.rank == 0 else []


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_may_use_it_while_the_others_wait(stage, ranks):
    expected = Tower()
    expected.embed.weight.data.mul_(2)
    results = ranks.run(3, used_by_rank_0, stage)
    assert_equal([result for result, _ in results], expected)
    torch.testing.assert_close(results[0][1], [expected.state_dict()] * 2, rtol=0, atol=0)


def loaded_by_one_rank(ctx, writer, starts_as_zero):
    model, state = built(ctx), Tower(seed=1).double().state_dict()
    if starts_as_zero:
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
    members = list(model.parameters())
    with Gathered(members[ctx.rank :] + members[: ctx.rank], modifier_rank=writer):
        if ctx.rank == writer:
            model.load_state_dict(state)
            model.embed._load_from_state_dict(state, "embed.", {}, False, [], [], [])
            model.head.bias.data.add_(1)
        dist.barrier()
        with Gathered(model.blocks[0].up.bias, modifier_rank=writer):
            if ctx.rank == writer:
                model.blocks[0].up.bias.data.add_(1)
        if ctx.rank == 2:
            assert torch.equal(model.blocks[0].up.bias, state["blocks.0.up.bias"].float() + 1)
        dist.barrier()
    return values_of(model)


@pytest.mark.parametrize("starts_as_zero", [False, True])
@pytest.mark.parametrize("writer", [0, 1])
def test_gathered_parameters_take_one_ranks_values(writer, starts_as_zero, ranks):
    expected = Tower(seed=1)
    for layer in (expected.head, expected.blocks[0].up):
        layer.bias.data.add_(1)
    assert_equal(ranks.run(3, loaded_by_one_rank, writer, starts_as_zero), expected)


def loaded_through_one_buffer(ctx):
    model = built(ctx, lambda: nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(3))))
    with Gathered([*model.parameters(), *model.buffers()], modifier_rank=1):
        staging = torch.zeros(3)
        for layer in model if ctx.rank == 1 else ():
            layer.load_state_dict({"bias": staging.add_(1), "running_mean": staging}, False)
    return [(layer.bias[0].item(), layer.running_mean[0].item()) for layer in model]


def test_each_load_takes_the_values_of_its_moment(ranks):
    assert ranks.run(3, loaded_through_one_buffer) == [[(1, 1), (2, 2), (3, 3)]] * 3


def destroyed_and_started_again(ctx):
    engine, *_ = deepspeed.initialize(model=Tower(), config=config(3, optimizer=ADAMW))
    core_engine = engine.optimizer._runtime.engine
    before = masters(train(engine, 1))
    with pytest.raises(sw.InvalidInput, match="another optimizer"):
        other = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(Tower().parameters()), 1)
        deepspeed.initialize(model=engine.module, config=config(3), lr_scheduler=other)
    assert engine.optimizer.memory.state > 0
    engine.destroy()
    assert core_engine.memory().state == 0
    return before, values_of(engine.module), masters(start(ctx, config(3), engine.module))


def test_destroy_frees_the_state_and_keeps_the_weights(ranks):
    for before, *after in ranks.run(3, destroyed_and_started_again):
        torch.testing.assert_close(after, [before] * 2, rtol=0, atol=0)


def gradients_before_initialize(ctx):
    model = Tower()
    Init(module=model)
    assert bytes_held(model) < sum(p.nbytes for p in model.parameters())
    model(0).backward()
    return {name: p.grad for name, p in model.named_parameters()}


def test_it_runs_forward_and_backward_before_initialize(ranks):
    (model := Tower())(0).backward()
    for result in ranks.run(3, gradients_before_initialize):
        torch.testing.assert_close(result, {n: p.grad for n, p in model.named_parameters()})


def built_differently(ctx):
    with pytest.raises(sw.InvalidInput) as caught, Init():
        nn.Linear(4, 5 if ctx.rank == 2 else 3)
    assert type(nn.Linear(2, 2).weight) is nn.Parameter
    return str(caught.value), values_of(built(ctx))


def test_ranks_that_build_different_models_are_told(ranks):
    for message, values in ranks.run(3, built_differently):
        assert (
            "shape [3, 4] while rank 2 builds a torch.float32 parameter of shape [5, 4]" in message
        )
        assert_equal([values], Tower())


def initialized_again(ctx, first, second):
    engine = train(start(ctx, config(first), Tower()), 2)
    model, samples = engine.module, engine.global_samples
    evaluator = start(ctx, {k: v for k, v in config(second).items() if k != "optimizer"}, model)
    with torch.no_grad():
        loss = evaluator(0)
    again = start(ctx, config(second), model)
    again.global_samples = samples
    return masters(train(again, 2)), loss


@pytest.mark.parametrize("stages", [(2, 2), (3, 3), (2, 3), (3, 1)], ids=str)
def test_a_later_initialize_takes_the_model_over(stages, ranks):
    results = ranks.run(3, initialized_again, *stages)
    assert_trained([result for result, _ in results], Tower())
    (halfway := Tower()).load_state_dict(reference(plain_training, Tower(), steps=2).masters, False)
    torch.testing.assert_close(results[0][1], halfway(0).detach())


def evaluated_between_steps(ctx):
    engine = train(start(ctx, config(3), Tower()), 2)
    settings = {key: value for key, value in config(3).items() if key != "optimizer"}
    evaluator, optimizer, *_ = deepspeed.initialize(model=engine.module, config=settings)
    with torch.no_grad():
        evaluator(0)
    assert optimizer is None
    evaluator.destroy()
    return masters(train(engine, 2))


def test_an_engine_that_only_evaluates_leaves_the_training_one_alive(ranks):
    assert_trained(ranks.run(3, evaluated_between_steps), Tower())


def saved_by_rank_0(ctx):
    engine, file = start(ctx, config(3), Tower()), io.BytesIO()
    state = engine.module.state_dict()
    with torch._C.DisableTorchFunctionSubclass():
        assert not any(p.untyped_storage().nbytes() for p in engine.parameters())
    if ctx.rank == 0:
        torch.save(state, file)
    with Gathered(engine.module.embed.weight):
        return file.getvalue()


def test_a_state_dict_at_stage_3_gathers_nothing_until_it_is_used(ranks):
    saved = torch.load(io.BytesIO(ranks.run(3, saved_by_rank_0)[0]))
    torch.testing.assert_close(saved, Tower().state_dict(), rtol=0, atol=0)
