"""`exchange_bits` under PyTorch's habits. The C++ tests have the matrix of stages and dtypes."""

import copy

import pytest
import torch
from torch.nn.functional import pad

import shardwise as sw
from shardwise.cli import main
from support.checks import TOLERANCE, assert_in_step, assert_same_bits, distance, message_of
from support.models import Bag, Net
from support.optimizers import Layerwise, Own
from support.training import ADAMW, SGD, Run, weights_of

STEPS = 4
each_width = pytest.mark.parametrize("bits", [16, 8])


class Exchange:
    """One tensor's exchange in one process, from the formulas."""

    def __init__(self, bits):
        self.bits, self.errors = bits, {}

    def __call__(self, sums):
        return self.send(sum(self.send(x, group) for group, x in enumerate(sums)), "server")

    def send(self, x, sender):
        if self.bits == 16:
            return x.bfloat16().float()
        due = x + self.errors.get(sender, 0)
        blocks = pad(due.flatten(), (0, -x.numel() % 128)).view(-1, 128)
        most = blocks.abs().amax(1, keepdim=True)
        near = most.bfloat16()
        scale = torch.where(near < most, near.nextafter(2 * near), near).float()
        sent = scale * ((127 * (blocks / scale)).round() / 127)
        sent = sent.flatten()[: x.numel()].view_as(x)
        self.errors[sender] = due - sent
        return sent


class Halves:
    """A list of a built-in and a custom optimizer."""

    def __call__(self, optim, model):
        parameters = list(model.parameters())
        return [optim.SGD(parameters[::2], lr=0.5), Layerwise(parameters[1::2], lr=0.02)]


def clip_norm(parameters):
    torch.nn.utils.clip_grad_norm_(parameters, 0.1)


def clip_value(parameters):
    torch.nn.utils.clip_grad_value_(parameters, 0.01)


def scale_each(parameters):
    for number, parameter in enumerate(parameters):
        parameter.grad.mul_(0.3 + number)


def square(parameters):
    for parameter in parameters:
        parameter.grad.mul_(parameter.grad.abs())


def train(ctx, rule, edit=None, **options):
    run = Run(ctx, Bag(), rule, **options)
    for _ in range(STEPS):
        run.backward(ctx.size)
        if edit:
            edit(run.model.parameters())
        run.opt.step()
        run.opt.zero_grad()
    return run.outcome()


def simulate(rule, bits, groups, group_size, edit=None):
    model = Bag()
    made = rule(torch.optim, model)
    exchanges = {name: Exchange(bits) for name, _ in model.named_parameters()}
    ranks = groups * group_size
    for step in range(STEPS):
        each = [model.gradients(step * ranks + rank) for rank in range(ranks)]
        for name, parameter in model.named_parameters():
            starts = range(0, ranks, group_size)
            sums = [sum(g[name] for g in each[at : at + group_size]) for at in starts]
            parameter.grad = exchanges[name](sums) / ranks
        if edit:
            edit(model.parameters())
        for optimizer in made if isinstance(made, list) else [made]:
            optimizer.step()
    return weights_of(model)


def assert_follows(outcomes, expected):
    assert_in_step(outcomes)
    assert distance(outcomes[0].masters, expected, outcomes[0].start) < TOLERANCE


@each_width
@pytest.mark.parametrize(("rule", "stage"), [(Own(Layerwise, lr=0.02), 3), (Halves(), 2)])
def test_any_optimizer_steps_on_the_rounded_mean(four_ranks, rule, stage, bits):
    outcomes = four_ranks.run(4, train, rule, stage=stage, shard_group_size=2, exchange_bits=bits)
    assert_follows(outcomes, simulate(rule, bits, 2, 2))


@each_width
@pytest.mark.parametrize("edit", [clip_norm, clip_value, scale_each, square])
def test_edits_of_p_grad_follow_the_exchange(four_ranks, edit, bits):
    outcomes = four_ranks.run(3, train, SGD, edit, stage=0, exchange_bits=bits)
    assert_follows(outcomes, simulate(SGD, bits, 3, 1, edit))


def train_with_scaler(ctx):
    run = Run(ctx, Bag(), SGD, stage=0, exchange_bits=8)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(STEPS):
        if step == 2:
            first = next(run.model.parameters())
            scaler.scale(run.model(99) + first.sum() * torch.inf).backward()
            scaler.step(run.opt)
            scaler.update(65536.0)
            run.model.zero_grad()
        scaler.scale(run.model(*run.deal(ctx.size))).backward()
        scaler.step(run.opt)
        scaler.update()
        run.model.zero_grad()
    return run.outcome()


def test_a_step_that_grad_scaler_skips_leaves_the_errors_alone(four_ranks):
    assert_follows(four_ranks.run(3, train_with_scaler), simulate(SGD, 8, 3, 1))


def restart(ctx, rule, path, by_state_dict):
    options = {"shard_group_size": 2, "exchange_bits": 8}
    run = Run(ctx, Net(), rule, **options).train(2, 4)
    run.opt.save(path)
    weights, state = copy.deepcopy((run.model.state_dict(), run.opt.state_dict()))
    unbroken = run.train(2, 4).outcome()
    run = Run(ctx, Net(seed=1), rule, **options)
    if by_state_dict:
        run.model.load_state_dict(weights)
        run.opt.load_state_dict(state)
    else:
        run.opt.load(path)
    run.deal(8)
    return run.train(2, 4).outcome().masters, unbroken.masters


@pytest.mark.parametrize("by_state_dict", [False, True])
@pytest.mark.parametrize("rule", [ADAMW, Own(Layerwise, lr=0.02), Halves()])
def test_8_bits_resume_exactly(four_ranks, tmp_path, rule, by_state_dict):
    for resumed, unbroken in four_ranks.run(4, restart, rule, tmp_path, by_state_dict):
        assert_same_bits(resumed, unbroken)


def share_state(ctx, path):
    run = Run(ctx, Net(), ADAMW, stage=0, exchange_bits=8).train()
    run.opt.save(path / "run")
    names = set(run.opt.full_state_dict()["state"][0]) | set(run.opt.state[run.model.first.bias])
    states = [None] * ctx.size
    torch.distributed.all_gather_object(states, run.opt.state_dict(), group=ctx.group)
    return names, message_of(sw.InvalidInput, run.opt.load_state_dict, states[ctx.rank - 1])


def test_the_errors_are_each_ranks_own_and_no_part_of_torchs_state(four_ranks, tmp_path):
    torchs = {"step", "exp_avg", "exp_avg_sq"}
    for names, refusal in four_ranks.run(2, share_state, tmp_path):
        assert names == torchs
        assert "each worker has its own 'exchange_worker_error'" in refusal
    main(["export", str(tmp_path / "run"), str(tmp_path), "--optimizer"])
    assert set(torch.load(tmp_path / "optimizer.pt")["state"][0]) == torchs


def test_bits_that_cannot_be_honoured_are_named():
    model = Net()
    for bits, message in [(4, "must be 32, 16 or 8, but is 4"), ("8", "must be a whole number")]:
        with pytest.raises(sw.InvalidInput, match=f"exchange_bits {message}"):
            sw.shard(model, sw.optim.AdamW, exchange_bits=bits)
    with pytest.raises(sw.InvalidInput, match="exchange_bits is for an optimizer"):
        sw.shard(model, None, stage=3, exchange_bits=8)
    opt = sw.shard(model, sw.optim.AdamW, exchange_bits=16, verbose=False)
    model(0).backward()
    with pytest.warns(RuntimeWarning, match="exchange_bits=16 has no effect"):
        opt.step()
    opt.close()


def after_a_spike(ctx):
    run = Run(ctx, Bag(), SGD, stage=0, exchange_bits=8, clip_norm=1)
    for size in (1e6, 0.1):
        (size * run.model(ctx.rank)).backward()
        run.opt.step()
        run.opt.zero_grad()
    return run.opt.last_step.grad_norm


def test_a_clipped_spike_does_not_return(ranks):
    mean = torch.cat([gradient.flatten() for gradient in Bag().exact_mean(2).values()])
    assert ranks.run(2, after_a_spike)[0] == pytest.approx(0.1 * mean.norm().item(), rel=0.5)
