"""The ways out of a checkpoint, `shardwise inspect` and `shardwise export`, and the way in."""

import re

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.cli import main
from support.checks import TOLERANCE, assert_same_bits, distance
from support.models import Bag, Net, fill
from support.pool import Rank
from support.training import ADAMW, WINDOW, Rule, Run, weights_of


def with_everything(dtype=torch.float32):
    model = Net().to(dtype)
    model.first.requires_grad_(False)
    model.register_buffer("seen", torch.tensor([1, 2]))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    return model


def train_and_save(ctx, path, model, rule=ADAMW):
    run = Run(ctx, model, rule).train(3)
    run.opt.save(path, {"step": 3})
    return run.outcome()


def export(tmp_path, *flags):
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out"), *flags]) == 0
    return load_file(tmp_path / "out" / "model.safetensors")


def test_tied_frozen_and_buffers_load_strictly_into_the_plain_model(ranks, tmp_path):
    saved = ranks.run(2, train_and_save, tmp_path / "saved", with_everything(torch.bfloat16))[0]
    exported = export(tmp_path)
    assert exported["seen"].dtype == torch.int64
    assert exported["seen"].tolist() == [1, 2]
    plain = fill(with_everything(torch.bfloat16), seed=9)
    plain.load_state_dict(exported, strict=True)
    assert_same_bits(weights_of(plain), saved.weights)

    wide = export(tmp_path, "--fp32")
    assert_same_bits({name: wide[name] for name in saved.masters}, saved.masters)
    assert torch.equal(wide["head.weight"], wide["embed.weight"])


def test_masters_that_no_step_has_filled_are_not_exported(tmp_path):
    with Rank() as ctx:
        run = Run(ctx, Bag(dtype=torch.float16), ADAMW)
        run.opt.save(tmp_path / "saved")
    assert_same_bits(export(tmp_path, "--fp32"), {n: w.float() for n, w in run.start.items()})


def test_from_pretrained_loads_the_export(tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, __version__

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, tokens = GPT2LMHeadModel(config).eval(), torch.arange(8)[None]
    with Rank() as ctx:
        opt = ctx.shard(model, sw.optim.Lamb(model.parameters(), lr=0.1))
        model(tokens, labels=tokens).loss.backward()
        opt.step()
        opt.save(tmp_path / "saved")
    export(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    if __version__.startswith("5.0."):  # It leaves a weight untied if the file has both names.
        loaded.tie_weights()
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def plain_steps(model, optimizer, steps):
    for step in steps:
        sum(model(step * WINDOW + batch) for batch in range(WINDOW)).div(WINDOW).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def adafactor(_optim, model):
    return torch.optim.Adafactor(model.parameters(), lr=0.05)


def two_groups(model):
    return [{"params": [model.p[3], model.p[0]], "lr": 0.1}, {"params": [model.p[1], model.p[2]]}]


@pytest.mark.parametrize(
    ("rule", "optim"),
    [
        (Rule("AdamW", two_groups, lr=0.02, amsgrad=True), torch.optim),
        (Rule("SGD", lr=0.5, momentum=0.9, dampening=0.2), torch.optim),
        (Rule("RangerLars", lr=0.02, k=2), sw.optim),
        (adafactor, torch.optim),
    ],
    ids=["adamw", "sgd", "rangerlars", "adafactor"],
)
def test_an_unsharded_optimizer_goes_on_from_the_export(ranks, tmp_path, rule, optim):
    unbroken = Bag()
    expected = plain_steps(unbroken, rule(optim, unbroken), range(6))

    ranks.run(3, train_and_save, tmp_path / "saved", Bag(), rule)
    model = fill(Bag(), seed=9)
    model.load_state_dict(export(tmp_path, "--optimizer"))
    optimizer = rule(optim, model)
    optimizer.load_state_dict(torch.load(tmp_path / "out" / "optimizer.pt", weights_only=True))
    actual = plain_steps(model, optimizer, range(3, 6))
    assert distance(actual, expected, weights_of(Bag())) < TOLERANCE


def shard_midway_and_save(ctx, path, rule):
    model = Bag()
    optimizer = rule(torch.optim, model)
    plain_steps(model, optimizer, range(3))
    ctx.shard(model, optimizer).save(path)


@pytest.mark.parametrize("rule", [ADAMW, adafactor], ids=["built-in", "custom"])
def test_state_that_went_in_through_shard_comes_out_unchanged(ranks, tmp_path, rule):
    model = Bag()
    plain = rule(torch.optim, model)
    plain_steps(model, plain, range(3))
    ranks.run(2, shard_midway_and_save, tmp_path / "saved", rule)
    export(tmp_path, "--optimizer")
    exported = torch.load(tmp_path / "out" / "optimizer.pt", weights_only=True)
    torch.testing.assert_close(exported["state"], plain.state_dict()["state"], rtol=0, atol=0)
    assert exported["param_groups"] == plain.state_dict()["param_groups"]


def test_inspect_tells_contents_and_sizes(ranks, tmp_path, capsys):
    ranks.run(2, train_and_save, tmp_path, with_everything())
    assert main(["inspect", str(tmp_path), "--tensors", "--verify"]) == 0
    on_disk = sum(file.stat().st_size for file in tmp_path.iterdir())
    trained = sum(p.numel() for p in with_everything().parameters() if p.requires_grad)
    printed = re.sub(" +", " ", capsys.readouterr().out)
    for line in [
        "saved on 2 ranks at stage 2",
        "optimizer adamw",
        "steps 3",
        f"state, exp_avg {4 * trained / 1024:.1f} KiB: {trained} elements in 4 tensors",
        f"on disk {on_disk / 1024:.1f} KiB in 3 files",
        "embed.weight float32 [29, 24] 2.7 KiB 0 exp_avg, exp_avg_sq head.weight",
        "first.bias float32 [24] 96 B 0, frozen -",
        "seen int64 [2] 16 B - -",
        "Every byte matches its checksum.",
    ]:
        assert line in printed.splitlines()


def test_damage_is_found_by_verify_and_stops_an_export(tmp_path, capsys):
    with Rank() as ctx:
        train_and_save(ctx, tmp_path / "saved", Bag(), Rule("SGD"))
    part = tmp_path / "saved" / "save1-rank0.safetensors"
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes(data)

    assert main(["inspect", str(part.parent)]) == 0
    for command in (
        ["inspect", part.parent, "--verify"],
        ["export", part.parent, tmp_path / "out"],
    ):
        assert main([str(word) for word in command]) == 1
        assert f"error: '{part}' is damaged: elements 0 to" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_only_a_wrappers_own_name_is_left_out(tmp_path):
    names = ["my_orig_mod", "not_checkpoint_wrapped_module", "compiled"]
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in names})
    expected = model.state_dict()
    model["compiled"] = torch.compile(model["compiled"])
    with Rank() as ctx:
        ctx.shard(model, torch.optim.SGD(model.parameters())).save(tmp_path / "saved")
    assert_same_bits(export(tmp_path), expected)
