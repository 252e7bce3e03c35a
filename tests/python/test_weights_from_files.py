"""`weights=` gives what `from_pretrained` gives, and the way back out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardwise as sw
from shardwise._model.loading.sources import Computed, Joined
from shardwise.cli import main
from support.checks import assert_same_bits, message_of
from support.models import Tower, fill, randn
from support.optimizers import Layerwise, Own
from support.pool import Rank
from support.training import ADAMW, Run, weights_of

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9]])
SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
KINDS = {
    "llama": SIZES,
    "mixtral": SIZES | {"num_local_experts": 11},
    "gemma2": SIZES | {"head_dim": 8},
    "gpt2": {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "eos_token_id": 0},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM

    root = tmp_path_factory.mktemp("models")
    for kind, sizes in KINDS.items():
        model = fill(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)))
        model.generation_config.max_new_tokens = 7
        # The file of the original GPT-2 has the body alone, under shorter names.
        saved = model.transformer if kind == "gpt2" else model
        saved.save_pretrained(root / kind, max_shard_size="9KB")
    return root


def on_meta(folder, kind="AutoModelForCausalLM", **changes):
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, **changes)
        model = getattr(transformers, kind).from_config(config).eval()
    if transformers.__version__.startswith("5.0."):  # It ties nothing on the meta device.
        model.tie_weights()
    return model


def pretrained(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **options)


def logits_of(model):
    with torch.no_grad():
        return {"logits": model(TOKENS).logits}


def read(ctx, folder, dtype=torch.float32, **options):
    model = on_meta(folder, dtype=dtype)
    opt = ctx.shard(model, sw.optim.AdamW, weights=folder, bucket_size=768, **options)
    return logits_of(model), opt.full_parameters()


@pytest.mark.parametrize(("n", "stage"), [(2, 3), (3, 3), (2, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_fills_a_meta_model(ranks, folders, kind, n, stage):
    expected = pretrained(folders / kind)
    for logits, weights in ranks.run(n, read, folders / kind, stage=stage):
        assert_same_bits(weights, weights_of(expected))
        assert_same_bits(logits, logits_of(expected))


def test_a_model_of_another_dtype_gets_the_rounded_values(ranks, folders):
    logits, _ = ranks.run(2, read, folders / "mixtral", torch.bfloat16, stage=3)[1]
    assert_same_bits(logits, logits_of(pretrained(folders / "mixtral", dtype=torch.bfloat16)))


def tower_file(folder, seed=4):
    save_file(weights_of(Tower(seed=seed)), folder / "tower.safetensors")
    return folder / "tower.safetensors"


def train_from(ctx, rule, device, weights, **options):
    model = Tower(seed=0 if weights else 4).to(device)
    model.head.weight = model.embed.weight
    model.blocks[1].requires_grad_(False)
    run = Run(ctx, model, rule, weights=weights, **options)
    return run.opt.full_parameters(), run.train(2).opt.full_parameters()


@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("rule", [ADAMW, Own(Layerwise, lr=0.02)], ids=["AdamW", "own"])
def test_training_goes_as_if_the_model_had_come_with_them(
    ranks, tmp_path, rule, stage, param_dtype, offload
):
    options = {"stage": stage, "param_dtype": param_dtype, "offload": offload}
    if offload == "disk":
        if rule is not ADAMW:
            pytest.skip("a custom optimizer's state cannot go to disk")
        options["offload_dir"] = tmp_path
    expected = ranks.run(1, train_from, rule, "cpu", None, stage=0, param_dtype=param_dtype)[0][1]
    for device in ("meta", "cpu"):
        start, end = ranks.run(3, train_from, rule, device, tower_file(tmp_path), **options)[1]
        assert_same_bits(start, weights_of(Tower(seed=4)))
        assert_same_bits(end, expected)


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_run_of_joined_tensors_can_be_read(dim, stacks):
    parts = [randn((3, 2, 4), seed) for seed in range(3)]
    sources = [Computed(p.shape, p.dtype, "", p.clone) for p in parts]
    joined = Joined(sources, dim, stacks=stacks)
    expected = (torch.stack if stacks else torch.cat)(parts, dim).flatten()
    for begin in range(len(expected)):
        for end in range(begin, len(expected) + 1, 5):
            assert joined.read(begin, end - begin).equal(expected[begin:end])


def test_a_conversion_that_is_no_plain_join(folders, tmp_path):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    model = pretrained(folders / "llama")
    state = model.state_dict()
    for layer in ("model.layers.0.mlp", "model.layers.1.mlp"):
        halves = [state.pop(f"{layer}.{half}_proj.weight") for half in ("gate", "up")]
        state[f"{layer}.both.weight"] = torch.cat(halves)
    save_file(state, tmp_path / "model.safetensors")
    rule = WeightConverter(
        "both.weight", ["gate_proj.weight", "up_proj.weight"], operations=[Chunk(0)]
    )
    blank = on_meta(folders / "llama")
    with Rank() as ctx, pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: [rule])
        opt = ctx.shard(blank, None, stage=3, weights=tmp_path)
        assert_same_bits(opt.full_parameters(), weights_of(model))


def new_head(ctx, folder, stage):
    model = on_meta(folder, "AutoModelForSequenceClassification")
    options = {"stage": stage, "weights": folder}
    message = message_of(sw.InvalidInput, ctx.shard, model, sw.optim.SGD, **options)
    with pytest.warns(UserWarning, match="no place for|starts anew") as notices:
        opt = ctx.shard(model, sw.optim.SGD, init_fn=model._init_weights, **options)
    unused, fresh = (str(notice.message) for notice in notices)
    assert "'lm_head.weight'" in unused
    assert "'score.weight'" in fresh
    return message, opt.full_parameters()


@pytest.mark.parametrize("stage", [2, 3])
def test_init_fn_starts_what_the_files_lack(ranks, folders, stage):
    (message, first), (_, second) = ranks.run(2, new_head, folders / "llama", stage)
    assert "no values for 'score.weight'" in message
    assert_same_bits(first, second)
    assert 0.01 < first.pop("score.weight").std() < 0.04
    assert_same_bits(first, {n: pretrained(folders / "llama").get_parameter(n) for n in first})


def test_init_fn_hides_neither_a_missing_layer_nor_a_lost_tie(folders):
    def message(model, kind):
        options = {"weights": folders / kind, "init_fn": model._init_weights}
        return message_of(sw.InvalidInput, sw.shard, model, sw.optim.SGD, **options)

    assert "fewer layers" in message(on_meta(folders / "llama", num_hidden_layers=3), "llama")
    untied = on_meta(folders / "gemma2")
    untied.lm_head.weight = nn.Parameter(torch.empty_like(untied.lm_head.weight))
    assert "tie_weights()" in message(untied, "gemma2")


def shard_of(folder, name):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return folder / index["weight_map"][name]


NAME = "model.layers.1.mlp.up_proj.weight"


def rewrite(path, change):
    save_file(change(load_file(path)), path)


DAMAGE = {
    "missing": (lambda path: path.unlink(), "is missing, and should hold '"),
    "cut short": (
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        "cut short, within 'model",
    ),
    "empty": (lambda path: path.write_bytes(b""), "cannot be read as safetensors"),
    "pointer": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
    "lacking": (lambda path: rewrite(path, lambda _: {"x": torch.ones(1)}), "lacks '"),
    "shape": (
        lambda path: rewrite(path, lambda saved: saved | {NAME: torch.ones(3, 2)}),
        f"has shape [3, 2], but the model's '{NAME}' has [24, 16]",
    ),
    "quantized": (
        lambda path: rewrite(path, lambda saved: saved | {NAME: saved[NAME].to(torch.int8)}),
        "quantized",
    ),
}


def refused(ctx, good, bad, **changes):
    model = fill(on_meta(good, **changes).to_empty(device="cpu"), seed=9)
    model.tie_weights()
    before, weights = weights_of(model), bad if ctx.rank == 1 else good
    message = message_of(sw.InvalidInput, ctx.shard, model, sw.optim.SGD, stage=3, weights=weights)
    assert_same_bits(weights_of(model), before)
    return message


@pytest.mark.parametrize("kind", DAMAGE)
def test_one_ranks_damaged_copy_is_an_error_on_all(ranks, folders, tmp_path, kind):
    bad, (damage, words) = shutil.copytree(folders / "llama", tmp_path / "copy"), DAMAGE[kind]
    damage(path := shard_of(bad, NAME))
    for message in ranks.run(2, refused, folders / "llama", bad):
        assert str(path) in message
        assert words in message


def test_ranks_with_different_weights_are_told_so(ranks, folders, tmp_path):
    other = shutil.copytree(folders / "llama", tmp_path / "copy")
    rewrite(shard_of(other, NAME), lambda saved: saved | {NAME: saved[NAME] + 1})
    assert "first elements" in ranks.run(2, refused, folders / "llama", other)[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 1}, "no place for 'model.layers.1."),
        ({"num_hidden_layers": 3}, "no values for 'model.layers.2."),
        ({"tie_word_embeddings": True}, "the model ties them together"),
    ],
    ids=str,
)
def test_files_of_another_model_are_refused(folders, changes, words):
    assert words in refused(Rank(), folders / "llama", None, **changes)


def test_what_is_no_safetensors_gets_a_remedy(tmp_path):
    def message(weights):
        return message_of(sw.InvalidInput, sw.shard, Tower(), sw.optim.SGD, weights=weights)

    assert "snapshot_download" in message("owner/model")
    assert "must name a file" in message({})
    assert "has neither" in message(tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    assert "only safetensors" in message(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("{")
    assert "is no index" in message(tmp_path)


def test_rank_0_shows_its_progress(tmp_path, capsys):
    sw.shard(Tower(), sw.optim.SGD, weights=tower_file(tmp_path)).close()
    assert "reading weights" in capsys.readouterr().err


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def tune(ctx, folder, adapt, *, load=None, save=None, frozen=True, stage=3):
    torch.manual_seed(0)
    model = with_lora(on_meta(folder)) if adapt else on_meta(folder)
    opt = ctx.shard(model, torch.optim.AdamW(model.parameters(), 0.05), stage=stage, weights=folder)
    first = logits_of(model)
    if load:
        opt.load(load)
    for _ in range(0 if load else 2):
        model(TOKENS, labels=TOKENS).loss.backward()
        opt.step()
    if save:
        opt.save(save, frozen=frozen)
    return first, logits_of(model)


@pytest.mark.parametrize("stage", [2, 3])
def test_lora_goes_on_top_and_is_saved_and_exported_alone(ranks, folders, tmp_path, stage):
    from peft import PeftModel

    base, saved = folders / "llama", tmp_path / "saved"
    first, tuned = ranks.run(2, tune, base, True, save=saved, frozen=False, stage=stage)[0]
    assert_same_bits(first, logits_of(pretrained(base)))
    assert not tuned["logits"].equal(first["logits"])
    names = [name for path in saved.glob("*.safetensors") for name in load_file(path)]
    assert any("lora_A" in name for name in names)
    assert not any("mlp" in name for name in names)
    assert_same_bits(ranks.run(3, tune, base, True, load=saved)[2][1], tuned)

    main(["export", str(saved), str(tmp_path / "out")])
    assert_same_bits(
        logits_of(PeftModel.from_pretrained(pretrained(base), tmp_path / "out")), tuned
    )
    with Rank() as ctx:
        model = with_lora(on_meta(base))
        ctx.shard(model, sw.optim.AdamW, stage=stage, weights=base)
        model.load_adapter(tmp_path / "out", "default", is_trainable=True)
        assert_same_bits(logits_of(model.eval()), tuned)
        opt = ctx.shard(with_lora(on_meta(base)), sw.optim.AdamW, stage=3)
        assert "pass weights=" in message_of(sw.InvalidInput, opt.load, saved)


@pytest.mark.parametrize("kind", ["mixtral", "gemma2"])
def test_the_export_loads_with_from_pretrained_and_with_weights(ranks, folders, tmp_path, kind):
    _, tuned = ranks.run(2, tune, folders / kind, False, save=tmp_path / "saved")[0]
    main(["export", str(tmp_path / "saved"), str(tmp_path / "out")])
    assert pretrained(tmp_path / "out").generation_config.max_new_tokens == 7
    assert_same_bits(logits_of(pretrained(tmp_path / "out")), tuned)
    assert_same_bits(ranks.run(2, read, tmp_path / "out", stage=3)[0][0], tuned)
    with Rank() as ctx:  # A checkpoint has no rotary buffers either.
        model = on_meta(folders / kind)
        ctx.shard(model, torch.optim.AdamW, stage=3).load(tmp_path / "saved")
        assert_same_bits(logits_of(model), tuned)


def partly_frozen(ctx, rule, path, seed, frozen=False):
    model = Tower(seed=seed)
    model.blocks[0].requires_grad_(False)
    run = Run(ctx, model, rule, stage=3)
    if seed:
        run.opt.load(path)
    else:
        run.train().model.blocks[1].requires_grad_(False)
        run.opt.save(path, frozen=frozen)
    return run.opt.full_parameters()


@pytest.mark.parametrize("rule", [ADAMW, Own(Layerwise, lr=0.02)], ids=["AdamW", "own"])
def test_only_what_was_never_trained_is_left_out(ranks, tmp_path, rule):
    saved = ranks.run(2, partly_frozen, rule, tmp_path, 0)[0]
    kept = {name: w for name, w in weights_of(Tower(seed=1)).items() if "blocks.0" in name}
    assert_same_bits(ranks.run(3, partly_frozen, rule, tmp_path, 1)[0], saved | kept)


def disagree_on_frozen(ctx, path):
    return message_of(sw.InvalidInput, partly_frozen, ctx, ADAMW, path, 0, frozen=ctx.rank == 0)


def test_ranks_must_agree_on_what_they_leave_out(ranks, tmp_path):
    assert "differ in `frozen`" in ranks.run(2, disagree_on_frozen, tmp_path)[0]


def test_a_pipeline_is_refused_by_name(ranks, tmp_path):
    assert "pipeline" in ranks.run(3, in_pipeline, tower_file(tmp_path))[0]


def in_pipeline(ctx, path):
    options = {"group": None, "model_group": ctx.group, "weights": path}
    return message_of(sw.InvalidInput, ctx.shard, nn.Linear(2, 2), sw.optim.SGD, **options)
