"""With `overlap_step`, nothing sees a weight before all of it has arrived."""

import copy
import io
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from support.checks import FREED, assert_matches, assert_same_bits, message_of
from support.models import Bag, Tower, fill, randn
from support.pool import Rank
from support.reference import PLAIN
from support.training import ADAMW, LAMB, SGD, Rule, Run, train, weights_of

# The first of these travels from and to the weight itself, and the others through a buffer.
SHAPES = ((400, 1000), (5,), (300,))
LARGE = {"bucket_size": None}

pytestmark = pytest.mark.usefixtures("nothing_compiled")


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("rule", [SGD, LAMB], ids=str)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_it_matches_torch(ranks, stage, rule, shared_memory):
    options = {"stage": stage, "shared_memory": shared_memory, "clip_norm": 0.5}
    assert_matches(ranks, 3, train, Tower(), rule, overlap_step=True, **options)


@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_changes_no_bit(ranks, tmp_path, dtype, offload):
    model = Bag(SHAPES, dtype)
    options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None}
    options |= {"bucket_size": 300_000, "shared_memory": False, "steps": 2}
    (alone,) = ranks.run(1, train, model, LAMB, stage=0, steps=2)
    for outcome in ranks.run(3, train, model, LAMB, overlap_step=True, **options):
        assert_same_bits(outcome.weights, alone.weights)
        assert_same_bits(outcome.masters, alone.masters)


def test_hybrid_sharding(four_ranks):
    options = {"overlap_step": True, "shard_group_size": 2, "window": 4}
    assert_matches(four_ranks, 4, train, Tower(), SGD, **options)


def two_optimizers(optim, model):
    first, *others = model.parameters()
    return [optim.SGD([first], lr=0.5), optim.AdamW(others, lr=0.02)]


def test_a_list_of_optimizers(ranks):
    (alone,) = ranks.run(1, train, Tower(), two_optimizers)
    for outcome in ranks.run(3, train, Tower(), two_optimizers, overlap_step=True):
        assert_same_bits(outcome.weights, alone.weights)


def through_a_file(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["p.0"]


def in_a_hidden_place(weight):
    class Hidden(list):
        pass

    return torch.cat(Hidden([weight]))


READS = {
    "operator": lambda model: model.p[0] * 1,
    "data": lambda model: model.p[0].data,
    "view": lambda model: model.p[0].T.T,
    "numpy": lambda model: torch.from_numpy(model.p[0].detach().numpy()),
    "foreach": lambda model: torch._foreach_mul(list(model.parameters()), 1)[0],
    "keyword": lambda model: torch.add(torch.zeros(()), other=model.p[0]),
    "hidden": lambda model: in_a_hidden_place(model.p[0]),
    "state_dict": through_a_file,
    "deepcopy": lambda model: copy.deepcopy(model).p[0],
    "pickle": lambda model: pickle.loads(pickle.dumps(model.p[0])),
}


def read_after_step(ctx, read, **options):
    """Rank 0 reads alone, while the others wait in a collective of the script's."""
    run = Run(ctx, Bag(SHAPES), SGD, **LARGE, **options).train()
    was_pending = type(run.model.p[0]) is not nn.Parameter
    seen = READS[read](run.model) if ctx.rank == 0 else torch.empty(0)
    assert type(seen) in (torch.Tensor, nn.Parameter)
    seen = seen.detach().clone()
    dist.barrier(ctx.group)
    return was_pending, seen


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("read", READS)
def test_one_rank_may_read_right_after_the_step(ranks, read, shared_memory):
    options = {"overlap_step": True, "shared_memory": shared_memory}
    was_pending, seen = ranks.run(3, read_after_step, read, **options)[0]
    (alone,) = ranks.run(1, train, Bag(SHAPES), SGD, steps=1)
    assert was_pending
    assert_same_bits({"p.0": seen}, {"p.0": alone.weights["p.0"]})


def read_unseen(ctx):
    weight = Run(ctx, Bag(SHAPES), SGD, overlap_step=True, **LARGE).train().model.p[0]
    reads = [torch.tensor, torch.zeros(1).new_tensor, torch.vmap(torch.sum)]
    return [message_of(RuntimeError, read, weight) for read in reads], weight.detach().clone()


def test_a_read_that_is_no_operator_raises_and_loses_nothing(ranks):
    (alone,) = ranks.run(1, train, Bag(SHAPES), SGD, steps=1)
    for messages, weight in ranks.run(2, read_unseen):
        assert all(FREED.replace("gathered()", "overlap_step=False") in text for text in messages)
        assert torch.equal(weight, alone.weights["p.0"])


def read_elsewhere(ctx, where):
    run = Run(ctx, Bag(SHAPES), SGD, overlap_step=True, **LARGE).train()
    start = Bag(SHAPES)
    expected = start.p[0] - SGD.options["lr"] * start.exact_mean(6)["p.0"].float()

    def is_new(_=None):
        return torch.allclose(run.model.p[0].detach(), expected, atol=1e-6)

    if where == "threads":
        with ThreadPoolExecutor(4) as pool:
            return all(pool.map(is_new, range(4)))
    if (child := os.fork()) == 0:
        os._exit(int(not is_new()))
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("where", ["threads", "a child"])
def test_reads_from_other_threads_and_processes(ranks, where):
    assert ranks.run(2, read_elsewhere, where) == [True, True]


def pickled_after_step(ctx):
    return pickle.dumps(Run(ctx, Tower(), SGD, overlap_step=True).train().model.blocks)


def test_a_pickled_model_needs_no_shardwise(ranks):
    assert b"shardwise" not in ranks.run(2, pickled_after_step)[0]


def edit_after_step(ctx, **options):
    run = Run(ctx, Bag(SHAPES), SGD, **LARGE, **options)
    for _ in range(2):
        run.train()
        run.model.p[0].data.mul_(0.5)
        run.model.p[2].data = run.model.p[2].data + 1
        with torch.no_grad():
            run.model.p[1].clamp_(-0.1, 0.1)
    return run.outcome()


def test_an_edit_right_after_the_step_is_kept(ranks):
    assert_matches(ranks, 3, edit_after_step, overlap_step=True, shared_memory=False)


def read_through_old_views(ctx, when):
    model = Bag(SHAPES)
    views = model.state_dict() if when == "before shard" else None
    run = Run(ctx, model, SGD, overlap_step=True, **LARGE)
    views = views or model.state_dict()
    run.train()
    return {name: view.clone() for name, view in views.items()}


@pytest.mark.parametrize("when", ["before shard", "after shard"])
def test_the_step_waits_for_a_weight_that_has_a_view(ranks, when):
    (alone,) = ranks.run(1, train, Bag(SHAPES), SGD, steps=1)
    for seen in ranks.run(3, read_through_old_views, when):
        assert_same_bits(seen, alone.weights)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = fill(nn.Sequential(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 8, 3)))
        self.to(memory_format=torch.channels_last)

    def forward(self, batch):
        return self.layers(randn((1, 8, 6, 6), batch)).square().mean()


def test_channels_last_weights(ranks):
    assert_matches(ranks, 3, train, Images(), Rule("SGD", lr=0.05), overlap_step=True)


class Extension(nn.Linear):
    """Like a compiled extension, it reads its weight where no tensor subclass can see that."""

    def forward(self, x):
        with torch._C.DisableTorchFunctionSubclass():
            return nn.functional.linear(x, self.weight, self.bias)


def test_a_module_waits_for_its_own_weights(ranks):
    model = Tower()
    model.blocks[1].up.__class__ = Extension
    assert_matches(ranks, 3, train, model, SGD, overlap_step=True)


def train_compiled(ctx, eager_steps, **options):
    model = fill(nn.Sequential(nn.Linear(24, 48), nn.Tanh(), nn.Linear(48, 8)))
    run = Run(ctx, model, SGD, **options)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=eager_steps == 0)
    for step in range(4):
        batches = run.deal()
        for batch in batches:
            forward = model if step < eager_steps else compiled
            forward(randn((4, 24), batch)).square().mean().backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome(notes=ctx is PLAIN or run.opt.describe())


@pytest.mark.parametrize("eager_steps", [0, 2])
def test_a_compiled_model_keeps_its_graph_whole(ranks, eager_steps):
    outcomes = assert_matches(ranks, 2, train_compiled, eager_steps, overlap_step=True)
    assert "torch.compile is in use" in outcomes[0].notes


def resume(ctx, folder, route, **options):
    run = Run(ctx, Bag(SHAPES), ADAMW, **LARGE, **options).train()
    if route == "save":
        run.opt.save(folder)
        run.train().opt.load(folder)
    else:
        state, weights = copy.deepcopy(run.opt.state_dict()), weights_of(run.model)
        run.train().opt.load_state_dict(state)
        run.model.load_state_dict(weights)
    run.dealt = 6
    run.train().opt.close()
    assert all(type(p) is nn.Parameter for p in run.model.parameters())
    assert not any(module._forward_pre_hooks for module in run.model.modules())
    return weights_of(run.model)


@pytest.mark.parametrize("route", ["save", "state_dict"])
def test_saving_loading_and_closing_right_after_the_step(ranks, tmp_path, route):
    (alone,) = ranks.run(1, train, Bag(SHAPES), ADAMW, steps=2)
    for weights in ranks.run(3, resume, tmp_path, route, overlap_step=True, shared_memory=False):
        assert_same_bits(weights, alone.weights)


def use_state_and_gradients_after_step(ctx, **options):
    """The last weight is in no forward pass, so nothing but these calls asks for its update."""
    run, seen = Run(ctx, Bag(SHAPES), ADAMW, **options), []
    last = run.model.p[2]
    for use in (
        lambda: seen.append(run.opt.state[last]["exp_avg"].clone()),
        lambda: run.opt.state[last]["exp_avg"].zero_(),
        lambda: seen.append(last.grad.clone()),
        lambda: run.opt.param_groups[0].update(lr=0.5),
        lambda: None,
    ):
        run.opt.step(micro_batches=run.backward())
        use()
        run.opt.zero_grad()
        run.model.loss_for({"p.1": run.ctx.rank == 0}).backward()
    return run.outcome(notes=dict(enumerate(seen)))


@pytest.mark.parametrize("count", [1, 3])
def test_an_offloaded_update_that_is_put_off_gives_the_same_bits(ranks, count):
    options = {"stage": 0, "offload": "cpu"}
    plain = ranks.run(count, use_state_and_gradients_after_step, **options)[0]
    for outcome in ranks.run(
        count, use_state_and_gradients_after_step, overlap_step=True, **options
    ):
        assert_same_bits(outcome.weights, plain.weights)
        assert_same_bits(outcome.notes, plain.notes)
    assert_matches(ranks, count, train, Tower(), LAMB, overlap_step=True, **options)


def order_of_events(ctx):
    """Rank 1 holds its new weights back until rank 0 has returned from the step."""
    from shardwise._distributed.gloo import GlooBackend

    run = Run(ctx, Bag(SHAPES), SGD, overlap_step=True, shared_memory=False, **LARGE)
    count = run.backward()
    plain = GlooBackend.send_and_receive

    def late(self, sends, receives):
        sends = list(sends)
        if sum(piece.numel() for piece, _ in sends) > 100_000:
            dist.barrier(ctx.group)
            time.sleep(0.2)
        return plain(self, sends, receives)

    with pytest.MonkeyPatch.context() as patch:
        if ctx.rank == 1:
            patch.setattr(GlooBackend, "send_and_receive", late)
        run.opt.step(micro_batches=count)
        run.opt.zero_grad()
    if ctx.rank == 0:
        dist.barrier(ctx.group)
    return weights_of(run.model)


def test_the_step_returns_before_the_other_ranks_have_sent(ranks):
    (alone,) = ranks.run(1, train, Bag(SHAPES), SGD, steps=1)
    for weights in ranks.run(2, order_of_events):
        assert_same_bits(weights, alone.weights)


def scripted():
    model = Tower()
    model.script = torch.jit.ScriptModule()
    return model


UNSAFE = {
    "compressed": (Tower, Rule("OneBitAdam"), "an optimizer that does not compress"),
    "scripted": (scripted, SGD, "TorchScript"),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_what_it_cannot_serve_is_refused(case):
    make, rule, expected = UNSAFE[case]
    with Rank() as ctx:
        assert expected in message_of(sw.InvalidInput, Run, ctx, make(), rule, overlap_step=True)
        assert "True, False or 'auto'" in message_of(sw.InvalidInput, Run, ctx, overlap_step="on")


def is_on_by_itself(ctx, case=None, **options):
    make, rule, _ = UNSAFE.get(case, (Tower, SGD, ""))
    options = {"overlap_step": "auto", "shared_memory": False} | options
    return "overlap" in Run(ctx, make(), rule, **options).opt.describe()


def test_auto_turns_it_on_where_it_is_safe_and_useful(ranks):
    assert ranks.run(2, is_on_by_itself) == [True, True]
    assert ranks.run(1, is_on_by_itself) == [False]
    for options in ({"stage": 0}, {"stage": 3}, {"shared_memory": True}):
        assert ranks.run(2, is_on_by_itself, **options) == [False, False]
    for case in UNSAFE:
        assert ranks.run(2, is_on_by_itself, case) == [False, False]
