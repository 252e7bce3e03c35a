"""TRL's trainers at stage 3, against the same runs under DDP or in one process."""

import sys

import pytest
import torch

from support.checks import TOLERANCE, distance, is_in_memory
from support.pool import as_under_torchrun, as_whole_job
from support.training import weights_of

sys.modules.setdefault("deepspeed", None)

WORDS = ["<pad>", "<end>", *"abcdef"]
TEXTS = ["a b", "c", "d e f", "b a", "f f", "e", "c d", "a"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("policy")
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes, **tokens)).save_pretrained(folder)
    return folder


def count_a(completions, **_):
    return [text.count("a") + 0.1 * len(text) for text in completions]


def run(ctx, method, source, folder, sharded):
    import trl
    from datasets import Dataset

    from shardwise.trainer import Trainer

    usual = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-5,
        "beta": 0.1,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "ddp_timeout": 30,
    }
    with as_under_torchrun(ctx):
        if method == "GRPO":
            lengths = {"num_generations": 2, "max_completion_length": 16}
            syncing = {"sync_ref_model": True, "ref_model_sync_steps": 2}
            args = trl.GRPOConfig(str(folder), **lengths, **syncing, **usual)
            data, extra = [{"prompt": text} for text in TEXTS], {"reward_funcs": count_a}
        else:
            args, extra = trl.DPOConfig(str(folder), **usual), {}
            data = [{"prompt": t, "chosen": " a a", "rejected": f" {t}"} for t in TEXTS]
        kind = getattr(trl, f"{method}Trainer")
        if sharded:
            kind, extra["sharding"] = type("Sharded", (Trainer, kind), {}), {"stage": 3}
        trainer = kind(model=str(source), args=args, train_dataset=Dataset.from_list(data), **extra)
        calls = []
        trainer.model.model.norm.register_forward_hook(lambda *_: calls.append(1))
        trainer.train()
    if not sharded:
        return weights_of(trainer.model), len(calls)
    assert not is_in_memory(trainer.ref_model.model.layers[0].mlp.up_proj.weight)
    trainer.optimizer.close()
    return weights_of(trainer.model), len(calls)


@pytest.mark.parametrize("method", ["GRPO", "DPO"])
def test_it_matches_its_run_under_ddp(ranks, source, tmp_path, method):
    from transformers import LlamaForCausalLM

    start = weights_of(LlamaForCausalLM.from_pretrained(source))
    expected, _ = ranks.run(3, run, method, source, tmp_path, False)[0]
    results = ranks.run(3, run, method, source, tmp_path, True)
    for weights, _ in results:
        assert distance(weights, expected, start) < 1e-4
    if method == "GRPO":  # The ranks' completions were of unequal lengths.
        assert len({calls for _, calls in results}) > 1


def tune(ctx, method, source, folder, stage=None, resume=None):
    """Without `ctx`, this is TRL's own trainer in one process. A step has 12 samples."""
    import trl
    from datasets import Dataset

    from shardwise.trainer import Trainer

    kind, extra = getattr(trl, f"{method}Trainer"), {}
    if ctx:
        ctx.enter_context(as_whole_job(ctx))
        kind, extra = type("Sharded", (Trainer, kind), {}), {"sharding": {"stage": stage}}
    usual = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "max_grad_norm": 0.05}
    usual |= {"learning_rate": 0.01, "adam_epsilon": 1e-4, "gradient_accumulation_steps": 2}
    usual |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "ddp_timeout": 30}
    size = 6 // (ctx.size if ctx else 1)
    args = getattr(trl, f"{method}Config")(str(folder), per_device_train_batch_size=size, **usual)
    pairs = [(first, f" {second}") for first in TEXTS for second in TEXTS[:6]]
    if method == "SFT":
        data = [{"prompt": first, "completion": second} for first, second in pairs]
    else:
        data = [{"prompt": first, "chosen": " a a", "rejected": second} for first, second in pairs]
    trainer = kind(model=str(source), args=args, train_dataset=Dataset.from_list(data), **extra)
    trainer.train(resume and str(resume))
    trainer.save_model()
    if ctx:
        trainer.optimizer.close()
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_it_clips_saves_on_2_ranks_and_resumes_on_3(ranks, source, tmp_path, method):
    from safetensors.torch import load_file

    norms = tune(None, method, source, tmp_path / "plain")
    assert min(norms) > 0.05
    start, expected = (load_file(f / "model.safetensors") for f in (source, tmp_path / "plain"))
    for count, stage, resume in ((2, 3, None), (3, 2, tmp_path / "2/checkpoint-2")):
        folder = tmp_path / str(count)
        actual = ranks.run(count, tune, method, source, folder, stage, resume)[0]
        assert actual == pytest.approx(norms, rel=TOLERANCE)
        assert distance(load_file(folder / "model.safetensors"), expected, start) < TOLERANCE
