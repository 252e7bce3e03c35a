"""The Trainer on 3 ranks, against the stock one in one process with the same total batch."""

import shutil
import sys

import pytest
import torch

import shardwise as sw
from shardwise.cli import main
from support.checks import assert_same_bits, distance, message_of
from support.pool import as_under_torchrun
from support.training import weights_of

# Nothing here may need DeepSpeed, and where it is installed, accelerate takes seconds to import it.
sys.modules.setdefault("deepspeed", None)

STEPS = 6
CONFIG = {
    "train_batch_size": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
ADAMW = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
_AUTO = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
WARMUP = {"type": "WarmupDecayLR", "params": dict.fromkeys(_AUTO, "auto")}


def tiny_gpt(lora=False, seed=0):
    import transformers  # Takes seconds, which collecting the tests should not.

    torch.manual_seed(seed)
    sizes = {"vocab_size": 37, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    quiet = dict.fromkeys(
        ("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet))
    if not lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def samples(count, seed):
    """With different numbers of labels, so that a mean over the wrong thing shows."""
    tokens = torch.randint(37, (count, 8), generator=torch.Generator().manual_seed(seed))
    ignored = torch.arange(8) > (torch.arange(count) % 6 + 2)[:, None]
    labels = tokens.masked_fill(ignored, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def make(folder, kind="ours", ranks=1, model=None, extra=None, **arguments):
    import transformers

    from shardwise import trainer
    from shardwise.deepspeed import trainer as with_config

    module = {"stock": transformers, "ours": trainer, "config": with_config}[kind]
    usual = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 6 // ranks,
        "per_device_eval_batch_size": 6 // ranks,
        "max_steps": STEPS,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": 3,
        "use_cpu": True,
        "disable_tqdm": True,
        "ddp_timeout": 30,
    }
    return module.Trainer(
        model=tiny_gpt() if model is None else model,
        args=getattr(module, "TrainingArguments", transformers.TrainingArguments)(
            str(folder), **usual | arguments
        ),
        train_dataset=samples(48, seed=1),
        eval_dataset=samples(12, seed=2),
        **extra or {},
    )


def outcome(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    curves = {key: [entry[key] for entry in logs] for key in ("loss", "grad_norm", "learning_rate")}
    curves["eval"] = [trainer.evaluate()["eval_loss"]]
    trainer.save_model()
    if not isinstance(trainer.optimizer, sw.ShardedOptimizer):
        return curves, weights_of(trainer.model)
    weights = trainer.optimizer.full_parameters()
    trainer.optimizer.close()
    return curves, weights


def on_ranks(ctx, folder, kind="ours", lora=False, **arguments):
    with as_under_torchrun(ctx):
        return outcome(make(folder, kind, ctx.size, tiny_gpt(lora), **arguments))


def assert_same_run(actual, expected, lora=False):
    for key, curve in expected[0].items():
        assert actual[0][key] == pytest.approx(curve, rel=1e-4), key
    assert distance(actual[1], expected[1], weights_of(tiny_gpt(lora))) < 1e-4


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    result = outcome(make(folder, "stock"))
    assert len(result[0]["loss"]) == STEPS
    assert max(result[0]["grad_norm"]) > 0.5
    return folder, result


@pytest.mark.parametrize(
    "arguments",
    [
        {"extra": {"sharding": {"stage": 1}}},
        {"extra": {"sharding": {"shared_memory": False}}},
        {"extra": {"sharding": {"stage": 3}}},
        {"kind": "config", "deepspeed": CONFIG},
    ],
    ids=["stage 1", "an overlapped step", "stage 3", "config"],
)
def test_it_trains_evaluates_saves_and_resumes_on_1_rank(arguments, ranks, stock, tmp_path):
    results = ranks.run(3, on_ranks, tmp_path, **arguments)
    for result in results:
        assert_same_run(result, stock[1])

    saved = weights_of(type(tiny_gpt()).from_pretrained(tmp_path))
    assert all(torch.equal(saved[name], weight) for name, weight in results[0][1].items())

    alone = make(tmp_path / "alone", model=tiny_gpt(seed=1), **arguments)
    assert_same_run(outcome(alone, resume=tmp_path / "checkpoint-3"), stock[1])


def test_it_resumes_from_the_stock_trainers_checkpoint(stock, tmp_path):
    trainer = make(tmp_path, model=tiny_gpt(seed=1))
    assert_same_run(outcome(trainer, resume=stock[0] / "checkpoint-3"), stock[1])


def test_the_loss_is_divided_once(stock, tmp_path):
    trainer = make(tmp_path, save_strategy="no")
    trainer.accelerator.gradient_accumulation_steps = 6  # As Transformers 5.2 to 5.4 set it.
    assert_same_run(outcome(trainer), stock[1])


def test_lora_at_stage_3_with_checkpointing_and_the_best_model(ranks, tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    arguments |= {"greater_is_better": True, "gradient_checkpointing": True}
    expected = outcome(make(tmp_path / "stock", "stock", model=tiny_gpt(lora=True), **arguments))
    sharding = {"sharding": {"stage": 3}}
    for result in ranks.run(3, on_ranks, tmp_path, lora=True, extra=sharding, **arguments):
        assert_same_run(result, expected, lora=True)
    assert (tmp_path / "adapter_model.safetensors").is_file()


def test_a_configs_optimizer_schedule_and_dtype_are_filled_from_the_arguments(tmp_path):
    config = CONFIG | {"optimizer": ADAMW, "scheduler": WARMUP}
    trainer = make(tmp_path, "config", extra={"config": config}, bf16=True, adam_beta2=0.9)
    curves, _ = outcome(trainer)
    (group,) = trainer.optimizer.param_groups
    assert (group["betas"], group["eps"], group["weight_decay"]) == ((0.9, 0.9), 1e-5, 0.1)
    assert curves["learning_rate"] == pytest.approx([0, 0, 0.01, 0.01, 0.0075, 0.005])
    assert {p.dtype for p in trainer.model.parameters()} == {torch.bfloat16}


def test_a_second_run_resumes_as_the_first_went_on(tmp_path):
    cosine = {"type": "WarmupCosineLR", "params": dict.fromkeys(_AUTO[2:], "auto")}
    config = CONFIG | {"optimizer": ADAMW, "scheduler": cosine}
    trainer = make(tmp_path, "config", extra={"config": config}, bf16=True)
    trainer.train()
    unbroken = trainer.optimizer.full_parameters()
    _, resumed = outcome(trainer, resume=tmp_path / "checkpoint-3")
    assert_same_bits(resumed, unbroken)


def test_a_skipped_step_holds_the_schedule_back(stock, tmp_path):
    trainer = make(tmp_path, extra={"sharding": {"loss_scale": "dynamic"}}, save_strategy="no")
    bias = trainer.model.transformer.ln_f.bias
    poison = iter([torch.inf])
    bias.register_hook(lambda gradient: gradient * next(poison, 1))
    curves, _ = outcome(trainer)
    expected = stock[1][0]["learning_rate"]
    assert curves["learning_rate"] == [expected[0], *expected[:-1]]
    assert curves["grad_norm"][1] < 10


@pytest.mark.parametrize(
    "arguments",
    [
        {"extra": {"sharding": {"loss_scale": "dynamic"}}},
        {"kind": "config", "deepspeed": CONFIG | {"fp16": {"enabled": "auto"}}, "fp16": True},
    ],
    ids=["ours", "config"],
)
def test_the_loss_scale_resumes_from_the_stock_checkpoint_and_ours(arguments, stock, tmp_path):
    def resumed(name, checkpoint, steps=STEPS):
        trainer = make(tmp_path / name, max_steps=steps, **arguments)
        trainer.train(resume_from_checkpoint=str(checkpoint))
        scale = trainer.optimizer.loss_scale
        trainer.optimizer.close()
        return scale

    # The stock Trainer has a scaler only on a GPU. This one doubles two steps after the resume.
    checkpoint = shutil.copytree(stock[0] / "checkpoint-3", tmp_path / "checkpoint-3")
    scaler = torch.amp.GradScaler("cpu", init_scale=16).state_dict() | {"_growth_tracker": 999}
    torch.save(scaler, checkpoint / "scaler.pt")
    assert resumed("first", checkpoint, steps=4) == 16
    assert resumed("second", tmp_path / "first" / "checkpoint-4") == 32

    torch.save(scaler | {"scale": torch.inf}, checkpoint / "scaler.pt")
    assert "scaler.pt' is not a GradScaler's" in message_of(
        sw.InvalidInput, resumed, "", checkpoint
    )


def test_the_stock_trainers_moments_are_not_rounded_to_a_configs_fp16(stock, tmp_path):
    config = CONFIG | {"fp16": {"enabled": True}}
    trainer = make(tmp_path, "config", deepspeed=config, fp16=True, max_steps=3)
    trainer._prepare_for_training(3, None, str(stock[0] / "checkpoint-3"))
    trainer.optimizer.save(tmp_path / "saved")
    trainer.optimizer.close()
    assert main(["export", str(tmp_path / "saved"), str(tmp_path), "--optimizer"]) == 0
    actual, expected = (
        {number: state["exp_avg_sq"] for number, state in torch.load(path)["state"].items()}
        for path in (tmp_path / "optimizer.pt", stock[0] / "checkpoint-3" / "optimizer.pt")
    )
    assert_same_bits(actual, expected)


def test_it_says_when_it_clips_for_a_config_that_is_silent_on_that(tmp_path, capsys):
    config = {key: value for key, value in CONFIG.items() if key != "gradient_clipping"}
    outcome(make(tmp_path, "config", deepspeed=config, max_steps=1))
    assert "clipped to 0.5, max_grad_norm. Before DeepSpeed 0.19.3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"deepspeed": CONFIG | {"gradient_clipping": 1}}, "is 1.0, but max_grad_norm is 0.5"),
        ({"deepspeed": CONFIG | {"train_batch_size": 7}}, "train_batch_size is 7, but"),
        ({"deepspeed": {"zero_optimization": {"stage": "auto"}}}, 'stage cannot be "auto"'),
        ({"deepspeed": CONFIG, "extra": {"config": CONFIG}}, "exactly one"),
        ({"deepspeed": CONFIG, "extra": {"sharding": {"stage": 1}}}, "sharding has stage"),
        ({"kind": "ours", "extra": {"sharding": {"clip_norm": 1}}}, "max_grad_norm"),
        ({"kind": "ours", "extra": {"sharding": {"model_group": None}}}, "model_group"),
        ({"kind": "ours", "extra": {"sharding": {"stages": 3}}}, "'stages' is not one"),
        ({"kind": "ours", "auto_find_batch_size": True}, "auto_find_batch_size"),
    ],
    ids=range(9),
)
def test_a_conflict_is_an_error(arguments, cause, tmp_path):
    arguments = {"kind": "config"} | arguments
    assert cause in message_of(sw.InvalidInput, lambda: make(tmp_path, **arguments).train())


def from_meta(ctx, source, folder, lora, resume=None, **arguments):
    with as_under_torchrun(ctx):
        with torch.device("meta"):
            model = tiny_gpt(lora)
        extra = {"sharding": {"stage": 3, "weights": source}}
        trainer = make(folder, "ours", ctx.size, model, extra, **arguments)
        before = None if resume else trainer.evaluate()["eval_loss"]
        return before, outcome(trainer, resume)


def test_it_takes_a_meta_model_and_a_folder(ranks, stock, tmp_path):
    tiny_gpt().save_pretrained(source := tmp_path / "source")
    before, result = ranks.run(3, from_meta, source, tmp_path, False)[2]
    assert before == pytest.approx(make(tmp_path / "plain", "stock").evaluate()["eval_loss"])
    assert_same_run(result, stock[1])
    assert_same_bits(weights_of(type(tiny_gpt()).from_pretrained(tmp_path)), result[1])
    for checkpoint in (tmp_path / "checkpoint-3", stock[0] / "checkpoint-3"):
        resumed = ranks.run(3, from_meta, source, tmp_path / "again", False, checkpoint)[0][1]
        assert_same_run(resumed, stock[1])


def test_lora_on_a_meta_model_saves_its_adapters_alone(ranks, tmp_path):
    from peft import PeftModel

    tiny_gpt().save_pretrained(source := tmp_path / "source")
    _, (_, weights) = ranks.run(3, from_meta, source, tmp_path, True)[0]
    assert_same_bits(weights_of(PeftModel.from_pretrained(tiny_gpt(), tmp_path)), weights)
    parts = (tmp_path / "checkpoint-3/shardwise").glob("*.safetensors")
    assert not any(b"mlp.c_fc.weight@" in part.read_bytes() for part in parts)
    resumed = ranks.run(3, from_meta, source, tmp_path, True, tmp_path / "checkpoint-3")[0][1]
    assert_same_bits(resumed[1], weights)
