"""The result of `shard` as a torch optimizer, and the calls it adds."""

import contextlib
import gc
import io
import os
import re
import sys
import time
import warnings

import pytest
import torch
from torch.optim import lr_scheduler

import shardwise as sw
from support.checks import (
    TOLERANCE,
    assert_close,
    assert_matches,
    assert_same_bits,
    distance,
    message_of,
    reference,
)
from support.models import Bag, Branching, Net
from support.pool import Rank
from support.reference import PLAIN
from support.training import ADAMW, EVERY_RULE, LAMB, Rule, Run, train, weights_of


def test_plain_python_is_one_rank():
    with Rank() as ctx:
        run = Run(ctx, rule=LAMB)
        assert isinstance(run.opt, torch.optim.Optimizer)
        assert_close([run.train(4).outcome()], reference(train, rule=LAMB))


def two_rates(model):
    first, *rest = model.parameters()
    return [{"params": [first], "lr": 0.05}, {"params": rest}]


def warm_up(ctx, name, stage):
    run = Run(ctx, rule=Rule(name, two_rates, lr=0.01, weight_decay=0.1), stage=stage)
    scheduler = lr_scheduler.LambdaLR(run.opt, lambda step: step / 2)
    weights = []
    for _ in range(5):
        weights.append(weights_of(run.train().model))
        scheduler.step()
    return run.outcome(weights[0])


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_warm_up_from_rate_0_with_a_rate_per_group(ranks, name, stage):
    for outcome in assert_matches(ranks, 3, warm_up, name, stage):
        assert_same_bits(outcome.notes, outcome.start)


def one_cycle(optimizer):
    # It moves the first beta as well as the rate.
    return lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=8)


def scheduled(ctx, made, source):
    model = Net()
    inner = ADAMW(torch.optim if source == "torch" else ctx.optim, model)
    with warnings.catch_warnings():
        # A scheduler warns when it believes that its optimizer has not stepped.
        warnings.filterwarnings("error", message=".*lr_scheduler")
        scheduler = one_cycle(inner) if made == "before" else None
        run = Run(ctx, model, lambda optim, model: inner)
        scheduler = scheduler or one_cycle(run.opt)
        for step in range(6):
            if step == 3 and ctx is not PLAIN:
                # torch's own load swaps in new group dicts, which would orphan the scheduler.
                run.opt.load_state_dict(run.opt.state_dict())
            run.train()
            scheduler.step()
    return run.outcome()


@pytest.mark.parametrize("source", ["shardwise", "torch"])
@pytest.mark.parametrize("made", ["before", "after"])
def test_scheduler_steers_before_and_after_a_load(ranks, made, source):
    assert_matches(ranks, 2, scheduled, made, source)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume_schedule(ctx, resume):
    run = Run(ctx, rule=ADAMW)
    scheduler = one_cycle(run.opt)
    for step in range(6):
        if step == 3 and resume:
            state, dealt = through_a_file(run.opt.state_dict()), run.dealt
            run.opt.close()
            run = Run(ctx, run.model, ADAMW)
            run.opt.load_state_dict(state)
            run.dealt = dealt
            scheduler = lr_scheduler.OneCycleLR(run.opt, 0.05, total_steps=8, last_epoch=step - 1)
        run.train()
        scheduler.step()
    return run.outcome()


def test_scheduler_made_after_a_load_carries_on(ranks):
    assert_close(ranks.run(2, resume_schedule, True), reference(resume_schedule, False))


def resume(ctx, dtype, rule, stage):
    run = Run(ctx, Net().to(dtype), rule, stage=stage).train(2)
    saved = through_a_file({"model": run.model.state_dict(), "opt": run.opt.state_dict()})

    twin = Run(ctx, Net(seed=1).to(dtype), Rule(rule.name, **rule.options | {"lr": 9}), stage=stage)
    twin.model.load_state_dict(saved["model"])
    twin.opt.load_state_dict(saved["opt"])
    twin.dealt = run.dealt
    return twin.train(2).outcome(), run.train(2).outcome()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", EVERY_RULE, ids=lambda rule: rule.name)
def test_state_dict_resumes_bit_for_bit(ranks, rule, dtype):
    stage = EVERY_RULE.index(rule) % 3
    for resumed, unbroken in ranks.run(3, resume, dtype, rule, stage):
        assert_same_bits(resumed.masters, unbroken.masters)
        assert_same_bits(resumed.weights, unbroken.weights)


def test_state_dict_holds_the_loss_scale():
    with Rank() as ctx:
        run, twin = (Run(ctx, Bag(dtype=torch.float16)) for _ in range(2))
        for _ in range(3):
            run.opt.scale(run.model.loss_for({"p.0": torch.inf})).backward()
            run.opt.step()
        twin.opt.load_state_dict(through_a_file(run.opt.state_dict()))
        assert twin.opt.loss_scale == 2**14


def save_on_one_rank(ctx):
    run = Run(ctx, rule=ADAMW).train(2)
    if ctx.rank == 1:
        run.opt.load_state_dict(through_a_file(run.opt.state_dict()))
    return run.train(2).outcome()


def test_state_dict_needs_no_other_rank(ranks):
    assert_close(ranks.run(3, save_on_one_rank), reference(train, rule=ADAMW))


def saved_state(ctx, **options):
    return through_a_file(Run(ctx, **{"rule": ADAMW} | options).train().opt.state_dict())


def load_foreign_state(ctx, states):
    run = Run(ctx, rule=ADAMW).train(2)
    message = message_of(sw.InvalidInput, run.opt.load_state_dict, states[ctx.rank])
    return run.train(2).outcome(message)


@pytest.mark.parametrize(
    ("n", "order", "options"),
    [
        (3, [0, 1], {}),
        (2, [1, 0], {}),
        (2, [0, 1], {"bucket_size": 256}),
        (2, [0, 1], {"model": Branching(used_in=[0])}),
        (2, [0, 1], {"rule": LAMB}),
    ],
    ids=["rank-count", "rank", "buckets", "model", "rule"],
)
def test_state_of_another_layout_is_refused_and_changes_nothing(ranks, n, order, options):
    states = ranks.run(n, saved_state, **options)
    outcomes = ranks.run(2, load_foreign_state, [states[i] for i in order])
    assert all(re.search("layout|rank|Lamb", outcome.notes) for outcome in outcomes)
    assert_close(outcomes, reference(train, rule=ADAMW))


def first_two(model):
    return list(model.parameters())[:2]


def add_a_group(ctx, dtype, stage):
    model = Bag(dtype=dtype)
    late = list(model.parameters())[2:]
    for p in late:
        p.requires_grad_(False)
    run = Run(ctx, model, Rule("AdamW", first_two, lr=0.02), stage=stage).train(2)
    run.opt.add_param_group({"params": [p.requires_grad_() for p in late], "lr": 0.05})
    return run.train(3).outcome([group["lr"] for group in run.opt.param_groups])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_added_group_starts_fresh_and_the_others_carry_on(ranks, dtype, stage):
    for outcome in assert_matches(ranks, 3, add_a_group, dtype, stage):
        assert outcome.notes == [0.02, 0.05]


def with_closure(ctx):
    run = Run(ctx)

    def closure():
        run.opt.zero_grad()
        loss = torch.stack([run.model(batch) for batch in run.deal()]).mean()
        loss.backward()
        return loss

    return run.outcome([run.opt.step(closure).item() for _ in range(3)])


def test_closure_runs_once_and_its_loss_is_returned(ranks):
    outcomes = assert_matches(ranks, 3, with_closure)
    losses = torch.tensor([outcome.notes for outcome in outcomes]).mean(0)
    assert losses.tolist() == pytest.approx(reference(with_closure).notes, rel=1e-5)


def read_gradients(ctx, model, stage):
    run = Run(ctx, model, stage=stage, clip_norm=0.01)
    return run.opt.full_gradients(micro_batches=run.backward())


@pytest.mark.parametrize(
    "model",
    [Branching(used_in=[]), Branching(used_in=[4]), Bag(dtype=torch.float16)],
    ids=["head-unused", "head-on-one-rank", "scaled"],
)
def test_full_gradients_are_the_unscaled_unclipped_mean(ranks, model, stage):
    expected = reference(read_gradients, model, stage)
    for gradients in ranks.run(3, read_gradients, model, stage):
        assert {g.dtype for g in gradients.values()} == {torch.float32}
        assert distance(gradients, expected) < 1e-6


def scribble_on_copies(ctx):
    run = Run(ctx)
    for _ in range(4):
        count = run.backward()
        for tensor in [*run.opt.full_parameters().values(), *run.opt.full_gradients().values()]:
            tensor.zero_()
        run.opt.step(micro_batches=count)
    return run.outcome()


@pytest.mark.parametrize("n", [1, 3])
def test_full_tensors_are_copies(ranks, n):
    assert_close(ranks.run(n, scribble_on_copies), reference(train))


def two_modules(ctx, as_list):
    both = torch.nn.ModuleList([Net(), Bag()])
    opt = ctx.shard(list(both) if as_list else both, LAMB(ctx.optim, both), clip_norm=0.1)
    start = weights_of(both)
    for step in range(3):
        batches = range(6 * step + ctx.rank, 6 * step + 6, ctx.size)
        for batch in batches:
            sum(module(batch) for module in both).backward()
        opt.step(micro_batches=len(batches))
        opt.zero_grad()
    return opt.full_parameters(), start


def test_list_of_modules_is_one_model_with_numbered_names(ranks):
    expected, start = reference(two_modules, False)
    for masters, _ in ranks.run(3, two_modules, True):
        assert distance(masters, expected, start) < TOLERANCE


def side_by_side(ctx):
    ours, other = Run(ctx), Run(ctx, Bag(), ADAMW)
    for _ in range(4):
        batches = ours.deal()
        for batch in batches:
            (ours.model(batch) + other.model(batch)).backward()
        for run in (other, ours):
            run.opt.step(micro_batches=len(batches))
    return ours.outcome(), other.outcome()


def test_two_optimizers_share_a_backward(ranks):
    ours, other = zip(*ranks.run(3, side_by_side), strict=True)
    assert_close(ours, reference(train))
    assert_close(other, reference(train, Bag(), ADAMW))


def printed_plan(ctx, **options):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        run = Run(ctx, Net().bfloat16(), ADAMW, **options).train(2)
    return stderr.getvalue(), run.opt.describe()


def test_plan_is_printed_once_by_rank_0(ranks):
    (printed, plan), *others = ranks.run(3, printed_plan, verbose=True)
    assert printed.strip() == plan.strip()
    assert [printed for printed, _ in others] == ["", ""]
    assert [printed for printed, _ in ranks.run(2, printed_plan, verbose=False)] == ["", ""]


def test_plan_says_what_runs(ranks):
    _, plan = ranks.run(3, printed_plan, stage=1, threads=2)[0]
    facts = [
        "AdamW",
        "decoupled",
        r"stage\W+1",
        "3 ranks",
        "2 threads",
        "bf16|bfloat16",
        r"\d ?\w*B",
    ]
    assert [fact for fact in facts if not re.search(fact, plan)] == [], plan


def test_plan_tells_l2_decay_from_decoupled():
    with Rank() as ctx:
        plan = Run(ctx, rule=Rule("Adam", weight_decay=0.1)).opt.describe()
    assert "L2" in plan
    assert "decoupled" not in plan


def traffic(ctx, dtype):
    step = Run(ctx, Bag([(200, 512)], dtype), bucket_size=1 << 16).train(2, window=2).opt.last_step
    return step.phase, step.bytes_sent


def test_last_step_reports_traffic_and_phase(ranks):
    assert [phase for phase, _ in ranks.run(2, traffic, torch.float32)] == ["exact"] * 2
    # Gradients and weights both travel in their own dtype.
    fp32, bf16 = (ranks.run(2, traffic, dtype)[0][1] for dtype in (torch.float32, torch.bfloat16))
    assert fp32 == pytest.approx(4 * 102_400, rel=0.05)
    assert bf16 == pytest.approx(2 * 102_400, rel=0.05)


def bytes_per_parameter(ctx, dtype, stage):
    run = Run(ctx, Bag([(300, 512)], dtype), ADAMW, stage=stage, bucket_size=3 << 12).train()
    memory = run.opt.memory
    return [size / (300 * 512) for size in (memory.weights, memory.state, memory.gradients)]


def test_each_stage_shards_what_it_promises(ranks, stage):
    for weights, state, gradients in ranks.run(3, bytes_per_parameter, torch.bfloat16, stage):
        assert weights == pytest.approx(2, rel=0.05)
        assert state == pytest.approx(12 / 3 if stage else 12, rel=0.05)  # master and two moments
        assert gradients <= 1.05 * (4 / 3 if stage == 2 else 4 + 4 / 3)


def test_close_gives_the_model_back():
    with Rank() as ctx:
        run = Run(ctx).train()
        run.backward()
        trained = weights_of(run.model)
        run.opt.close()
        assert_same_bits(weights_of(run.model), trained)

        plain = Net()
        plain.load_state_dict(run.model.state_dict())
        for model in (run.model, plain):
            model(0).backward()
        assert torch.equal(run.model.first.weight.grad, plain.first.weight.grad)
        with pytest.raises(sw.Error, match="close"):
            run.opt.step()


def usage_over_ten_lives(ctx, stage):
    model, usage = Bag([(1 << 20,)], torch.bfloat16), []
    for life in range(10):
        # `ctx` keeps each optimizer referenced, so only close can be what frees its memory.
        opt = ctx.shard(model, ADAMW(ctx.optim, model), stage=stage)
        model.p[0].sum().backward()
        opt.step()
        opt.close()
        gc.collect(0)
        if life == 9:
            time.sleep(1)  # Closing only tells the optimizer's threads to end.
        with open("/proc/self/statm") as statm:
            resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        usage.append((resident, *(len(os.listdir(f"/proc/self/{d}")) for d in ("fd", "task"))))
    return usage, len(model.p[0]._post_accumulate_grad_hooks or ())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stage", [0, 2])
def test_ten_optimizers_in_a_row_leave_nothing_behind(ranks, stage):
    for usage, hooks in ranks.run(2, usage_over_ten_lives, stage):
        resident, files, threads = (last - third for third, last in zip(*usage[2::7], strict=True))
        # Seven leaked optimizers would hold 56 MiB or more.
        assert resident < 24 << 20
        assert files <= 0
        assert threads <= 0
        assert hooks == 0
