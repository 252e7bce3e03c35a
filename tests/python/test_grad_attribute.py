"""What users do to `p.grad` has its usual effect: clearing, scaling and assigning it."""

import pytest
import torch

import shardwise as sw
from support.checks import assert_close, assert_matches, assert_same_bits, message_of, reference
from support.models import Bag, Net
from support.pool import Rank
from support.training import ADAMW, Run, train


def test_placeholder_describes_the_gradient_until_it_is_cleared():
    with Rank() as ctx:
        run = Run(ctx, Net().bfloat16())
        run.backward()
        for p in run.model.parameters():
            assert (p.grad.shape, p.grad.dtype, p.grad.device) == (p.shape, p.dtype, p.device)
            assert repr(p.grad)  # debuggers and loggers print it
        run.opt.step()
        run.opt.zero_grad()
        assert all(p.grad is None for p in run.model.parameters())


def zero_optimizer(run):
    run.opt.zero_grad()


def zero_optimizer_in_place(run):
    run.opt.zero_grad(set_to_none=False)


def zero_model(run):
    run.model.zero_grad()


def zero_model_in_place(run):
    run.model.zero_grad(set_to_none=False)


def clear_one(run):
    run.model.first.weight.grad = None


def divide_all(run):
    for p in run.model.parameters():
        p.grad.div_(4)


def divide_one(run):
    run.model.first.weight.grad.div_(4)


def call_autograd_grad(run):
    torch.autograd.grad(run.model(99), list(run.model.parameters()))


def read_full_gradients(run):
    run.opt.full_gradients()


def evaluate(run):
    with torch.no_grad():
        run.model(99)


def interfere(ctx, action, then_backward, **options):
    run = Run(ctx, **options)
    count = run.backward()
    action(run)
    if then_backward:
        count += run.backward()
    run.opt.step(micro_batches=count)
    run.opt.zero_grad()
    return run.train().outcome()


ACTIONS = [
    zero_optimizer,
    zero_optimizer_in_place,
    zero_model,
    zero_model_in_place,
    clear_one,
    divide_all,
    divide_one,
    call_autograd_grad,
    read_full_gradients,
    evaluate,
]


@pytest.mark.parametrize("action", ACTIONS)
def test_action_between_backward_calls_acts_as_in_torch(ranks, action, stage):
    assert_matches(ranks, 3, interfere, action, then_backward=True, stage=stage)


@pytest.mark.parametrize("action", ACTIONS)
def test_action_before_step_acts_as_in_torch(ranks, action):
    assert_matches(ranks, 2, interfere, action, then_backward=False)


@pytest.mark.parametrize("action", [zero_model, clear_one, zero_model_in_place])
def test_a_cleared_gradient_stops_decay_and_a_zeroed_one_does_not(ranks, action):
    assert_matches(ranks, 2, interfere, action, then_backward=False, rule=ADAMW)


def discard_local_sums(ctx, action, stage):
    run = Run(ctx, stage=stage)
    with run.opt.no_sync():
        run.backward()
    action(run)
    return run.train(2).outcome()


@pytest.mark.parametrize("action", [zero_optimizer, zero_model, divide_one])
def test_action_reaches_gradients_held_back_by_no_sync(ranks, action, stage):
    assert_matches(ranks, 3, discard_local_sums, action, stage)


def discard_overflow(ctx, action):
    run = Run(ctx)
    (run.model(99) * torch.inf).backward()
    action(run)
    return run.train(2).outcome()


@pytest.mark.parametrize("action", [zero_optimizer, zero_model, zero_model_in_place])
def test_a_discarded_non_finite_gradient_leaves_no_trace(ranks, action):
    assert_matches(ranks, 2, discard_overflow, action)


def interfere_on_one_rank(ctx, action, stage):
    run = Run(ctx, stage=stage)
    run.backward()
    if ctx.rank == 1:
        action(run)
    return run.outcome(message_of(sw.InvalidInput, run.opt.step))


@pytest.mark.parametrize("action", [clear_one, divide_one])
def test_ranks_that_treat_a_gradient_differently_get_an_error(ranks, action, stage):
    for outcome in ranks.run(3, interfere_on_one_rank, action, stage):
        assert "grad" in outcome.notes
        assert_same_bits(outcome.weights, outcome.start)


def write_by_hand(ctx, then_backward, stage):
    run = Run(ctx, Bag(), stage=stage)
    for _ in range(3):
        batches = run.deal()
        for batch in batches:
            for name, gradient in run.model.gradients(batch).items():
                p = run.model.get_parameter(name)
                p.grad = gradient if p.grad is None else p.grad + gradient
        if then_backward:
            # Leaves the other tensors to be swept up by step.
            run.model.loss_for({"p.0": 0.1 * len(batches)}).backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()


@pytest.mark.parametrize("then_backward", [False, True])
def test_gradient_written_by_hand_is_used(ranks, then_backward, stage):
    assert_matches(ranks, 3, write_by_hand, then_backward, stage)


def replace_one(ctx, stage):
    run = Run(ctx, stage=stage)
    count = run.backward()
    run.model.first.weight.grad = torch.full_like(run.model.first.weight, 0.01 * count)
    run.opt.step(micro_batches=count)
    return run.outcome()


def test_assigning_a_gradient_replaces_the_one_taken(ranks, stage):
    assert_matches(ranks, 3, replace_one, stage)


def out_of_memory(gradient):
    raise MemoryError


class Fragile(Net):
    """The backward of micro-batch 99 raises after `second` has delivered its gradients."""

    def body(self, x, batch):
        x = self.first(x).tanh()
        if batch == 99:
            x.register_hook(out_of_memory)
        return self.second(x).tanh()


def recover(ctx, action, stage):
    run = Run(ctx, Fragile(), stage=stage, bucket_size=1).train()
    run.backward()
    with pytest.raises(MemoryError):
        run.model(99).backward()
    action(run)
    return run.train(2).outcome()


@pytest.mark.parametrize("action", [zero_optimizer, zero_model])
def test_zero_grad_recovers_from_a_backward_that_raised(ranks, action, stage):
    assert_matches(ranks, 3, recover, action, stage)


def never_zero(ctx):
    run = Run(ctx)
    for _ in range(4):
        run.opt.step(micro_batches=run.backward())
    return run.outcome()


def test_step_consumes_the_gradients(ranks):
    assert_close(ranks.run(3, never_zero), reference(train))
