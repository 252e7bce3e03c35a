"""A model cut into pipeline stages trains as the unsplit model does."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.functional import cross_entropy

import shardwise as sw
from shardwise.cli import main
from support.checks import TOLERANCE, assert_same_bits, distance, message_of
from support.models import Block, fill
from support.muon import Muon
from support.optimizers import Clipping, Layerwise, Noisy, Own
from support.reference import PLAIN
from support.training import ADAMW, LAMB, Rule, weights_of

SGD = Rule("SGD", lr=0.1)
OWN = Own(Layerwise, lr=0.02)
VOCABULARY, WIDTH, DEPTH, ROWS = 29, 24, 4, 8


class Part(nn.Module):
    """Part `index` of `count`, with the unsplit model's names."""

    def __init__(self, index=0, count=1, tie=True):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(i): Block(WIDTH) for i in range(DEPTH)})
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if tie:
            self.head.weight = self.embed.weight
        fill(self)
        for i in range(DEPTH):
            if i * count // DEPTH != index:
                del self.blocks[str(i)]
        self.embed = self.embed if index == 0 else None
        self.head = self.head if index == count - 1 else None
        self.tied = [m.weight for m in (self.embed, self.head) if m and tie and count > 1]

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def loss_of(logits, targets):
    return cross_entropy(logits.float(), targets)


def data(numbers):
    """Tokens and targets of these micro-batches."""
    seeds = (torch.Generator().manual_seed(number) for number in numbers)
    return torch.cat([torch.randint(VOCABULARY, (2, ROWS), generator=s) for s in seeds], dim=1)


@functools.cache
def grid(size, stages):
    """This rank's data-parallel group and pipeline, which all of the pool's ranks must make."""
    ranks = torch.arange(size).view(stages, -1)
    groups = (dist.new_subgroups_by_enumeration(lines.tolist())[0] for lines in (ranks, ranks.t()))
    return tuple(groups)


class Piped:
    """With one stage, the unsplit model in a plain loop."""

    def __init__(
        self, ctx, rule=SGD, stages=2, window=4, schedule="1F1B", dtype=None, tie=True, **options
    ):
        self.ctx, self.window, self.dealt = ctx, window, 0
        self.width = ctx.size // stages
        self.index, self.column = divmod(ctx.rank, self.width)
        self.model = options.pop("model", None) or Part(self.index, stages, tie).to(dtype)
        self.start = weights_of(self.model)
        self.count, self.schedule = window // self.width, None
        if stages > 1:
            group, line = grid(ctx.size, stages)
            options = {"group": group, "model_group": line, "tied": self.model.tied} | options
        optimizer = rule(ctx.optim, self.model)
        self.opt = ctx.shard(self.model, optimizer, **{"bucket_size": 768} | options)
        if stages > 1:
            stage = pipelining.PipelineStage(
                self.model, self.index, stages, torch.device("cpu"), group=line
            )
            self.averages = schedule == "GPipe"
            self.schedule = getattr(pipelining, f"Schedule{schedule}")(
                stage, self.count, self.loss, scale_grads=self.averages
            )

    def loss(self, logits, targets):
        return self.opt.scale(loss_of(logits, targets))

    def backward(self):
        """Returns the `micro_batches` for the step."""
        first, self.dealt = self.dealt, self.dealt + self.window
        numbers = range(first + self.column, self.dealt, self.width)
        if self.schedule is None:
            for tokens, targets in (data([number]) for number in numbers):
                self.loss(self.model(tokens), targets).backward()
            return self.count
        tokens, targets = data(numbers)
        inputs = [tokens] if self.model.embed else []
        self.schedule.step(*inputs, target=targets if self.model.head else None)
        return 1 if self.averages else self.count

    def train(self, steps):
        for _ in range(steps):
            self.opt.step(micro_batches=self.backward())
            self.opt.zero_grad()
        return self


def train(ctx, rule, steps=3, load=None, save=None, **options):
    run = Piped(ctx, rule, **options)
    if load:
        run.dealt = run.opt.load(load)
    run.train(steps)
    if save:
        run.opt.save(save, run.dealt)
    return run.opt.full_parameters(), getattr(run.opt, "last_step", None)


def joined(parts, tie=True):
    """The stages' tensors as the unsplit model's. All copies of one must be equal."""
    whole = {}
    for part in parts:
        for name, tensor in part.items():
            name = "embed.weight" if tie and name == "head.weight" else name
            assert torch.equal(whole.setdefault(name, tensor), tensor), name
    return whole


def assert_trains_as_unsplit(results, rule, steps=3, tie=True, **options):
    expected, _ = train(PLAIN, rule, steps, stages=1, tie=tie, **options)
    actual = joined((weights for weights, _ in results), tie)
    assert distance(actual, expected, weights_of(Part(tie=tie))) < TOLERANCE


def count_gathers(ctx, **options):
    run = Piped(ctx, stage=3, **options).train(2)
    return run.opt.last_step.bytes_sent


def test_stage_3_gathers_a_part_once_for_all_micro_batches(four_ranks):
    kept, each_time = (four_ranks.run(4, count_gathers, reshard_after=r) for r in (None, "forward"))
    assert kept == four_ranks.run(4, count_gathers, reshard_after="step")
    assert all(less < more for less, more in zip(kept, each_time, strict=True))


@pytest.mark.parametrize(
    ("rule", "options"),
    [(LAMB, {}), (OWN, {"schedule": "GPipe"}), (ADAMW, {"reshard_after": "forward"})],
    ids=["LAMB", "custom", "forward"],
)
def test_stage_3_trains_and_resumes(rule, options, four_ranks, tmp_path):
    options = options | {"stage": 3, "clip_norm": 0.1}
    four_ranks.run(4, train, rule, steps=1, save=tmp_path / "run", **options)
    options |= {"offload": "disk", "offload_dir": tmp_path}
    results = four_ranks.run(4, train, rule, steps=2, load=tmp_path / "run", **options)
    assert_trains_as_unsplit(results, rule, clip_norm=0.1)


def from_meta(ctx):
    def init_fn(module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.1)

    torch.manual_seed(ctx.rank)
    model = Part(ctx.rank // 2, 2)
    if ctx.rank < 2:  # The stages then differ in their numbers of units.
        del model.blocks["0"]
    model.to("meta")
    model.tied = [(model.embed or model.head).weight]
    return Piped(ctx, model=model, stage=3, init_fn=init_fn).train(1).opt.full_parameters()


def test_stage_3_starts_tied_weights_alike_from_the_meta_device(four_ranks):
    first, _, last, _ = four_ranks.run(4, from_meta)
    assert torch.equal(first["embed.weight"], last["head.weight"])


def gradients(ctx, **options):
    run = Piped(ctx, **options)
    count = run.backward()
    first = run.opt.full_gradients(micro_batches=count)
    if ctx is not PLAIN:
        assert_same_bits(run.opt.full_gradients(micro_batches=count), first)
    return first


@pytest.mark.parametrize(
    ("schedule", "count"), [("GPipe", 1), ("GPipe", 2), ("GPipe", 8), ("1F1B", 2), ("1F1B", 8)]
)
def test_each_stages_gradient_is_the_unsplit_models(four_ranks, schedule, count, stage):
    if count == 1 and torch.__version__ < "2.11":
        pytest.skip("an older torch's GPipe needs as many micro-batches as stages")
    parts = four_ranks.run(4, gradients, schedule=schedule, window=2 * count, stage=stage)
    assert distance(joined(parts), gradients(PLAIN, stages=1, window=2 * count)) < TOLERANCE


@pytest.mark.parametrize("rule", [SGD, LAMB, OWN], ids=["SGD", "Lamb", "own"])
def test_a_tied_weight_counts_once_in_the_norm_and_stays_equal(four_ranks, rule, stage):
    results = four_ranks.run(4, train, rule, stage=stage, clip_norm=0.1)
    assert_trains_as_unsplit(results, rule, clip_norm=0.1)
    assert len({(report.grad_norm, report.clip_factor) for _, report in results}) == 1
    assert results[0][1].clip_factor < 1


def test_tied_copies_round_their_compact_state_alike(four_ranks):
    results = four_ranks.run(4, train, LAMB, state_bits=8)
    first, last = results[0][0]["embed.weight"], results[-1][0]["head.weight"]
    assert torch.equal(first, last) and not torch.equal(first, Part().embed.weight)


def test_tied_weights_take_16_exchange_bits_but_not_8(four_ranks):
    options = {"stage": 0, "steps": 1}
    expected, _ = train(PLAIN, SGD, 1, stages=1)
    results = four_ranks.run(4, train, SGD, exchange_bits=16, **options)
    # The gradient is rounded twice, each time by at most 2^-8 of an element.
    error = distance(joined(weights for weights, _ in results), expected, weights_of(Part()))
    assert TOLERANCE < error < 2**-7
    for message in four_ranks.run(4, refuse_8_bits):
        assert "use exchange_bits=16" in message


def refuse_8_bits(ctx):
    return message_of(sw.InvalidInput, Piped, ctx, stage=0, exchange_bits=8)


def all_matrices(model):
    """The tied weight is Muon's too. Every stage has both groups."""
    by_rule = {
        use: [p for p in model.parameters() if (p.ndim == 2) == use] for use in (True, False)
    }
    return [{"params": members, "use_muon": use} for use, members in by_rule.items()]


def test_muon_keeps_tied_copies_equal(four_ranks):
    rule = Muon(all_matrices, ns_fp32=True, adamw_eps=1e-3)
    actual = joined(weights for weights, _ in four_ranks.run(4, train, rule))
    assert distance(actual, train(PLAIN, rule, stages=1)[0], weights_of(Part())) < 1e-4


@pytest.mark.parametrize("tie", [True, False])
def test_three_stages_of_one_rank(ranks, tie):
    results = ranks.run(3, train, LAMB, stages=3, tie=tie, group=None, clip_norm=0.1)
    assert_trains_as_unsplit(results, LAMB, tie=tie, clip_norm=0.1)


def test_the_group_follows_from_the_model_groups(four_ranks):
    assert_trains_as_unsplit(four_ranks.run(4, train, SGD, group=None), SGD)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_stages_give_the_unsplit_bits(four_ranks, dtype, stage):
    options = {"dtype": dtype, "tie": False, "window": 8, "clip_norm": 0.1}
    options["loss_scale"] = 256 if dtype == torch.float16 else None
    [(expected, _)] = four_ranks.run(1, train, ADAMW, stages=1, **options)
    results = four_ranks.run(4, train, ADAMW, stage=stage, **options)
    assert_same_bits(joined((weights for weights, _ in results), tie=False), expected)


def accumulate(ctx, **options):
    run = Piped(ctx, **options)
    for _ in range(2):
        with run.opt.no_sync():
            count = run.backward()
        if ctx is not PLAIN:
            run.opt.full_gradients()
        run.opt.step(micro_batches=count + run.backward())
        run.opt.zero_grad()
    return run.opt.full_parameters(), None


def test_accumulation_over_several_schedules(four_ranks, stage):
    assert_trains_as_unsplit(four_ranks.run(4, accumulate, stage=stage), SGD, steps=2, window=8)


def interleaved(ctx, schedule, stage):
    group, line = grid(ctx.size, 2)
    parts = [Part(index, 4) for index in (ctx.rank // 2, ctx.rank // 2 + 2)]
    tied = [weight for part in parts for weight in part.tied]
    places = {"group": group, "model_group": line, "tied": tied}
    opt = ctx.shard(parts, lambda p: sw.optim.SGD(p, lr=0.1), stage=stage, **places)
    stages = [
        pipelining.PipelineStage(part, ctx.rank // 2 + 2 * i, 4, torch.device("cpu"), group=line)
        for i, part in enumerate(parts)
    ]
    run = getattr(pipelining, schedule)(stages, 4, loss_of)
    for step in range(3):
        tokens, targets = data(range(8 * step + ctx.rank % 2, 8 * step + 8, 2))
        run.step(tokens) if ctx.rank < 2 else run.step(target=targets)
        opt.step()
        opt.zero_grad()
    return {name.partition(".")[2]: w for name, w in opt.full_parameters().items()}, None


@pytest.mark.parametrize("schedule", ["ScheduleInterleaved1F1B", "ScheduleInterleavedZeroBubble"])
@pytest.mark.parametrize("stage", [2, 3])
def test_several_stages_on_one_rank(four_ranks, schedule, stage):
    assert_trains_as_unsplit(four_ranks.run(4, interleaved, schedule, stage), SGD, window=8)


def overflow_in_the_first_stage(ctx):
    run = Piped(ctx, ADAMW)
    if ctx.rank == 1:
        handle = run.model.blocks["0"].up.bias.register_hook(lambda g: g * torch.inf)
    skipped = run.train(1).opt.last_step.skipped
    assert_same_bits(weights_of(run.model), run.start)
    if ctx.rank == 1:
        handle.remove()
    return skipped, run.train(1).opt.last_step.skipped


def test_all_stages_skip_together(four_ranks):
    assert four_ranks.run(4, overflow_in_the_first_stage) == [(True, False)] * 4


def noisy(ctx):
    torch.manual_seed(ctx.rank)
    return train(ctx, Own(Noisy), needs="tensor")[0]


def test_tied_copies_stay_equal_under_random_numbers(four_ranks):
    assert len(joined(four_ranks.run(4, noisy))) == len(weights_of(Part()))


def test_compression_within_each_stage(four_ranks, tmp_path):
    rule, options = Rule("OneBitAdam", lr=1e-3, freeze_step=3), {"stage": 0, "tie": False}
    warm_up = four_ranks.run(4, train, rule, save=tmp_path, **options)
    [(expected, _), _] = four_ranks.run(2, train, rule, stages=1, **options)
    assert_same_bits(joined((weights for weights, _ in warm_up), tie=False), expected)
    unbroken = four_ranks.run(4, train, rule, 7, **options)
    four_ranks.run(4, train, rule, 2, tmp_path, tmp_path, **options)
    for (weights, report), (theirs, _) in zip(
        four_ranks.run(4, train, rule, 2, tmp_path, **options), unbroken, strict=True
    ):
        assert report.phase == "compressed"
        assert_same_bits(weights, theirs)


@pytest.mark.parametrize("rule", [LAMB, OWN], ids=["Lamb", "own"])
def test_checkpoints_move_between_pipelines_and_the_unsplit_model(four_ranks, tmp_path, rule):
    options = {"load": tmp_path, "save": tmp_path, "steps": 1, "clip_norm": 0.1}
    four_ranks.run(4, train, rule, **options | {"load": None})
    four_ranks.run(4, train, rule, stage=0, **options)
    four_ranks.run(2, train, rule, stages=1, stage=3, **options)
    four_ranks.run(4, train, rule, stages=4, **options)
    results = four_ranks.run(4, train, rule, stage=1, **options)
    assert_trains_as_unsplit(results, rule, steps=5, clip_norm=0.1)

    from safetensors.torch import load_file

    main(["export", str(tmp_path), str(tmp_path / "plain"), "--optimizer"])
    exported = load_file(tmp_path / "plain" / "model.safetensors")
    Part().load_state_dict(exported)
    assert_same_bits(joined([exported]), joined(weights for weights, _ in results))
    state = torch.load(tmp_path / "plain" / "optimizer.pt")["state"]
    assert len(state) == len(weights_of(Part()))


def save_both_ways(ctx, root, stages):
    run = Piped(ctx, ADAMW, stages).train(1)
    run.opt.save(root / "waited")
    handle = run.opt.save(root / "background", wait=False)
    run.train(1)
    handle.wait()


@pytest.mark.parametrize("stages", [2, 4])
def test_a_save_in_the_background_writes_the_same_bytes(four_ranks, tmp_path, stages):
    four_ranks.run(4, save_both_ways, tmp_path, stages)
    waited, background = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("waited", "background")
    )
    assert len(waited) == 5
    assert background == waited


def same_names(ctx, folder):
    """As with two Sequentials that both count from 0."""
    group, line = grid(ctx.size, 2)
    weights = []
    for seed in (ctx.rank // 2, 9):
        model = fill(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), seed)
        opt = ctx.shard(model, sw.optim.AdamW, group=group, model_group=line)
        opt.load(folder) if weights else opt.save(folder)
        weights.append(opt.full_parameters())
    assert_same_bits(*weights)


def test_stages_whose_names_clash_resume_in_the_same_cut(four_ranks, tmp_path):
    four_ranks.run(4, same_names, tmp_path)


def refusals(ctx, folder):
    def refused(*args, **options):
        return message_of(sw.InvalidInput, Piped, ctx, *args, **options)

    last = ctx.rank >= 2
    messages = {
        "needs='tensor'": refused(Own(Clipping)),
        "compressed": refused(Rule("OneBitAdam")),
        "only stage 0": refused(**{"tied": None} if last else {}),
        "must be alike": refused(dtype=torch.bfloat16 if last else None),
        "clip_norm": refused(clip_norm=1 if last else 2),
        "grid": refused(group=ctx.group),
        "a parameter of this model": refused(tied=[torch.zeros(3)]),
    }
    run = Piped(ctx)
    count = run.backward()
    messages["micro_batches"] = message_of(sw.InvalidInput, run.opt.step, micro_batches=1 + last)
    run.opt.param_groups[0]["lr"] = 0.5 if last else 0.1
    messages["lr=0.5"] = message_of(sw.InvalidInput, run.opt.step)
    run.opt.param_groups[0]["lr"] = 0.1
    call = functools.partial(run.opt.save, folder) if last else run.opt.step
    messages["called save"] = message_of(sw.InvalidInput, call)
    run.opt.step(micro_batches=count)
    return run.train(2).opt.full_parameters(), messages


def test_what_cannot_work_is_refused_on_every_stage(four_ranks, tmp_path):
    results = four_ranks.run(4, refusals, tmp_path)
    for _, messages in results:
        for words, message in messages.items():
            assert words in message
    assert_trains_as_unsplit(results, SGD)


def state_on_one_rank(ctx):
    def rule(optim, model):
        optimizer = optim.AdamW(model.parameters())
        if ctx.rank == 3:
            sum(p.sum() for p in model.parameters()).backward()
            optimizer.step()
        return optimizer

    return message_of(sw.InvalidInput, Piped, ctx, rule)


def test_state_that_one_rank_of_a_stage_has_is_named_on_all(four_ranks):
    for message in four_ranks.run(4, state_on_one_rank):
        assert "has optimizer state for parameter 0, at step 1" in message


def test_tied_needs_a_model_group():
    model = Part()
    with pytest.raises(sw.InvalidInput, match="model_group"):
        sw.shard(model, sw.optim.AdamW, tied=[model.embed.weight])


def use_gradients(ctx):
    run = Piped(ctx)
    run.backward()
    own = next(run.model.blocks.parameters())
    with pytest.warns(RuntimeWarning, match="this pipeline stage only"):
        norm = own.grad.norm()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    return (
        norm,
        message_of(sw.InvalidInput, run.model.tied[0].grad.norm),
        message_of(sw.InvalidInput, scaler.step, run.opt),
    )


def test_p_grad_is_of_its_own_stage_and_what_needs_the_others_is_refused(four_ranks):
    whole = Piped(PLAIN, stages=1)
    whole.backward()
    for rank, (norm, of_tied, of_scaler) in enumerate(four_ranks.run(4, use_gradients)):
        expected = whole.model.blocks[str(rank // 2 * 2)].norm.weight.grad.norm() / 2
        torch.testing.assert_close(norm, expected)
        assert "other pipeline stages" in of_tied
        assert "loss_scale='dynamic'" in of_scaler
