"""At stage 3 a model may use and change its weights anywhere, with no `gathered()`."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from support.checks import assert_matches, assert_same_bits, is_in_memory, message_of, reference
from support.models import Block, Tower, fill, randn
from support.optimizers import Layerwise, Own
from support.pool import Rank
from support.training import ADAMW, Rule, Run, train, weights_of

SGD = Rule("SGD", lr=0.1)
OWN = Own(Layerwise, lr=0.02)
LEAVES = [Block, nn.Linear, nn.LayerNorm, nn.Embedding]


class FusedLoss(torch.autograd.Function):
    """As a fused kernel does, it takes the weight itself and saves it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight.t()).square().sum() / 200

    @staticmethod
    def backward(ctx, outer):
        x, weight = ctx.saved_tensors
        inner = outer * (x @ weight.t()) / 100
        return inner @ weight, inner.t() @ x


class ParentReads(Tower):
    def body(self, x, batch):
        x = x + linear(x, self.blocks[2].up.weight)[:, : self.width]
        x = super().body(x, batch)
        return x + (x @ self.blocks[0].up.weight.T).tanh() @ self.blocks[1].up.weight


class Fused(Tower):
    def forward(self, batch):
        x = self.body(randn((4, self.width), batch), batch)
        return FusedLoss.apply(x, self.blocks[0].up.weight)


class InnerCalls(Tower):
    def body(self, x, batch):
        for block in self.blocks:
            x = x + block.down(checkpoint(block.up, x, use_reentrant=batch % 2 == 0).tanh())
        return x


class Keeping(Block):
    """Computes a loss of its own after its output, and does not return it."""

    def forward(self, x):
        y = super().forward(x)
        self.keep(self.up(x).square().mean())
        return y

    def keep(self, loss):
        self.loss = loss


class Appending(Keeping):
    losses = []  # noqa: RUF012

    def keep(self, loss):
        self.losses.append(loss)


class KeptLosses(Tower):
    def __init__(self, kind):
        super().__init__()
        self.blocks = nn.ModuleList(kind(self.width) for _ in range(3))
        fill(self)

    def forward(self, batch):
        loss = super().forward(batch)
        kept = Appending.losses or [vars(block).pop("loss") for block in self.blocks]
        loss = loss + sum(kept)
        kept.clear()
        return loss


class Slotted:
    __slots__ = ("items", "unset")


class Wrapping(Block):
    def forward(self, x):
        output = Slotted()
        output.items = [{"hidden": super().forward(x)}]
        return output


class OddOutputs(Tower):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Wrapping(self.width) for _ in range(3))
        fill(self)

    def body(self, x, batch):
        for block in self.blocks:
            x = block(x).items[0]["hidden"]
        return x


@pytest.mark.parametrize("units", [None, LEAVES], ids=["blocks", "leaves"])
@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        ParentReads(),
        Fused(),
        InnerCalls(),
        KeptLosses(Keeping),
        KeptLosses(Appending),
        OddOutputs(),
    ],
    ids=["parent", "fused", "inner calls", "kept loss", "listed loss", "odd outputs"],
)
def test_weights_are_there_wherever_the_model_uses_them(ranks, model, n, units):
    assert_matches(ranks, n, train, model, SGD, window=5, stage=3, units=units)


def encode(model, batch):
    return model.body(model.embed(torch.tensor([batch % 29])), batch).square().mean()


def weight_penalty(model, batch):
    flat = torch.cat([p.flatten() for p in model.parameters()])
    return model(batch) + 0.01 * sum(p.norm() for p in model.parameters()) + flat.abs().mean()


def gradient_penalty(model, batch):
    x = randn((4, model.width), batch).requires_grad_()
    [slope] = torch.autograd.grad(model.body(x, batch).sum(), x, create_graph=True)
    model(batch).backward()  # This must not take away what the penalty needs.
    return 0.01 * (slope.norm(dim=1) - 1).square().mean()


def penalty_on_weight_gradients(model, batch):
    loss = model(batch)
    slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + 0.01 * sum(slope.square().sum() for slope in slopes)


def inner_features(model, batch):
    features = []
    with model.blocks[1].up.register_forward_hook(lambda *call: features.append(call[-1])):
        model(batch)
    return features[0].square().mean()


def with_loss(ctx, loss_of, rule, **options):
    run = Run(ctx, Tower(), rule, **options)
    for _ in range(3):
        batches = run.deal(5)
        for batch in batches:
            loss_of(run.model, batch).backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()


@pytest.mark.parametrize(("n", "rule", "units"), [(2, SGD, None), (3, OWN, LEAVES)], ids=["2", "3"])
@pytest.mark.parametrize(
    "loss", [encode, weight_penalty, gradient_penalty, penalty_on_weight_gradients, inner_features]
)
def test_losses_that_are_not_one_call_of_the_model(ranks, loss, n, rule, units):
    assert_matches(ranks, n, with_loss, loss, rule, stage=3, units=units)


def test_a_second_order_graph_keeps_the_units_only_while_it_lives():
    with Rank() as ctx:
        model = Run(ctx, Tower(), stage=3).model
        gradient_penalty(model, 0).backward()
        with torch.no_grad():
            model(1)
        assert not any(map(is_in_memory, model.parameters()))


def in_place(weight):
    with torch.no_grad():
        weight.clamp_(-0.2, 0.2)


def through_data(weight):
    weight.data.clamp_(-0.2, 0.2)


def through_a_view_of_data(weight):
    weight.data[3:9].clamp_(-0.1, 0.1)


def through_data_of_a_view(weight):
    weight[3:9].data.clamp_(-0.1, 0.1)


def through_numpy(weight):
    array = weight.detach().numpy()
    array[:] = array.clip(-0.2, 0.2)


def by_assignment(weight):
    weight.data = weight.data.renorm(2, 0, 0.9)


def by_index(weight):
    with torch.no_grad():
        weight[2] = 0.1


EDITS = [
    in_place,
    through_data,
    through_a_view_of_data,
    through_data_of_a_view,
    through_numpy,
    by_assignment,
    by_index,
]


def edit_in_forward(ctx, edit, rule, **options):
    model = Tower()
    model.blocks[1].up.register_forward_pre_hook(lambda module, _: edit(module.weight))
    return train(ctx, model, rule, steps=6, window=5, **options)


def edit_after_steps(ctx, edit, rule, **options):
    run = Run(ctx, Tower(), rule, **options)
    for _ in range(3):
        run.train()
        edit(run.model.blocks[1].up.weight)
        edit(run.model.embed.weight)
    return run.outcome()


@pytest.mark.parametrize(
    ("n", "rule", "offload"), [(2, SGD, None), (3, OWN, None), (3, SGD, "cpu")], ids=str
)
@pytest.mark.parametrize("scenario", [edit_in_forward, edit_after_steps])
@pytest.mark.parametrize("edit", EDITS)
def test_edits_are_kept(ranks, edit, scenario, n, rule, offload):
    assert_matches(ranks, n, scenario, edit, rule, stage=3, offload=offload)


@pytest.mark.parametrize("n", [2, 3])
def test_each_rank_renormalises_the_rows_that_it_looks_up(ranks, n):
    model = Tower()
    model.head = fill(nn.Linear(model.width, model.vocabulary))
    model.embed.max_norm = 0.5
    assert_matches(ranks, n, train, model, SGD, stage=3)


class Rounding(Block):
    def forward(self, x):
        exact = self.up.weight.data
        self.up.weight.data = (8 * exact).round() / 8
        y = super().forward(x)
        self.up.weight.data = exact
        return y


def test_a_weight_may_be_swapped_for_one_forward(ranks):
    model = Tower()
    model.blocks[1] = fill(Rounding(model.width))
    assert_matches(ranks, 2, train, model, SGD, stage=3)


def merge_swap_and_load(ctx, **options):
    run = Run(ctx, Tower(), SGD, **options).train()
    model, weight = run.model, run.model.blocks[0].up.weight
    saved = copy.deepcopy(model.state_dict())
    weight.data += 0.1 * randn((48, 2), 1) @ randn((2, 24), 2)
    before = [p.data for p in model.parameters()]
    for p in model.parameters():
        p.data = torch.zeros_like(p)
    with torch.no_grad():
        blank_loss = model(0).item()
    for p, values in zip(model.parameters(), before, strict=True):
        p.data = values
    run.train()
    model.blocks[2].load_state_dict({k[9:]: v for k, v in saved.items() if "blocks.1" in k})
    return run.train().outcome(blank_loss)


@pytest.mark.parametrize("n", [2, 3])
def test_a_merge_a_swap_and_a_load(ranks, n):
    outcomes = assert_matches(ranks, n, merge_swap_and_load, stage=3)
    assert outcomes[1].notes == reference(merge_swap_and_load).notes


def copies(ctx, **options):
    run = Run(ctx, Tower(), ADAMW, **options).train()
    made = []
    if ctx.rank == ctx.size - 1:  # The others serve it from their next pass.
        made = [copy.deepcopy(run.model), pickle.loads(pickle.dumps(run.model))]
    run.train()
    assert all(type(p) is nn.Parameter for twin in made for p in twin.parameters())
    return [(weights_of(twin), twin(0).item()) for twin in made]


def test_one_rank_copies_and_pickles_the_model(ranks):
    [expected] = ranks.run(1, copies, stage=0)
    for (weights, loss), plain in zip(ranks.run(3, copies, stage=3)[2], expected, strict=True):
        assert_same_bits(weights, plain[0])
        assert loss == plain[1]


def kept_state_dict(ctx, rule, **options):
    run = Run(ctx, Tower(), rule, **options)
    state = run.model.state_dict()
    with pytest.warns(RuntimeWarning, match="keeps its unit gathered"):
        run.train(2)
    assert_same_bits({name: state[name] for name in run.start}, run.opt.full_parameters())
    storage = state["blocks.1.up.weight"].untyped_storage()
    state["blocks.1.up.weight"].data.zero_()
    assert not run.opt.full_parameters()["blocks.1.up.weight"].any()
    del state
    run.train()
    return storage.nbytes()


@pytest.mark.parametrize("rule", [ADAMW, OWN], ids=["AdamW", "own"])
def test_a_state_dict_follows_the_weights_as_in_torch_until_it_is_dropped(ranks, rule):
    assert ranks.run(2, kept_state_dict, rule, stage=3) == [0, 0]


def edit_on_some(ctx, editors):
    run = Run(ctx, Tower(), SGD, stage=3)
    if ctx.rank in editors:
        run.model.blocks[0].up.weight.data.fill_(ctx.rank + 1.0)
    message = None if 0 in editors else message_of(sw.InvalidInput, run.opt.full_parameters)
    return run.opt.full_parameters()["blocks.0.up.weight"], message


@pytest.mark.parametrize("editors", [[0], [0, 2], [0, 1, 2]], ids=str)
def test_rank_0s_edit_wins(ranks, editors):
    assert all(weight.eq(1).all() for weight, _ in ranks.run(3, edit_on_some, editors))


def test_an_edit_that_rank_0_does_not_make_is_undone_and_reported(ranks):
    for weight, message in ranks.run(3, edit_on_some, [1]):
        assert weight.equal(Tower().blocks[0].up.weight)
        assert "rank 1 changed 'blocks.0.up.weight' but rank 0 did not" in message


def load_on_rank_0(ctx, after_a_pass):
    run = Run(ctx, Tower(), SGD, stage=3)
    with torch.no_grad():
        if after_a_pass:
            run.model(0)
        if ctx.rank == 0:
            run.model.load_state_dict(Tower(seed=1).state_dict())
        loss = run.model(0).item()
    return message_of(sw.InvalidInput, run.opt.step) if after_a_pass else loss


def test_no_rank_goes_on_unnoticed_with_weights_that_rank_0_has_replaced(ranks):
    assert ranks.run(3, load_on_rank_0, False) == [Tower(seed=1)(0).item()] * 3
    for message in ranks.run(3, load_on_rank_0, True):
        assert "after other ranks had gone on with the old values" in message


class Decaying(Tower):
    """Each forward halves a bias, and some micro-batches run another block before that."""

    def body(self, x, batch):
        if batch % 2:
            x = self.blocks[2](x)
        self.blocks[0].up.bias.data.mul_(0.5)
        return self.blocks[0](x)


def decay_in_forward(ctx):
    run = Run(ctx, Decaying(), SGD, stage=3)
    for _ in range(2):
        if ctx.rank == 0:
            assert all(p.norm() > 0 for p in run.model.parameters())
        loss = run.model(ctx.rank)
        dist.all_reduce(loss.detach().clone(), group=ctx.group)
    return run.opt.full_parameters()["blocks.0.up.bias"]


def test_as_under_ddp_an_edit_in_forward_counts_once_although_a_rank_is_behind(ranks):
    for bias in ranks.run(3, decay_in_forward):
        assert bias.equal(Tower().blocks[0].up.bias / 4)


def transformed(model, x):
    def body(x):
        return model.body(x, 0)

    jacobian = torch.func.jacrev(body)(x[0])
    _, tangent = torch.func.jvp(body, (x,), (x,))
    [slope] = torch.autograd.grad(torch.vmap(body)(x).sum(), model.blocks[0].up.weight)
    return {"jacobian": jacobian, "tangent": tangent, "slope": slope}


def test_the_transforms_of_torch_func():
    x = randn((3, 24), 0)
    with Rank() as ctx:
        assert_same_bits(transformed(Run(ctx, Tower(), stage=3).model, x), transformed(Tower(), x))


@torch.no_grad()
def odd_edits(model):
    square = model.square.weight.detach().t_()
    square.mul_(randn((24, 24), 0))
    biases = [block.up.bias for block in model.blocks]
    ones = [torch.ones(48)] * 3
    torch._foreach_addcmul_(biases, ones, ones, torch.tensor([1.0, 2.0, 3.0]))
    return weights_of(model)


def test_a_transposed_alias_and_a_tensor_of_scalars():
    model = Tower()
    model.square = nn.Linear(24, 24)
    expected = odd_edits(copy.deepcopy(model))
    with Rank() as ctx:
        assert_same_bits(odd_edits(Run(ctx, model, stage=3).model), expected)


@torch.no_grad()
def test_an_operator_on_lists_takes_and_refuses_what_torch_does():
    plain = Tower()
    with Rank() as ctx:
        model = Run(ctx, copy.deepcopy(plain), stage=3).model
        biases, expected = ([block.up.bias for block in m.blocks] for m in (model, plain))
        for count in (1, 2, 4):
            with pytest.raises(RuntimeError, match="same number of tensors"):
                torch._foreach_add_(biases, [torch.ones(48)] * count)
        powers = (torch.stack(torch._foreach_pow(2.0, each)) for each in (biases, expected))
        assert torch.equal(*powers)


def test_arrays_that_are_gone_keep_no_unit():
    with Rank() as ctx:
        model = Run(ctx, Tower(), stage=3).model
        assert all(p.detach().numpy().any() for p in model.parameters())
        assert not is_in_memory(model.blocks[0].up.weight)


def test_a_sharded_weight_keeps_its_dtype_and_shape():
    with Rank() as ctx:
        model = Run(ctx, Tower(), stage=3).model
        assert "before shard()" in message_of(sw.InvalidInput, model.bfloat16)
        message_of(sw.InvalidInput, setattr, model.head.bias, "data", torch.zeros(3))
        assert_same_bits(weights_of(model), weights_of(Tower()))


def slow_reads(ctx):
    model = Run(ctx, Tower(), stage=3).model
    with pytest.warns(RuntimeWarning, match="gathered") as notices:
        sum(p.sum().item() for _ in range(30) for p in model.parameters())
    return len(notices)


def test_a_notice_says_once_that_gathers_on_demand_cost_much(ranks):
    assert ranks.run(2, slow_reads) == [1, 1]


def test_aliases_become_plain_tensors_on_close():
    with Rank() as ctx:
        model = Run(ctx, Tower(), stage=3).model
        alias = model.blocks[0].up.weight.data
    assert type(alias) is torch.Tensor
    alias.zero_()
    assert not model.blocks[0].up.weight.any()
