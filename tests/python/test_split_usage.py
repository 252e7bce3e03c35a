"""What a script does with a split model, besides training it, and what it is refused."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardwise as sw
from shardwise._model.parallel.splits import split_of
from support.checks import TOLERANCE, assert_same_bits, distance, message_of
from support.models import randn
from support.reference import PLAIN
from support.split import Net, Run, Ways, batch, error_of, joined, meshes, place, whole
from support.training import ADAMW, Rule

SGD = Rule("SGD", lr=0.1)
WAYS = Ways(dp=2, tp=2, ep=2)


def slices(ctx):
    mesh = meshes(Ways(dp=2, tp=2))[0]["dp", "tp"]
    line = meshes(Ways(tp=4))[0]["tp"]
    cases = [(line, [p]) for p in (Shard(0), Shard(1), Shard(2), _StridedShard(1, split_factor=3))]
    cases += [(mesh, [Shard(1), Shard(1)]), (mesh, [Shard(2), Shard(0)])]
    cases += [(mesh, [Replicate(), _StridedShard(2, split_factor=2)])]
    for shape in ((5, 9, 6), (1, 7, 3), (8, 12, 4)):
        values = randn(shape, 0)
        for where, placements in cases:
            tensor = distribute_tensor(values, where, placements, src_data_rank=None)
            assert torch.equal(split_of("", tensor).slice_of(values), tensor.to_local())


def test_a_slice_is_the_one_that_torch_takes(four_ranks):
    four_ranks.run(4, slices)


def edit_gradients(ctx, rule, ways=None, experts=True, **options):
    run = Run(ctx, rule, ways, Net(experts), window=2, **options)
    # p.grad is the mean over the ranks, of which the reference has one.
    ranks = 1 if ways else 2
    block = run.model.blocks["0"]
    for _ in range(2):
        run.backward()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if ctx.rank == 0:
                seen = block.gated.fused.grad.clone() / ranks
            block.down.weight.grad[:, ::2] *= 3
            block.up.weight.grad.add_(block.up.weight.detach(), alpha=0.01 * ranks)
            block.experts.stack.grad.clamp_(-1e-3 * ranks, 1e-3 * ranks)
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1 * ranks)
        run.step()
    return run.result() | ({"seen": seen} if ctx.rank == 0 else {})


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_p_grad_stands_for_the_whole_gradient(stage, four_ranks):
    results = four_ranks.run(4, edit_gradients, SGD, WAYS, stage=stage)
    expected = edit_gradients(PLAIN, SGD)
    torch.testing.assert_close(results[0].pop("seen"), expected.pop("seen"))
    assert distance(joined(results), expected, Net(experts=True).state_dict()) < TOLERANCE


def accumulate_locally(ctx, rule, ways=None, **options):
    run = Run(ctx, rule, ways, Net(experts=True), **options)
    with run.opt.no_sync():
        run.backward()
    run.backward()
    return run.opt.full_gradients(micro_batches=2 * run.count)


@pytest.mark.parametrize("stage", [0, 1])
def test_no_sync_keeps_the_gradient(stage, four_ranks):
    results = four_ranks.run(4, accumulate_locally, SGD, WAYS, stage=stage)
    assert distance(joined(results), accumulate_locally(PLAIN, SGD)) < TOLERANCE


def edit_weights_and_state(ctx, rule, ways=None, experts=True, **options):
    run = Run(ctx, rule, ways, Net(experts), **options).train(1)
    block = run.model.blocks["1"]
    with torch.no_grad():
        block.up.weight.mul_(0.5)
        block.down.weight.data.add_(0.01)
        stack = block.experts.stack
        (stack.to_local() if ways else stack).mul_(2)
        with run.opt.gathered(block.gated):
            block.gated.back.mul_(-1)
    inner = run.opt if ways else run.opt.inner
    inner.state[block.gated.fused]["exp_avg"][::2] = 0.01
    return run.train(1).result()


@pytest.mark.parametrize("stage", [0, 3])
def test_edits_of_weights_and_state_count(stage, four_ranks):
    results = four_ranks.run(4, edit_weights_and_state, ADAMW, WAYS, stage=stage)
    assert error_of(results, ADAMW, edit_weights_and_state, experts=True) < TOLERANCE


def memory_between_uses(ctx):
    run = Run(ctx, SGD, WAYS, Net(experts=True), stage=3).train(1)
    run.result()
    with torch.no_grad():
        run.model.blocks["0"].up.weight.to_local().sum()
        run.model(batch([0])[0])
    run.train(1)
    split = [p for p in run.model.parameters() if isinstance(p, DTensor)]
    return [p._local_tensor.untyped_storage().nbytes() for p in split]


def test_stage_3_frees_the_slices(four_ranks):
    for sizes in four_ranks.run(4, memory_between_uses):
        assert set(sizes) == {0}


def overflow_in_one_slice(ctx):
    run = Run(ctx, ADAMW, WAYS, Net(experts=True), loss_scale="dynamic")
    start = run.result()
    if ctx.rank == 3:
        run.model.blocks["0"].up.weight.register_hook(lambda gradient: gradient * torch.inf)
    assert_same_bits(run.train(1).result(), start)
    return run.opt.last_step.skipped


def test_an_overflow_in_one_slice_skips_the_step_everywhere(four_ranks):
    assert all(four_ranks.run(4, overflow_in_one_slice))


def from_meta_with_a_buffer(ctx, stage):
    def init_fn(module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.to_local().fill_(ctx.rank)

    mesh = meshes(Ways(dp=2, tp=2))[0]
    model = nn.Linear(2, 4, bias=False, device="meta")
    place(model, "weight", mesh["tp"], Shard(0))
    model.register_buffer("seen", model.weight.detach().clone())
    options = {"stage": stage, "init_fn": init_fn, "broadcast_buffers": True}
    opt = ctx.shard(model, SGD(ctx.optim, model), group=mesh["dp"], **options)
    start = whole(model.weight), whole(model.seen)
    model.seen.to_local().add_(ctx.rank)
    opt.step()
    return [tensor[:, 0].tolist() for tensor in (*start, whole(model.seen))]


@pytest.mark.parametrize("stage", [2, 3])
def test_each_slice_comes_from_its_first_holder(stage, four_ranks):
    for values in four_ranks.run(4, from_meta_with_a_buffer, stage):
        assert values == [[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 2, 2]]


def with_gradient_as(ctx, placement, weight_placement):
    mesh = meshes(Ways(tp=4))[0]
    model = nn.ParameterDict({"w": nn.Parameter(torch.zeros(8))})
    place(model, "w", mesh["tp"], weight_placement)
    opt = ctx.shard(model, torch.optim.SGD(model.parameters(), lr=1), group=mesh["dp"])
    local = torch.arange(8.0)[: 2 if placement.is_shard() else 8] + ctx.rank
    gradient = DTensor.from_local(local, mesh["tp"], [placement])
    model["w"].backward(gradient)
    opt.step()
    torch.testing.assert_close(whole(model["w"]), -gradient.full_tensor())


@pytest.mark.parametrize("weight", [Replicate(), Shard(0)], ids=repr)
@pytest.mark.parametrize("gradient", [Partial(), Partial("avg"), Shard(0)], ids=repr)
def test_a_gradient_counts_as_it_is_placed(gradient, weight, four_ranks):
    four_ranks.run(4, with_gradient_as, gradient, weight)


def refusals(ctx):
    mesh = meshes(Ways(dp=2, tp=2))[0]

    def refused(placement=Shard(0), on=mesh["tp"], rule=SGD, edit=None, **options):  # noqa: B008
        model = nn.Sequential(nn.Linear(4, 4))
        if placement and placement.is_partial():
            model[0].weight = nn.Parameter(DTensor.from_local(torch.ones(4, 4), on, [placement]))
        elif placement:
            place(model[0], "weight", on, placement)

        def start():
            opt = ctx.shard(model, rule(ctx.optim, model), **{"group": mesh["dp"]} | options)
            edit(model[0].weight, opt)

        return message_of(sw.InvalidInput, start)

    def maximum(weight, opt):
        weight.backward(DTensor.from_local(torch.ones(4, 4), mesh["tp"], [Partial("max")]))
        opt.step()

    first_two = DeviceMesh("cpu", [0, 1])
    named = {
        "pass group=": refused(group=None),
        "must then read the same data": refused(group=ctx.group),
        "does not cover the job": refused(group=mesh["pp"]),
        "does not include rank 2": refused(on=first_two),
        "must be Shard or Replicate": refused(Partial()),
        "along dimension 1": refused(Shard(ctx.rank // 2)),
        "no split parameter": refused(Shard(0) if ctx.rank else None, group=ctx.group),
        "compressed": refused(rule=Rule("OneBitAdam")),
        "exchange_bits": refused(exchange_bits=16),
        "overlap_step": refused(overlap_step=True),
        "'sum' and 'avg'": refused(Replicate(), edit=maximum),
    }
    assert all("'0.weight'" in text for text in named.values()), named
    return named | {
        "one dimension": refused(group=mesh),
        "same micro_batches": refused(edit=lambda _, opt: opt.step(micro_batches=1 + ctx.rank)),
    }


def test_what_cannot_work_is_refused_on_every_rank(four_ranks):
    for messages in four_ranks.run(4, refusals):
        for expected, text in messages.items():
            assert expected in text


def transformers_model(ctx, ways, folder, **options):
    transformers = pytest.importorskip("transformers")
    kind = transformers.AutoModelForCausalLM
    if ways:
        sizes = {"tp_size": ways.tp, "ep_size": ways.ep}
        model = kind.from_pretrained(
            folder, distributed_config=transformers.DistributedConfig(**sizes)
        )
        options["group"] = meshes(ways)[0]["dp"]
    else:
        model = kind.from_pretrained(folder)
    opt = ctx.shard(model.train(), SGD(ctx.optim, model), **options)
    for number in range(2):
        tokens = batch([number])[0]
        model(tokens, labels=tokens).loss.backward()
        opt.step()
        opt.zero_grad()
    return opt.full_parameters()


@pytest.mark.parametrize(("family", "ep"), [("Qwen3", 1), ("Mixtral", 4)])
def test_a_transformers_model_with_its_own_plan(family, ep, four_ranks, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 12, "head_dim": 4, "vocab_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, **counts, initializer_range=0.3)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    expected = transformers_model(PLAIN, None, tmp_path)
    for stage in (2, 3):
        results = four_ranks.run(4, transformers_model, Ways(tp=4, ep=ep), tmp_path, stage=stage)
        assert distance(joined(results), expected, dict(model.named_parameters())) < TOLERANCE
