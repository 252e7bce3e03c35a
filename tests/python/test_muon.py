"""`sw.optim.Muon`. The C++ tests have its owners' exchange on every mesh and on a GPU."""

import copy
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.optim import _newton_schulz
from support.checks import assert_in_step, assert_same_bits, distance, message_of, reference
from support.models import Bag, Branching, Tower, randn
from support.muon import Muon, orthogonalized
from support.training import Run, resumed, train

MATRICES = ((37, 19), (24, 70), (33, 33), (5, 7))
has_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


def torchs(_optim, model):
    return torch.optim.Muon(model.parameters(), lr=0.02)


def error_of(outcome, expected):
    return distance(outcome.masters, expected.masters, expected.start)


def everywhere(ctx, model, folder):
    outcomes = []
    # The offloads take turns, so that each meets every stage on one of the three rank counts.
    for stage in range(4):
        offload = (None, "cpu", "disk")[(stage + ctx.size) % 3]
        place = {"stage": stage, "offload": offload}
        place["offload_dir"] = folder if offload == "disk" else None
        outcomes.append(train(ctx, copy.deepcopy(model), Muon(), **place))
    return outcomes


@has_torchs
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_is_as_close_to_fp64_as_torchs_and_has_the_same_bits_everywhere(dtype, ranks, tmp_path):
    model = Bag(MATRICES, dtype)
    exact = reference(train, model, Muon())
    outcomes = [
        o for n in (1, 2, 3) for all_ in ranks.run(n, everywhere, model, tmp_path) for o in all_
    ]
    assert_in_step(outcomes)
    # Two roundings of one formula differ in their errors by chance.
    assert error_of(outcomes[0], exact) < 1.1 * error_of(reference(train, model, torchs), exact)


@has_torchs
@pytest.mark.parametrize("shape", MATRICES, ids=str)
def test_the_same_direction_gets_torchs_bits(shape):
    results = []
    for kind in (sw.optim.Muon, torch.optim.Muon):
        weight = nn.Parameter(torch.zeros(shape))
        weight.grad = randn(shape, 0)
        kind([weight], lr=1, momentum=0).step()
        results.append({"weight": weight.detach()})
    assert_same_bits(*results)


def odd_shapes(model):
    stack, kernel, line, fused, experts, *rest = model.p
    return [
        {"params": [stack, kernel, *rest]},
        {"params": [line], "flatten": True},
        {"params": [fused, experts], "split": [20, 5, 5]},
    ]


ODD = ((3, 9, 14), (12, 3, 2, 2), (10, 4, 3), (30, 11), (2, 30, 7), (300,), (1, 9), (0, 4))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "adamw_lr": 0.003},
        {"adjust_lr_fn": "spectral_unclamped", "ns_coefficients": (1.5, -0.5, 0), "ns_steps": 8},
        {"ns_gram": True, "adamw_betas": (0.5, 0.7), "adamw_weight_decay": 0, "adamw_eps": 0.01},
    ],
    ids=lambda options: ",".join(options),
)
def test_stacks_kernels_and_fused_matrices_follow_the_formula(options, ranks):
    model, rule = Bag(ODD), Muon(odd_shapes, ns_fp32=True, **options)
    exact = reference(train, model, rule)
    outcomes = ranks.run(3, train, model, rule, stage=3)
    assert_in_step(outcomes)
    assert error_of(outcomes[0], exact) < 1e-4
    rounded = ranks.run(2, train, model, Muon(odd_shapes, **options))
    assert error_of(rounded[0], exact) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_alone_it_has_the_bits_that_it_has_sharded(dtype, ranks):
    model, rule = Bag(ODD, dtype), Muon(odd_shapes)
    [sharded] = ranks.run(1, train, model, rule, window=1)
    optimizer = rule(sw.optim, model)
    for batch in range(4):
        optimizer.zero_grad()
        model(batch).backward()
        with torch.autocast("cpu", torch.float16):
            optimizer.step()
    assert_same_bits({n: p.detach() for n, p in model.named_parameters()}, sharded.weights)


def test_the_gram_form_holds_in_the_fp16_of_a_gpu():
    matrix = randn((48, 160), 0) * torch.logspace(0, -1, 48)[:, None]
    how = SimpleNamespace(coefficients=(3.4445, -4.775, 2.0315), steps=5)
    result = _newton_schulz.iterate_on_gram((matrix / matrix.norm()).half(), how)
    assert distance({"x": result}, {"x": orthogonalized(matrix)}) < 0.02


@pytest.mark.parametrize("options", [{"stage": 3}, {"stage": 2, "overlap_step": True}], ids=str)
def test_a_real_model_trains_under_one_clip(options, ranks):
    rule = Muon(ns_fp32=True, adamw_eps=1e-3)
    for model in (Tower(), Branching(used_in=[2, 13])):
        outcomes = ranks.run(3, train, model, rule, clip_norm=0.3, **options)
        assert_in_step(outcomes)
        assert error_of(outcomes[0], reference(train, model, rule, clip_norm=0.3)) < 1e-4


def counted(ctx, **options):
    seen = []

    def orthogonalize(values, matrix):
        seen.append((matrix.rows, matrix.columns, values.dtype))
        _newton_schulz.orthogonalize(values, matrix)

    with mock.patch("shardwise.optim._rules.orthogonalize", orthogonalize):
        run = Run(ctx, Tower(depth=4), Muon(), **options).train(1, window=12)
    return seen, run.opt.describe(), run.opt.memory.state


@pytest.mark.parametrize("options", [{"stage": 0}, {"shard_group_size": 2}, {"stage": 3}], ids=str)
def test_each_matrix_is_done_once_in_the_job(options, four_ranks):
    for seen, plan, _ in four_ranks.run(4, counted, **options):
        assert sorted(seen) in ([(24, 48, torch.bfloat16)] * 2, [(48, 24, torch.bfloat16)] * 2)
        assert "Muon has 8 tensors with 9216 elements, and AdamW 18 tensors with 1205" in plan
        assert "each of 8 matrices; the busiest does 100% of the mean work" in plan


def test_matrices_have_half_of_adamws_state_though_vectors_lie_between_them():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))
    opt = sw.shard(model, sw.optim.Muon(model.parameters()), verbose=False)
    assert opt.memory.state == 4 * (4 * 128 * 128 + 8 * 128)


@pytest.mark.parametrize("bits", [{}, {"master_bits": 24, "state_bits": 8}], ids=str)
def test_it_resumes_on_another_rank_count_with_the_same_bits(bits, ranks, tmp_path):
    [expected] = ranks.run(1, resumed, Muon(), None, None, **bits)
    ranks.run(2, resumed, Muon(), tmp_path, "save", stage=3, **bits)
    for way, stage in [("load", 0), ("load", 2), ("state_dict", 1), ("full_state_dict", 3)]:
        [actual, *_] = ranks.run(3, resumed, Muon(), tmp_path, way, stage=stage, **bits)
        assert_same_bits(actual, expected)


def test_compact_state_stays_near_the_formula(ranks):
    model = Bag(MATRICES, torch.bfloat16)
    outcomes = ranks.run(2, train, model, Muon(), master_bits=24, state_bits=8)
    assert error_of(outcomes[0], reference(train, model, Muon())) < 0.05


@has_torchs
def test_it_goes_on_from_the_state_of_torchs():
    model = Bag(MATRICES)
    theirs = torchs(None, model)
    model(0).backward()
    theirs.step()
    ours = sw.optim.Muon(model.parameters())
    ours.load_state_dict(theirs.state_dict())
    opt = sw.shard(model, ours, verbose=False)
    assert opt.param_groups[0]["lr"] == 0.02
    for p in model.parameters():
        assert torch.equal(opt.state[p]["momentum_buffer"], theirs.state[p]["momentum_buffer"])


def in_lookahead(optim, model):
    return sw.optim.Lookahead(Muon(ns_fp32=True)(sw.optim, model), k=2)


def in_a_list(optim, model):
    return [sw.optim.SGD(model.p[:1], lr=0.1), Muon(lambda m: m.p[1:], ns_fp32=True)(optim, model)]


def test_it_runs_inside_lookahead_and_in_a_list(ranks):
    model = Bag((*MATRICES, (9,)))
    outcomes = ranks.run(2, train, model, in_lookahead)
    assert error_of(outcomes[0], reference(train, model, in_lookahead)) < 1e-4
    listed = ranks.run(2, train, model, in_a_list)[0]
    exact = reference(train, model, Muon())
    del listed.masters["p.0"], exact.masters["p.0"]
    assert error_of(listed, exact) < 1e-4


def names_by_group(model):
    names = {p: name for name, p in model.named_parameters()}
    groups = sw.optim.Muon(model).param_groups
    return [(g["use_muon"], g["flatten"], [names[p] for p in g["params"]]) for g in groups]


def test_a_module_is_sorted():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(9, 4),
            "line": nn.Conv1d(4, 4, 3, bias=False),
            "image": nn.Conv2d(4, 4, 3, bias=False),
            "out": nn.Linear(4, 9, bias=False),
            "blocks": nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 9, bias=False)]),
        }
    )
    model.blocks[1].weight = model.table.weight
    model.pos_embed = nn.Parameter(torch.ones(1, 5, 4))
    model.experts = nn.Parameter(torch.ones(3, 4, 4))
    model.experts_bias = nn.Parameter(torch.ones(3, 4))
    assert names_by_group(model) == [
        (True, None, ["experts", "image.weight", "blocks.0.weight"]),
        (True, True, ["line.weight"]),
        (False, None, ["pos_embed", "experts_bias", "table.weight", "out.weight", "blocks.0.bias"]),
    ]


def test_a_wrapped_head_and_loras_tables_are_adamws():
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    lora = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)), lora)
    trained = [n for n in names_by_group(model)[0][2] if model.get_parameter(n).requires_grad]
    assert len(trained) == 2 and all("q_proj" in name for name in trained)


def test_the_plan_notes_what_only_the_model_could_have_told():
    def plan(make):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 9))
        return sw.shard(model, make, verbose=False).describe()

    by_shape = plan(lambda parameters: sw.optim.Muon(parameters))
    assert "Muon has '0.weight' and 1 more, which Muon(model) would leave to AdamW" in by_shape
    assert "Muon has '1.weight', which Muon(model) would flatten" in by_shape
    by_module = plan(functools.partial(sw.optim.Muon, lr=0.02))
    assert "would" not in by_module and "AdamW has '2', the last linear layer" in by_module


def test_each_rule_gets_its_own_options():
    def rates(group, **options):
        muon = sw.optim.Muon([{"params": nn.Linear(3, 4).parameters(), **group}], **options)
        torch.optim.lr_scheduler.ConstantLR(muon, factor=0.5)
        return [2 * float(group["lr"]) for group in muon.param_groups]

    assert rates({"lr": 4}) == rates({}, lr=torch.tensor(4.0)) == [4, 4]
    assert rates({"lr": 4}, adamw_lr=1) == rates({"adamw_lr": 1}, lr=4, adamw_lr=2) == [4, 1]
    assert rates({"lr": 4, "use_muon": False}, adamw_lr=1) == [4]


def failing(ctx, folder):
    def orthogonalize(values, matrix):
        if is_full and ctx.rank == 1:
            raise torch.OutOfMemoryError("no room")
        _newton_schulz.orthogonalize(values, matrix)

    with mock.patch("shardwise.optim._rules.orthogonalize", orthogonalize):
        run = Run(ctx, Tower(), Muon())
    is_full = False
    run.train(2).opt.save(folder)
    is_full = True
    message = message_of(sw.Error, run.train)
    is_full, run.dealt = False, 12
    run.opt.load(folder)
    return message, run.train(2).outcome().masters


def test_an_owners_failure_is_named_on_all_ranks_and_a_load_ends_it(ranks, tmp_path):
    [expected] = ranks.run(1, train, Tower(), Muon())
    for message, masters in ranks.run(2, failing, tmp_path):
        assert "Muon could not orthogonalize 'blocks." in message and "no room" in message
        assert_same_bits(masters, expected.masters)


@pytest.mark.parametrize(
    ("group", "text"),
    [
        ({"use_muon": True}, "parameter 1 of group 0 has shape [4], but Muon needs a matrix"),
        ({"split": [2, 3]}, "have 4 rows, but its group's split adds up to 5"),
        ({"split": [4, 0]}, "split[1] must be a whole number of at least 1"),
        ({"split": 2}, "split[0] must be a finite number"),
        ({"ns_coefficients": (1, 2)}, "ns_coefficients[0] must be a finite number"),
        ({"ns_steps": 100}, "ns_steps must be below 100"),
        ({"ns_steps": 6, "ns_gram": True}, "ns_gram needs the default"),
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn must be None, 'original',"),
        ({"flatten": "no"}, "flatten must be None, True or False"),
        ({"amsgrad": True}, "does not support amsgrad"),
    ],
    ids=str,
)
def test_bad_groups_are_refused(group, text):
    groups = [{"params": nn.Linear(3, 4).parameters(), **group}]
    assert text in message_of(sw.InvalidInput, sw.optim.Muon, groups)


def edited(ctx):
    run = Run(ctx, Tower(), Muon()).train(1)
    before, refusals = run.outcome().masters, []
    for key, value in [("use_muon", False), ("split", [24])]:
        with mock.patch.dict(run.opt.param_groups[0], {key: value}):
            refusals.append(message_of(sw.InvalidInput, run.train))
    assert_same_bits(run.outcome().masters, before)
    extra = nn.Linear(3, 4)
    refusals.append(
        message_of(sw.InvalidInput, run.opt.add_param_group, {"params": extra.parameters()})
    )
    run.opt.add_param_group({"params": [extra.weight]})
    run.opt.add_param_group({"params": [extra.bias]})
    extra(torch.ones(3)).sum().backward()
    run.train(1)
    return refusals, sorted(run.opt.state[extra.weight]), sorted(run.opt.state[extra.bias])


def test_groups_can_be_added_but_not_made_to_misfit(ranks):
    for (flipped, split, mixed), of_matrix, of_vector in ranks.run(2, edited):
        assert "use_muon cannot change" in flipped
        assert "'blocks.0.up.weight' has shape [48, 24]" in split
        assert "add them as two groups" in mixed
        assert of_matrix == ["momentum_buffer", "step"]
        assert of_vector == ["exp_avg", "exp_avg_sq", "step"]
