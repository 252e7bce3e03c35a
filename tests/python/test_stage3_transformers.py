"""Stage 3 with Transformers models, as people use them."""

import pytest
import torch

import shardwise as sw
from shardwise.cli import main
from support.checks import TOLERANCE, assert_same_bits, distance
from support.reference import PLAIN

PROMPT = torch.tensor([[3, 1, 4]])


def build(kind):
    import transformers

    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 32}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes, **dropout
    )
    model = transformers.GPT2LMHeadModel(config)
    if kind == "checkpointed":
        model.gradient_checkpointing_enable()
    if kind == "lora":
        import peft

        adapters = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapters)
    return model


def tune(ctx, kind, folder=None):
    model = build(kind)
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    trainable = [p for p in model.parameters() if p.requires_grad]
    opt = ctx.shard(model, torch.optim.SGD(trainable, lr=0.5), stage=3, clip_norm=1.0)
    for step in range(3):
        batches = range(2 * step + ctx.rank, 2 * step + 2, ctx.size)
        for batch in batches:
            tokens = torch.randint(1, 50, (2, 8), generator=torch.Generator().manual_seed(batch))
            model(input_ids=tokens, labels=tokens).loss.backward()
        opt.step(micro_batches=len(batches))
        opt.zero_grad()
    # A rank that generates less serves the other's gathers while it waits in the next call.
    text = model.eval().generate(input_ids=PROMPT, max_new_tokens=6 - 3 * ctx.rank).tolist()
    weights = opt.full_parameters()
    if folder:
        opt.save(folder)
    return start, weights, text, ctx is not PLAIN and (opt.describe(), opt.memory.weights)


@pytest.mark.parametrize("kind", ["gpt2", "checkpointed", "lora", "t5"])
def test_tuning_and_generating_match(ranks, kind):
    start, expected, text, _ = tune(PLAIN, kind)
    _, weights, generated, (plan, held) = ranks.run(2, tune, kind)[0]
    assert distance(weights, expected, start) < TOLERANCE
    assert generated == text
    assert f"the root and {4 if kind == 't5' else 3} more" in plan
    # The padding of such small tensors counts for much.
    assert held < 0.8 * sum(tensor.nbytes for tensor in start.values())


def test_the_export_loads_with_from_pretrained(ranks, tmp_path):
    from transformers import AutoModelForCausalLM, __version__

    _, weights, text, _ = ranks.run(2, tune, "gpt2", tmp_path / "saved")[0]
    main(["export", str(tmp_path / "saved"), str(tmp_path / "plain")])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    if __version__.startswith("5.0."):  # It leaves a weight untied if the file has both names.
        model.tie_weights()
    assert_same_bits({name: p.detach() for name, p in model.named_parameters()}, weights)
    assert model.generate(PROMPT, max_new_tokens=6).tolist() == text


def test_a_models_own_initialiser_fills_it_from_the_meta_device():
    with torch.device("meta"):
        model = build("gpt2")
    opt = sw.shard(model, sw.optim.AdamW, stage=3, init_fn=model._init_weights, verbose=False)
    weights = opt.full_parameters()
    assert weights["transformer.h.1.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert weights["transformer.ln_f.weight"].eq(1).all()
    assert model(PROMPT, labels=PROMPT).loss.item() == pytest.approx(3.9, abs=0.2)
